"""A program of its own: loads libcuda as a job would, calls cuInit, and lists the devices.

It makes no context. It reports each step at once, so that a crash or a hang can be placed.
"""

import ctypes
import json
import os
import sys
import uuid


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def report(**facts: object) -> None:
    print("\naccmon " + json.dumps(facts), flush=True)


def loaded_path(cuda: ctypes.CDLL) -> str:
    if sys.platform == "win32":
        path = ctypes.create_unicode_buffer(1024)
        ctypes.windll.kernel32.GetModuleFileNameW(ctypes.c_void_p(cuda._handle), path, len(path))
        return path.value
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.cast(cuda.cuInit, ctypes.c_void_p), ctypes.byref(info))
    return os.fsdecode(info.file or b"")


def error_name(cuda: ctypes.CDLL, code: int) -> str | None:
    """The toolkit's stub fails even this call."""
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(code, ctypes.byref(name))
    return name.value.decode(errors="replace") if name.value else None


def identify(cuda: ctypes.CDLL, ordinal: int) -> dict[str, str]:
    device = ctypes.c_int()
    facts: dict[str, str] = {}
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) != 0:
        return facts
    # Only the newer call gives a MIG instance's own UUID.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or getattr(cuda, "cuDeviceGetUuid", None)
    buffer = ctypes.create_string_buffer(32)
    if get_uuid and get_uuid(buffer, device) == 0:
        facts["uuid"] = str(uuid.UUID(bytes=buffer.raw[:16]))
    get_address = getattr(cuda, "cuDeviceGetPCIBusId", None)
    if get_address and get_address(buffer, len(buffer), device) == 0:
        facts["bus_id"] = buffer.value.decode(errors="replace")
    return facts


def main() -> None:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        path = loaded_path(cuda)
    except (OSError, AttributeError) as error:
        report(load_error=str(error))
        return
    report(path=path, real_path=os.path.realpath(path))
    count = ctypes.c_int()
    # Once cuInit has failed, every other call says only that it is not initialised.
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        report(code=code)
        report(error_name=error_name(cuda, code))
    else:
        report(code=0, devices=[identify(cuda, ordinal) for ordinal in range(count.value)])


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        # On Windows ctypes makes this of a crash.
        report(crash=str(error))
    # The library's exit handlers can hang on a sick driver.
    os._exit(0)
