"""`make stand-in`: the installed accmon, on eight busy stand-in GPUs."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmark.workload import BIN, busy_machine

with tempfile.TemporaryDirectory() as directory, busy_machine(Path(directory), 8) as environment:
    sys.exit(subprocess.run([BIN / "accmon", *sys.argv[1:]], env=environment).returncode)
