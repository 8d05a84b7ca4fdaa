"""One snapshot as a table that is worth pasting into a forum."""

from accmon import vendors
from accmon.accounts.ledger import Ledger
from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.formatting.text import wrap
from accmon.model.snapshot import Device, Snapshot
from accmon.model.text import clean
from accmon.model.times import local
from accmon.outputs import phrases
from accmon.outputs.columns import (
    Column,
    JobRow,
    column,
    job_columns,
    process_columns,
    process_rows,
)
from accmon.outputs.tables import table

_PROSE_WIDTH = 120


def _device_columns(devices: list[Device]) -> list[Column[Device]]:
    """For devices of one kind and vendor. A sensor that they never have gets no column."""
    labels = vendors.labels_of(devices[0])
    memory = _mebibytes if labels.memory_in_mebibytes else phrases.device_memory
    columns: list[Column[Device]] = [
        column(clean(devices[0].kind.upper()), lambda d: d.index, str),
        column("NAME", lambda d: d.name, units.text, 21),
        column("BUS ID", lambda d: d.bus_id, units.text, spare=3),
        column(labels.short_load.upper(), lambda d: d.utilization_percent, units.percent),
        column(labels.memory.upper(), memory, str),
    ]
    sensors: dict[str, Column[Device]] = {
        "temperature_celsius": column("TEMP", lambda d: d.temperature_celsius, units.celsius),
        "power_watts": column("POWER", _power, str),
        "fan_percent": column("FAN", lambda d: d.fan_percent, units.percent, spare=1),
        "performance_state": column("PERF", lambda d: d.performance_state, units.text, spare=2),
    }
    if shown := [
        each
        for key, each in sensors.items()
        if any(d.can_report(key) or getattr(d, key) is not None for d in devices)
    ]:
        return columns + shown
    # Without the sensors, there is room for the bandwidth.
    title = f"{labels.short_memory.upper()} BW"
    return [*columns, column(title, lambda d: d.memory_bandwidth_percent, units.percent)]


def _power(device: Device) -> str:
    return units.power_of(device.power_watts, device.power_limit_watts)


def _mebibytes(device: Device) -> str:
    used, total = (
        units.number(None if size is None else size >> 20)
        for size in (device.memory_used_bytes, device.memory_total_bytes)
    )
    return f"{used}/{total} MiB" if device.memory_total_bytes else used


def _modes(device: Device) -> str | None:
    """The device's settings in one line, or None where it gives none of them."""
    modes = {
        "persistence": device.persistence_enabled,
        "display": device.display_active,
        "ECC": device.ecc_enabled,
        "compute mode": device.compute_mode,
        "MIG": device.mig_enabled,
    }
    if device.state != "ok" or all(value is None for value in modes.values()):
        return None
    texts = {name: f"{name} {units.text(value)}" for name, value in modes.items()}
    if device.ecc_uncorrected_errors is not None:
        texts["ECC"] += f" ({device.ecc_uncorrected_errors} uncorrected)"
    return ", ".join(texts.values())


def _devices(devices: list[Device], width: int | None) -> list[str]:
    header, *rows = table(_device_columns(devices), devices, width)
    lines = [header]
    # A remark that holds for several devices is made once.
    remarks: dict[str, list[Device]] = {}
    for device, row in zip(devices, rows, strict=True):
        lines.append(row)
        if device.partitions or device.memory_used_bytes is not None:
            lines += [f"     {line}" for line in phrases.instance_lines(device)]
        for _, text in phrases.device_notes(device):
            remarks.setdefault(text, []).append(device)
        if modes := _modes(device):
            remarks.setdefault(modes, []).append(device)
    if remarks:
        lines.append("")
    for text, about in remarks.items():
        lines += wrap(f"{named(about)}: {text}", width or _PROSE_WIDTH)
    return lines


def _processes(snapshot: Snapshot, width: int | None, filtered: bool) -> list[str]:
    if not snapshot.processes:
        return [phrases.no_processes(snapshot, filtered)]
    columns = process_columns({device.kind for device in snapshot.devices})
    return table(columns, process_rows(snapshot), width)


def _jobs(snapshot: Snapshot, ledger: Ledger, width: int | None) -> list[str]:
    rows = [JobRow(ledger.jobs[job.id], True, snapshot.host.name, ledger) for job in snapshot.jobs]
    lines = table(job_columns("JOB,KIND,USER,PROJECT,ON,DONE,TIME,LEFT,VERDICT", rows), rows, width)
    details = [clean(f"{job.name}: {job.detail}") for job in snapshot.jobs if job.detail]
    return lines + [line for each in details for line in wrap(each, width or _PROSE_WIDTH)]


def render(snapshot: Snapshot, ledger: Ledger, width: int | None, filtered: bool) -> str:
    """`width` is the terminal's, if there is one. A file or a pipe gets every column, whole."""
    title = ["accmon", phrases.SIMULATED] if snapshot.simulated else ["accmon"]
    title.append(clean(snapshot.host.name))
    title += [f"{name} {version}" for name, version in phrases.versions(snapshot)]
    title.append(local(snapshot.timestamp, "%Y-%m-%d %H:%M:%S %Z"))
    sections = [["  ".join(title)]]
    if snapshot.host.state != "ok":
        return "\n".join(sections[0] + phrases.why_no_device(snapshot)) + "\n"
    sections[0].append("  ".join(f"{k} {v}" for k, v in phrases.host_load(snapshot.host)))
    alike: dict[tuple[str, str], list[Device]] = {}
    for device in snapshot.devices:
        alike.setdefault((device.kind, device.vendor), []).append(device)
    sections += [_devices(devices, width) for devices in alike.values()]
    if snapshot.devices:
        sections.append(_processes(snapshot, width, filtered))
    if snapshot.jobs:
        sections.append(_jobs(snapshot, ledger, width))
    if snapshot.devices and (notes := phrases.host_notes(snapshot)):
        sections.append([line for note in notes for line in wrap(note, width or _PROSE_WIDTH)])
    return "\n\n".join("\n".join(section) for section in sections) + "\n"
