"""Reads a driver's files so that one which is absent, failing or blocked costs only its reading."""

import errno
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

from accmon import log
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.system import tasks
from accmon.system.files import read_bytes
from accmon.system.tasks import Task

Value = TypeVar("Value", covariant=True)
Content = TypeVar("Content")

INVALID, PENDING, ERROR = Missing("invalid"), Missing("pending"), Missing("error")
# For how long a file's content is reused. A little short, so that 2 s is every second tick.
TICK, OFTEN, RARELY = 0.0, 1.9, 14.9

_PATIENCE_SECONDS = 1.0
# Each blocked read keeps a thread. With more than these, it is the whole card that hangs.
_MOST_BLOCKED = 2
_MOST_BYTES = 1 << 16
_MOST_DIGITS = 20
_LARGEST_READING = 1 << 62
# EPERM and EBUSY are how amdgpu refuses during a suspend or a reset, so neither means "denied".
_REASONS = {
    errno.ENOENT: UNSUPPORTED,
    errno.ENOTDIR: UNSUPPORTED,
    errno.EOPNOTSUPP: UNSUPPORTED,
    errno.EACCES: Missing("denied"),
}


class _AnsweredTooLate(Exception):
    """Ends a run that was set aside, so that it changes nothing beside its successor."""


class Files(Generic[Value]):
    """`work` is one pass over the files. It must read them through this object, in `run_all`."""

    def __init__(self, name: str, work: Callable[[], Value]) -> None:
        self._name, self._work = name, work
        self.task = Task(name, work)
        self._open_path: str | None = None
        self._blocked: dict[str, Task[Value]] = {}
        self._kept: dict[str, tuple[float, bytes | Missing]] = {}

    def data(self, path: str, keep: float = TICK) -> bytes | Missing:
        if keep and (kept := self._kept.get(path)) and time.monotonic() < kept[0]:
            return kept[1]
        data = self._attempt(path, lambda: read_bytes(path, _MOST_BYTES))
        if keep and (data == UNSUPPORTED or (data and isinstance(data, bytes))):
            self._kept[path] = time.monotonic() + keep, data
        return data

    def text(self, path: str, keep: float = TICK) -> str | Missing:
        data = self.data(path, keep)
        return data if isinstance(data, Missing) else data.decode(errors="replace").strip()

    def number(self, path: str, keep: float = TICK, least: int = 0) -> int | Missing:
        data = self.data(path, keep)
        if isinstance(data, Missing):
            return data
        digits = data.strip().removeprefix(b"-")
        if not digits.isdigit() or len(digits) > _MOST_DIGITS:
            return INVALID
        return number if least <= (number := int(data)) < _LARGEST_READING else INVALID

    def names(self, folder: str) -> list[str] | Missing:
        return self._attempt(folder, lambda: os.listdir(folder))

    def _attempt(self, path: str, read: Callable[[], Content]) -> Content | Missing:
        if blocked := self._blocked.get(path):
            if blocked.in_flight:
                return Missing("timeout")
            del self._blocked[path]
        task, self._open_path = self.task, path
        tasks.note_progress(path)
        result: Content | Missing
        try:
            result = read()
        except OSError as error:
            if (result := _REASONS.get(error.errno or 0, ERROR)) is ERROR:
                log.exception(f"reading {path}", error)
        if task is not self.task:
            raise _AnsweredTooLate
        self._open_path = None
        return result

    def set_aside_blocked(self) -> bool:
        """Whether the pass hangs in a file, and can now be made again without that one."""
        path = self._open_path
        if path is None or not self.task.in_flight:
            return False
        self._blocked = {each: task for each, task in self._blocked.items() if task.in_flight}
        if len(self._blocked) >= _MOST_BLOCKED:
            return False
        self._blocked[path], self._open_path = self.task, None
        self.task = Task(self._name, self._work)
        return True


def run_all(passes: Sequence[Files[object]]) -> None:
    while passes:
        tasks.run_all([each.task for each in passes], _PATIENCE_SECONDS)
        passes = [each for each in passes if each.set_aside_blocked()]


def scaled(reading: int | Missing, divisor: float) -> float | Missing:
    return reading if isinstance(reading, Missing) else round(reading / divisor, 1)


def total_of(sizes: Collection[int | Missing]) -> int | Missing:
    problem = next((each for each in sizes if isinstance(each, Missing)), None)
    return problem or sum(each for each in sizes if isinstance(each, int))


def first_supported(*reads: Callable[[], Value | Missing]) -> Value | Missing:
    """A later source stands in for one that is absent, and never for one that fails."""
    return next((result for read in reads if (result := read()) != UNSUPPORTED), UNSUPPORTED)
