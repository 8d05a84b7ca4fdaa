"""NVIDIA GPUs, through NVML."""

import sys
from importlib import import_module
from types import ModuleType


def _import_pynvml() -> None:
    """pynvml imports ctypes.util and never uses it. That pulls in subprocess, shutil and
    tempfile, a tenth of a one-shot run, so a module that loads the real one on demand stands in."""
    if "ctypes.util" in sys.modules:
        return
    lazy = sys.modules["ctypes.util"] = ModuleType("ctypes.util")
    vars(lazy)["find_library"] = lambda name: import_module("ctypes.util").find_library(name)
    try:
        import pynvml  # noqa: F401
    finally:
        del sys.modules["ctypes.util"]


_import_pynvml()
