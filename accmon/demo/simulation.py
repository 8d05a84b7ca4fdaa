"""Turns the description of a machine into its snapshot at any moment. Nothing here has state."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from accmon.model.device import Device, Instance, Timing
from accmon.model.metrics import Missing, with_readings, with_reason
from accmon.model.snapshot import SCHEMA, Backend, Host, Job, Loader, Process, ProcessType, Snapshot
from accmon.model.times import Instant, instant

GIB = 1 << 30

# From seconds since the simulation began, and noise between 0 and 1, to a percentage.
Utilization = Callable[[float, float], float]


class Family(NamedTuple):
    """What the devices of one vendor have in common."""

    kind: str
    backend: Backend
    # Takes the device, its machine, its utilisation and the moment, and adds readings.
    add_readings: Callable[[Device, "Machine", float, float], Device]
    # Otherwise one process drives all of a job's devices.
    process_per_device: bool
    # Where `kind` does not tell.
    vendor: str = ""
    # Why its compute processes have no share of their own, if they have none.
    no_share: str | None = None


class Model(NamedTuple):
    family: Family
    name: str
    memory_gib: float
    idle_watts: float = 0
    limit_watts: float = 0
    megahertz: int = 0
    capability: str = ""
    has_fan: bool = False
    has_gpm: bool = False


class Kernels(NamedTuple):
    """What a job's work uses of a device that it keeps busy, in percent."""

    sm: float
    occupancy: float
    tensor: float
    dram: float
    fp32: float
    # Of the watts between idle and the limit, and of the time in which memory is busy.
    power: float
    traffic: float


TRAINING = Kernels(88, 24, 56, 38, 6, 100, 58)
DECODING = Kernels(86, 15, 18, 82, 2, 90, 95)
IN_FP32 = Kernels(96, 14, 0, 9, 68, 92, 16)
TINY = Kernels(7, 1.5, 0, 1.2, 0.8, 10, 2)


class DemoJob(NamedTuple):
    job: Job
    command: str
    devices: tuple[int, ...]
    memory_gib: float
    utilization: Utilization
    # How long it has been running when the simulation begins, and how long it then goes on.
    age: float
    ends: float = math.inf
    type: ProcessType = "C"
    # For a BOINC task: its whole length, and the device that it was given.
    length: float = 0
    given: int = 0
    # Devices that it holds and never works on.
    unused: tuple[int, ...] = ()
    # Its memory grows by this much in an hour, until the card is full and it starts again.
    leak_gib: float = 0
    # From seconds since the simulation began, to the GiB that it then holds beyond the usual.
    extra_gib: Callable[[float], float] = lambda _: 0
    kernels: Kernels = TRAINING
    loader: Loader | None = None


class Machine(NamedTuple):
    name: str
    model: Model
    size: int
    ram_gib: int
    work: tuple[DemoJob, ...]
    # The last devices, where they are of other models.
    others: tuple[Model, ...] = ()
    # The devices that are split into partitions.
    split: tuple[int, ...] = ()

    def model_of(self, index: int) -> Model:
        position = index - self.size + len(self.others)
        return self.others[position] if position >= 0 else self.model

    def kernels_on(self, index: int) -> Kernels:
        """Those of the device's first job."""
        return next((each.kernels for each in self.work if index in each.devices), TRAINING)

    def device_id(self, index: int) -> str:
        return f"{self.model.family.kind.upper()}-simulated-{self.name}-{index}"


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
    processes = _as_drivers_give(machine, processes)
    busy = sum(process.cpu_percent or 0 for process in processes)
    ram = sum(process.host_memory_bytes or 0 for process in processes)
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
            cpu_count=max(machine.ram_gib // 8, 8),
            load_average=round(0.2 + busy / 100, 2),
            swap_used_bytes=ram // 256,
            swap_total_bytes=8 * GIB,
        ),
        backends=tuple({each.family.backend: None for each in (machine.model, *machine.others)}),
        job_sources=(Backend("boinc", "ok" if any(w.length for w in machine.work) else "absent"),),
        devices=devices,
        processes=tuple(processes),
        jobs=tuple(jobs),
    )


