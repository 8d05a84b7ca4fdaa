"""What the driver's sample buffers say about the time since the last tick.

The samples are stamped by a clock that may be seconds off the host's, or count from the boot.
So a request only ever names a stamp that this GPU gave, and stamps are compared only with stamps.
"""

import time
from collections import deque
from collections.abc import Callable, Collection

from msgspec import Struct

from accmon.model.metrics import Missing
from accmon.vendors.nvidia.reader import buffers
from accmon.vendors.nvidia.reader.buffers import Sample
from accmon.vendors.nvidia.reader.library import DriverError, Handle
from accmon.vendors.nvidia.reader.retry import Retry

_SECOND = 1_000_000
# A request reaches at least this far back, since the driver may sample only once a second.
_SHORTEST_WINDOW_SECONDS = 0.9
# Two buffers whose newest stamps are this close are stamped by the same clock.
_SAME_MOMENT = 3 * _SECOND // 2
_REWIND_CHECK_SECONDS = 2.0


class _Bookmarks:
    """The newest stamp of each recent reply, with when we got it."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._checked_at = 0.0

    def add(self, stamp: int, seconds_ago: float = 0.0) -> None:
        self._forget_old()
        self._marks.append((time.monotonic() - seconds_ago, stamp))

    def window_start(self) -> int:
        """The stamp after which this request should begin, or 0 where there is none yet."""
        self._forget_old()
        return self._marks[0][1] if self._marks else 0

    def _forget_old(self) -> None:
        old_enough = time.monotonic() - _SHORTEST_WINDOW_SECONDS
        while len(self._marks) > 1 and self._marks[1][0] <= old_enough:
            self._marks.popleft()

    def check_for_rewind(self, fetch_all: Callable[[], list[Sample]]) -> None:
        """For when no sample comes: if the driver's clock went back, none ever would again."""
        if self._marks and time.monotonic() - self._checked_at >= _REWIND_CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if (kept := fetch_all()) and kept[-1].stamp < self._marks[-1][1]:
                self._marks.clear()
                self.add(kept[-1].stamp)


class DeviceLoad(Struct, frozen=True):
    """The device's samples after the stamp `since`."""

    since: int
    samples: list[Sample]
    # False where the buffer had already dropped some of them.
    is_whole: bool = True
    # In a first reply, the seconds before `since`, so that a single snapshot can judge a job.
    earlier: list[Sample] = []

    @property
    def mean(self) -> float:
        return sum([each.percent for each in self.samples]) / len(self.samples)


class DeviceSampler:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle.for_reading("utilization_mean_percent")
        self._bookmarks = _Bookmarks()
        self._retry = Retry()

    def read(self, look_back: float) -> DeviceLoad | Missing:
        """A first reply reaches `look_back` seconds into the past."""
        return self._retry.run(lambda: self._read(look_back)) or Missing("no_samples")

    def _read(self, look_back: float) -> DeviceLoad | None:
        since = self._bookmarks.window_start()
        if not (samples := buffers.load_samples(self._handle, since)):
            self._bookmarks.check_for_rewind(lambda: buffers.load_samples(self._handle, 0))
            return None
        load = (
            DeviceLoad(since, samples, _follows(since, samples))
            if since
            else _first(samples, look_back)
        )
        if not since and load.since:
            self._bookmarks.add(load.since, seconds_ago=1)
        self._bookmarks.add(samples[-1].stamp)
        return load


def _first(samples: list[Sample], look_back: float) -> DeviceLoad:
    newest = samples[-1].stamp
    older = [each for each in samples if each.stamp <= newest - min(look_back, 1) * _SECOND]
    recent = [each for each in older if each.stamp > newest - look_back * _SECOND]
    return DeviceLoad(older[-1].stamp if older else 0, samples[len(older) :], earlier=recent)


def _follows(since: int, samples: list[Sample]) -> bool:
    """Whether the oldest sample is the next one after `since`, give or take."""
    span = samples[-1].stamp - samples[0].stamp
    spacing = span / (len(samples) - 1) if span else _SECOND
    return samples[0].stamp - since <= 2 * spacing + _SECOND / 2


class ProcessLoads(Struct, frozen=True):
    samples: list[Sample]
    # In a first reply, work that was already over.
    earlier: list[Sample] = []


class ProcessSampler:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle.for_reading("the processes' utilization_percent")
        self._bookmarks = _Bookmarks()
        self._retry, self._newer_retry = Retry(), Retry()
        self._prefers_newer = False
        self._shares_device_clock = False
        self._listed: Collection[int] = ()

    def read(
        self,
        device: DeviceLoad | None,
        listed: Collection[int],
        busy: bool,
        look_back: float | None,
    ) -> ProcessLoads | Missing:
        """`busy` is whether the device shows any load. Only a first reply has a `look_back`."""
        self._listed = listed
        return self._retry.run(lambda: self._read(device, busy, look_back))

    def _read(self, device: DeviceLoad | None, busy: bool, look_back: float | None) -> ProcessLoads:
        own_reply: list[Sample] = []
        if not (device and self._shares_device_clock):
            own_reply = self._fetch(self._bookmarks.window_start(), busy)
            if own_reply and device:
                apart = abs(own_reply[-1].stamp - device.samples[-1].stamp)
                self._shares_device_clock = apart <= _SAME_MOMENT
            elif busy and not own_reply:
                self._bookmarks.check_for_rewind(lambda: self._fetch(0, busy))
        if device and self._shares_device_clock:
            # The driver averages over the whole request, and the device's stamps keep that short
            # even after a long rest, when the processes' own newest stamp is old.
            samples = self._fetch(device.since, busy)
        elif look_back or (device and not busy and not self._bookmarks.window_start()):
            # Without a clock, only the device's load tells that the newest rows are recent.
            samples = _within(own_reply, _SAME_MOMENT) if busy and not device else []
        else:
            samples = own_reply
        if newest := samples or own_reply:
            self._bookmarks.add(newest[-1].stamp)
        if not look_back:
            return ProcessLoads(samples)
        now = device.samples[-1].stamp if device else None
        return ProcessLoads(samples, _within(own_reply, look_back * _SECOND, now))

    def _fetch(self, since: int, busy: bool) -> list[Sample]:
        """From the older call, unless the newer shows work that the older does not.

        The older gives 0 for everything on some cards, and knows no JPEG or optical flow engine.
        """
        if self._prefers_newer:
            return buffers.newer_process_samples(self._handle, since)
        try:
            samples = buffers.process_samples(self._handle, since)
        except DriverError as error:
            newer = self._fetch_newer(since) if error.is_unsupported else None
            if newer is None:
                raise
            self._prefers_newer = True
            return newer
        working = _working(samples)
        if (busy and not working) or not working.issuperset(self._listed):
            newer = self._fetch_newer(since)
            if newer and _working(newer) > working:
                self._prefers_newer = True
                return newer
        return samples

    def _fetch_newer(self, since: int) -> list[Sample] | None:
        samples = self._newer_retry.run(lambda: buffers.newer_process_samples(self._handle, since))
        return None if isinstance(samples, Missing) else samples


def _working(samples: list[Sample]) -> set[int]:
    return {each.pid for each in samples if each.percent}


def _within(samples: list[Sample], span: float, now: int | None = None) -> list[Sample]:
    """Those of the last `span` microseconds before `now`, or else before the newest."""
    return [each for each in samples if each.stamp > (now or samples[-1].stamp) - span]
