"""What Windows does in its own way. posix.py has the same names, and says what each is for."""

import ctypes
import msvcrt
import os
import signal
import sys
import time
import winreg
from collections.abc import Collection
from ctypes import byref, sizeof
from ctypes.wintypes import DWORD, HANDLE, LARGE_INTEGER

import psutil

assert sys.platform == "win32"

# Closing the console window arrives as SIGBREAK.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
# There is no gentle way to end another program: TERM would be KILL under a milder name.
SIGNAL_NAMES: tuple[str, ...] = ("KILL", "STOP", "CONT")
NO_FOLLOW_FLAG = 0

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = HANDLE
_ntdll = ctypes.WinDLL("ntdll")
_FILE_PIPE_LOCAL_INFORMATION = 24
_FILE_PIPE_CLOSING_STATE = 4
_ERROR_LOCK_VIOLATION = 33
_VIRTUAL_TERMINAL_PROCESSING = 0x4
_SM_REMOTESESSION = 0x1000
_PROCESS_TERMINATE = 0x1
_PROCESS_SET_QUOTA = 0x100
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
# A crash then ends the process, instead of holding it behind a dialog.
_JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION = 0x400
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
# Nobody else can read a locked byte, so it lies beyond what the file says.
_LOCKED_BYTE = 1 << 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.04
_user_ids: dict[str, int] = {}


def id_of_account(account: str) -> int:
    """Windows names its users DOMAIN\\name, and does not number them, so we do."""
    return _user_ids.setdefault(account, len(_user_ids) + 1)


def own_user_id() -> int:
    return id_of_account(psutil.Process().username())


def user_name(user_id: int) -> str:
    """Without its domain, as Task Manager shows it."""
    return list(_user_ids)[user_id - 1].rpartition("\\")[2]


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))


def try_lock(descriptor: int) -> bool:
    if _kernel32.LockFile(_handle(descriptor), _LOCKED_BYTE, 0, 1, 0):
        return True
    if (code := ctypes.get_last_error()) != _ERROR_LOCK_VIOLATION:
        raise ctypes.WinError(code)
    return False


def wait_for_input(descriptors: Collection[int], seconds: float) -> list[int]:
    """Nothing waits on several unnamed pipes here, so they are looked into again and again."""
    deadline, pause = time.perf_counter() + seconds, _FIRST_PAUSE_SECONDS
    while not (ready := list(filter(_has_input, descriptors))):
        if (left := deadline - time.perf_counter()) <= 0:
            break
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return ready


def _has_input(descriptor: int) -> bool:
    size = DWORD()
    is_open = _kernel32.PeekNamedPipe(_handle(descriptor), None, 0, None, byref(size), None)
    return not is_open or size.value > 0


def descriptor_for_stop_signals() -> int:
    """It never has input: no signal reaches a child that has a console of its own."""
    return os.pipe()[0]


def block_signals() -> None:
    pass


def is_terminal(descriptor: int) -> bool:
    """NUL is a terminal to isatty."""
    return os.isatty(descriptor) and bool(
        _kernel32.GetConsoleMode(_handle(descriptor), byref(DWORD()))
    )


def allow_escape_sequences() -> None:
    """The old console shows them as text until it is told otherwise."""
    for descriptor in filter(os.isatty, (1, 2)):
        if _kernel32.GetConsoleMode(_handle(descriptor), byref(mode := DWORD())):
            _kernel32.SetConsoleMode(_handle(descriptor), mode.value | _VIRTUAL_TERMINAL_PROCESSING)


def reader_has_left() -> bool:
    # The request fails for anything but a pipe. The ninth number of its answer is the state.
    answer, io_status = (DWORD * 10)(), (ctypes.c_void_p * 2)()
    request = byref(io_status), byref(answer), ctypes.sizeof(answer), _FILE_PIPE_LOCAL_INFORMATION
    status = _ntdll.NtQueryInformationFile(_handle(1), *request)
    return bool(status == 0 and answer[8] == _FILE_PIPE_CLOSING_STATE)


def allow_descriptors(count: int) -> None:
    """The limit is 8192, and fixed."""


def may_connect(port: int) -> bool:
    """Windows tries a closed port for 2 s, even its own."""
    listeners = (each for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    return any(each.laddr and each.laddr.port == port for each in listeners)


def registry_text(key: str, name: str) -> str | None:
    """A value under HKEY_LOCAL_MACHINE, with its variables expanded. None where it is not shown."""
    try:
        access = winreg.KEY_READ | winreg.KEY_WOW64_64KEY
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key, access=access) as opened:
            return winreg.ExpandEnvironmentStrings(str(winreg.QueryValueEx(opened, name)[0]))
    except (FileNotFoundError, PermissionError):
        return None


def service_runs(name: str) -> bool:
    """Whether that Windows service is seen to run."""
    try:
        return psutil.win_service_get(name).status() == "running"
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return False


def session_is_remote() -> bool:
    """Whether we are shown through Remote Desktop."""
    return bool(ctypes.WinDLL("user32").GetSystemMetrics(_SM_REMOTESESSION))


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


class JobObject:
    """A process and those that it starts from now on. They are killed when we end, however.

    It stands in for a process group, and for the signal at a parent's death.
    """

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
