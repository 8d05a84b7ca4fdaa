"""A GPU's part in a switched NVLink fabric. Until that is complete, CUDA does not start."""

import ctypes
from ctypes import c_ubyte, c_uint

from accmon.model.metrics import Missing
from accmon.vendors.nvidia.reader.fields import FieldValues
from accmon.vendors.nvidia.reader.library import Handle, first_supported, symbol

_NOT_SUPPORTED, _COMPLETED = 0, 3
_UNFINISHED_STATES = {1: "not started", 2: "in progress"}
_POOR_HEALTH = {2: "unhealthy", 3: "limited"}


# Older releases of pynvml lack the third version, so both are declared as in nvml.h.
class _InfoV1(ctypes.Structure):
    _fields_ = (
        ("clusterUuid", c_ubyte * 16),
        ("status", c_uint),
        ("cliqueId", c_uint),
        ("state", c_ubyte),
    )


class _InfoV3(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        *_InfoV1._fields_,
        ("healthMask", c_uint),
        ("healthSummary", c_ubyte),
    )


def _with_health(gpu: Handle) -> tuple[int, int, int]:
    info = _InfoV3(version=ctypes.sizeof(_InfoV3) | 3 << 24)
    gpu.ask(symbol("nvmlDeviceGetGpuFabricInfoV"), ctypes.byref(info))
    return info.state, info.status, info.healthSummary


def _without_health(gpu: Handle) -> tuple[int, int, int]:
    info = _InfoV1()
    gpu.ask(symbol("nvmlDeviceGetGpuFabricInfo"), ctypes.byref(info))
    return info.state, info.status, _NOT_SUPPORTED


def read_state(gpu: Handle, _: FieldValues) -> str | Missing:
    state, status, health = first_supported(lambda: _with_health(gpu), lambda: _without_health(gpu))
    if state == _NOT_SUPPORTED:
        return Missing("unsupported")
    if state != _COMPLETED:
        return _UNFINISHED_STATES.get(state, f"state {state}")
    return "failed" if status else _POOR_HEALTH.get(health, "completed")
