"""One card of either vendor: its name, its sleep, its link, and the readings that both have."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

from msgspec import Struct

from accmon.model.device import DeviceState
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.system.files import list_directory, read_system
from accmon.vendors.drm import DrmCard
from accmon.vendors.drm.files import ERROR, INVALID, OFTEN, RARELY, Files, scaled

# By tenths of a GT/s.
PCIE_GENERATIONS = {25: 1, 50: 2, 80: 3, 160: 4, 320: 5, 640: 6}
PCIE_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
PCIE_KEYS = ("pcie_generation", "pcie_width", "pcie_generation_max", "pcie_width_max")

_ASLEEP, _RESTING = Missing("asleep"), Missing("resting")
_REST_MARGIN_SECONDS = 1.5
_LONGEST_DELAY_SECONDS = 60.0
# A card that has never slept may be unable to, so it gets the chance only now and then.
_FIRST_CHANCE_SECONDS, _LATER_CHANCE_SECONDS = 30.0, 300.0
_COLDEST_MILLIDEGREES = -273_000
_VITAL_READINGS = ("utilization_percent", "temperature_celsius", "power_watts")
_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_PCI_LISTS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")
_MOST_LIST_BYTES = 8 << 20


class CardSample(Struct, frozen=True):
    state: DeviceState
    # By key of Device, a value or Missing.
    readings: dict[str, object]
    # The reason for each reading that is not among them.
    reason: str = "unsupported"


class DrmGpu(ABC):
    # Whether reading a client's fdinfo wakes the card.
    fdinfo_wakes = False
    # Whether fdinfo has no line for an engine until the client has used it.
    omits_unused_engines = False

    def __init__(self, card: DrmCard, integrated: bool) -> None:
        self.card, self.integrated = card, integrated
        self.id = f"PCI-{card.pci_id.replace(':', '-')}-{card.address}"
        self.name = f"GPU {card.pci_id}"
        self.files = Files(f"{card.driver}/{card.address}", self._sample)
        self.numa_node: int | Missing = UNSUPPORTED
        # The folder of the card's end of its link to the slot.
        self.outer_port = card.path
        self.why_clients_are_unread: Missing | None = None
        self.is_resting = False
        self._is_identified = False
        self._was_awake = False
        self._labelled: dict[str, str] = {}
        self._connectors: list[str] = []
        self._list_connectors_at = 0.0
        self._rest_seconds: float | None = None
        self._has_slept = False
        self._rest_until = 0.0
        self._chance_at = time.monotonic() + _FIRST_CHANCE_SECONDS

    @abstractmethod
    def identify(self, is_awake: bool) -> None:
        """Set `name`, and `id` and `outer_port` where there are better ones."""

    @abstractmethod
    def read_sensors(self) -> dict[str, object]:
        """These wake a sleeping card, and keep an idle one awake."""

    def read_memory(self) -> dict[str, object]:
        """What the kernel holds itself, and gives without touching the card."""
        return {}

    def forget_counters(self) -> None:
        """The card has slept, so no rate may span the time since the last reading."""

    def memory_of(self, regions: dict[str, int]) -> int | Missing:
        """Of a client's memory by region, what counts as the card's."""
        sizes = [
            size
            for region, size in regions.items()
            if self.integrated or region.startswith(("vram", "local"))
        ]
        return sum(sizes) if sizes else UNSUPPORTED

    def _is_asleep(self) -> bool:
        status = self.files.text(f"{self.card.path}/power/runtime_status")
        return status in ("suspended", "suspending")

    def _sample(self) -> CardSample:
        is_asleep = self._is_asleep()
        if not self._is_identified or not (is_asleep or self._was_awake):
            self.identify(not is_asleep)
            self.numa_node = self.files.number(f"{self.card.path}/numa_node", least=-1)
            self._is_identified, self._was_awake = True, not is_asleep
        if is_asleep:
            return self._asleep()
        self.is_resting = time.monotonic() < self._rest_until
        self.why_clients_are_unread = _RESTING if self.is_resting and self.fdinfo_wakes else None
        readings = self.read_memory() | self._place()
        if self.is_resting:
            return CardSample("ok", readings, _RESTING.reason)
        readings |= self.read_sensors()
        errors = sum(readings.get(key) == ERROR for key in _VITAL_READINGS)
        # Later kernels refuse these readings once the card has begun to suspend.
        if errors and self._is_asleep():
            return self._asleep()
        self._note_whether_it_may_sleep(readings)
        return CardSample("failing" if errors == len(_VITAL_READINGS) else "ok", readings)

    def _asleep(self) -> CardSample:
        self.why_clients_are_unread, self.is_resting, self._rest_until = _ASLEEP, False, 0.0
        self._rest_seconds, self._has_slept = None, True
        self.forget_counters()
        return CardSample("asleep", {}, _ASLEEP.reason)

    def _place(self) -> dict[str, object]:
        has_node = isinstance(self.numa_node, Missing) or self.numa_node >= 0
        numa = self.numa_node if has_node else UNSUPPORTED
        cpus = self.files.text(f"{self.card.path}/local_cpulist", RARELY)
        return {
            "cpu_affinity": cpus or UNSUPPORTED,
            "numa_affinity": numa if isinstance(numa, Missing) else str(numa),
            "memory_shared": self.integrated,
            "display_active": self._drives_display(),
        }

    def _drives_display(self) -> bool | Missing:
        if time.monotonic() >= self._list_connectors_at:
            # A dock adds connectors.
            self._list_connectors_at = time.monotonic() + RARELY
            names = list_directory(self.card.primary)
            self._connectors = [f"{self.card.primary}/{n}" for n in names if n.startswith("card")]
        states = {each: self.files.text(f"{each}/enabled", OFTEN) for each in self._connectors}
        # A screen that is switched off no longer keeps the card awake.
        if any(
            state == "enabled" and self.files.text(f"{each}/dpms", OFTEN) != "Off"
            for each, state in states.items()
        ):
            return True
        problems = [each for each in states.values() if isinstance(each, Missing)]
        return problems[0] if problems else False if states else UNSUPPORTED

    def _note_whether_it_may_sleep(self, readings: dict[str, object]) -> None:
        power, self._rest_seconds = f"{self.card.path}/power", None
        if readings.get("utilization_percent") != 0 or readings["display_active"] is True:
            self._chance_at = max(self._chance_at, time.monotonic() + _FIRST_CHANCE_SECONDS)
        elif self.files.text(f"{power}/control", RARELY) == "auto":
            delay = self.files.number(f"{power}/autosuspend_delay_ms", RARELY)
            slept = self.files.number(f"{power}/runtime_suspended_time", RARELY)
            self._has_slept = self._has_slept or (isinstance(slept, int) and slept > 0)
            if isinstance(delay, int) and delay <= 1000 * _LONGEST_DELAY_SECONDS:
                self._rest_seconds = delay / 1000 + _REST_MARGIN_SECONDS

    def rest_if_idle(self) -> None:
        """Each reading restarts the card's idle timer, so leave it alone until that can run out."""
        now = time.monotonic()
        if self._rest_seconds and (self._has_slept or now >= self._chance_at):
            self._rest_until, self._chance_at = (
                now + self._rest_seconds,
                now + _LATER_CHANCE_SECONDS,
            )
        self._rest_seconds = None

    def end_rest(self) -> None:
        self._rest_until, self._rest_seconds = 0.0, None

    def sensor(self, name: str, keep: float = OFTEN, least: int = 0) -> int | Missing:
        """A file of hwmon, such as power1_cap."""
        hwmon = self.card.hwmon
        return self.files.number(f"{hwmon}/{name}", keep, least) if hwmon else UNSUPPORTED

    def find_labels(self) -> None:
        """Sensors' numbers differ from chip to chip."""
        for name in list_directory(self.card.hwmon) if self.card.hwmon else ():
            sensor, _, suffix = name.partition("_")
            if suffix == "label":
                label = self.files.text(f"{self.card.hwmon}/{name}")
                self._labelled[f"{sensor.rstrip('0123456789')} {label}"] = sensor

    def labelled(self, *labels: str) -> str | None:
        """Of the sensors such as "temp edge", the first that there is, as "temp1"."""
        return next(filter(None, map(self._labelled.get, labels)), None)

    def celsius(self, sensor: str | None, suffix: str = "input") -> float | Missing:
        if sensor is None:
            return UNSUPPORTED
        return scaled(self.sensor(f"{sensor}_{suffix}", least=_COLDEST_MILLIDEGREES), 1000)

    def watts_limit(self, name: str) -> float | Missing:
        """0 stands for no limit."""
        return scaled(self.sensor(name, RARELY) or UNSUPPORTED, 1e6)

    def link(self) -> dict[str, object]:
        """The link to the slot. Its best is what both ends can do. Reading it wakes the card."""
        port = self.outer_port
        now = self._link_at(f"{port}/current", OFTEN)
        best: Iterable[int | Missing] = (UNSUPPORTED, UNSUPPORTED)
        if slot := bridge_above(port):
            best = map(_lesser, *(self._link_at(f"{each}/max", RARELY) for each in (port, slot)))
        return dict(zip(PCIE_KEYS, (*now, *best), strict=True))

    def _link_at(self, start: str, keep: float) -> tuple[int | Missing, int | Missing]:
        """The generation and the lanes."""
        generation = _generation_of(self.files.text(f"{start}_link_speed", keep))
        lanes = self.files.number(f"{start}_link_width", keep)
        is_valid = isinstance(lanes, Missing) or lanes in PCIE_WIDTHS
        return generation, lanes if is_valid else UNSUPPORTED

    def path_to(self, other: "DrmGpu") -> str:
        """In the terms of nvidia-smi topo."""
        ports = self.outer_port, other.outer_port
        common = os.path.commonpath(ports)
        if _ADDRESS.fullmatch(os.path.basename(common)):
            # A switch is an upstream port, and a downstream port for each card.
            hops = (os.path.relpath(each, common).count("/") for each in ports)
            return "PIX" if max(hops) <= 1 else "PXB"
        if re.fullmatch("pci[0-9a-f]+:[0-9a-f]+", os.path.basename(common)):
            return "PHB"
        if isinstance(self.numa_node, Missing) or isinstance(other.numa_node, Missing):
            return "?"
        return "NODE" if self.numa_node == other.numa_node else "SYS"


