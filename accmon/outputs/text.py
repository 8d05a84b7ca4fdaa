"""One snapshot as a table that is worth pasting into a forum."""

from collections.abc import Callable
from operator import attrgetter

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


def _device_columns(kind: str) -> list[Column]:
    def computed(title: str, text: Callable[[Device], str]) -> Column:
        return Column(title, text, text, 0, True)

    identity = [
        column(clean(kind.upper()), attrgetter("index"), str, 0),
        column("NAME", attrgetter("name"), units.text, 21),
        column("BUS ID", attrgetter("bus_id"), units.text, 0, spare=3),
    ]
    if kind == "tpu":
        return [
            *identity,
            column("DUTY", attrgetter("utilization_percent"), units.percent, 0),
            computed("HBM", phrases.device_memory),
            column("HBM BW", attrgetter("memory_bandwidth_percent"), units.percent, 0),
        ]
    return [
        *identity,
        column("UTIL", attrgetter("utilization_percent"), units.percent, 0),
        computed("MEMORY", _mebibytes),
        column("TEMP", attrgetter("temperature_celsius"), units.celsius, 0),
        computed("POWER", lambda d: units.power_of(d.power_watts, d.power_limit_watts)),
        column("FAN", attrgetter("fan_percent"), units.percent, 0, spare=1),
        column("PERF", attrgetter("performance_state"), units.text, 0, spare=2),
    ]


def _mebibytes(device: Device) -> str:
    """In nvidia-smi's unit, so that the two can be compared."""
    used, total = (
        units.number(None if size is None else size >> 20)
        for size in (device.memory_used_bytes, device.memory_total_bytes)
    )
    return f"{used}/{total} MiB" if device.memory_total_bytes else used


def _modes(device: Device) -> str:
    ecc = units.text(device.ecc_enabled)
    if device.ecc_uncorrected_errors is not None:
        ecc += f" ({device.ecc_uncorrected_errors} uncorrected)"
    return (
        f"persistence {units.text(device.persistence_enabled)}, "
        f"display {units.text(device.display_active)}, ECC {ecc}, "
        f"compute mode {units.text(device.compute_mode)}, MIG {units.text(device.mig_enabled)}"
    )


def _devices(devices: list[Device], width: int | None) -> list[str]:
    kind = devices[0].kind
    header, *rows = table(_device_columns(kind), devices, width)
    lines = [header]
    for device, row in zip(devices, rows, strict=True):
        lines.append(row)
        if kind == "gpu" or device.memory_used_bytes is not None:
            lines += [f"     {line}" for line in phrases.instance_lines(device)]
    # A remark that holds for several devices is made once.
    remarks: dict[str, list[Device]] = {}
    for device in devices:
        texts = [text for _, text in phrases.device_notes(device)]
        if kind == "gpu" and device.state == "ok":
            texts.append(_modes(device))
        for text in texts:
            remarks.setdefault(text, []).append(device)
    lines.append("")
    for text, about in remarks.items():
        lines += wrap(f"{named(about)}: {text}", width or _PROSE_WIDTH)
    return lines if remarks else lines[:-1]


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
    title = ["accmon", *[phrases.SIMULATED] * snapshot.simulated, clean(snapshot.host.name)]
    title += [f"{name} {version}" for name, version in phrases.versions(snapshot)]
    title.append(local(snapshot.timestamp, "%Y-%m-%d %H:%M:%S %Z"))
    sections = [["  ".join(title)]]
    if snapshot.host.state != "ok":
        return "\n".join(sections[0] + phrases.why_no_device(snapshot)) + "\n"
    sections[0].append("  ".join(f"{k} {v}" for k, v in phrases.host_load(snapshot.host)))
    for kind in dict.fromkeys(device.kind for device in snapshot.devices):
        sections.append(_devices([each for each in snapshot.devices if each.kind == kind], width))
    if snapshot.devices:
        sections.append(_processes(snapshot, width, filtered))
    if snapshot.jobs:
        sections.append(_jobs(snapshot, ledger, width))
    if snapshot.devices and (notes := phrases.host_notes(snapshot)):
        sections.append([line for note in notes for line in wrap(note, width or _PROSE_WIDTH)])
    return "\n\n".join("\n".join(section) for section in sections) + "\n"
