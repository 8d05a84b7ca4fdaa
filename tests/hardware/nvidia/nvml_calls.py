"""The NVML calls that a monitor makes. Imported only in a child, as any may hang or crash."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import pynvml as nvml

_MAX_PROCESSES = 4096
_LARGEST_ENTRY_BYTES = 32
# The symbol's suffix, and the size of its entries. _v3 has had two sizes, so it is left out.
_PROCESS_LISTS = {"_v2": 24, "": 16}

NVML_FI_DEV_MEMORY_TEMP = 82
NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX = 138
NVML_FI_DEV_PCIE_COUNT_TX_BYTES = 197
NVML_FI_DEV_PCIE_COUNT_RX_BYTES = 198
NVML_FI_DEV_GET_GPU_RECOVERY_ACTION = 230

# Each of these is nvmlDeviceGet and the name. They take the handle, and then these arguments.
_DEVICE_CALLS: dict[str, tuple[object, ...]] = {
    "ClockInfo": (nvml.NVML_CLOCK_SM,),
    "ComputeMode": (),
    "CpuAffinity": (16,),
    "CudaComputeCapability": (),
    "CurrPcieLinkGeneration": (),
    "CurrPcieLinkWidth": (),
    "CurrentClocksEventReasons": (),
    "CurrentClocksThrottleReasons": (),
    "DecoderUtilization": (),
    "DisplayActive": (),
    "EccMode": (),
    "EncoderUtilization": (),
    "EnforcedPowerLimit": (),
    "FanSpeed": (),
    "MaxClockInfo": (nvml.NVML_CLOCK_SM,),
    "MaxMigDeviceCount": (),
    "MaxPcieLinkGeneration": (),
    "MaxPcieLinkWidth": (),
    "MemoryAffinity": (4, nvml.NVML_AFFINITY_SCOPE_NODE),
    "MigMode": (),
    "Name": (),
    "NvLinkRemotePciInfo": (0,),
    "NvLinkState": (0,),
    "PciInfo": (),
    "PcieThroughput": (nvml.NVML_PCIE_UTIL_RX_BYTES,),
    "PerformanceState": (),
    "PersistenceMode": (),
    "PowerUsage": (),
    "ProcessUtilization": (0,),
    "ProcessesUtilizationInfo": (0,),
    "RemappedRows": (),
    "RetiredPagesPendingStatus": (),
    "Samples": (nvml.NVML_GPU_UTILIZATION_SAMPLES, 0),
    "Temperature": (nvml.NVML_TEMPERATURE_GPU,),
    "TemperatureV": (nvml.NVML_TEMPERATURE_GPU,),
    "TotalEccErrors": (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
    "TotalEnergyConsumption": (),
    "UUID": (),
    "UtilizationRates": (),
}


def process_ids(handle: Any, kind: str) -> list[int]:
    """Through ctypes, since pynvml misreads these lists on several drivers."""
    for suffix, entry_bytes in _PROCESS_LISTS.items():
        function = getattr(nvml.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses{suffix}", None)
        if function is None:
            continue
        count = ctypes.c_uint(_MAX_PROCESSES)
        entries = ctypes.create_string_buffer(_MAX_PROCESSES * _LARGEST_ENTRY_BYTES)
        if code := function(handle, ctypes.byref(count), entries):
            raise nvml.NVMLError(code)
        return [struct.unpack_from("I", entries, n * entry_bytes)[0] for n in range(count.value)]
    raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def memory(handle: Any) -> Any:
    if hasattr(nvml.nvmlLib, "nvmlDeviceGetMemoryInfo_v2"):
        return nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    return nvml.nvmlDeviceGetMemoryInfo(handle)


def field(handle: Any, number: int) -> Any:
    (answer,) = nvml.nvmlDeviceGetFieldValues(handle, [number])
    if answer.nvmlReturn:
        raise nvml.NVMLError(answer.nvmlReturn)
    return answer


def _gpm_sample(handle: Any) -> None:
    if not nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    sample = nvml.nvmlGpmSampleAlloc()
    try:
        nvml.nvmlGpmSampleGet(handle, sample)
    finally:
        nvml.nvmlGpmSampleFree(sample)


def all_calls() -> dict[str, tuple[Callable[..., object], tuple[object, ...]]]:
    """By name: the function, and its arguments after the handle."""
    calls: dict[str, tuple[Callable[..., object], tuple[object, ...]]] = {
        name: (getattr(nvml, f"nvmlDeviceGet{name}"), arguments)
        for name, arguments in _DEVICE_CALLS.items()
    }
    for kind in ("Compute", "Graphics", "MPSCompute"):
        calls[f"{kind}RunningProcesses"] = process_ids, (kind,)
    for number in (
        NVML_FI_DEV_MEMORY_TEMP,
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
        NVML_FI_DEV_PCIE_COUNT_RX_BYTES,
        NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    ):
        calls[f"FieldValues({number})"] = field, (number,)
    return calls | {"MemoryInfo": (memory, ()), "GpmSampleGet": (_gpm_sample, ())}
