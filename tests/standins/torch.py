"""Just enough of torch for `doctor --python`. It is copied into an environment as a package.

FAKE_TORCH is JSON: by device, or "import", an error to raise, "segv", "hang", or a wrong sum.
Each computation appends its device and CUDA_VISIBLE_DEVICES to the file FAKE_TORCH_LOG.
"""

import ctypes
import json
import os
import signal
from types import SimpleNamespace

__version__ = "2.8.0+cu128"
_FAULTS = json.loads(os.environ.get("FAKE_TORCH", "{}"))


def _misbehave(step):
    fault = _FAULTS.get(step)
    if fault == "segv":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "hang":
        signal.pause()
    if isinstance(fault, str):
        raise RuntimeError(fault)
    return fault or 0


def _device_count():
    library, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    library.cuInit(0)
    library.cuDeviceGetCount(ctypes.byref(count))
    return count.value


class tensor:
    def __init__(self, rows, device):
        self.values, self.device = rows[0], device
        self.T = self

    def __mul__(self, factor):
        return tensor([[each * factor for each in self.values]], self.device)

    def __matmul__(self, other):
        return tensor(
            [[a * b for a, b in zip(self.values, other.values, strict=True)]], self.device
        )

    def sum(self):
        with open(os.environ.get("FAKE_TORCH_LOG", os.devnull), "a") as log:
            print(self.device, os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)
        total = sum(self.values) + _misbehave(self.device)
        return SimpleNamespace(item=lambda: total)


print("A banner with no line break", end="")
_misbehave("import")
version = SimpleNamespace(cuda="12.8")
cuda = SimpleNamespace(init=_device_count, device_count=_device_count)
