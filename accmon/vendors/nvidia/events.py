"""Xid errors, from NVML's event queue. It has no history, so only new ones are seen."""

import ctypes
import time
from typing import Any

import pynvml as nvml

from accmon.model.snapshot import Xid
from accmon.model.times import instant
from accmon.vendors.nvidia import library, xids
from accmon.vendors.nvidia.library import Handle

_XID_EVENT = 0x8
_MOST_PER_TICK = 64


def address_of(handle: Handle) -> int:
    """pynvml's handles do not compare equal, so they are told apart by where they point."""
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


class XidQueue:
    def __init__(self) -> None:
        self._set: Any = library.optional(nvml.nvmlEventSetCreate)
        self._data = nvml.c_nvmlEventData_t()

    def register(self, handle: Handle) -> str | None:
        """The reason why the device's Xids cannot be watched, or None."""
        if self._set is None:
            return "unsupported"
        mask = ctypes.c_ulonglong(_XID_EVENT)
        code = library.call("nvmlDeviceRegisterEvents", handle, mask, self._set)
        return library.reason_for(code) if code else None

    def drain(self) -> list[tuple[int, Xid]]:
        """Each new Xid, with the address of its device's handle."""
        found: list[tuple[int, Xid]] = []
        for _ in range(_MOST_PER_TICK if self._set else 0):
            if library.call("nvmlEventSetWait_v2", self._set, ctypes.byref(self._data), 0):
                break
            if self._data.eventType == _XID_EVENT:
                code = self._data.eventData
                xid = Xid(instant(time.time()), code, xids.meaning(code))
                found.append((address_of(self._data.device), xid))
        return found

    def close(self) -> None:
        if self._set:
            library.optional(nvml.nvmlEventSetFree, self._set)
