"""What `report` and `replay` share: opening the files, and choosing their hosts."""

import os
from argparse import Namespace
from contextlib import closing

from accmon import system
from accmon.cli.progress import Progress
from accmon.cli.sources import hosts_of
from accmon.errors import Failure
from accmon.recording.location import default_path
from accmon.recording.opening import open_recording
from accmon.recording.reader import Recording


def open_named(options: Namespace) -> tuple[Recording, list[str]]:
    (recording,), hosts = open_all([options.file], options)
    return recording, hosts


def open_all(names: list[str], options: Namespace) -> tuple[list[Recording], list[str]]:
    """The recordings, each once, and those of their hosts that the options ask for."""
    wanted = hosts_of(options)
    stdin = "-" if system.IS_WINDOWS else "/dev/stdin"
    paths = [stdin if name == "-" else name or default_path() for name in names or [""]]
    # A pipe can be read only once, and opening a database again would drop its locks.
    distinct = {os.path.realpath(path): path for path in paths}
    with closing(Progress()) as progress:
        recordings = [
            open_recording(path, progress.warn, progress.show, may_take_long=True)
            for path in distinct.values()
        ]
    hosts = list(dict.fromkeys(host for each in recordings for host in each.hosts()))
    chosen = [host for host in hosts if not wanted or host in wanted]
    if hosts and not chosen:
        raise Failure(f"{files_have(recordings)} none of those hosts, only {', '.join(hosts)}")
    return recordings, chosen


def files_have(recordings: list[Recording]) -> str:
    """The start of a sentence about what they hold."""
    if len(recordings) == 1:
        return f"{recordings[0].path} has"
    return f"the {len(recordings)} files have"