def nvidia_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    model, kernels = machine.model_of(device.index), machine.kernels_on(device.index)
    is_server = not model.has_fan
    if model.has_gpm:
        device = replace(
            device,
            sm_activity_percent=round(percent * kernels.sm / 100),
            sm_occupancy_percent=round(percent * kernels.occupancy / 100),
            tensor_activity_percent=round(percent * kernels.tensor / 100),
            dram_activity_percent=round(percent * kernels.dram / 100),
            fp32_activity_percent=round(percent * kernels.fp32 / 100),
            fp64_activity_percent=0,
        )
    return replace(
        _sensors(device, machine, percent, moment),
        performance_state="P0" if is_server else "P2" if percent else "P8",
        encoder_percent=0,
        decoder_percent=0,
        pcie_rx_bytes_per_second=int(percent * kernels.power * 6e4),
        pcie_tx_bytes_per_second=int(percent * kernels.power * 2e4),
        nvlink_rx_bytes_per_second=int(percent * 3e8) if is_server else None,
        nvlink_tx_bytes_per_second=int(percent * 3e8) if is_server else None,
        persistence_enabled=True,
        compute_mode="default",
        mig_enabled=False if is_server else None,
        ecc_enabled=is_server,
        ecc_uncorrected_errors=0 if is_server else None,
        ecc_corrected_errors=0 if is_server else None,
        memory_repair="none" if is_server else None,
        xid_errors=0,
        links=_links(device, machine, "NV12" if is_server else "PHB"),
    )


def radeon_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    return replace(_sensors(device, machine, percent, moment), links=_links(device, machine, "PHB"))


