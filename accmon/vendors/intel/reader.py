"""Intel's GPUs. sysfs has no memory for them, and only counters for their utilisation and power."""

import time
from collections import defaultdict

from msgspec.structs import replace

from accmon.model.device import Device
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.model.snapshot import Process
from accmon.vendors.drm import DrmCard
from accmon.vendors.drm.files import INVALID, OFTEN, PENDING, RARELY, TICK, first_supported, scaled
from accmon.vendors.drm.gpu import DrmGpu, bridge_above, name_from_pci_ids
from accmon.vendors.drm.poller import DrmPoller
from accmon.vendors.intel import is_integrated

_VENDOR_ID = "0x8086"
_REASONS = {
    **dict.fromkeys(("pl1", "pl2", "pl4"), "power limit"),
    "vr_tdc": "current limit",
    **dict.fromkeys(("thermal", "ratl", "vr_thermalert"), "thermal limit"),
    "prochot": "hardware thermal slowdown",
}
# The register behind the energy wraps after 262 kJ, and the driver notices only when it is read.
_LONGEST_SPAN_SECONDS = 600.0
_SHORTEST_SPAN_SECONDS = 0.05
# Reading the counters wakes the GPU for a moment, and the idle time is in whole milliseconds.
_NOISE_PERCENT = 2
_STANDS_STILL = Missing("no_samples")
_FANS = (1, 2, 3)


