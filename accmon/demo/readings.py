"""The readings that only one kind of simulated device has."""

from msgspec.structs import replace

from accmon.demo.simulation import Machine
from accmon.model.snapshot import Device, Timing


def gpu_readings(device: Device, machine: Machine, load: float, moment: float) -> Device:
    model, index, joined = machine.model, device.index, machine.size > 2
    # Heat follows the load slowly.
    works = [work for work in machine.work if index in work.devices]
    past = (w.load(t, 0.5) for w in works for back in range(8) if (t := moment - 4 * back) < w.ends)
    warmth = min(sum(past) / 8, 100)
    watts = model.idle_watts + (model.limit_watts - model.idle_watts) * load / 100
    capped = load >= 97
    megahertz = model.megahertz - 135 if capped else model.megahertz
    half = index * 2 // max(machine.size, 2) if joined else 0
    return replace(
        device,
        temperature_celsius=round(33 + index % 3 + 0.41 * warmth),
        fan_percent=round(30 + 0.4 * warmth) if model.has_fan else None,
        power_watts=round(watts, 1),
        power_limit_watts=model.limit_watts,
        performance_state="P0" if not model.has_fan else "P2" if load else "P8",
        throttle_reasons=("power limit",) if capped else (),
        sm_clock_hertz=(megahertz if works else 210) * 10**6,
        sm_clock_max_hertz=model.megahertz * 10**6,
        encoder_percent=0,
        decoder_percent=0,
        memory_unaccounted_bytes=0,
        pcie_generation=4 if works else 1,
        pcie_generation_max=4,
        pcie_width=16,
        pcie_width_max=16,
        pcie_rx_bytes_per_second=int(load * 9e6),
        pcie_tx_bytes_per_second=int(load * 2e6),
        nvlink_rx_bytes_per_second=int(load * 3e8) if joined else None,
        nvlink_tx_bytes_per_second=int(load * 3e8) if joined else None,
        persistence_enabled=True,
        display_active=model.has_fan and index == 0,
        compute_mode="default",
        compute_capability=model.capability,
        mig_enabled=None if model.has_fan else False,
        ecc_enabled=not model.has_fan,
        ecc_uncorrected_errors=None if model.has_fan else 0,
        memory_repair=None if model.has_fan else "none",
        xid_errors=0,
        cpu_affinity=("0-31,64-95", "32-63,96-127")[half] if joined else "0-15",
        numa_affinity=str(half),
        links=tuple(
            "X" if other == index else "NV12" if joined else "PHB" for other in range(machine.size)
        ),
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
