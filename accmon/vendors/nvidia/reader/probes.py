"""Which NVML call gives which readings of a Device, and how often it is made."""

import ctypes
import math
from ctypes import c_ubyte, c_uint

import pynvml as nvml

from accmon import system
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.vendors.nvidia import xids
from accmon.vendors.nvidia.reader.library import (
    DriverError,
    Function,
    Handle,
    first_supported,
    symbol,
)
from accmon.vendors.nvidia.reader.schedule import Field, FieldValues, Probe, Read

# Seconds between two reads.
TICK, OFTEN, SOMETIMES, RARELY, ONCE = 0.0, 2.0, 5.0, 15.0, math.inf
# No key of Device. A GH200 or GB200 gives its memory to the kernel, as a NUMA node.
IS_NUMA_NODE = "is_numa_node"
# No keys of Device either. Before driver 550 these engines have no figure for each process.
JPEG_PERCENT, OPTICAL_FLOW_PERCENT = "jpeg_percent", "optical_flow_percent"
# Work on these is no part of the utilisation.
ENGINE_KEYS = ("encoder_percent", "decoder_percent", JPEG_PERCENT, OPTICAL_FLOW_PERCENT)

_MEMORY_TEMP = Field(nvml.NVML_FI_DEV_MEMORY_TEMP)
_ENERGY = Field(nvml.NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION)
_POWER_AVERAGE = Field(nvml.NVML_FI_DEV_POWER_AVERAGE)
_POWER_INSTANT = Field(nvml.NVML_FI_DEV_POWER_INSTANT)
_RECOVERY_ACTION = Field(nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)

_INVALID = Missing("invalid")
_IDLE_BIT = 0x1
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
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_FABRIC_NOT_SUPPORTED, _FABRIC_COMPLETED = 0, 3
_UNFINISHED_FABRIC_STATES = {1: "not started", 2: "in progress"}
_POOR_FABRIC_HEALTH = {2: "unhealthy", 3: "limited"}
_INTEGRATED_NAMES = ("GB10", "Spark", "Orin", "Thor", "Tegra", "nvgpu")


def _call(function: Function, *arguments: int, then: Function = int) -> Read:
    """One call with the GPU's handle and these arguments. `then` converts its result."""
    return lambda gpu, _: then(gpu.ask(function, *arguments))


def _clock(function: Function, clock: int) -> Read:
    return _call(function, clock, then=lambda megahertz: megahertz * 1_000_000)


def _ecc_errors(error_type: int) -> Read:
    return _call(nvml.nvmlDeviceGetTotalEccErrors, error_type, nvml.NVML_VOLATILE_ECC)


def _first_of_pair(function: Function, then: Function = int) -> Read:
    return _call(function, then=lambda pair: then(pair[0]))


def _watts(milliwatts: int) -> float:
    return round(milliwatts / 1000, 1)


def _utilization(gpu: Handle, _: FieldValues) -> tuple[int | Missing, ...]:
    rates = gpu.ask(nvml.nvmlDeviceGetUtilizationRates)
    utilization, traffic = rates.gpu, rates.memory
    return utilization if utilization <= 100 else _INVALID, traffic if traffic <= 100 else _INVALID


def memory_of(handle: Handle) -> tuple[int, int, int]:
    """Bytes used, free and in all. Only the second version leaves out what is reserved."""
    memory = first_supported(
        lambda: handle.ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2),
        lambda: handle.ask(nvml.nvmlDeviceGetMemoryInfo),
    )
    return memory.used, memory.free, memory.total


def _memory(gpu: Handle, _: FieldValues) -> tuple[int, int, int, bool]:
    try:
        used, free, total = memory_of(gpu)
        if total:
            return used, free, total, False
    except DriverError as error:
        if not error.is_unsupported or not _is_integrated(gpu):
            raise
    used, total = system.host_memory()
    return used, total - used, total, True


def _is_integrated(gpu: Handle) -> bool:
    """Whether a GPU that reports no memory has none of its own, rather than just not telling."""
    name = gpu.text("nvmlDeviceGetName") or ""
    return any(mark in name for mark in _INTEGRATED_NAMES)


