"""Turns a GPU's samples into its own mean and peak, and each process's share.

The driver gives no row for an idle process, but also none, or 0, for a busy one on some cards.
So a process is at 0 only where the device's own figures agree.
"""

import time
from collections.abc import Collection

from msgspec import Struct

from accmon import system
from accmon.accounts.load import is_explained
from accmon.model.metrics import Missing
from accmon.model.settings import Settings
from accmon.model.snapshot import FIRST_WINDOW_SECONDS
from accmon.vendors.nvidia.reader.buffers import Sample
from accmon.vendors.nvidia.reader.library import Handle
from accmon.vendors.nvidia.reader.samples import DeviceLoad, DeviceSampler, ProcessSampler

_PARTIAL = Missing("partial")
_NO_SAMPLES = Missing("no_samples")
# The utilisation covers about a second. Without samples, it cannot speak for a longer interval.
_LONGEST_INTERVAL_WITHOUT_SAMPLES = 2.0


class Load(Struct, frozen=True, gc=False):
    mean: float | Missing
    peak: float | Missing


class _Stretch(Struct):
    """One reading of the buffers. A long interval has several, since the buffers are short."""

    seconds: float
    device: DeviceLoad | Missing
    # By pid: its mean, and its highest sample.
    means: dict[int, float] = {}
    peaks: dict[int, float] = {}
    # Why a process without a sample may have worked all the same.
    doubt: Missing | None = None
    # Those that worked just before, where the device still shows load and no process does.
    maybe_working: set[int] = set()


class Shares:
    def __init__(self, handle: Handle, settings: Settings) -> None:
        # Work from before a followed command began is not looked back at.
        self._not_before = settings.followed.started if settings.followed else 0
        self._interval = settings.interval
        self._device_sampler = DeviceSampler(handle)
        self._process_sampler = ProcessSampler(handle)
        self._stretches: list[_Stretch] = []
        self._read_at: float | None = None
        self._last_means: dict[int, float] = {}
        self._has_seen_work = False

    def start_interval(self) -> None:
        self._stretches = []

    def note_gap(self) -> None:
        """Part of this interval has gone by unread."""
        self._stretches.append(_Stretch(0, _PARTIAL, doubt=_PARTIAL))

    def read(self, listed: Collection[int], desktop: bool, load_now: int | Missing | None) -> None:
        """`load_now` is the device's utilisation, or None between two ticks."""
        read_at, self._read_at = self._read_at, time.monotonic()
        look_back = min(max(time.time() - self._not_before, 0.2), FIRST_WINDOW_SECONDS)
        seconds = look_back if read_at is None else self._read_at - read_at
        stretch = _Stretch(seconds, self._device_sampler.read(look_back))
        device = stretch.device if isinstance(stretch.device, DeviceLoad) else None
        if not device and read_at and self._is_long(seconds):
            stretch.device = _PARTIAL
        self._stretches.append(stretch)
        now = load_now if isinstance(load_now, int) else 0
        mean = device.mean if device else 0
        busy = bool(now or mean)
        if listed or busy:
            loads = self._process_sampler.read(device, listed, busy, None if read_at else look_back)
            if isinstance(loads, Missing):
                stretch.doubt = loads
                return
            for pid, percents in _by_process(loads.samples, listed).items():
                stretch.means[pid] = sum(percents) / len(percents)
                stretch.peaks[pid] = max(percents)
            for pid, percents in _by_process(loads.earlier, listed).items():
                stretch.peaks[pid] = max(stretch.peaks.get(pid, 0), *percents)
        means_before, self._last_means = self._last_means, stretch.means
        self._has_seen_work = self._has_seen_work or any(stretch.peaks.values())
        booked = sum(stretch.means.values())
        if device and (mean or booked):
            # These samples cover the same time as the shares.
            load = mean
        else:
            # The utilisation covers about a second, and may still show the last tick's work.
            load = now
            if now and not booked:
                stretch.maybe_working = {pid for pid, share in means_before.items() if share}
            booked = max(booked, sum(means_before.values()))
        if isinstance(load_now, Missing):
            stretch.doubt = load_now
        elif stretch.device == _PARTIAL or (device and not device.is_whole):
            stretch.doubt = _PARTIAL
        elif not is_explained(load, booked, desktop and self._has_seen_work):
            stretch.doubt = _NO_SAMPLES

    def _is_long(self, seconds: float) -> bool:
        """A slow driver stretches a short interval, and `run` begins a long one with short ones."""
        return min(seconds, self._interval) > _LONGEST_INTERVAL_WITHOUT_SAMPLES

    def of_device(self) -> Load:
        loads = [each.device for each in self._stretches if isinstance(each.device, DeviceLoad)]
        percents = [sample.percent for each in loads for sample in each.earlier + each.samples]
        if not percents and isinstance(problem := self._stretches[0].device, Missing):
            return Load(problem, problem)
        if len(loads) < len(self._stretches) or not all(each.is_whole for each in loads):
            return Load(_PARTIAL, max(percents) or _PARTIAL)
        return Load(round(sum(percents) / len(percents), 1), max(percents))

    def of_process(self, pid: int) -> Load:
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
            return Load(doubt, int(peak) or doubt) if doubt else Load(0, int(peak))
        # A little work is never rounded down to none.
        tenths = round(10 * total / seconds) or 1
        return Load(tenths / 10 if tenths % 10 else tenths // 10, int(peak))

    def working_pids(self, include_earlier: bool) -> set[int]:
        """Those that the samples name, whether or not the driver lists them."""
        return {
            pid
            for stretch in self._stretches
            for pid, percent in (stretch.peaks if include_earlier else stretch.means).items()
            if percent
        }


def _by_process(samples: list[Sample], listed: Collection[int]) -> dict[int, list[int]]:
    percents: dict[int, list[int]] = {}
    for sample in samples:
        # Some drivers name the thread that submitted the work.
        pid = sample.pid if sample.pid in listed else system.process_of_thread(sample.pid)
        percents.setdefault(pid or sample.pid, []).append(sample.percent)
    return percents
