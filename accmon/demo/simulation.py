"""Turns the description of a machine into its snapshot at any moment. Nothing here has state."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from accmon.model.metrics import with_reason
from accmon.model.snapshot import SCHEMA, Backend, Device, Host, Job, Process, Snapshot, Timing
from accmon.model.times import instant

GIB = 1 << 30

# From seconds since the simulation began, and noise between 0 and 1, to a percentage.
Load = Callable[[float, float], float]


class Model(NamedTuple):
    kind: str
    name: str
    memory_gib: float
    idle_watts: float = 0
    limit_watts: float = 0
    megahertz: int = 0
    capability: str = ""
    has_fan: bool = False


class Work(NamedTuple):
    job: Job
    command: str
    devices: tuple[int, ...]
    memory_gib: float
    load: Load
    # How long it has been running when the simulation begins, and how long it then goes on.
    age: float
    ends: float = math.inf
    type: str = "C"
    # For a BOINC task: its whole length, and the device that it was given.
    length: float = 0
    given: int = 0


class Machine(NamedTuple):
    name: str
    model: Model
    size: int
    ram_gib: int
    work: tuple[Work, ...]

    def device_id(self, index: int) -> str:
        return f"{self.model.kind.upper()}-simulated-{self.name}-{index}"


def _noise(seed: int, moment: float) -> float:
    return random.Random(seed * 1_000_003 + int(moment)).random()


def snapshot_at(machine: Machine, began: float, now: float, interval: float) -> Snapshot:
    moment = now - began
    processes: list[Process] = []
    jobs = []
    for number, work in enumerate(machine.work):
        pid, started = 84210 + 517 * number, instant(began - work.age)
        if moment < work.ends:
            processes += [_process(machine, work, pid, n, moment, started) for n in work.devices]
        if moment < work.ends + (60 if work.length else 0):
            jobs.append(_job(machine, work, pid, moment, started))
    devices = tuple(_device(machine, index, processes, moment) for index in range(machine.size))
    busy = sum(process.cpu_percent or 0 for process in processes)
    ram = sum(process.host_memory_bytes or 0 for process in processes)
    on_gpus = machine.model.kind == "gpu"
    return Snapshot(
        schema=SCHEMA,
        time=instant(now),
        simulated=True,
        stream="simulated",
        interval_seconds=interval,
        host=Host(
            machine.name,
            cpu_percent=round(1.5 + busy / max(machine.ram_gib / 8, 8), 1),
            memory_used_bytes=3 * GIB + ram,
            memory_total_bytes=machine.ram_gib * GIB,
            shm_used_bytes=ram // 16,
            shm_total_bytes=machine.ram_gib * GIB // 2,
        ),
        backends=(
            Backend("nvidia", "ok", None, "570.133.20", "12.8")
            if on_gpus
            else Backend("tpu", "ok"),
        ),
        job_sources=(Backend("boinc", "ok" if any(w.length for w in machine.work) else "absent"),),
        devices=devices,
        processes=tuple(processes),
        jobs=tuple(jobs),
    )


def _process(
    machine: Machine, work: Work, pid: int, index: int, moment: float, started: Any
) -> Process:
    noise = _noise(pid + index, moment)
    load = round(min(max(work.load(moment, noise), 0), 100))
    return Process(
        pid + (work.devices.index(index) if machine.model.kind == "gpu" else 0),
        machine.device_id(index),
        work.type,  # type: ignore[arg-type]
        user=work.job.user,
        command=work.command,
        started=started,
        device_memory_bytes=int(work.memory_gib * 1024) << 20,
        utilization_percent=load,
        utilization_peak_percent=load,
        cpu_percent=round(96 + 9 * _noise(pid, moment)) if load > 4 else 0,
        host_memory_bytes=int((0.1 + work.memory_gib / 5) * 1024) << 20,
        parents=(f"{pid - 9} bash", "1 systemd"),
        job=work.job.id,
    )


def _job(machine: Machine, work: Work, pid: int, moment: float, started: Any) -> Job:
    job = replace(work.job, pid=pid, devices=tuple(map(machine.device_id, work.devices)))
    if not work.length:
        return replace(job, started=started)
    elapsed = (work.age + min(moment, work.ends)) % (work.length + 1)
    job = replace(
        job,
        elapsed_seconds=round(elapsed),
        remaining_seconds=round(work.length - elapsed),
        progress_percent=round(100 * elapsed / work.length, 2),
        assigned_devices=(machine.device_id(work.given),),
    )
    if moment < work.ends:
        return job
    return replace(job, state="finished", exit_status=0, devices=(), remaining_seconds=None)


def _device(machine: Machine, index: int, processes: list[Process], moment: float) -> Device:
    model, id = machine.model, machine.device_id(index)
    own = [process for process in processes if process.device == id]
    load = min(sum(process.utilization_percent or 0 for process in own), 100)
    values: dict[str, Any] = {
        "utilization_percent": load,
        "memory_used_bytes": sum(process.device_memory_bytes or 0 for process in own),
        "memory_total_bytes": int(model.memory_gib * GIB),
        "memory_bandwidth_percent": round(load * 0.58),
    }
    if model.kind == "gpu":
        values |= _gpu_readings(machine, index, load, moment)
    else:
        values |= _tpu_readings(index, load)
    bus = f"00000000:{0x07 + 0x14 * index:02X}:00.0"
    return with_reason(Device(id, model.kind, index, model.name, bus, **values), "unsupported")


def _gpu_readings(machine: Machine, index: int, load: float, moment: float) -> dict[str, Any]:
    model, joined = machine.model, machine.size > 2
    # Heat follows the load slowly.
    works = [work for work in machine.work if index in work.devices]
    past = (w.load(t, 0.5) for w in works for back in range(8) if (t := moment - 4 * back) < w.ends)
    warmth = min(sum(past) / 8, 100)
    watts = model.idle_watts + (model.limit_watts - model.idle_watts) * load / 100
    capped = load >= 97
    half = index * 2 // max(machine.size, 2) if joined else 0
    return {
        "temperature_celsius": round(33 + index % 3 + 0.41 * warmth),
        "fan_percent": round(30 + 0.4 * warmth) if model.has_fan else None,
        "power_watts": round(watts, 1),
        "power_limit_watts": model.limit_watts,
        "performance_state": "P0" if not model.has_fan else "P2" if load else "P8",
        "throttle_reasons": ("power limit",) if capped else (),
        "sm_clock_hertz": (model.megahertz - 135 * capped if works else 210) * 10**6,
        "sm_clock_max_hertz": model.megahertz * 10**6,
        "encoder_percent": 0,
        "decoder_percent": 0,
        "memory_unaccounted_bytes": 0,
        "pcie_generation": 4 if works else 1,
        "pcie_generation_max": 4,
        "pcie_width": 16,
        "pcie_width_max": 16,
        "pcie_rx_bytes_per_second": int(load * 9e6),
        "pcie_tx_bytes_per_second": int(load * 2e6),
        "nvlink_rx_bytes_per_second": int(load * 3e8) if joined else None,
        "nvlink_tx_bytes_per_second": int(load * 3e8) if joined else None,
        "persistence_enabled": True,
        "display_active": model.has_fan and index == 0,
        "compute_mode": "default",
        "compute_capability": model.capability,
        "mig_enabled": None if model.has_fan else False,
        "ecc_enabled": not model.has_fan,
        "ecc_uncorrected_errors": None if model.has_fan else 0,
        "memory_repair": None if model.has_fan else "none",
        "xid_errors": 0,
        "cpu_affinity": ("0-31,64-95", "32-63,96-127")[half] if joined else "0-15",
        "numa_affinity": str(half),
        "links": tuple(
            "X" if other == index else "NV12" if joined else "PHB" for other in range(machine.size)
        ),
    }


def _tpu_readings(index: int, load: float) -> dict[str, Any]:
    return {
        "runtime_state": "serving",
        "runtime_ids": str(index),
        "idle_seconds": 0,
        "hlo_queue_size": 3 if load > 50 else 0,
        "timings": (Timing("HLO execution tensor_core", 48211, 0.412, 0.405, 0.44, 0.46, 0.71),),
    }
