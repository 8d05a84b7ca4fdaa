"""The Python API. The drivers are read in a child process, which ends with each call."""

import math
import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from numbers import Integral, Real

from accmon import log
from accmon.accounts.hosts import Fleet
from accmon.errors import Failure
from accmon.model import secrets
from accmon.model.device import Device
from accmon.model.filters import Filters
from accmon.model.job_report import JobReport
from accmon.model.settings import Followed, Settings
from accmon.model.snapshot import LONGEST_INTERVAL, SHORTEST_INTERVAL, Job, Snapshot
from accmon.run.chooser import Shortage, choose_here
from accmon.run.plan import DeviceRequest, bytes_in
from accmon.run.tracker import JobTracker
from accmon.sources.default_recording import running_recorders_past
from accmon.sources.local import LocalSource
from accmon.system.child import Start
from accmon.system.job_ids import id_of

# From a snapshot's readings until it has arrived, on a machine under load.
_DELIVERY_SECONDS = 0.5


class AccmonError(Exception):
    """The work could not be done. The message names the cause."""

    __module__ = "accmon"


class _BadArgument(AccmonError, ValueError):
    pass


def snapshot() -> Snapshot:
    """This machine now, as `accmon --once --json` gives it.

    With no accelerator, or no working driver, `devices` is empty and `backends` says why.
    """
    with closing(_snapshots(Settings(gpm=False), "spawn")) as snapshots:
        first = next(snapshots)
    if first.host.state != "ok":
        raise AccmonError(first.host.detail)
    return first


def stream(interval: float = 1.0) -> Generator[Snapshot, None, None]:
    """A snapshot every `interval` seconds. A loop that is slower gets the newest each time.

    While the machine cannot be read, they have no readings, and `host.detail` says why.
    """
    return _snapshots(_settings(interval), "disown")


def _snapshots(settings: Settings, start: Start) -> Generator[Snapshot, None, None]:
    # A fork that reads on gets a collector of its own, since it has none of its parent's pipes.
    while True:
        pid = os.getpid()
        with _as_accmon_error(), closing(LocalSource(settings, start)) as source:
            fleet = Fleet()
            fleet.restore(running_recorders_past(log.note))
            asked_at = time.time()
            while os.getpid() == pid:
                newest = _newest(source, fleet)
                # What a long pause has left waiting is too old, and may come in several parts.
                oldest = min(asked_at, time.time()) - settings.interval - _DELIVERY_SECONDS
                if newest and newest.timestamp >= oldest and newest.host.state != "starting":
                    yield newest
                    asked_at = time.time()


def _newest(source: LocalSource, fleet: Fleet) -> Snapshot | None:
    snapshots = fleet.take(source.receive(1.0))
    while snapshots and (later := fleet.take(source.receive(0))):
        snapshots = later
    return snapshots[-1] if snapshots else None


def free_devices(
    count: int | None = None,
    memory: str | float | None = None,
    wait: bool = False,
    timeout: float | None = None,
) -> list[Device]:
    """The devices that `accmon free` would print, the best first. Nothing is claimed.

    Without `count`, all of them, which may be none. With it, that many, or AccmonError says why
    not. With `memory`, such as "40G" or a number of bytes, any with that much to spare counts.
    `wait` waits until there are enough, and raises AccmonError after `timeout` seconds.
    """
    # NumPy's integers are no ints.
    is_whole = isinstance(count, Integral) and not isinstance(count, bool)
    if count is not None and not (is_whole and count > 0):
        raise _BadArgument(f"count must be a whole number above 0, not {count!r}")
    if timeout is not None and not (wait and isinstance(timeout, int | float) and timeout >= 0):
        raise _BadArgument("timeout must be a number of seconds, and needs wait=True")
    request = DeviceRequest(count=count, memory=_bytes(memory), wait=wait, timeout=timeout)
    with _as_accmon_error():
        try:
            return list(choose_here(request, Settings(gpm=False), "spawn").devices)
        except Shortage:
            if count or wait:
                raise
            return []


class Tracked:
    """What `track` gives."""

    __module__ = "accmon"

    def __init__(self, tracker: JobTracker) -> None:
        self._state: JobTracker | JobReport = tracker

    @property
    def job(self) -> JobReport:
        """Inside the block, the figures so far; after it, the final ones."""
        if isinstance(state := self._state, JobReport):
            return state
        return state.so_far().as_report()


@contextmanager
def track(interval: float = 1.0) -> Iterator[Tracked]:
    """Watch how this process and its descendants use the devices while the block runs.

    The block starts once the drivers have answered, or after 5 s. No fault of theirs reaches it:
    the verdict is then "unknown", and `job.detail` says why.
    """
    pid, script = os.getpid(), os.path.basename(next(iter(sys.argv), ""))
    name = secrets.hide(script) if script not in ("", "-", "-c") else "python"
    with _as_accmon_error():
        job = Job(id_of(pid), "process", name, pid=pid)
        tracker = JobTracker(Followed(pid, pid, time.time()), job, _settings(interval), Filters())
    tracked = Tracked(tracker)
    try:
        tracker.wait_until_watched()
        yield tracked
    finally:
        # A fork that leaves the block has no thread, and must not stop its parent's collector.
        if os.getpid() == pid:
            # Only the figures are kept: one Tracked for each epoch must not use up the descriptors.
            tracked._state = tracker.finish(tracker.seconds).as_report()


def _settings(interval: float) -> Settings:
    if not (
        isinstance(interval, int | float) and SHORTEST_INTERVAL <= interval <= LONGEST_INTERVAL
    ):
        limits = f"from {SHORTEST_INTERVAL} to {LONGEST_INTERVAL} seconds"
        raise _BadArgument(f"interval must be {limits}, not {interval!r}")
    return Settings(float(interval))


def _bytes(memory: str | float | None) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, str):
        try:
            return bytes_in(memory)
        except ValueError as error:
            raise _BadArgument(f"memory: {error}") from None
    if isinstance(memory, bool) or not (isinstance(memory, Real) and 0 < memory < math.inf):
        raise _BadArgument(f"memory must be a size, or a number of bytes above 0, not {memory!r}")
    return math.ceil(memory)


@contextmanager
def _as_accmon_error() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise AccmonError(str(failure)) from None
    except OSError as error:
        # One that a signal handler of the caller's raised, such as TimeoutError, has no number.
        if error.errno is None:
            raise
        raise AccmonError(f"the machine cannot be read: {error.strerror}") from error
