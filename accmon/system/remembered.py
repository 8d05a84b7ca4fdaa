"""The private files in which `accmon run` remembers its user's runs.

A run appends a line as it starts and another as it ends. Each host has files of its own, since a
network file system keeps appends apart only within one host. When a file is full, the next is
begun and the one before it deleted. No file is ever rewritten, so no lock is needed, and a full
disk loses only the line that did not fit.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from accmon import log, system
from accmon.model import wire
from accmon.model.job_report import JobReport
from accmon.model.times import epoch
from accmon.system.job_ids import id_of, lives

# About 250 runs.
_FULL_BYTES = 512 << 10
# Containers and cloud machines have a new name each time, and never come back for their files.
_KEPT_SECONDS = 90 * 86_400
_END_NOT_SEEN = "its end was not seen: accmon was killed, or the machine went down"
_FILE_NAME = r"(?s)(.*)\.([0-9]{1,9})\.jsonl"


class RememberedRun(Struct, frozen=True):
    job: JobReport
    # The process of `accmon run` itself, and its `tree_id`.
    runner_pid: int
    runner_id: str

    @property
    def ended(self) -> float:
        """Seconds since 1970. Where its end was not seen, when it was last known to run."""
        return epoch(self.job.started or self.job.first_seen) + self.job.duration_seconds

    @property
    def is_cut_off(self) -> bool:
        """Whether it and its command are gone, as after a reboot, with no word of its end."""
        job = self.job
        if job.state == "finished" or lives(self.runner_pid, self.runner_id):
            return False
        return not (job.pid and lives(job.pid, job.id))


def remember(job: JobReport) -> None:
    """Adds this process's run, or a later state of it. Raises OSError."""
    run = RememberedRun(job, os.getpid(), id_of(os.getpid()))
    _refuse_another_users_folder()
    os.makedirs(_folder(), 0o700, exist_ok=True)
    number = max(_numbers(), default=0)
    with suppress(FileNotFoundError):
        if os.path.getsize(_path(number)) >= _FULL_BYTES:
            number += 1
    if not os.path.exists(_path(number)):
        _delete_old(number - 1)
    with open(_path(number), "ab", 0, opener=partial(os.open, mode=0o600)) as file:
        # The line break comes first, so that a line that was cut short spoils no other.
        line = f"\n{wire.encode(run)}".encode()
        while line:
            line = line[file.write(line) :]


def runs() -> list[RememberedRun]:
    """The user's on this host, in the order of their starts. Raises OSError."""
    reader = Reader()
    # A slow disk may take a run's start after its end.
    lines = sorted(reader.new_runs(), key=lambda run: run.job.state == "finished")
    latest = {run.runner_id: run for run in lines}
    for id, run in latest.items():
        if run.is_cut_off:
            latest[id] = replace(run, job=replace(run.job, state="finished", detail=_END_NOT_SEEN))
    # One may have written its end just before it went.
    latest |= {run.runner_id: run for run in reader.new_runs()}
    return sorted(latest.values(), key=lambda run: run.job.started or "")


class Reader:
    """Follows the files as they grow."""

    def __init__(self) -> None:
        # By each file's number, how much of it has been read.
        self._offsets: dict[int, int] = {}

    def new_runs(self) -> Iterator[RememberedRun]:
        """Each line once. Raises OSError."""
        self._offsets = {number: self._offsets.get(number, 0) for number in _numbers()}
        for number in self._offsets:
            with suppress(FileNotFoundError):
                yield from self._rest_of(number)

    def _rest_of(self, number: int) -> Iterator[RememberedRun]:
        size = os.path.getsize(_path(number))
        if size == self._offsets[number]:
            return
        with open(_path(number), "rb") as file:
            file.seek(self._offsets[number] if self._offsets[number] < size else 0)
            lines = file.read(2 * _FULL_BYTES).split(b"\n")
            found = list(map(_run_in, lines))
            # The last may be being written just now.
            self._offsets[number] = file.tell() - (0 if found[-1] else len(lines[-1]))
        yield from filter(None, found)


def _run_in(line: bytes) -> RememberedRun | None:
    if not line:
        return None
    try:
        run = msgspec.convert(wire.parse(line), RememberedRun)
        epoch(run.job.started or run.job.first_seen)
    except (ValueError, RecursionError) as error:
        log.exception("reading a remembered run", error)
        return None
    return run


def _refuse_another_users_folder() -> None:
    """Under sudo, or in a container with the home mounted, root would lock its owner out."""
    nearest = _folder()
    while not os.path.exists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if system.own_user_id() == 0 and os.stat(nearest).st_uid != 0:
        raise PermissionError(errno.EACCES, "it is another user's")


def _folder() -> str:
    return os.path.join(system.state_folder(), "runs")


def _host() -> str:
    return system.host_name().replace("/", "_")


def _path(number: int) -> str:
    return os.path.join(_folder(), f"{_host()}.{number}.jsonl")


def _files() -> list[re.Match[str]]:
    """Of every host."""
    try:
        names = os.listdir(_folder())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(filter(None, (re.fullmatch(_FILE_NAME, name) for name in names)))


def _numbers() -> list[int]:
    host = _host()
    return sorted(int(each[2]) for each in _files() if each[1] == host)


def _delete_old(oldest_kept: int) -> None:
    for each in _files():
        path = os.path.join(_folder(), each[0])
        # Another run may be doing the same.
        with suppress(FileNotFoundError):
            is_superseded = each[1] == _host() and int(each[2]) < oldest_kept
            if is_superseded or time.time() - os.path.getmtime(path) > _KEPT_SECONDS:
                os.remove(path)
