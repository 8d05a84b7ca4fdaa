"""Which NVML call gives which readings of a Device, and how often it is made."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import pynvml as nvml

from accmon import system
from accmon.vendors.nvidia.library import (
    NOT_SUPPORTED,
    UNSUPPORTED,
    Handle,
    field_values,
    first_supported,
)

# Seconds between two reads. OFTEN is also read at once when a GPU wakes, rests or is throttled.
TICK, OFTEN, RARELY, ONCE = 0.0, 5.0, 15.0, math.inf

_THROTTLE_BITS = {
    0x2: "application clock setting",
    0x4: "power limit",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal limit",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
    0x100: "display clock setting",
    0x200: "board limit",
    0x400: "reliability limit",
}
_IDLE_BIT = 0x1
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_RECOVERY_ACTIONS = {
    0: "none",
    1: "reset the GPU",
    2: "reboot the host",
    3: "drain peer-to-peer traffic",
    4: "drain and reset the GPU",
}
_MEMORY_TEMPERATURE_FIELD, _RECOVERY_ACTION_FIELD = 82, 230
_UNKNOWN_PERFORMANCE_STATE = 32


class Probe(NamedTuple):
    period: float
    # With several names, `read` returns a tuple of as many values. None means unsupported.
    fields: tuple[str, ...]
    read: Callable[[Handle], Any]


def probe(period: float, fields: str, read: Callable[[Handle], Any]) -> Probe:
    return Probe(period, tuple(fields.split()), read)


def _utilization(handle: Handle) -> tuple[int | None, ...]:
    rates = nvml.nvmlDeviceGetUtilizationRates(handle)
    return tuple(value if value <= 100 else None for value in (rates.gpu, rates.memory))


# Only the second version leaves out reserved memory, as nvidia-smi does.
memory_info = first_supported(
    lambda handle: nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2),
    nvml.nvmlDeviceGetMemoryInfo,
)


def _memory(handle: Handle) -> tuple[int, int, bool]:
    try:
        memory = memory_info(handle)
        if memory.total:
            return memory.used, memory.total, False
    except nvml.NVMLError as error:
        if error.value != NOT_SUPPORTED or not _is_integrated(handle):
            raise
    return *system.host_memory(), True


def _is_integrated(handle: Handle) -> bool:
    """Whether a GPU that reports no memory has none of its own, rather than just not telling."""
    try:
        name = nvml.nvmlDeviceGetName(handle)
    except UnicodeDecodeError:
        return False
    return any(mark in name for mark in ("GB10", "Spark", "Orin", "Thor", "Tegra", "nvgpu"))


_temperature = first_supported(
    lambda handle: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
    lambda handle: nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU),
)
_throttle_mask = first_supported(
    nvml.nvmlDeviceGetCurrentClocksEventReasons, nvml.nvmlDeviceGetCurrentClocksThrottleReasons
)


@lru_cache(maxsize=64)
def _throttle_reasons(mask: int) -> tuple[str, ...]:
    bits = (1 << shift for shift in range(64) if mask >> shift & 1)
    return tuple(_THROTTLE_BITS.get(bit, f"reason {bit:#x}") for bit in bits if bit != _IDLE_BIT)


def _performance_state(handle: Handle) -> str | None:
    state = nvml.nvmlDeviceGetPerformanceState(handle)
    return None if state == _UNKNOWN_PERFORMANCE_STATE else f"P{state}"


def _clock(read: Callable[[Handle, int], int], clock: int) -> Callable[[Handle], int]:
    return lambda handle: read(handle, clock) * 1_000_000


def _watts(read: Callable[[Handle], int]) -> Callable[[Handle], float]:
    return lambda handle: round(read(handle) / 1000, 1)


def _named(names: dict[int, str], read: Callable[[Handle], int]) -> Callable[[Handle], str]:
    return lambda handle: names.get(code := read(handle), f"code {code}")


def _uncorrected_errors(handle: Handle) -> Any:
    return nvml.nvmlDeviceGetTotalEccErrors(
        handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    )


def _memory_repair(handle: Handle) -> str:
    try:
        *_, pending, failed = nvml.nvmlDeviceGetRemappedRows(handle)
    except nvml.NVMLError as error:
        if error.value not in UNSUPPORTED:
            raise
        # Before Ampere, whole pages are retired instead.
        pending, failed = nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle), False
    return "failed" if failed else "pending" if pending else "none"


_power_limit = first_supported(
    nvml.nvmlDeviceGetEnforcedPowerLimit, nvml.nvmlDeviceGetPowerManagementLimit
)

PROBES = (
    probe(TICK, "utilization_percent memory_bandwidth_percent", _utilization),
    probe(TICK, "memory_used_bytes memory_total_bytes memory_shared", _memory),
    probe(TICK, "temperature_celsius", _temperature),
    probe(TICK, "power_watts", _watts(nvml.nvmlDeviceGetPowerUsage)),
    probe(TICK, "energy_joules", lambda h: nvml.nvmlDeviceGetTotalEnergyConsumption(h) // 1000),
    probe(TICK, "throttle_reasons", lambda h: _throttle_reasons(_throttle_mask(h))),
    probe(OFTEN, "performance_state", _performance_state),
    probe(OFTEN, "sm_clock_hertz", _clock(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)),
    probe(OFTEN, "pcie_generation", nvml.nvmlDeviceGetCurrPcieLinkGeneration),
    probe(OFTEN, "memory_clock_hertz", _clock(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM)),
    probe(OFTEN, "encoder_percent", lambda h: nvml.nvmlDeviceGetEncoderUtilization(h)[0]),
    probe(OFTEN, "decoder_percent", lambda h: nvml.nvmlDeviceGetDecoderUtilization(h)[0]),
    probe(OFTEN, "fan_percent", nvml.nvmlDeviceGetFanSpeed),
    probe(OFTEN, "pcie_width", nvml.nvmlDeviceGetCurrPcieLinkWidth),
    probe(
        OFTEN,
        "memory_temperature_celsius",
        # Cards without the sensor may answer 0.
        lambda h: field_values(h, _MEMORY_TEMPERATURE_FIELD)[0] or None,
    ),
    probe(RARELY, "power_limit_watts", _watts(_power_limit)),
    probe(RARELY, "persistence_enabled", lambda h: bool(nvml.nvmlDeviceGetPersistenceMode(h))),
    probe(RARELY, "display_active", lambda h: bool(nvml.nvmlDeviceGetDisplayActive(h))),
    probe(RARELY, "compute_mode", _named(_COMPUTE_MODES, nvml.nvmlDeviceGetComputeMode)),
    probe(RARELY, "mig_enabled", lambda h: bool(nvml.nvmlDeviceGetMigMode(h)[0])),
    probe(RARELY, "ecc_uncorrected_errors", _uncorrected_errors),
    probe(RARELY, "memory_repair", _memory_repair),
    probe(
        RARELY,
        "recovery_action",
        _named(_RECOVERY_ACTIONS, lambda h: field_values(h, _RECOVERY_ACTION_FIELD)[0]),
    ),
    probe(ONCE, "ecc_enabled", lambda h: bool(nvml.nvmlDeviceGetEccMode(h)[0])),
    probe(ONCE, "sm_clock_max_hertz", _clock(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)),
    probe(ONCE, "pcie_generation_max", nvml.nvmlDeviceGetMaxPcieLinkGeneration),
    probe(ONCE, "pcie_width_max", nvml.nvmlDeviceGetMaxPcieLinkWidth),
    probe(
        ONCE,
        "compute_capability",
        lambda h: "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(h)),
    ),
)