def bridge_above(function: str) -> str | None:
    """The bridge above a PCI function, both as folders. A virtual machine may show none."""
    above = os.path.dirname(function)
    return above if _ADDRESS.fullmatch(os.path.basename(above)) else None


@cache
def name_from_pci_ids(brand: str, pci_id: str) -> str:
    """Such as "AMD Radeon RX 7900 XT/7900 XTX". Slim containers have no list, and get the id."""
    vendor, _, device = map(re.escape, pci_id.partition(":"))
    # A device's number means something only inside its vendor's block.
    pattern = rf"\n{vendor} .*\n(?:[\t#].*\n)*?\t{device} +(.+)"
    for path in _PCI_LISTS:
        if match := re.search(pattern, read_system(path, _MOST_LIST_BYTES) or ""):
            # As in "Navi 31 [Radeon RX 7900 XT/7900 XTX]", the product follows the chip.
            product = re.search(r"\[(.+)\]", match[1])
            return f"{brand} {(product[1] if product else match[1]).removeprefix(brand + ' ')}"
    return f"{brand} GPU {pci_id}"


def _generation_of(speed: str | Missing) -> int | Missing:
    if isinstance(speed, Missing):
        return speed
    if speed.startswith("Unknown"):
        return UNSUPPORTED
    rate = re.match(r"([0-9]{1,2}(?:\.[0-9])?) GT/s", speed)
    return PCIE_GENERATIONS.get(round(10 * float(rate[1])), INVALID) if rate else INVALID


def _lesser(one: int | Missing, other: int | Missing) -> int | Missing:
    if isinstance(one, Missing):
        return one
    return other if isinstance(other, Missing) else min(one, other)