def _temperature(gpu: Handle, _: FieldValues) -> object:
    return first_supported(
        lambda: gpu.ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        lambda: gpu.ask(nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU),
    )


def _power(gpu: Handle, fields: FieldValues) -> float:
    """The call gives the average where a card has one, and else the instant figure."""
    milliwatts = fields.first_supported(_POWER_AVERAGE, _POWER_INSTANT)
    return _watts(gpu.ask(nvml.nvmlDeviceGetPowerUsage) if milliwatts is None else milliwatts)


def _energy(gpu: Handle, fields: FieldValues) -> int:
    if (millijoules := fields.first_supported(_ENERGY)) is None:
        millijoules = int(gpu.ask(nvml.nvmlDeviceGetTotalEnergyConsumption))
    return millijoules // 1000


def _power_limit(gpu: Handle, _: FieldValues) -> float:
    return _watts(
        first_supported(
            lambda: gpu.ask(nvml.nvmlDeviceGetEnforcedPowerLimit),
            lambda: gpu.ask(nvml.nvmlDeviceGetPowerManagementLimit),
        )
    )


def _throttle_reasons(gpu: Handle, _: FieldValues) -> tuple[str, ...]:
    mask = first_supported(
        lambda: gpu.ask(nvml.nvmlDeviceGetCurrentClocksEventReasons),
        lambda: gpu.ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons),
    )
    bits = (1 << shift for shift in range(mask.bit_length()) if mask >> shift & 1)
    return tuple(_THROTTLE_BITS.get(bit, f"reason {bit:#x}") for bit in bits if bit != _IDLE_BIT)


def _performance_state(state: int) -> str | Missing:
    return UNSUPPORTED if state == nvml.NVML_PSTATE_UNKNOWN else f"P{state}"


def _memory_repair(gpu: Handle, _: FieldValues) -> str:
    *_counts, pending, failed = first_supported(
        lambda: gpu.ask(nvml.nvmlDeviceGetRemappedRows),
        # Before Ampere, whole pages are retired instead.
        lambda: (gpu.ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus), False),
    )
    if failed:
        return "failed"
    return "pending" if pending else "none"


# Older releases of pynvml lack the third version, so both are declared as in nvml.h.
class _FabricInfoV1(ctypes.Structure):
    _fields_ = (
        ("clusterUuid", c_ubyte * 16),
        ("status", c_uint),
        ("cliqueId", c_uint),
        ("state", c_ubyte),
    )


class _FabricInfoV3(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        *_FabricInfoV1._fields_,
        ("healthMask", c_uint),
        ("healthSummary", c_ubyte),
    )


def _fabric_with_health(gpu: Handle) -> tuple[int, int, int]:
    info = _FabricInfoV3(version=ctypes.sizeof(_FabricInfoV3) | 3 << 24)
    gpu.ask(symbol("nvmlDeviceGetGpuFabricInfoV"), ctypes.byref(info))
    return info.state, info.status, info.healthSummary


def _fabric_without_health(gpu: Handle) -> tuple[int, int, int]:
    info = _FabricInfoV1()
    gpu.ask(symbol("nvmlDeviceGetGpuFabricInfo"), ctypes.byref(info))
    return info.state, info.status, _FABRIC_NOT_SUPPORTED


def _fabric_state(gpu: Handle, _: FieldValues) -> str | Missing:
    """Its part in a switched NVLink fabric. Until that is complete, CUDA does not start."""
    state, status, health = first_supported(
        lambda: _fabric_with_health(gpu), lambda: _fabric_without_health(gpu)
    )
    if state == _FABRIC_NOT_SUPPORTED:
        return UNSUPPORTED
    if state != _FABRIC_COMPLETED:
        return _UNFINISHED_FABRIC_STATES.get(state, f"state {state}")
    return "failed" if status else _POOR_FABRIC_HEALTH.get(health, "completed")


