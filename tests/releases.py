"""Earlier releases of accmon, from git's history."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.machine import REPOSITORY
from tests.standins.sshd import write_script

# The first and the last release of 0.1, and that of 0.2.
VERSIONS_0_1 = "fcc648f", "9127bd0"
VERSION_0_2 = "fd0348a"


def source_of(commit):
    folder = REPOSITORY / "build" / "released" / commit
    if not folder.exists():
        command = ["git", "-C", REPOSITORY, "archive", commit, "accmon"]
        archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
        if not archive:
            pytest.skip(f"git's history lacks the released commit, {commit}")
        partial = folder.with_name(f"partial-{os.getpid()}")
        partial.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
        try:
            partial.rename(folder)
        except OSError:
            # Another worker got there first.
            shutil.rmtree(partial)
    return folder


def command_of(machine, folder):
    source, python = shlex.quote(str(folder)), shlex.quote(sys.executable)
    # `python -m` looks in the working directory first, which may hold today's source.
    script = f'cd {source} && PYTHONPATH={source} exec {python} -m accmon "$@"'
    return write_script(machine.directory / folder.name / "accmon", script)
