"""The readings that only one kind of simulated device has."""

from msgspec.structs import replace

from accmon.demo.simulation import Machine
from accmon.model.device import Device, Instance, Timing


def _sensors(device: Device, machine: Machine, load: float, moment: float) -> Device:
    """What the GPUs of every vendor have."""
    model, index = machine.model_of(device.index), device.index
    # Heat follows the load slowly.
    works = [work for work in machine.work if index in work.devices]
    past = (w.load(t, 0.5) for w in works for back in range(8) if (t := moment - 4 * back) < w.ends)
    warmth = min(sum(past) / 8, 100)
    watts = model.idle_watts + (model.limit_watts - model.idle_watts) * load / 100
    capped = load >= 97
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


def nvidia_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    is_server = not machine.model_of(device.index).has_fan
    return replace(
        _sensors(device, machine, load, moment),
        performance_state="P0" if is_server else "P2" if load else "P8",
        encoder_percent=0,
        decoder_percent=0,
        pcie_rx_bytes_per_second=int(load * 9e6),
        pcie_tx_bytes_per_second=int(load * 2e6),
        nvlink_rx_bytes_per_second=int(load * 3e8) if is_server else None,
        nvlink_tx_bytes_per_second=int(load * 3e8) if is_server else None,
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


def radeon_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    return replace(_sensors(device, machine, load, moment), links=_links(device, machine, "PHB"))


def instinct_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    total, used = device.memory_total_bytes or 0, device.memory_used_bytes or 0
    partitions = tuple(
        Instance(f"{device.id}/{number}", "CPX", None, None, load, used // 8, total // 8)
        for number in range(8 if device.index in machine.split else 0)
    )
    return replace(
        _sensors(device, machine, load, moment),
        pcie_generation=5,
        pcie_generation_max=5,
        ecc_enabled=True,
        ecc_uncorrected_errors=0,
        ecc_corrected_errors=0,
        memory_repair="none",
        links=_links(device, machine, "XGMI"),
        instances=partitions,
    )


def apu_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    lacking = ("power_limit_watts", "memory_bandwidth_percent", "pcie_generation", "pcie_width")
    return replace(
        radeon_readings(device, machine, load, moment),
        integrated=True,
        memory_shared=True,
        **dict.fromkeys((*lacking, "pcie_generation_max", "pcie_width_max")),
    )


def arc_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    lacking = ("used_bytes", "free_bytes", "total_bytes", "unaccounted_bytes", "bandwidth_percent")
    return replace(
        radeon_readings(device, machine, load, moment),
        utilization_percent=min(round(load * 1.1), 100),
        estimated=("utilization_percent", "fan_percent"),
        **dict.fromkeys(f"memory_{each}" for each in lacking),
    )


def tpu_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    return replace(
        device,
        runtime_state="serving",
        runtime_ids=str(device.index),
        idle_seconds=0,
        hlo_queue_size=3 if load > 50 else 0,
        timings=(Timing("HLO execution tensor_core", 48211, 0.412, 0.405, 0.44, 0.46, 0.71),),
    )