PROBES = (
    Probe(TICK, "utilization_percent memory_bandwidth_percent", _utilization),
    Probe(TICK, "memory_used_bytes memory_free_bytes memory_total_bytes memory_shared", _memory),
    Probe(TICK, "power_watts", _power, (_POWER_AVERAGE, _POWER_INSTANT)),
    Probe(TICK, "energy_joules", _energy, (_ENERGY,)),
    Probe(OFTEN, "temperature_celsius", _temperature, follows_utilization=True),
    Probe(OFTEN, "throttle_reasons", _throttle_reasons, follows_utilization=True),
    Probe(
        SOMETIMES,
        "sm_clock_hertz",
        _clock(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        follows_utilization=True,
    ),
    Probe(SOMETIMES, "encoder_percent", _first_of_pair(nvml.nvmlDeviceGetEncoderUtilization)),
    Probe(SOMETIMES, "decoder_percent", _first_of_pair(nvml.nvmlDeviceGetDecoderUtilization)),
    # These two matter only while a process seems idle, and OpenGpu then asks for them.
    Probe(ONCE, JPEG_PERCENT, _first_of_pair(nvml.nvmlDeviceGetJpgUtilization)),
    Probe(ONCE, OPTICAL_FLOW_PERCENT, _first_of_pair(nvml.nvmlDeviceGetOfaUtilization)),
    Probe(SOMETIMES, "fan_percent", _call(nvml.nvmlDeviceGetFanSpeed), follows_utilization=True),
    Probe(
        SOMETIMES,
        "memory_temperature_celsius",
        # Cards without the sensor may answer 0.
        lambda _, fields: fields[_MEMORY_TEMP] or UNSUPPORTED,
        (_MEMORY_TEMP,),
    ),
    Probe(
        RARELY,
        "performance_state",
        _call(nvml.nvmlDeviceGetPerformanceState, then=_performance_state),
        follows_utilization=True,
    ),
    Probe(
        RARELY,
        "memory_clock_hertz",
        _clock(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
        follows_utilization=True,
    ),
    Probe(
        RARELY,
        "pcie_generation",
        _call(nvml.nvmlDeviceGetCurrPcieLinkGeneration),
        follows_utilization=True,
    ),
    Probe(
        RARELY, "pcie_width", _call(nvml.nvmlDeviceGetCurrPcieLinkWidth), follows_utilization=True
    ),
    Probe(RARELY, "power_limit_watts", _power_limit),
    Probe(RARELY, "persistence_enabled", _call(nvml.nvmlDeviceGetPersistenceMode, then=bool)),
    Probe(RARELY, "display_active", _call(nvml.nvmlDeviceGetDisplayActive, then=bool)),
    Probe(
        RARELY,
        "compute_mode",
        _call(nvml.nvmlDeviceGetComputeMode, then=lambda n: _COMPUTE_MODES.get(n, f"code {n}")),
    ),
    Probe(RARELY, "mig_enabled", _first_of_pair(nvml.nvmlDeviceGetMigMode, bool)),
    Probe(RARELY, "ecc_uncorrected_errors", _ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)),
    Probe(RARELY, "ecc_corrected_errors", _ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)),
    Probe(RARELY, "memory_repair", _memory_repair),
    Probe(
        RARELY,
        "recovery_action",
        lambda _, fields: xids.recovery_action(fields[_RECOVERY_ACTION]),
        (_RECOVERY_ACTION,),
    ),
    Probe(RARELY, "fabric_state", _fabric_state),
    Probe(ONCE, "ecc_enabled", _first_of_pair(nvml.nvmlDeviceGetEccMode, bool)),
    Probe(ONCE, "sm_clock_max_hertz", _clock(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)),
    Probe(ONCE, IS_NUMA_NODE, _call(nvml.nvmlDeviceGetNumaNodeId, then=lambda node: node >= 0)),
    Probe(ONCE, "pcie_generation_max", _call(nvml.nvmlDeviceGetMaxPcieLinkGeneration)),
    Probe(ONCE, "pcie_width_max", _call(nvml.nvmlDeviceGetMaxPcieLinkWidth)),
    Probe(
        ONCE,
        "compute_capability",
        _call(nvml.nvmlDeviceGetCudaComputeCapability, then=lambda pair: f"{pair[0]}.{pair[1]}"),
    ),
)
