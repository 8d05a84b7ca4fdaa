"""Two GPUs that respond to load: what processes do in cuda_load.c shows in NVML and nvidia-smi."""

import fcntl
import json
import os
import shutil
import struct
import sys
import threading
import time
from pathlib import Path

from tests.standins.cuda import cuda_header
from tests.standins.nvml import GIB, MIB, bus, compile_library, uuid

WATTS = 250
_MULTIPROCESSORS = 108
_STEP_SECONDS = 0.14
_STATE = struct.Struct("7Q")
_LOCK = struct.Struct("hhqqi4x")


def build_cuda():
    return compile_library("cuda_load.c", "libcuda.so.1", f"-I{cuda_header().parent}")


def smi_fields(index, driver_version):
    """What nvidia-smi says of the stand-in NVML's idle A100. It lacks newer drivers' fields."""
    return {
        "index": index,
        "uuid": uuid(index),
        "name": "NVIDIA A100-SXM4-40GB",
        "pci.bus_id": bus(index),
        "driver_version": driver_version,
        "utilization.encoder": 0,
        "utilization.decoder": 0,
        "memory.total": 40960,
        "temperature.gpu": 41,
        "temperature.memory": 48,
        "fan.speed": "[N/A]",
        "power.draw": f"{WATTS}.00",
        "enforced.power.limit": "400.00",
        "pstate": "P0",
        "clocks_throttle_reasons.active": "0x0000000000000001",
        "clocks.sm": 1410,
        "clocks.max.sm": 1410,
        "clocks.mem": 1215,
        "pcie.link.gen.current": 4,
        "pcie.link.gen.max": 4,
        "pcie.link.width.current": 16,
        "pcie.link.width.max": 16,
        "persistence_mode": "Enabled",
        "display_active": "Disabled",
        "mig.mode.current": "Disabled",
        "ecc.mode.current": "Enabled",
        "compute_mode": "Default",
        "compute_cap": "8.0",
        "ecc.errors.uncorrected.volatile.total": 0,
        "remapped_rows.pending": "No",
        "remapped_rows.failure": "No",
        "retired_pages.pending": "[N/A]",
    }