class _Rate:
    """A counter's rise in a second."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        self._rate: float | Missing = PENDING

    def add(self, count: int | Missing) -> float | Missing:
        now, last = time.monotonic(), self._last
        if isinstance(count, Missing):
            return count
        if last and now - last[1] < _SHORTEST_SPAN_SECONDS:
            return self._rate
        self._last, self._rate = (count, now), PENDING
        if last and count >= last[0] and now - last[1] <= _LONGEST_SPAN_SECONDS:
            self._rate = (count - last[0]) / (now - last[1])
        return self._rate


class IntelGpu(DrmGpu):
    def __init__(self, card: DrmCard) -> None:
        super().__init__(card, is_integrated(card))
        self.fdinfo_wakes = card.driver == "xe"
        self._shows_switch = False
        self._suspended_time: object = None
        self._working_meter: str | None = None
        self.forget_counters()
        if card.driver == "xe":
            # gt1, where there is one, is for media.
            gt = f"{card.path}/tile0/gt0"
            self._idle_time = f"{gt}/gtidle/idle_residency_ms"
            self._clock, self._top_clock = f"{gt}/freq0/act_freq", f"{gt}/freq0/rp0_freq"
            self._is_throttled = f"{gt}/freq0/throttle/status"
            self._reason = f"{gt}/freq0/throttle/reason_"
        else:
            gt = f"{card.primary}/gt/gt0"
            self._idle_time = f"{gt}/rc6_residency_ms"
            self._clock = f"{card.primary}/gt_act_freq_mhz"
            self._top_clock = f"{card.primary}/gt_RP0_freq_mhz"
            self._is_throttled = f"{gt}/throttle_reason_status"
            self._reason = f"{gt}/throttle_reason_"
        self._may_idle = f"{gt}/rc6_enable"

    def identify(self, is_awake: bool) -> None:
        self.name = name_from_pci_ids("Intel", self.card.pci_id)
        # A root port can be Intel's too, so the card's switch is known by its place.
        inner = bridge_above(self.card.path)
        outer = inner and bridge_above(inner)
        if outer and bridge_above(outer) and self.files.text(f"{outer}/vendor") == _VENDOR_ID:
            self.outer_port, self._shows_switch = outer, True
        if is_awake:
            self.find_labels()

    def forget_counters(self) -> None:
        self._idle = _Rate()
        self._energy_rates = defaultdict[str, _Rate](_Rate)

    def read_sensors(self) -> dict[str, object]:
        # It may have slept and woken between two readings.
        suspended = self.files.number(f"{self.card.path}/power/runtime_suspended_time")
        if suspended != self._suspended_time:
            self._suspended_time = suspended
            self.forget_counters()
        microjoules, rate = self._energy()
        megahertz = self.files.number(self._clock, TICK)
        return {
            "utilization_percent": self._awake_percent(megahertz == 0 or rate == _STANDS_STILL),
            "power_watts": rate if isinstance(rate, Missing) else round(rate / 1e6, 1),
            "energy_joules": scaled(microjoules, 1e6),
            "power_limit_watts": first_supported(
                lambda: self.watts_limit("power1_max"),
                lambda: self.watts_limit("power2_max"),
                lambda: self.watts_limit("power1_cap"),
                lambda: self.watts_limit("power2_cap"),
            ),
            "temperature_celsius": self.celsius(self.labelled("temp pkg") or "temp1"),
            "memory_temperature_celsius": self.celsius(self.labelled("temp vram")),
            "fan_percent": self._fan(),
            "sm_clock_hertz": _hertz(megahertz),
            "sm_clock_max_hertz": _hertz(self.files.number(self._top_clock, RARELY)),
            "throttle_reasons": self._throttle_reasons(),
            **self._link(),
        }

    def _energy(self) -> tuple[int | Missing, float | Missing]:
        """Microjoules and their rise in a second: the card's, or if that is stuck the package's."""
        # i915 has one sensor of each kind, and no labels.
        labelled = filter(None, map(self.labelled, ("energy card", "energy pkg")))
        meters = [self._working_meter] if self._working_meter else [*labelled] or ["energy1"]
        counts = {meter: self.sensor(f"{meter}_input", TICK) for meter in meters}
        rates = {meter: self._energy_rates[meter].add(count) for meter, count in counts.items()}
        rising = (meter for meter, rate in rates.items() if rate and not isinstance(rate, Missing))
        self._working_meter = next(rising, None)
        meter = self._working_meter or next(filter(counts.get, meters), meters[0])
        # No card runs on nothing, so a counter that stands still has not been updated.
        return counts[meter] or _STANDS_STILL, rates[meter] or _STANDS_STILL

    def _awake_percent(self, cannot_be_working: bool) -> int | Missing:
        """Idle time stands still under full load, and also where nothing counts it."""
        if self.files.number(self._may_idle, RARELY) == 0:
            return UNSUPPORTED
        idle = self._idle.add(self.files.number(self._idle_time) or _STANDS_STILL)
        if isinstance(idle, Missing):
            return idle
        if idle == 0 and cannot_be_working:
            return _STANDS_STILL
        awake = round(100 - idle / 10)
        return awake if awake > _NOISE_PERCENT else 0

    def _fan(self) -> int | Missing:
        """The fastest one's share of its top speed: one may stand while the others spin."""
        speeds = {number: self.sensor(f"fan{number}_input") for number in _FANS}
        shares = []
        for number, speed in speeds.items():
            if speed == UNSUPPORTED:
                continue
            if isinstance(speed, Missing):
                return speed
            top = (self.sensor(f"fan{number}_max", RARELY) or UNSUPPORTED) if speed else 1
            if isinstance(top, Missing):
                return top
            shares.append(round(100 * speed / top))
        return max(shares, default=UNSUPPORTED)

    def _throttle_reasons(self) -> tuple[str, ...] | Missing:
        is_throttled = self.files.number(self._is_throttled, OFTEN)
        if isinstance(is_throttled, Missing) or not is_throttled:
            return is_throttled or ()
        flags = {name: self.files.number(self._reason + name, OFTEN) for name in _REASONS}
        reasons = tuple(dict.fromkeys(_REASONS[name] for name, flag in flags.items() if flag == 1))
        return reasons or ("other",)

    def _link(self) -> dict[str, object]:
        if self.integrated:
            return {}
        link = self.link()
        # An Arc's own function always reads Gen 1 x1, and a virtual machine may show only that.
        is_inner = not self._shows_switch and link["pcie_width"] == 1
        return {} if is_inner else link


def _hertz(megahertz: int | Missing) -> int | Missing:
    if isinstance(megahertz, Missing):
        return megahertz
    return megahertz * 10**6 if megahertz < 10**5 else INVALID


class IntelPoller(DrmPoller):
    maker = "Intel"

    def open_gpu(self, card: DrmCard) -> DrmGpu:
        return IntelGpu(card)

    def completed(self, gpu: DrmGpu, device: Device, rows: list[Process]) -> Device:
        keys = "utilization_percent", "fan_percent"
        return replace(device, estimated=tuple(k for k in keys if getattr(device, k) is not None))
