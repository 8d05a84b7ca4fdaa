"""Run by the user's interpreter: one framework adds a few numbers on each device.

The arguments are the framework and "cuda", "rocm", "xpu", "tpu" or "cpu". It reports each step at
once, so that a crash or a hang can be placed. It must run on Python 3.7, and without accmon.
"""

from __future__ import annotations

import importlib.util
import json
import os
import select
import sys
import threading
from collections.abc import Callable
from importlib import import_module

NUMBERS = [1.0, 2.0, 3.0]
EXPECTED = 14.0


def report(**facts: object) -> None:
    print("\naccmon " + json.dumps(facts), flush=True)


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    # A URL that is cut before its @ would no longer be seen to hold a password.
    return text if len(text) <= 2000 else text[:2000].rpartition(" ")[0]


def end_with_reader(output: int) -> None:
    """A wrapper such as `timeout` takes us out of the process group that accmon ends."""
    if sys.platform == "linux":
        poll = select.poll()
        # With no event asked for, it waits for the error of a pipe that has no reader.
        poll.register(output, 0)
        poll.poll()
        os._exit(1)


def torch_sums(platform: str) -> list[Callable[[], float]]:
    torch = import_module("torch")

    def on(device: str) -> Callable[[], float]:
        def compute() -> float:
            row = torch.tensor([NUMBERS], device=device)
            # Elementwise work runs torch's own kernels, and the product runs cuBLAS.
            return float(((row * 1) @ row.T).sum().item())

        return compute

    if platform == "cpu":
        return [on("cpu")]
    if platform == "tpu":
        runtime = import_module("torch_xla.core.xla_model")
        return [on(device) for device in runtime.get_xla_supported_devices()]
    if platform == "xpu":
        count = torch.xpu.device_count() if hasattr(torch, "xpu") else 0
        return [on(f"xpu:{index}") for index in range(count)]
    # A build for ROCm calls its GPUs cuda too.
    if not getattr(torch.version, "hip" if platform == "rocm" else "cuda", None):
        return []
    # Unlike is_available(), this raises the real error.
    torch.cuda.init()
    return [on(f"cuda:{index}") for index in range(torch.cuda.device_count())]


def jax_sums(platform: str) -> list[Callable[[], float]]:
    jax = import_module("jax")

    def on(device: object) -> Callable[[], float]:
        def compute() -> float:
            row = jax.device_put(import_module("numpy").array(NUMBERS, "float32"), device)
            return float((row * row).sum())

        return compute

    if platform == "xpu":
        # Intel's extension for OpenXLA came before the oneAPI plugin, and has another name.
        platform = "oneapi" if importlib.util.find_spec("jax_oneapi_plugin") else "sycl"
    return [on(device) for device in jax.local_devices(backend=platform)]


def tensorflow_sums(platform: str) -> list[Callable[[], float]]:
    tensorflow = import_module("tensorflow")
    # Otherwise it would fall back on the CPU, and say nothing.
    tensorflow.config.set_soft_device_placement(False)

    def on(name: str) -> Callable[[], float]:
        def compute() -> float:
            with tensorflow.device(name):
                row = tensorflow.constant(NUMBERS)
                return float(tensorflow.reduce_sum(row * row))

        return compute

    if platform == "rocm" and not tensorflow.test.is_built_with_rocm():
        return []
    kind = "GPU" if platform in ("cuda", "rocm") else platform.upper()
    return [on(device.name) for device in tensorflow.config.list_logical_devices(kind)]


def cupy_sums(platform: str) -> list[Callable[[], float]]:
    cupy = import_module("cupy")

    def on(index: int) -> Callable[[], float]:
        def compute() -> float:
            with cupy.cuda.Device(index):
                row = cupy.asarray(NUMBERS)
                return float((row * row).sum())

        return compute

    own = "rocm" if getattr(cupy.cuda.runtime, "is_hip", False) else "cuda"
    count = cupy.cuda.runtime.getDeviceCount() if platform == own else 0
    return [on(index) for index in range(count)]


def main(framework: str, platform: str) -> None:
    spec = importlib.util.find_spec(framework)
    # A folder that an uninstall left behind is found too, but has no origin.
    is_installed = bool(spec and spec.origin)
    report(is_installed=is_installed)
    if not is_installed:
        return
    finders = {
        "torch": torch_sums,
        "jax": jax_sums,
        "tensorflow": tensorflow_sums,
        "cupy": cupy_sums,
    }
    try:
        report(version=str(import_module(framework).__version__))
        sums = finders[framework](platform)
    except Exception as error:
        report(error=describe(error))
        return
    report(device_count=len(sums))
    errors: list[str | None] = []
    for compute in sums:
        try:
            total = compute()
            errors.append(None if total == EXPECTED else f"it gave {total}, and not {EXPECTED}")
        except Exception as error:
            errors.append(describe(error))
        report(device_errors=errors)


if __name__ == "__main__":
    threading.Thread(target=end_with_reader, args=(os.dup(1),), daemon=True).start()
    main(*sys.argv[1:])
    # A framework can hang or crash as it is torn down, which says nothing about starting a job.
    os._exit(0)
