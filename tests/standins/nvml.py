"""Builds the stand-in libnvidia-ml.so.1 and writes its script. nvml.c describes the keys."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from importlib.metadata import files
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
NO_VALUE = 2**64 - 1

BRANCHES = {
    450: ("450.51.06", 11000),
    470: ("470.256.02", 11040),
    535: ("535.54.03", 12020),
    550: ("550.127.08", 12040),
    610: ("610.57.04", 13030),
}
AWKWARD = {"delay": 200, "clock": "boot", "depth": 72, "linger": 1000}
# For measuring a monitor's own cost, and for the tools that take the host's clock for the driver's.
PROMPT = {"delay": 0, "clock": 0}
_LONGEST_PAST_SECONDS = 60
_HERE = Path(__file__).parent
_BUILD = _HERE.parent.parent / "build" / "standins"


def compile_library(source, name, *flags):
    """The directory that holds the library. It is built once for each version of the source."""
    digest = hashlib.sha256((_HERE / source).read_bytes() + repr(flags).encode()).hexdigest()
    library = _BUILD / digest[:12] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f"partial-{threading.get_native_id()}")
        command = [os.environ.get("CC", "cc"), "-std=gnu11", "-O1", "-shared", "-fPIC", "-pthread"]
        subprocess.run([*command, *flags, "-o", partial, _HERE / source], check=True)
        partial.replace(library)
    return library.parent


def nvml_header():
    return next(each for each in files("nvidia-nvml-dev") if each.name == "nvml.h").locate()


def build(branch):
    flags = f"-I{nvml_header().parent}", f"-DBRANCH={branch}", "-Wno-deprecated-declarations"
    return compile_library("nvml.c", "libnvidia-ml.so.1", *flags)


def uuid(index):
    return f"GPU-5eed0000-0000-4000-8000-{index:012x}"


def bus(index):
    return f"00000000:{0x2F + index:02X}:00.0"


def a100(index):
    return {
        "name": "NVIDIA A100-SXM4-40GB",
        "uuid": uuid(index),
        "bus": bus(index),
        "minor": index,
        "util": (0, 0),
        "memory": (0, 40 * GIB, 600 * MIB),
        "temperature": 41,
        "power": 62_000,
        "power_limit": 400_000,
        "pstate": 0,
        "persistence": 1,
        "display": 0,
        "compute_mode": 0,
        "throttle": 1,
        "clocks": (1410, 1410, 1215, 1275),
        "max_clocks": (1410, 1410, 1215, 1290),
        "pcie": (4, 16, 4, 16),
        "pcie_kib": (2000, 3000),
        "encoder": (0, 167_000),
        "decoder": (0, 167_000),
        "ecc": (1, 1),
        "ecc_errors": (0, 0, 0, 0),
        "remap": (0, 0),
        "mig": (0, 0),
        "capability": (8, 0),
        "shares": "",
        "sampled": 1,
        "field.82": 48,
    }


class Driver:
    """A scripted machine. Every change is in force as soon as the method returns."""

    def __init__(self, directory, count=2, branch=550):
        self.path = Path(directory) / "nvml.script"
        shutil.rmtree(f"{self.path}.started", ignore_errors=True)
        self.log = Path(directory) / "nvml.log"
        self.env = {"FAKE_NVML": str(self.path)}
        # `make test-windows` has put nvml.dll where a driver would.
        if sys.platform != "win32":
            self.env["LD_LIBRARY_PATH"] = str(build(branch))
        self.keys = {"count": count, "driver": BRANCHES[branch][0], "cuda": BRANCHES[branch][1]}
        self._past = {}
        for index in range(count):
            self.keys.update({f"{index}.{key}": value for key, value in a100(index).items()})
        self.set(None, AWKWARD)

    def add_gpu(self):
        index = self.keys["count"]
        self.keys["count"] += 1
        self.set(index, a100(index))

    def set(self, device=None, keys=(), /, **more):
        """A value of None removes the key.

        Once a program has started the driver, the load so far stays in the samples. Before that,
        a new load is as if it had always been so.
        """
        if {"util", "shares"} & {*keys, *more} and Path(f"{self.path}.started").exists():
            more["past"] = self._with_stretch(device, 0, *self._work_of(device))
        prefix = "" if device is None else f"{device}."
        self.keys.update({prefix + key: value for key, value in dict(keys, **more).items()})
        lines = (
            f"{key} {' '.join(map(str, value)) if isinstance(value, tuple | list) else value}\n"
            for key, value in self.keys.items()
            if value is not None
        )
        partial = self.path.with_suffix(".partial")
        partial.write_bytes("".join(lines).encode(errors="surrogateescape"))
        # The library tells versions apart by their times, which the kernel rounds to a tick.
        os.utime(partial, ns=(time.time_ns(), time.time_ns()))
        while partial.exists():
            # Windows replaces no file while the library is reading it.
            with suppress(PermissionError) if sys.platform == "win32" else nullcontext():
                partial.replace(self.path)

    def use_wddm(self, device, desktop=(), *processes):
        """As on Windows: `desktop` pids are in both lists, and no process's memory is given.

        Each of `processes` is (pid, percent). A pid may be in `desktop` too.
        """
        pids = dict.fromkeys([*desktop, *(pid for pid, _ in processes)])
        only_linux = dict.fromkeys(("persistence", "mig", "ecc", "ecc_errors", "remap"))
        self.fault(None, "nvmlEventSetCreate", 3)
        self.run(
            device,
            *((pid, 0, percent) for pid, percent in processes),
            compute=[f"{pid}:{NO_VALUE}" for pid in pids],
            graphics=[f"{pid}:{NO_VALUE}" for pid in desktop],
            memory=(3 * GIB, 8 * GIB, 200 * MIB),
            model=(0, 0),
            display=1,
            name="NVIDIA GeForce RTX 2080 SUPER",
            **only_linux,
        )

    def _work_of(self, device):
        load, *_ = self.keys.get(f"{device}.util") or (0,)
        return load, self.keys.get(f"{device}.shares") or ()

    def _with_stretch(self, device, seconds_ago, load, shares):
        now = time.time()
        past = [
            each for each in self._past.get(device, []) if each[0] > now - _LONGEST_PAST_SECONDS
        ]
        self._past[device] = [*past, (now - seconds_ago, " ".join([str(load), *shares]))]
        return ";".join(f"{int(until * 1e6)} {work}" for until, work in self._past[device])

    def burst(self, device, pid, percent, began_ago, ended_ago=0):
        """Put work into the samples that was over before anybody asked. Give the oldest first."""
        load, shares = self._work_of(device)
        self._with_stretch(device, began_ago, load, shares)
        shares = [*shares, f"{pid}:{percent}"] if pid else shares
        self.set(device, past=self._with_stretch(device, ended_ago, load + percent, shares))

    def fault(self, device, function, fault):
        self.set(device, {f"fault.{function}": fault})

    def run(self, device, *processes, **more):
        """Make these the device's compute processes: each is (pid, bytes, percent)."""
        load = min(sum(percent for *_, percent in processes), 100)
        keys = {
            "compute": [f"{pid}:{memory}" for pid, memory, _ in processes],
            "shares": [f"{pid}:{percent}" for pid, _, percent in processes if percent],
            "memory": (sum(memory for _, memory, _ in processes), 40 * GIB, 600 * MIB),
            "util": (load, load // 2),
        }
        self.set(device, keys | more)

    def count_energy(self, device, watts):
        started = time.time_ns() // 1000 - 10**9
        self.set(device, energy_since=(started, watts * 1000), power=watts * 1000)

    def start_log(self):
        self.set(log=self.log)

    def calls(self):
        """(function, device) for each call since start_log."""
        text = self.log.read_text() if self.log.exists() else ""
        return [tuple(line.split()) for line in text.split("\n")[:-1]]
