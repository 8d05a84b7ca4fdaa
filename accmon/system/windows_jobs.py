"""Windows' job objects, which stand in for process groups and for the parent-death signal."""

import ctypes
import sys
from ctypes import byref, sizeof
from ctypes.wintypes import DWORD, HANDLE, LARGE_INTEGER

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = HANDLE
_PROCESS_TERMINATE = 0x1
_PROCESS_SET_QUOTA = 0x100
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
# A crash then ends the process, instead of holding it behind a dialog.
_JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION = 0x400
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", LARGE_INTEGER * 2),
        ("flags", DWORD),
        ("working_set_limits", ctypes.c_size_t * 2),
        ("process_limit", DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", DWORD * 2),
        ("io_counters", LARGE_INTEGER * 6),
        ("memory_limits", ctypes.c_size_t * 4),
    )


class Job:
    """A process and those that it starts from now on. They are killed when we end, however."""

    def __init__(self, pid: int) -> None:
        """Raises OSError, also for a process that has already ended."""
        self._handle = HANDLE(_kernel32.CreateJobObjectW(None, None))
        process = HANDLE(_kernel32.OpenProcess(_PROCESS_TERMINATE | _PROCESS_SET_QUOTA, False, pid))
        limits = _ExtendedLimits(
            flags=_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | _JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
        )
        request = _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, byref(limits), sizeof(limits)
        has_joined = _kernel32.SetInformationJobObject(
            self._handle, *request
        ) and _kernel32.AssignProcessToJobObject(self._handle, process)
        code = ctypes.get_last_error()
        _kernel32.CloseHandle(process)
        if not has_joined:
            self.close()
            raise ctypes.WinError(code)

    def close(self) -> None:
        """Kill whatever is still in it."""
        handle, self._handle = self._handle, HANDLE()
        if handle:
            _kernel32.CloseHandle(handle)