class GpuMachine:
    """Set these before or during a run:

    neighbours   (pid, bytes, percent) of other people's jobs on GPU 0
    nvml_lie     given GPU 0's true processes and NVML keys, returns those that NVML is to give
    smi_lie      changes what nvidia-smi is to print, in place
    delay_ns     returns how much longer each short kernel is to take
    """

    def __init__(self, machine, branch=550):
        self.machine, self.driver = machine, machine.gpus(2, branch)
        self.neighbours = []
        self.nvml_lie = lambda processes, keys: (processes, keys)
        self.smi_lie = lambda state: None
        self.delay_ns = lambda: 0
        self._folder, self._smi_state = machine.directory / "cuda", machine.directory / "smi.json"
        self._folder.mkdir()
        self._folder.chmod(0o777)
        self._counters, self._pcie_counters, self._shown = {}, {}, {}
        self._install()
        self._lock, self._ended, self._error = threading.Lock(), threading.Event(), None
        self.step()
        self._thread = threading.Thread(target=self._follow)
        self._thread.start()
        machine.on_exit(self._close)

    def _install(self):
        machine, source = self.machine, Path(__file__).with_name("nvidia_smi.py").read_text()
        # The system's Python, where there is one, can be run by other users too.
        python = shutil.which("python3", path=os.defpath) or sys.executable
        tool = machine.write("/bin/nvidia-smi", f"#!{python} -IS\n{source}")
        tool.chmod(0o755)
        machine.write("/dev/nvidia0")
        # accmon must see which PID namespace it is really in.
        machine.link("/proc/self/ns", "/proc/self/ns")
        machine.env["PATH"] = f"{tool.parent}:{machine.env['PATH']}"
        machine.env["LD_LIBRARY_PATH"] = f"{build_cuda()}:{machine.env['LD_LIBRARY_PATH']}"
        machine.env |= {"FAKE_CUDA": str(self._folder), "FAKE_SMI": str(self._smi_state)}
        for index in range(2):
            self.driver.count_energy(index, WATTS)
            self.driver.set(index, {"cpus": 0xFF, "numa": 1, "field.138": 4096, "field.139": 4096})

    def _close(self):
        self._ended.set()
        self._thread.join()
        if self._error:
            raise self._error

    def _follow(self):
        try:
            while not self._ended.wait(_STEP_SECONDS):
                self.step()
        except Exception as error:
            self._error = error

    def step(self):
        with self._lock:
            loads = [load for path in self._folder.iterdir() if (load := self._measure(path))]
            gpus = [self._show(n, [each for each in loads if each["gpu"] == n]) for n in range(2)]
            topology = [[" X ", "SYS", "0-7", "0"], ["SYS", " X ", "0-7", "0"]]
            state = {"gpus": gpus, "topology": topology, "second": 1}
            self.smi_lie(state)
            partial = self._smi_state.with_suffix(".partial")
            partial.write_text(json.dumps(state))
            partial.replace(self._smi_state)
            for load in loads:
                with load["path"].open("r+b") as file:
                    file.seek(_STATE.size)
                    file.write(struct.pack("2Q", self.delay_ns(), load["bytes"]))

    def _measure(self, path):
        """What one process has done since the last step. None if it has no context."""
        with path.open("r+b") as file:
            question = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind, *_, pid = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
            if kind == fcntl.F_UNLCK:
                return None
            gpu, size, busy, since, blocks, *copied = _STATE.unpack(file.read(_STATE.size))
        now = time.monotonic_ns()
        counters = [now, busy + (now - since if since else 0), *copied]
        before = self._counters.get(path, [now - _STEP_SECONDS * 1e9, 0, 0, 0])
        self._counters[path] = counters
        passed, *changes = (new - old for new, old in zip(counters, before, strict=True))
        share, rx, tx = (max(change, 0) / passed for change in changes)
        # A test machine that is short of CPU leaves gaps between kernels, which a real one has not.
        percent = 100 if share > 0.75 else 5 * round(20 * share)
        if rx + tx > 0.001:
            percent = 100
        more = {"path": path, "rx": round(rx * 1e9), "tx": round(tx * 1e9)}
        return {"gpu": gpu, "pid": pid, "bytes": size, "percent": percent, "blocks": blocks} | more

    def _counter_at(self, name, rate):
        """The start and the rate of a counter of NVML's that changes its rate without a jump."""
        start, old_rate = self._pcie_counters.get(name, (0, 0))
        start = (start + round((old_rate - rate) * (time.time() % 1e6))) % 2**64
        self._pcie_counters[name] = start, rate
        return start, rate

    def _show(self, index, loads):
        processes = [(each["pid"], each["bytes"], each["percent"]) for each in loads]
        processes += self.neighbours if index == 0 else []
        wanted = max(sum(percent for *_, percent in processes), 100)
        processes = sorted((pid, size, part * 100 // wanted) for pid, size, part in processes)
        rx, tx = (sum(each[key] for each in loads) for key in ("rx", "tx"))
        activity = sum(each["percent"] * each["blocks"] for each in loads) // _MULTIPROCESSORS
        sm = min(activity, 100)
        keys = {"pcie_kib": (tx >> 10, rx >> 10), "gpm": (sm, 0, sm / 16, 0, sm / 20, 0)}
        for field, rate in ((197, tx), (198, rx)):
            keys[f"field.{field}"] = self._counter_at((index, field), rate)
        shown = self.nvml_lie(processes, keys) if index == 0 else (processes, keys)
        if shown != self._shown.get(index):
            self._shown[index] = shown
            self.driver.run(index, *shown[0], **shown[1])
        load, used = (sum(each[column] for each in processes) for column in (2, 1))
        fields = smi_fields(index, self.driver.keys["driver"]) | {
            "utilization.gpu": load,
            "utilization.memory": load // 2,
            "memory.used": used // MIB,
            "memory.free": (40 * GIB - used) // MIB - 600,
        }
        dmon = {"rxpci": rx // 10**6, "txpci": tx // 10**6, "sm": load, "smutil": activity}
        return {"fields": fields, "processes": processes, "dmon": dmon}
