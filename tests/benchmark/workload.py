"""The machine that every figure is measured on, and how a process tree's cost is counted."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.standins.nvml import GIB, PROMPT, Driver

BIN = Path(sys.executable).parent
# A process's CPU clock, as clock_getcpuclockid(3) names it. /proc counts only whole 10 ms.
_CPU_CLOCK = 2


def root_without_gpus(directory):
    """This machine's files, but for /sys/class, so that its own GPUs change no figure."""
    root = directory / "real"
    if not root.exists():
        (root / "sys").mkdir(parents=True)
        for name in ("dev", "etc", "proc", "run", "var", "sys/bus", "sys/devices", "sys/fs"):
            (root / name).symlink_to(f"/{name}")
    return root


@contextmanager
def busy_machine(directory, processes=32, gpus=8, log=None):
    """The environment of a machine whose GPUs change on every tick, under real processes."""
    sleepers = [subprocess.Popen(["sleep", "86400"]) for _ in range(processes)]
    try:
        driver = Driver(directory, gpus)
        for gpu in range(gpus):
            own = sleepers[gpu::gpus]
            rows = [(each.pid, 32 * GIB // len(own), max(96 // len(own), 2)) for each in own]
            driver.run(gpu, *rows, util=(100, 60), temperature=78)
            driver.count_energy(gpu, 390)
        driver.set(None, PROMPT, vary=1, frozen=1, log=log)
        environment = {**os.environ, **driver.env, "LANG": "C.UTF-8"}
        environment["ACCMON_TEST_ROOT"] = str(root_without_gpus(directory))
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        # As for a new user, there is no config file.
        del environment["ACCMON_CONFIG"]
        environment["XDG_CONFIG_HOME"] = str(directory / "config")
        # As on a machine without BOINC, its port refuses every connection.
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            port = str(closed.getsockname()[1])
            yield environment | {"ACCMON_BOINC_PORT": port, "XDG_STATE_HOME": str(directory)}
    finally:
        for each in sleepers:
            each.kill()
            each.wait()


def tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes):
    total = 0.0
    for process in processes:
        with suppress(OSError):
            total += time.clock_gettime(~process.pid << 3 | _CPU_CLOCK)
    return total


def pss_mib(processes):
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def capture(environment, count):
    """What the real collector says of the busy machine, once a second, as lines of JSON."""
    command = [BIN / "accmon", "--json", "--count", str(count)]
    return subprocess.check_output(command, env=environment).splitlines()


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
