"""A GPU's mean and peak utilisation since the last tick, and each process's share of it.

The samples are stamped by a clock that may be seconds off the host's, or count from the boot.
So a request only ever names a stamp that this GPU gave, and stamps are compared only with stamps.
"""

import ctypes
import time
from collections import deque
from collections.abc import Callable, Collection
from ctypes import Array, byref, c_char, c_uint, c_ulonglong

import pynvml as nvml
from msgspec import Struct

from accmon import system
from accmon.accounts.utilization import is_explained
from accmon.model.metrics import Missing
from accmon.model.settings import Settings
from accmon.model.snapshot import FIRST_WINDOW_SECONDS
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Fill, Handle, read_entries, symbol
from accmon.vendors.nvidia.reader.schedule import RetriedCall

_SECOND = 1_000_000
# A request reaches at least this far back, since the driver may sample only once a second.
_SHORTEST_WINDOW_SECONDS = 0.9
# Two buffers whose newest stamps are this close are stamped by the same clock.
_SAME_MOMENT = 3 * _SECOND // 2
_REWIND_CHECK_SECONDS = 2.0
_PARTIAL = Missing("partial")
_NO_SAMPLES = Missing("no_samples")
# The utilisation covers about a second. Without samples, it cannot speak for a longer interval.
_LONGEST_INTERVAL_WITHOUT_SAMPLES = 2.0


class Utilization(Struct, frozen=True, gc=False):
    mean: float | Missing
    peak: float | Missing


class _Sample(Struct, frozen=True, gc=False):
    # Microseconds on the driver's clock, which need not be the host's.
    stamp: int
    percent: int
    # 0 in a sample of the whole device.
    pid: int = 0


class _DeviceSamples(Struct, frozen=True):
    """The device's samples after the stamp `since`."""

    since: int
    samples: list[_Sample]
    # False where the buffer had already dropped some of them.
    is_whole: bool = True
    # In a first reply, the seconds before `since`, so that a single snapshot can judge a job.
    earlier: list[_Sample] = []

    @property
    def mean(self) -> float:
        return sum([each.percent for each in self.samples]) / len(self.samples)


class _BufferReading(Struct):
    """One reading of the buffers. A long interval has several, since the buffers are short."""

    seconds: float
    device: _DeviceSamples | Missing
    # By pid: its mean, and its highest sample.
    means: dict[int, float] = {}
    peaks: dict[int, float] = {}
    # Why a process without a sample may have worked all the same.
    doubt: Missing | None = None
    # Those that worked just before, where the device still shows work and no process does.
    maybe_working: set[int] = set()


