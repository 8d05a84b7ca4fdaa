"""Tries cuInit in a child process: it can hang or crash, and cannot be undone."""

import os
import re
import sys
import time

from msgspec import Struct

from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci, programs
from accmon.vendors.nvidia.checks.gpus import driver_of
from accmon.vendors.nvidia.machine import driver_of_library
from accmon.vendors.nvidia.selector import ids_of

# Several GPUs without persistence mode can take this long.
_MOST_SECONDS = 30.0
# The JIT libraries are large, and starting needs none of them.
_VARIABLES = {"CUDA_FORCE_PRELOAD_LIBRARIES": "0"}


class Offer(Struct, frozen=True):
    """A device as CUDA gives it. Its position need not be NVML's index."""

    uuid: str | None = None
    bus_id: str | None = None

    def find_in(self, gpus: list[Device]) -> Device | None:
        for gpu in gpus:
            if self.uuid and any(id.endswith(self.uuid) for id in ids_of(gpu)):
                return gpu
        # A GPU that was asleep has only an address.
        card = pci.at(self.bus_id) if self.bus_id else None
        return next((gpu for gpu in gpus if gpu.bus_id and pci.at(gpu.bus_id) == card), None)

    def name_in(self, gpu: Device) -> str:
        """As CUDA_VISIBLE_DEVICES takes it."""
        if self.uuid is None:
            return gpu.id
        is_instance = gpu.mig_enabled and not gpu.id.endswith(self.uuid)
        return f"{'MIG' if is_instance else 'GPU'}-{self.uuid}"


class Report(Struct, frozen=True):
    """As far as cuda_child.py got."""

    load_error: str | None = None
    # The path by which the loader found libcuda, and the file that this leads to.
    path: str = ""
    real_path: str = ""
    # On Windows, where a crash in a call does not end the process.
    crash: str | None = None
    code: int | None = None
    error_name: str | None = None
    devices: tuple[Offer, ...] = ()

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def driver_version(self) -> str | None:
        return driver_of_library(self.real_path)

    @property
    def is_compat(self) -> bool:
        return bool(re.search(r"/(cuda-)?compat/", f"{self.path} {self.real_path}"))


class Attempt(Struct, frozen=True):
    report: Report
    finished: programs.Finished
    seconds_allowed: float


def is_worth_trying(snapshot: Snapshot) -> bool:
    """A driver that has failed says why itself, and one that hangs would hang the child too."""
    driver = driver_of(snapshot)
    return snapshot.host.state == "ok" and driver is not None and driver.state != "failed"


def run(deadline: float) -> Attempt:
    seconds = min(deadline - time.monotonic(), _MOST_SECONDS)
    script = os.path.join(os.path.dirname(__file__), "cuda_child.py")
    finished = programs.run([sys.executable, "-I", "-S", script], _VARIABLES, seconds)
    return Attempt(finished.reported(Report), finished, seconds)