def instinct_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    total, used = device.memory_total_bytes or 0, device.memory_used_bytes or 0
    partitions = tuple(
        with_reason(
            Instance(f"{device.id}/{number}", "CPX", None, None, percent, used // 8, total // 8),
            "unsupported",
        )
        for number in range(8 if device.index in machine.split else 0)
    )
    return replace(
        _sensors(device, machine, percent, moment),
        pcie_generation=5,
        pcie_generation_max=5,
        ecc_enabled=True,
        ecc_uncorrected_errors=0,
        ecc_corrected_errors=0,
        memory_repair="none",
        links=_links(device, machine, "XGMI"),
        instances=partitions,
    )


def apu_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    lacking = ("power_limit_watts", "memory_bandwidth_percent", "pcie_generation", "pcie_width")
    return replace(
        radeon_readings(device, machine, percent, moment),
        integrated=True,
        memory_shared=True,
        **dict.fromkeys((*lacking, "pcie_generation_max", "pcie_width_max")),
    )


def arc_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    lacking = ("used_bytes", "free_bytes", "total_bytes", "unaccounted_bytes", "bandwidth_percent")
    return replace(
        radeon_readings(device, machine, percent, moment),
        utilization_percent=min(round(percent * 1.1), 100),
        estimated=("utilization_percent", "fan_percent"),
        **dict.fromkeys(f"memory_{each}" for each in lacking),
    )


def tpu_readings(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    kernels = machine.kernels_on(device.index)
    return replace(
        device,
        tensor_activity_percent=round(percent * kernels.tensor / 100),
        memory_bandwidth_percent=round(percent * kernels.dram / 100),
        runtime_state="serving",
        runtime_ids=str(device.index),
        idle_seconds=0,
        hlo_queue_size=3 if percent > 50 else 0,
        timings=(Timing("HLO execution tensor_core", 48211, 0.412, 0.405, 0.44, 0.46, 0.71),),
    )


def _sensors(device: Device, machine: Machine, percent: float, moment: float) -> Device:
    """What the GPUs of every vendor have."""
    model, index = machine.model_of(device.index), device.index
    # Heat follows the work slowly.
    works = [work for work in machine.work if index in work.devices]
    past = (
        w.utilization(t, 0.5)
        for w in works
        for back in range(8)
        if (t := moment - 4 * back) < w.ends
    )
    effort = machine.kernels_on(index).power / 100
    warmth = min(sum(past) / 8, 100) * effort
    watts = model.idle_watts + (model.limit_watts - model.idle_watts) * percent * effort / 100
    capped = percent * effort >= 97
    megahertz = model.megahertz - 135 if capped else model.megahertz
    half = None if model.has_fan or machine.others else index * 2 // max(machine.size, 2)
    return replace(
        device,
        temperature_celsius=round(33 + index % 3 + 0.41 * warmth),
        fan_percent=round(30 + 0.4 * warmth) if model.has_fan else None,
        power_watts=round(watts, 1),
        power_limit_watts=model.limit_watts,
        throttle_reasons=("power limit",) if capped else (),
        sm_clock_hertz=(megahertz if works else 210) * 10**6,
        sm_clock_max_hertz=model.megahertz * 10**6,
        memory_unaccounted_bytes=0,
        pcie_generation=4 if works else 1,
        pcie_generation_max=4,
        pcie_width=16,
        pcie_width_max=16,
        display_active=model.has_fan and index == 0,
        compute_capability=model.capability or None,
        cpu_affinity="0-15" if half is None else ("0-31,64-95", "32-63,96-127")[half],
        numa_affinity=str(half or 0),
    )


def _links(device: Device, machine: Machine, path: str) -> tuple[str, ...]:
    return tuple("X" if other == device.index else path for other in range(machine.size))


def _process(
    machine: Machine, work: DemoJob, pid: int, index: int, moment: float, started: Instant
) -> Process:
    noise = _noise(pid + index, moment)
    percent = (
        0 if index in work.unused else round(min(max(work.utilization(moment, noise), 0), 100))
    )
    leaked = work.leak_gib * (work.age + moment) / 3600
    gib = work.memory_gib + leaked % (machine.model_of(index).memory_gib - work.memory_gib)
    gib += work.extra_gib(moment)
    return Process(
        pid + (work.devices.index(index) if machine.model.family.process_per_device else 0),
        machine.device_id(index),
        work.type,
        user=work.job.user,
        command=work.command,
        started=started,
        device_memory_bytes=int(gib * 1024) << 20,
        utilization_percent=percent,
        utilization_peak_percent=percent,
        cpu_percent=round(96 + 9 * _noise(pid, moment)) if percent > 4 else 0,
        host_memory_bytes=int((0.1 + work.memory_gib / 5) * 1024) << 20,
        parents=(f"{pid - 9} bash", "1 systemd"),
        job=work.job.id,
        loader=work.loader,
    )


def _as_drivers_give(machine: Machine, rows: list[Process]) -> list[Process]:
    reasons = {
        machine.device_id(index): Missing(reason)
        for index in range(machine.size)
        if (reason := machine.model_of(index).family.no_share)
    }
    keys = "utilization_percent", "utilization_peak_percent"
    return [
        with_readings(row, dict.fromkeys(keys, reasons[row.device]))
        if row.device in reasons and row.type == "C"
        else row
        for row in rows
    ]


def _job(machine: Machine, work: DemoJob, pid: int, moment: float, started: Instant) -> Job:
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
    model, id = machine.model_of(index), machine.device_id(index)
    own = [process for process in processes if process.device == id]
    percent = min(sum(process.utilization_percent or 0 for process in own), 100)
    used = sum(process.device_memory_bytes or 0 for process in own)
    device = Device(
        id,
        model.family.kind,
        index,
        model.name,
        bus_id=f"00000000:{0x07 + 0x14 * index:02X}:00.0",
        vendor=model.family.vendor,
        utilization_percent=percent,
        memory_used_bytes=used,
        memory_free_bytes=int(model.memory_gib * GIB) - used,
        memory_total_bytes=int(model.memory_gib * GIB),
        memory_bandwidth_percent=round(percent * machine.kernels_on(index).traffic / 100),
    )
    return with_reason(model.family.add_readings(device, machine, percent, moment), "unsupported")


def _noise(seed: int, moment: float) -> float:
    return random.Random(seed * 1_000_003 + int(moment)).random()