class Shares:
    """A process is at 0 only where the device's own figures agree.

    The driver gives no row for an idle process, but also none, or 0, for a busy one on some cards.
    """

    def __init__(self, handle: Handle, settings: Settings) -> None:
        # Work from before a followed command began is not looked back at.
        self._not_before = settings.followed.started if settings.followed else 0
        self._interval = settings.interval
        self._device_sampler = _DeviceSampler(handle)
        self._process_sampler = _ProcessSampler(handle)
        self._stretches: list[_BufferReading] = []
        self._read_at: float | None = None
        self._last_means: dict[int, float] = {}
        self._has_seen_work = False

    def start_interval(self) -> None:
        self._stretches = []

    def note_gap(self) -> None:
        """Part of this interval has gone by unread."""
        self._stretches.append(_BufferReading(0, _PARTIAL, doubt=_PARTIAL))

    def read(
        self, listed: Collection[int], desktop: bool, percent_now: int | Missing | None
    ) -> None:
        """`percent_now` is the device's utilisation, or None between two ticks."""
        read_at, self._read_at = self._read_at, time.monotonic()
        look_back = min(max(time.time() - self._not_before, 0.2), FIRST_WINDOW_SECONDS)
        seconds = look_back if read_at is None else self._read_at - read_at
        stretch = _BufferReading(seconds, self._device_sampler.read(look_back))
        device = stretch.device if isinstance(stretch.device, _DeviceSamples) else None
        if not device and read_at and self._is_long(seconds):
            stretch.device = _PARTIAL
        self._stretches.append(stretch)
        now = percent_now if isinstance(percent_now, int) else 0
        mean = device.mean if device else 0
        busy = bool(now or mean)
        if listed or busy:
            replies = self._process_sampler.read(
                device, listed, busy, None if read_at else look_back
            )
            if isinstance(replies, Missing):
                stretch.doubt = replies
                return
            for pid, percents in _by_process(replies.samples, listed).items():
                stretch.means[pid] = sum(percents) / len(percents)
                stretch.peaks[pid] = max(percents)
            for pid, percents in _by_process(replies.earlier, listed).items():
                stretch.peaks[pid] = max(stretch.peaks.get(pid, 0), *percents)
        means_before, self._last_means = self._last_means, stretch.means
        self._has_seen_work = self._has_seen_work or any(stretch.peaks.values())
        booked = sum(stretch.means.values())
        if device and (mean or booked):
            # These samples cover the same time as the shares.
            whole = mean
        else:
            # The utilisation covers about a second, and may still show the last tick's work.
            whole = now
            if now and not booked:
                stretch.maybe_working = {pid for pid, share in means_before.items() if share}
            booked = max(booked, sum(means_before.values()))
        if isinstance(percent_now, Missing):
            stretch.doubt = percent_now
        elif stretch.device == _PARTIAL or (device and not device.is_whole):
            stretch.doubt = _PARTIAL
        elif not is_explained(whole, booked, desktop and self._has_seen_work):
            stretch.doubt = _NO_SAMPLES

    def _is_long(self, seconds: float) -> bool:
        """A slow driver stretches a short interval, and `run` begins a long one with short ones."""
        return min(seconds, self._interval) > _LONGEST_INTERVAL_WITHOUT_SAMPLES

    def of_device(self) -> Utilization:
        replies = [
            each.device for each in self._stretches if isinstance(each.device, _DeviceSamples)
        ]
        percents = [sample.percent for each in replies for sample in each.earlier + each.samples]
        if not percents and isinstance(problem := self._stretches[0].device, Missing):
            return Utilization(problem, problem)
        if len(replies) < len(self._stretches) or not all(each.is_whole for each in replies):
            return Utilization(_PARTIAL, max(percents) or _PARTIAL)
        return Utilization(round(sum(percents) / len(percents), 1), max(percents))

    def of_process(self, pid: int) -> Utilization:
        doubt: Missing | None = None
        peak = seconds = total = 0.0
        for stretch in self._stretches:
            if (highest := stretch.peaks.get(pid, 0)) > peak:
                peak = highest
            share = stretch.means.get(pid, 0)
            if not share and (stretch.doubt or pid in stretch.maybe_working):
                doubt = stretch.doubt or _NO_SAMPLES
            else:
                seconds += stretch.seconds
                total += share * stretch.seconds
        if not total:
            return Utilization(doubt, int(peak) or doubt) if doubt else Utilization(0, int(peak))
        # A little work is never rounded down to none.
        tenths = round(10 * total / seconds) or 1
        return Utilization(tenths / 10 if tenths % 10 else tenths // 10, int(peak))

    def working_pids(self, include_earlier: bool) -> set[int]:
        """Those that the samples name, whether or not the driver lists them."""
        return {
            pid
            for stretch in self._stretches
            for pid, percent in (stretch.peaks if include_earlier else stretch.means).items()
            if percent
        }


def _by_process(samples: list[_Sample], listed: Collection[int]) -> dict[int, list[int]]:
    percents: dict[int, list[int]] = {}
    for sample in samples:
        # Some drivers name the thread that submitted the work.
        pid = sample.pid if sample.pid in listed else system.process_of_thread(sample.pid)
        percents.setdefault(pid or sample.pid, []).append(sample.percent)
    return percents


class _DeviceSampler:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle.for_reading("utilization_mean_percent")
        self._bookmarks = _Bookmarks()
        self._retry = RetriedCall()

    def read(self, look_back: float) -> _DeviceSamples | Missing:
        """A first reply reaches `look_back` seconds into the past."""
        return self._retry.run(lambda: self._read(look_back)) or Missing("no_samples")

    def _read(self, look_back: float) -> _DeviceSamples | None:
        since = self._bookmarks.window_start()
        if not (samples := _device_samples(self._handle, since)):
            self._bookmarks.check_for_rewind(lambda: _device_samples(self._handle, 0))
            return None
        found = (
            _DeviceSamples(since, samples, _follows(since, samples))
            if since
            else _first(samples, look_back)
        )
        if not since and found.since:
            self._bookmarks.add(found.since, seconds_ago=1)
        self._bookmarks.add(samples[-1].stamp)
        return found


def _first(samples: list[_Sample], look_back: float) -> _DeviceSamples:
    newest = samples[-1].stamp
    older = [each for each in samples if each.stamp <= newest - min(look_back, 1) * _SECOND]
    recent = [each for each in older if each.stamp > newest - look_back * _SECOND]
    return _DeviceSamples(older[-1].stamp if older else 0, samples[len(older) :], earlier=recent)


def _follows(since: int, samples: list[_Sample]) -> bool:
    """Whether the oldest sample is the next one after `since`, give or take."""
    span = samples[-1].stamp - samples[0].stamp
    spacing = span / (len(samples) - 1) if span else _SECOND
    return samples[0].stamp - since <= 2 * spacing + _SECOND / 2


class _ProcessSamples(Struct, frozen=True):
    samples: list[_Sample]
    # In a first reply, work that was already over.
    earlier: list[_Sample] = []


class _ProcessSampler:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle.for_reading("the processes' utilization_percent")
        self._bookmarks = _Bookmarks()
        self._retry, self._newer_retry = RetriedCall(), RetriedCall()
        self._prefers_newer = False
        self._shares_device_clock = False
        self._listed: Collection[int] = ()

    def read(
        self,
        device: _DeviceSamples | None,
        listed: Collection[int],
        busy: bool,
        look_back: float | None,
    ) -> _ProcessSamples | Missing:
        """`busy` is whether the device shows any work. Only a first reply has a `look_back`."""
        self._listed = listed
        return self._retry.run(lambda: self._read(device, busy, look_back))

    def _read(
        self, device: _DeviceSamples | None, busy: bool, look_back: float | None
    ) -> _ProcessSamples:
        own_reply: list[_Sample] = []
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
            # Without a clock, only the device's utilisation tells that the newest rows are recent.
            samples = _within(own_reply, _SAME_MOMENT) if busy and not device else []
        elif self._bookmarks.window_start():
            samples = own_reply
        else:
            # This is the whole buffer, so a process that is not listed may have ended long ago.
            samples = [each for each in own_reply if each.pid in self._listed]
        if newest := samples or own_reply:
            self._bookmarks.add(newest[-1].stamp)
        if not look_back:
            return _ProcessSamples(samples)
        now = device.samples[-1].stamp if device else None
        return _ProcessSamples(samples, _within(own_reply, look_back * _SECOND, now))

    def _fetch(self, since: int, busy: bool) -> list[_Sample]:
        """From the older call, unless the newer shows work that the older does not.

        The older gives 0 for everything on some cards, and knows no JPEG or optical flow engine.
        """
        if self._prefers_newer:
            return _newer_process_samples(self._handle, since)
        try:
            samples = _process_samples(self._handle, since)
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

    def _fetch_newer(self, since: int) -> list[_Sample] | None:
        samples = self._newer_retry.run(lambda: _newer_process_samples(self._handle, since))
        return None if isinstance(samples, Missing) else samples


def _working(samples: list[_Sample]) -> set[int]:
    return {each.pid for each in samples if each.percent}


def _within(samples: list[_Sample], span: float, now: int | None = None) -> list[_Sample]:
    """Those of the last `span` microseconds before `now`, or else before the newest."""
    return [each for each in samples if each.stamp > (now or samples[-1].stamp) - span]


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

    def check_for_rewind(self, fetch_all: Callable[[], list[_Sample]]) -> None:
        """For when no sample comes: if the driver's clock went back, none ever would again."""
        if self._marks and time.monotonic() - self._checked_at >= _REWIND_CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if (kept := fetch_all()) and kept[-1].stamp < self._marks[-1][1]:
                self._marks.clear()
                self.add(kept[-1].stamp)


def _device_samples(handle: Handle, since: int) -> list[_Sample]:
    """The device's, oldest first. `since` is a stamp that this GPU gave, or 0 for all it has."""
    function = symbol("nvmlDeviceGetSamples")
    request = nvml.NVML_GPU_UTILIZATION_SAMPLES, c_ulonglong(since), byref(c_uint())
    rows = _sampled(lambda buffer, n: handle.ask(function, *request, byref(n), buffer), "QI4x")
    return _believable([_Sample(stamp, percent) for stamp, percent in rows], since)


def _process_samples(handle: Handle, since: int) -> list[_Sample]:
    """For each process that worked, its mean since then. One that did not has no row."""
    function, after = symbol("nvmlDeviceGetProcessUtilization"), c_ulonglong(since)
    rows = _sampled(lambda buffer, n: handle.ask(function, buffer, byref(n), after), "IQI4xII")
    # A process that runs no kernel may still be encoding or decoding.
    samples = [_Sample(stamp, sm or max(video), pid) for pid, stamp, sm, *video in rows if pid]
    return _believable(samples, since)


def _newer_process_samples(handle: Handle, since: int) -> list[_Sample]:
    """The same from the call that driver 550 added, which is right where the older gives 0."""

    def fill(buffer: Array[c_char], count: c_uint) -> None:
        request = nvml.c_nvmlProcessesUtilizationInfo_v1_t(0)
        request.version, request.lastSeenTimeStamp = nvml.ProcessesUtilizationInfo_v1, since
        request.processSamplesCount = count.value
        request.procUtilArray = ctypes.cast(buffer, type(request.procUtilArray))
        try:
            handle.ask(symbol("nvmlDeviceGetProcessesUtilizationInfo"), byref(request))
        finally:
            count.value = request.processSamplesCount

    rows = _sampled(fill, "QII4xIIII4x")
    samples = [_Sample(stamp, sm or max(video), pid) for stamp, pid, sm, *video in rows if pid]
    return _believable(samples, since)


def _sampled(fill: Fill, layout: str) -> list[tuple[int, ...]]:
    try:
        return read_entries(fill, layout)
    except DriverError as error:
        if error.code == codes.NOT_FOUND:
            return []
        raise


def _believable(samples: list[_Sample], since: int) -> list[_Sample]:
    kept = [each for each in samples if each.stamp > since and each.percent <= 100]
    return sorted(kept, key=lambda each: each.stamp)
