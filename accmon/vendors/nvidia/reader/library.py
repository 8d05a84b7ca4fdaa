"""Loads NVML. Every call goes through `call`, which notes its progress and logs its trouble."""

import ctypes
import os
import struct
import sys
import time
from collections.abc import Callable
from ctypes import Array, c_char, c_uint
from functools import cache
from typing import Any, TypeVar

import pynvml as nvml
from msgspec import Struct

from accmon import log, system
from accmon.model.metrics import Missing
from accmon.system import tasks
from accmon.system.files import system_path
from accmon.vendors.nvidia import codes, explain

Value = TypeVar("Value")
# pynvml has no type annotations.
Function = Callable[..., Any]
# Makes a call with a buffer and its capacity, which the driver turns into a count.
Fill = Callable[[Array[c_char], c_uint], object]

_WSL_FOLDER = "/usr/lib/wsl/lib"
_SLOW_CALL_SECONDS = 0.05
# No sample yet, a buffer to grow, and no event.
_ORDINARY_CODES = (codes.NOT_FOUND, codes.INSUFFICIENT_SIZE, codes.TIMEOUT)
_REASONS = {codes.NO_PERMISSION: "denied", codes.NOT_FOUND: "no_samples", codes.TIMEOUT: "timeout"}
_FIRST_CAPACITY, _LARGEST_CAPACITY = 128, 1 << 16
# Room for the widest entry, in case a driver's is wider than expected.
_ENTRY_BYTES = 40


class DriverError(Exception):
    def __init__(self, code: int) -> None:
        super().__init__(f"NVML error {code}")
        self.code = code

    @property
    def is_unsupported(self) -> bool:
        return self.code in codes.UNSUPPORTED

    @property
    def missing(self) -> Missing:
        return Missing("unsupported" if self.is_unsupported else _REASONS.get(self.code, "error"))


class Handle(Struct, frozen=True):
    """A GPU or a MIG instance, as NVML knows it."""

    pointer: Any
    # For the log, such as "GPU 0", and "GPU 0, power_watts".
    label: str
    purpose: str = ""

    @property
    def address(self) -> int:
        """pynvml's handles do not compare equal, so they are told apart by where they point."""
        return ctypes.cast(self.pointer, ctypes.c_void_p).value or 0

    def for_reading(self, reading: str) -> "Handle":
        return Handle(self.pointer, self.label, f"{self.label}, {reading}")

    def ask(self, function: Function, *arguments: object) -> Any:
        return call(self.purpose, function, self.pointer, *arguments)

    def text(self, name: str) -> str | None:
        return text(self.purpose, name, self.pointer)


def load() -> None:
    """Raises OSError with the loader's own reason, which pynvml would hide."""
    errors = []
    for path in _paths() if nvml.nvmlLib is None else ():
        try:
            nvml.nvmlLib = ctypes.CDLL(path)
            return
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _paths() -> list[str]:
    if sys.platform != "win32":
        return [explain.LIBRARY, system_path(f"{_WSL_FOLDER}/{explain.LIBRARY}")]
    from glob import escape, glob

    # Where DCH drivers put it, where older ones did, and the newest in the driver store.
    system32 = os.path.expandvars(r"%SystemRoot%\System32")
    older = os.path.expandvars(r"%ProgramFiles%\NVIDIA Corporation\NVSMI")
    stored = glob(rf"{escape(system32)}\DriverStore\FileRepository\nv*")
    folders = [system32, older, *sorted(stored, key=os.path.getmtime, reverse=True)]
    paths = [os.path.join(folder, explain.LIBRARY) for folder in folders]
    return list(filter(os.path.isfile, paths)) or paths[:1]


def loaded_path() -> str:
    """Empty where it is not known."""
    try:
        return next(
            (each for each in system.mapped_files(os.getpid()) if "libnvidia-ml.so" in each), ""
        )
    except OSError as error:
        log.exception("looking for NVML's path", error)
        return ""


@cache
def symbol(name: str) -> Function:
    """The library's own function, for a call that pynvml lacks or gets wrong."""

    def function(*arguments: object) -> None:
        if (found := getattr(nvml.nvmlLib, name, None)) is None:
            raise nvml.NVMLError(codes.FUNCTION_NOT_FOUND)
        if code := found(*arguments):
            raise nvml.NVMLError(code)

    function.__name__ = name
    return function


def has_symbol(name: str) -> bool:
    return hasattr(nvml.nvmlLib, name)


def call(purpose: str, function: Function, *arguments: object) -> Any:
    """Raises DriverError. `purpose` tells the log which reading the call was for."""
    step = f"{function.__name__} for {purpose}"
    began = tasks.note_progress(step)
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value not in _ORDINARY_CODES:
            log.note(f"{step}: error {error.value}")
        raise DriverError(error.value) from None
    except OSError:
        # On Windows ctypes makes this of a crash, which faulthandler has by now reported. The
        # driver may hold its lock for good, so the process ends as it would elsewhere.
        log.note(f"{step}: crashed")
        os._exit(1)
    finally:
        if (seconds := time.monotonic() - began) >= _SLOW_CALL_SECONDS:
            log.note(f"{step}: took {seconds * 1000:.0f} ms")


def text(purpose: str, name: str, *arguments: object) -> str | None:
    """None where it is not UTF-8: some WSL drivers return rubbish for a name."""
    buffer = ctypes.create_string_buffer(96)
    call(purpose, symbol(name), *arguments, buffer, c_uint(len(buffer)))
    decoded = buffer.value.decode(errors="replace")
    return None if "\ufffd" in decoded else decoded or None


def attempt(read: Callable[[], Value]) -> Value | Missing:
    """The value, or why there is none. Raises DriverError only if the whole device is out."""
    try:
        return read()
    except DriverError as error:
        if error.code in codes.FATAL:
            raise
        return error.missing


def first_supported(*reads: Callable[[], Value]) -> Value:
    """For a call that has several forms, of which a driver may lack some."""
    for read in reads[:-1]:
        try:
            return read()
        except DriverError as error:
            if not error.is_unsupported:
                raise
    return reads[-1]()


def read_entries(fill: Fill, layout: str) -> list[tuple[int, ...]]:
    """For a call that fills a buffer. `layout` is that of one entry, as `struct` spells it.

    pynvml asks for the size first, which doubles the cost, leaves no room for a list that grows in
    between, and misreads some drivers' entries.
    """
    capacity = _FIRST_CAPACITY
    for _ in range(5):
        buffer, count = (c_char * (capacity * _ENTRY_BYTES))(), c_uint(capacity)
        try:
            fill(buffer, count)
        except DriverError as error:
            if error.code != codes.INSUFFICIENT_SIZE:
                raise
            capacity = min(2 * max(capacity, count.value), _LARGEST_CAPACITY)
        else:
            size = min(count.value, capacity) * struct.calcsize(layout)
            return list(struct.iter_unpack(layout, memoryview(buffer)[:size]))
    raise DriverError(codes.INSUFFICIENT_SIZE)
