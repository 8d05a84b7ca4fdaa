"""One AMD GPU's readings."""

import re
from functools import cache

from accmon import system
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.system.files import read_system
from accmon.vendors.amd import MI300A, is_integrated, metrics
from accmon.vendors.amd.metrics import Metrics, Throttling
from accmon.vendors.drm import DrmCard
from accmon.vendors.drm.files import INVALID, OFTEN, RARELY, TICK, first_supported, scaled, total_of
from accmon.vendors.drm.gpu import (
    PCIE_GENERATIONS,
    PCIE_KEYS,
    PCIE_WIDTHS,
    DrmGpu,
    bridge_above,
    name_from_pci_ids,
)

_VENDOR_ID = "0x1002"
_HOT_MARGIN_CELSIUS, _USUAL_LIMIT_CELSIUS = 10, 100
_JOULES_A_COUNT = 2**-16
_MEMORY_ECC_BIT = 1
_REPAIRS = {"F": "failed", "P": "pending"}


class AmdGpu(DrmGpu):
    omits_unused_engines = True

    def __init__(self, card: DrmCard) -> None:
        super().__init__(card, is_integrated(card))
        self.metrics: Metrics | Missing = UNSUPPORTED
        self.partition_mode = "partition"
        self._throttling = Throttling()

    def _text(self, name: str, keep: float = TICK) -> str | Missing:
        return self.files.text(f"{self.card.path}/{name}", keep)

    def _number(self, name: str, keep: float = TICK) -> int | Missing:
        return self.files.number(f"{self.card.path}/{name}", keep)

    def _metric(self, name: str, factor: float = 1) -> float | Missing:
        """Stands in for a file that the chip lacks."""
        value = self.metrics.value(name) if isinstance(self.metrics, Metrics) else UNSUPPORTED
        return value if isinstance(value, Missing) else value * factor

    def identify(self, is_awake: bool) -> None:
        unique = self._text("unique_id")
        if isinstance(unique, str) and re.fullmatch("[0-9a-f]{1,16}", unique) and int(unique, 16):
            self.id = f"GPU-{unique:0>16}"
        while (above := bridge_above(self.outer_port)) and (
            self.files.text(f"{above}/vendor") == _VENDOR_ID
        ):
            self.outer_port = above
        product = self._text("product_name") if is_awake else UNSUPPORTED
        if not product or isinstance(product, Missing):
            product = _from_amdgpu_ids(self.card.pci_id, self._text("revision"))
        self.name = product or name_from_pci_ids("AMD", self.card.pci_id)
        if is_awake:
            self.find_labels()

    def forget_counters(self) -> None:
        self._throttling = Throttling()

    def read_memory(self) -> dict[str, object]:
        """An APU's VRAM is a small part of the RAM, and most of its work goes to GTT."""
        pools = ("vram", "gtt") if self.integrated else ("vram",)
        used = [self._number(f"mem_info_{pool}_used") for pool in pools]
        sizes = [self._number(f"mem_info_{pool}_total", RARELY) for pool in pools]
        in_use, total = total_of(used), total_of(sizes) or INVALID
        if self.card.pci_id == MI300A and isinstance(total, int):
            # Both pools describe the same memory there.
            total = max(size for size in sizes if isinstance(size, int))
        free = in_use if isinstance(in_use, Missing) else total
        if isinstance(in_use, int) and isinstance(total, int):
            free = max(total - in_use, 0)
            if self.integrated and isinstance(sizes[0], int) and isinstance(used[0], int):
                host_used, host_total = system.host_memory()
                free = min(free, max(sizes[0] - used[0], 0) + host_total - host_used)
        return {"memory_used_bytes": in_use, "memory_total_bytes": total, "memory_free_bytes": free}

    def read_sensors(self) -> dict[str, object]:
        data = self.files.data(f"{self.card.path}/gpu_metrics")
        self.metrics = data if isinstance(data, Missing) else metrics.decode(data)
        if isinstance(mode := self._text("current_compute_partition", OFTEN), str) and mode:
            self.partition_mode = mode
        energy = self._metric("energy", _JOULES_A_COUNT)
        return {
            "utilization_percent": self._percent("gpu_busy_percent", "utilization"),
            "memory_bandwidth_percent": self._percent("mem_busy_percent", "memory_percent"),
            "temperature_celsius": first_supported(
                lambda: self.celsius(self.labelled("temp edge", "temp junction")),
                lambda: self._metric("edge"),
                lambda: self._metric("junction"),
            ),
            "memory_temperature_celsius": first_supported(
                lambda: self.celsius(self.labelled("temp mem")),
                lambda: self._metric("memory_celsius") or UNSUPPORTED,
            ),
            "power_watts": first_supported(
                lambda: scaled(self.sensor("power1_average", TICK), 1e6),
                lambda: scaled(self.sensor("power1_input", TICK), 1e6),
                # An MI250's second die has no reading, and gives 0 here.
                lambda: self._metric("watts") or UNSUPPORTED,
            ),
            "power_limit_watts": self.watts_limit("power1_cap"),
            "energy_joules": energy if isinstance(energy, Missing) else round(energy, 1),
            "fan_percent": self._fan(),
            "sm_clock_hertz": self._clock("freq sclk", "clock"),
            "sm_clock_max_hertz": self._top_clock(),
            "memory_clock_hertz": self._clock("freq mclk", "memory_clock"),
            "throttle_reasons": self._throttle_reasons(),
            **({} if self.integrated else self._link(has_metrics=data != UNSUPPORTED)),
            **self._health(),
        }

    def _percent(self, file: str, metric: str) -> float | Missing:
        utilization = first_supported(lambda: self._number(file), lambda: self._metric(metric))
        return utilization if isinstance(utilization, Missing) or utilization <= 100 else INVALID

    def _clock(self, label: str, metric: str) -> float | Missing:
        sensor = self.labelled(label)
        return self.sensor(f"{sensor}_input") if sensor else self._metric(metric, 10**6)

    def _top_clock(self) -> int | Missing:
        levels = self._text("pp_dpm_sclk", RARELY)
        if isinstance(levels, Missing):
            return levels
        megahertz = map(int, re.findall(r"(?i): *([0-9]{1,5})mhz", levels))
        return max(megahertz, default=0) * 10**6 or INVALID

    def _fan(self) -> int | Missing:
        # A laptop's card asks for some speed of a fan that stands still.
        if self.sensor("fan1_input") == 0:
            return 0
        level, most = self.sensor("pwm1"), self.sensor("pwm1_max", RARELY)
        if isinstance(level, Missing):
            return level
        return round(100 * level / (most if isinstance(most, int) and most else 255))

    def _throttle_reasons(self) -> tuple[str, ...] | Missing:
        if isinstance(self.metrics, Missing):
            return self.metrics
        is_hot = True
        if not self.integrated and self.metrics.value("throttle_bits") not in (0, UNSUPPORTED):
            junction = self._metric("junction")
            limit = self.celsius(self.labelled("temp junction"), "crit")
            limit = _USUAL_LIMIT_CELSIUS if isinstance(limit, Missing) else limit
            is_hot = not isinstance(junction, Missing) and junction >= limit - _HOT_MARGIN_CELSIUS
        return self._throttling.reasons(self.metrics, is_hot)

    def _link(self, has_metrics: bool) -> dict[str, object]:
        """gpu_metrics has the link to the slot even where the bridges are not shown."""
        link: dict[str, object] = dict.fromkeys(PCIE_KEYS, UNSUPPORTED)
        # The chips that have gpu_metrics sit behind a switch of their own, which hides that link.
        if bridge_above(self.outer_port) or not has_metrics:
            link = self.link()
        speed, lanes = self._metric("speed"), self._metric("lanes")
        if isinstance(speed, int) and speed in PCIE_GENERATIONS and lanes in PCIE_WIDTHS:
            link |= {"pcie_generation": PCIE_GENERATIONS[speed], "pcie_width": lanes}
        return link

    def _health(self) -> dict[str, object]:
        """Each of these asks the hardware, hence RARELY."""
        features, counts, pages = (
            self._text(f"ras/{name}", RARELY)
            for name in ("features", "umc_err_count", "gpu_vram_bad_pages")
        )
        mask = _found(r"mask: *(?:0x)?([0-9a-fA-F]{1,16})\b", features)
        has_ecc = mask if isinstance(mask, Missing) else bool(int(mask, 16) & _MEMORY_ECC_BIT)
        return {
            "ecc_enabled": has_ecc,
            "ecc_uncorrected_errors": _error_count("ue", counts),
            "ecc_corrected_errors": _error_count("ce", counts),
            "memory_repair": pages if isinstance(pages, Missing) else _repair(pages),
        }


def _found(pattern: str, text: str | Missing) -> str | Missing:
    if isinstance(text, Missing):
        return text
    return match[1] if (match := re.search(pattern, text)) else INVALID


def _error_count(kind: str, counts: str | Missing) -> int | Missing:
    count = _found(rf"(?m)^{kind}: *([0-9]{{1,18}})$", counts)
    return count if isinstance(count, Missing) else int(count)


def _repair(pages: str) -> str:
    """A line a page, which ends in its state."""
    states = {line.strip()[-1:] for line in pages.splitlines()}
    return next((word for letter, word in _REPAIRS.items() if letter in states), "none")


@cache
def _from_amdgpu_ids(pci_id: str, revision: str | Missing) -> str:
    """libdrm's list. Only the revision tells a 7900 XT from a 7900 XTX."""
    if isinstance(revision, Missing):
        return ""
    device, variant = map(re.escape, (pci_id.partition(":")[2], revision.removeprefix("0x")))
    text = read_system("/usr/share/libdrm/amdgpu.ids", 1 << 20) or ""
    match = re.search(rf"(?im)^{device},\s*{variant},[ \t]*(.+)", text)
    return match[1].strip() if match else ""
