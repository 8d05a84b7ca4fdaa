"""What `report` and `replay` share: opening the files, and choosing their hosts."""

import os
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import closing

from accmon import system
from accmon.cli.progress import Progress
from accmon.cli.sources import hosts_of
from accmon.errors import Failure
from accmon.recording.location import default_path
from accmon.recording.opening import open_recording, open_with_overlaps
from accmon.recording.query import Recording

_SPARE_DESCRIPTORS = 100


def open_named(options: Namespace) -> tuple[Recording, list[str]]:
    """The recording, and those of its hosts that the options ask for."""
    wanted = hosts_of(options)
    with closing(Progress()) as progress:
        path = options.file or default_path()
        recording = open_recording(path, progress.warn, progress.show, may_take_long=True)
    return recording, _chosen([recording], wanted)


def open_all(options: Namespace, progress: Progress) -> tuple[list[Recording], list[str]]:
    """The recordings, each once, and those of their hosts that the options ask for."""
    wanted = hosts_of(options)
    stdin = "-" if system.IS_WINDOWS else "/dev/stdin"
    paths = [stdin if name == "-" else name or default_path() for name in options.files or [""]]
    # A pipe can be read only once, and opening a database again would drop its locks.
    distinct = {os.path.realpath(path): path for path in paths}
    _allow_open_files(2 * len(distinct))
    recordings = [
        recording
        for path in distinct.values()
        for recording in open_with_overlaps(path, progress.warn, progress.show)
    ]
    return recordings, _chosen(recordings, wanted)


def _allow_open_files(count: int) -> None:
    """Each recording stays open, and the usual limit of 1024 or 256 is only a soft one."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < count + _SPARE_DESCRIPTORS:
            wanted = count + _SPARE_DESCRIPTORS
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (hard if 0 < hard < wanted else wanted, hard)
            )


def _chosen(recordings: list[Recording], wanted: Collection[str]) -> list[str]:
    hosts = list(dict.fromkeys(host for each in recordings for host in each.hosts()))
    chosen = list(filter(set(wanted).__contains__, hosts)) if wanted else hosts
    if hosts and not chosen:
        raise Failure(f"{files_have(recordings)} none of those hosts, only {', '.join(hosts)}")
    return chosen


def files_have(recordings: list[Recording]) -> str:
    """The start of a sentence about what they hold."""
    paths = {each.path for each in recordings}
    return f"{paths.pop()} has" if len(paths) == 1 else f"the {len(paths)} files have"
