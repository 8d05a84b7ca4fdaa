"""Which of nvidia-smi's fields gives which reading of a device, and how closely."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tests.hardware.nvidia import smi

MIB = 1 << 20
_MEGAHERTZ = 10**6
_GPU_IDLE_BIT = 0x1


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Field:
    key: str
    name: str
    # nvidia-smi's text, and accmon's value, each to what is compared.
    theirs: Callable[[str], Any] = _unchanged
    ours: Callable[[Any], Any] = _unchanged
    # For a number: how far it may lie outside nvidia-smi's readings before and after.
    slack: float | None = None
    # Whether it follows the load, so that a neighbour's work can explain a difference.
    moves: bool = False


def _number(key: str, name: str, slack: float = 0, unit: int = 1, moves: bool = False) -> Field:
    return Field(key, name, float, lambda value: value / unit, slack, moves)


def _switch(key: str, name: str) -> Field:
    return Field(key, name, lambda text: text == "Enabled")


def _count_reasons(mask: str) -> int:
    return (int(mask, 16) & ~_GPU_IDLE_BIT).bit_count()


def _is_action(text: str) -> bool:
    return text.lower() != "none"


# The wording of throttle reasons and recovery actions is not public, so it is not compared.
FIELDS = (
    Field("name", "name"),
    Field("bus_id", "pci.bus_id"),
    _number("index", "index"),
    _number("utilization_percent", "utilization.gpu", 10, moves=True),
    _number("memory_bandwidth_percent", "utilization.memory", 10, moves=True),
    _number("encoder_percent", "utilization.encoder", 5, moves=True),
    _number("decoder_percent", "utilization.decoder", 5, moves=True),
    _number("memory_total_bytes", "memory.total", 1, MIB),
    _number("memory_used_bytes", "memory.used", 16, MIB, moves=True),
    _number("memory_free_bytes", "memory.free", 16, MIB, moves=True),
    _number("temperature_celsius", "temperature.gpu", 2, moves=True),
    _number("memory_temperature_celsius", "temperature.memory", 2, moves=True),
    _number("fan_percent", "fan.speed", 3, moves=True),
    _number("power_watts", "power.draw", 10, moves=True),
    _number("power_limit_watts", "enforced.power.limit", 1),
    Field("performance_state", "pstate", moves=True),
    Field("throttle_reasons", "clocks_throttle_reasons.active", _count_reasons, len, moves=True),
    _number("sm_clock_hertz", "clocks.sm", 60, _MEGAHERTZ, moves=True),
    _number("sm_clock_max_hertz", "clocks.max.sm", 0, _MEGAHERTZ),
    _number("memory_clock_hertz", "clocks.mem", 1, _MEGAHERTZ, moves=True),
    _number("pcie_generation", "pcie.link.gen.current", moves=True),
    _number("pcie_generation_max", "pcie.link.gen.max"),
    _number("pcie_width", "pcie.link.width.current", moves=True),
    _number("pcie_width_max", "pcie.link.width.max"),
    _switch("persistence_enabled", "persistence_mode"),
    _switch("display_active", "display_active"),
    _switch("mig_enabled", "mig.mode.current"),
    _switch("ecc_enabled", "ecc.mode.current"),
    Field("compute_mode", "compute_mode", lambda text: text.lower().replace("_", " ")),
    Field("compute_capability", "compute_cap"),
    _number("ecc_uncorrected_errors", "ecc.errors.uncorrected.volatile.total"),
    Field("recovery_action", "gpu_recovery_action", _is_action, _is_action),
    Field("memory_repair", "memory repair"),
)
_REPAIR_FIELDS = ("remapped_rows.failure", "remapped_rows.pending", "retired_pages.pending")

# Keys that other checks judge, and those that are no reading.
JUDGED_ELSEWHERE = {
    *("id", "kind", "vendor", "state", "detail", "missing"),
    *("utilization_mean_percent", "utilization_peak_percent"),
    *("sm_activity_percent", "tensor_activity_percent", "sm_occupancy_percent"),
    *("dram_activity_percent", "fp32_activity_percent", "fp64_activity_percent"),
    *("memory_unaccounted_bytes", "memory_shared", "hidden_processes", "energy_joules"),
    *("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second"),
    *("nvlink_rx_bytes_per_second", "nvlink_tx_bytes_per_second"),
    *("cpu_affinity", "numa_affinity", "links"),
}


def query() -> dict[str, smi.Row]:
    """nvidia-smi's row for each GPU, by UUID."""
    names = [each.name for each in FIELDS if each.name != "memory repair"]
    rows = smi.gpus([*names, *_REPAIR_FIELDS, "driver_version"])
    for row in rows.values():
        if repair := _memory_repair(row):
            row["memory repair"] = repair
    return rows


def _memory_repair(row: smi.Row) -> str | None:
    answers = {name: row[name] for name in _REPAIR_FIELDS if smi.is_answer(row.get(name, "N/A"))}
    raised = [name for name, text in answers.items() if text in ("Yes", "1")]
    if "remapped_rows.failure" in raised:
        return "failed"
    if raised:
        return "pending"
    return "none" if answers else None


def agrees(field: Field, value: Any, texts: list[str]) -> bool | None:
    """Whether accmon's value fits what nvidia-smi said before and after. None if it cannot say."""
    answers = [field.theirs(text) for text in texts if smi.is_answer(text)]
    if not answers:
        return value is None if texts and all(map(smi.is_not_supported, texts)) else None
    if value is None:
        return False
    if field.slack is None:
        return field.ours(value) in answers
    return bool(min(answers) - field.slack <= field.ours(value) <= max(answers) + field.slack)
