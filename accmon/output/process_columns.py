"""A process as a row of a table, and its columns."""

from operator import attrgetter
from typing import NamedTuple

from accmon.formatting import units
from accmon.formatting.commands import short_command
from accmon.model.device import Device
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output.columns import Column, column, device_noun
from accmon.output.job_columns import job_differences, job_title


class ProcessRow(NamedTuple):
    process: Process
    device: Device
    job: Job | None
    snapshot: Snapshot
    # The arguments that tell its job from others of the same name.
    difference: str = ""

    @property
    def job_title(self) -> str:
        return clean(f"{job_title(self.job)} {self.difference}".rstrip())


def process_rows(snapshot: Snapshot) -> list[ProcessRow]:
    devices = {device.id: device for device in snapshot.devices}
    jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
    told = job_differences(snapshot)
    return [
        ProcessRow(
            process,
            devices[process.device],
            jobs.get(process.job),
            snapshot,
            told.get(process.job, ""),
        )
        for process in snapshot.processes
        if process.device in devices
    ]


def command_of(process: Process) -> str:
    if process.command is None:
        return clean(f"({explain(process.missing.get('command'))})")
    return clean(process.command)


def short_command_of(process: Process) -> str:
    """For a table, where an interpreter's path would push the script out of sight."""
    return short_command(command_of(process))


def place_of(row: ProcessRow, with_kind: bool) -> str:
    """Such as "2", "G2" with its kind, or "2:0" for the device's first instance."""
    prefix = row.device.kind[:1].upper() if with_kind else ""
    place = clean(f"{prefix}{row.device.index}")
    for position, instance in enumerate(row.device.instances):
        if instance.id == row.process.instance:
            return f"{place}:{position}"
    return place


def _reading(title: str, key: str, width: int, spare: int = 0) -> Column[ProcessRow]:
    metric = metrics_of(Process)[key]
    show = units.number if metric.unit == "percent" else units.formatter(metric)
    return column(title, attrgetter(f"process.{key}"), show, width, spare)


def process_columns(kinds: set[str]) -> list[Column[ProcessRow]]:
    noun, mixed = clean(device_noun(kinds)), len(kinds) > 1
    return [
        Column(
            noun,
            lambda row: (row.device.kind, row.device.index),
            lambda row: place_of(row, mixed),
            4,
            numeric=True,
        ),
        column("PID", lambda row: row.process.pid, str, 7),
        column("TYPE", lambda row: row.process.type, units.text, 4, spare=4),
        _reading("USER", "user", 8),
        _reading(f"{noun} MEM", "device_memory_bytes", 9),
        _reading(f"{noun}%", "utilization_percent", 5),
        _reading("CPU%", "cpu_percent", 5, spare=1),
        _reading("RAM", "host_memory_bytes", 9, spare=5),
        column("TIME", lambda row: row.snapshot.age_of(row.process), units.duration, 8, spare=3),
        Column(
            "JOB",
            lambda row: row.job.name if row.job else None,
            lambda row: row.job_title,
            16,
            spare=2,
            cut_middle=True,
        ),
        Column(
            "COMMAND",
            lambda row: row.process.command,
            lambda row: short_command_of(row.process),
            16,
        ),
    ]
