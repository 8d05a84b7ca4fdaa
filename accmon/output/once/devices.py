"""The devices in --once: a line for each, and what their numbers do not tell."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from accmon import vendors
from accmon.accounts.availability import split_desktop
from accmon.formatting import units
from accmon.formatting.colours import Style
from accmon.formatting.devices import named
from accmon.formatting.text import DASH
from accmon.model.device import Device
from accmon.model.metrics import explain
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import phrases
from accmon.output.columns import Column, column
from accmon.output.screen import Screen
from accmon.output.tables import natural_width, screen_table

_AVAILABILITY_STYLES: dict[str, Style] = {
    "free": "good",
    "held": "warn",
    "allocated": "cool",
    "unusable": "bad",
    "unknown": "warn",
}
_BRAND = re.compile(r"^(?:NVIDIA|AMD|Intel(?:\(R\))?) (?:GeForce |Instinct |Radeon (?=RX))?(?=\S)")
_MAIN_READINGS = {"utilization_percent": "load", "memory_used_bytes": "memory use"}


class DeviceRow(NamedTuple):
    device: Device
    owners: str
    host: str

    @property
    def style(self) -> Style:
        return _AVAILABILITY_STYLES.get(self.device.availability, "plain")

    def reading(self, key: str) -> str:
        value = getattr(self.device, key)
        mark = "~" if key in self.device.estimated and value is not None else ""
        return mark + units.by_key(key)(value)


def device_rows(snapshot: Snapshot) -> list[DeviceRow]:
    jobs = {job.id: job for job in snapshot.jobs}
    rows = []
    for device in snapshot.devices:
        here = [each for each in snapshot.processes if each.device == device.id]
        desktop, work = split_desktop(device, here, jobs)
        work.sort(key=lambda each: -(each.device_memory_bytes or 0))
        given = (
            job.user
            for job in snapshot.jobs
            if job.state == "running" and device.id in (job.assigned_devices or ())
        )
        names = [*(each.user or "(unknown)" for each in work), *filter(None, given)]
        if device.hidden_processes:
            names.append("…" if names else "(not listed)")
        owners = ",".join(dict.fromkeys(names)) or ("(desktop)" if desktop else "")
        rows.append(DeviceRow(device, clean(owners), snapshot.host.name))
    return rows


def gibibytes(size: float | None) -> str:
    """--once has all of a device's memory in one unit, so that its lines compare at a glance."""
    if size is None:
        return DASH
    return "<0.1" if 0 < size < 0.05 * (1 << 30) else f"{size / (1 << 30):.1f}"


def used_of(used: int | None, total: int | None) -> str:
    if total is None:
        return DASH if used is None else f"{gibibytes(used)} GiB"
    return f"{gibibytes(used)}/{gibibytes(total)} GiB"


def short_name(device: Device) -> str:
    return clean(_BRAND.sub("", device.name))


def _reading(title: str, key: str, spare: int = 0) -> Column[DeviceRow]:
    return column(title, lambda row: row.reading(key), str, spare=spare)


def _columns(rows: Sequence[DeviceRow], detail: int) -> list[Column[DeviceRow]]:
    """From 3, which has everything, down to 0. A sensor that none of them has gets no column."""
    devices = [row.device for row in rows]
    labels = vendors.labels_of(devices[0])

    def has(key: str) -> bool:
        return any(
            getattr(each, key) is not None
            or (
                each.can_report(key)
                and each.state == "ok"
                and each.missing.get(key) != "unsupported"
            )
            for each in devices
        )

    def name(row: DeviceRow) -> str:
        return row.device.name if detail == 3 else short_name(row.device)

    def memory(row: DeviceRow) -> str:
        return used_of(row.device.memory_used_bytes, row.device.memory_total_bytes)

    def power(row: DeviceRow) -> str:
        return units.power_of(row.device.power_watts, row.device.power_limit_watts)

    has_sensors = has("temperature_celsius") or has("power_watts")
    wanted: list[tuple[bool, Column[DeviceRow]]] = [
        (True, column(clean(devices[0].kind.upper()), lambda row: row.device.index, str)),
        (True, column("NAME", name, units.text, 11, spare=4)),
        (detail >= 2, column("BUS ID", lambda row: row.device.bus_id, units.text)),
        (True, _reading(labels.short_load.upper(), "utilization_percent")),
        (True, column(labels.memory.upper(), memory, str)),
        (has("temperature_celsius"), _reading("TEMP", "temperature_celsius", 1)),
        (has("power_watts"), column("POWER", power, str, spare=2)),
        (has("fan_percent"), _reading("FAN", "fan_percent", 3)),
        (
            detail >= 1 and has("performance_state"),
            column("PERF", lambda row: row.device.performance_state, units.text),
        ),
        (
            not has_sensors and has("memory_bandwidth_percent"),
            _reading(f"{labels.short_memory.upper()} BW", "memory_bandwidth_percent", 3),
        ),
        (True, column("STATUS", lambda row: row.device.availability, units.text)),
        (True, column("OWNERS", lambda row: row.owners, units.text, 6)),
    ]
    return [each for is_wanted, each in wanted if is_wanted]


def _style(title: str, row: DeviceRow) -> Style:
    if title == "STATUS":
        return row.style
    if title == "TEMP" and any("thermal" in each for each in row.device.slowdowns):
        return "warn"
    if title in ("BUS ID", "PERF"):
        return "dim"
    return "cool" if title == "OWNERS" and not row.owners.startswith("(") else "plain"


def device_table(rows: Sequence[DeviceRow], screen: Screen, with_host: bool = False) -> list[str]:
    """A header, and a line for each. They are all of one kind."""
    lead: list[Column[DeviceRow]] = [column("HOST", lambda row: row.host, units.text, 10)]
    for detail in (3, 2, 1, 0):
        columns = (lead if with_host else []) + _columns(rows, detail)
        if not screen.width or natural_width(columns, rows) <= screen.width:
            break
    return screen_table(columns, rows, screen, _style)


def instance_lines(device: Device) -> list[str]:
    if not device.partitions and device.memory_used_bytes is None:
        return []
    return [
        f"{device.index}:{position} {clean(each.name)}  {units.percent(each.utilization_percent)}  "
        + used_of(each.memory_used_bytes, each.memory_total_bytes)
        for position, each in enumerate(device.instances)
    ]


def _notes(device: Device) -> list[tuple[Style, str]]:
    notes: list[tuple[Style, str]] = [*phrases.device_notes(device)]
    if device.state == "ok" and not device.detail:
        for key, name in _MAIN_READINGS.items():
            # A partitioned device's load is that of its instances.
            if getattr(device, key) is None and not device.partitions:
                reason = clean(explain(device.missing.get(key)))
                notes.append(("plain", f"its {name} is unknown: {reason}"))
    if device.state == "ok" and device.availability == "unknown" and device.hidden_processes:
        notes.append(("plain", "it may be in use: not all of its processes can be seen"))
    return notes


def _modes(device: Device, whole: bool) -> str:
    """Unless `whole`, only those that change how a program can use it, and have no other note."""
    if not whole:
        is_exclusive = device.compute_mode not in (None, "default", "prohibited")
        mode = f"compute mode {units.text(device.compute_mode)}" if is_exclusive else ""
        return ", ".join(filter(None, (mode, "MIG on" if device.mig_enabled else "")))
    modes = {
        "persistence": device.persistence_enabled,
        "display": device.display_active,
        "ECC": device.ecc_enabled,
        "compute mode": device.compute_mode,
        "MIG": device.mig_enabled,
    }
    texts = {name: f"{name} {units.text(on)}" for name, on in modes.items() if on is not None}
    if "ECC" in texts and device.ecc_uncorrected_errors is not None:
        texts["ECC"] += f" ({device.ecc_uncorrected_errors} uncorrected)"
    return ", ".join(texts.values())


def remarks(devices: Sequence[Device], screen: Screen, with_modes: bool) -> list[tuple[Style, str]]:
    """One that holds for several devices is made once. The gravest come first."""
    found: dict[tuple[Style, str], list[Device]] = {}
    for device in devices:
        notes = _notes(device)
        if with_modes and device.state == "ok" and (modes := _modes(device, not screen.width)):
            notes.append(("dim", modes))
        for note in notes:
            found.setdefault(note, []).append(device)
    return gravest_first(
        (style, f"{named(about)}: {text}") for (style, text), about in found.items()
    )


def gravest_first(notes: Iterable[tuple[Style, str]]) -> list[tuple[Style, str]]:
    return sorted(notes, key=lambda note: ("bad", "warn", "plain", "dim").index(note[0]))
