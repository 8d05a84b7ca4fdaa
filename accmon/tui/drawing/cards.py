"""A device together with who is on it, and the pieces of text that all of its forms share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice, starmap
from typing import NamedTuple

from accmon import vendors
from accmon.accounts.availability import split_desktop
from accmon.accounts.events import HOT_CELSIUS
from accmon.formatting import units
from accmon.formatting.text import shorten_middle
from accmon.model.metrics import explain
from accmon.model.snapshot import Device, Finding, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.outputs.columns import job_differences, job_title_with_name
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import bar
from accmon.tui.drawing.lines import ACCENT, BAD, BOLD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.drawing.notes import has_failed

_WARM_CELSIUS = HOT_CELSIUS - 5
_NEARLY_FULL_PERCENT = 95
_SHORTEST_NAME = 6
_MOST_OWNERS = 4
# The maker, how a card is mounted and its kind of memory matter less than its model and size.
_LESSER_WORDS = re.compile(r"^(AMD (Instinct |Radeon (?=RX))?|Intel )|[- ](SXM\d?|PCIE|HBM\de?)\b")
AVAILABILITY_STYLES = {
    "free": lines.FREE,
    "busy": PLAIN,
    "held": lines.HELD,
    "allocated": ACCENT,
    "unusable": lines.ALERT,
}
_FINDING_WORDS = {"unused_device": "unused", "memory_growth": "memory grows", "stalled": "stalled?"}


class Owner(NamedTuple):
    user: str
    name: str
    job: Job | None


class Card(NamedTuple):
    device: Device
    # Those with a finding, then those with the most memory, then those that are not on it yet.
    owners: list[Owner]
    # How many are left out of `owners`, since no form has room for them.
    more_owners: int
    has_desktop: bool
    findings: list[Finding]


def desktop_programs(snapshot: Snapshot) -> list[Process]:
    if not (drawing := [row for row in snapshot.processes if "G" in row.type]):
        return []
    jobs = {job.id: job for job in snapshot.jobs}
    on_devices = ((d, [row for row in drawing if row.device == d.id]) for d in snapshot.devices)
    return [row for device, rows in on_devices for row in split_desktop(device, rows, jobs)[0]]


def cards_of(
    whole: Snapshot, devices: Iterable[Device], told: Mapping[str | None, str] | None = None
) -> list[Card]:
    """`whole` is from before any filter, which must not hide who has a device.

    `told` is its `job_differences`, where the caller already has them.
    """
    jobs: dict[str | int, Job] = {job.id: job for job in whole.jobs}
    desktop = desktop_programs(whole)
    differences = job_differences(whole) if told is None else told
    skipped, with_desktop = set(map(id, desktop)), {row.device for row in desktop}
    # By device, the user of each job, or of each process that has no job.
    users: defaultdict[str, dict[str | int, str | None]] = defaultdict(dict)
    for row in sorted(whole.processes, key=lambda row: -(row.device_memory_bytes or 0)):
        if id(row) not in skipped:
            users[row.device].setdefault(row.job or row.pid, row.user)
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    for job in whole.jobs:
        for device_id in job.assigned_devices or () if job.state == "running" else ():
            users[device_id].setdefault(job.id, job.user)
        for finding in job.findings:
            for device_id in finding.devices:
                findings[device_id].append(finding)
                users[device_id] = {job.id: job.user} | users[device_id]

    def owner(key: str | int, user: str | None) -> Owner:
        job = jobs.get(key)
        name = f"{job_title_with_name(job)} {differences.get(job.id, '')}" if job else f"pid {key}"
        return Owner(clean(user or "?"), clean(name.rstrip()), job)

    return [
        Card(
            device,
            list(starmap(owner, islice(users[device.id].items(), _MOST_OWNERS))),
            max(len(users[device.id]) - _MOST_OWNERS, 0),
            device.id in with_desktop,
            findings[device.id],
        )
        for device in devices
    ]


def short_name(device: Device) -> str:
    return clean(device.name).removeprefix("NVIDIA ").removeprefix("GeForce ") or "?"


def model_name(device: Device) -> str:
    return _LESSER_WORDS.sub("", short_name(device))


def has_nothing_to_draw(device: Device) -> bool:
    return device.utilization_percent is None and device.memory_used_bytes is None


def title_style(device: Device, selected: bool) -> str:
    if selected:
        return lines.SELECTED
    return lines.ALERT if has_failed(device) else lines.TITLE


def availability(device: Device) -> Line:
    """A failure says more than that the device is unusable."""
    if has_failed(device):
        return span(clean(device.state), lines.ALERT)
    return span(clean(device.availability), AVAILABILITY_STYLES.get(device.availability, DIM))


def finding_flag(findings: Iterable[Finding]) -> Line:
    words = dict.fromkeys(_FINDING_WORDS.get(each.kind, each.kind) for each in findings)
    return span(clean(f"! {', '.join(words)}"), WARN) if words else EMPTY


def owner_text(owner: Owner, width: int) -> Line:
    """A volunteer's task is known by its project, and by how far it has come."""
    job = owner.job
    if job is None or job.progress_percent is None:
        text = shorten_middle(owner.name, max(width - len(owner.user) - 1, _SHORTEST_NAME))
        return lines.join(span(f"{owner.user} ", BOLD), span(text, ACCENT))
    project = span(clean(job.project or owner.name), BOLD)
    done = span(units.percent(job.progress_percent))
    left = span(f"{units.duration(job.remaining_seconds)} left")
    spare = width - sum(lines.width(each) + 1 for each in (project, done, left))
    name = span(shorten_middle(owner.name, min(spare - 14, 32)), ACCENT) if spare > 26 else EMPTY
    cells = min(spare - lines.width(name) - 1, 24)
    progress = bar(job.progress_percent, cells, ACCENT) if cells >= 6 else EMPTY
    return lines.apart((project, name, progress, done, left), lines.SPACE)


def owners_text(card: Card, width: int) -> Line:
    """At most `width` cells: as many owners as fit, and a count of the others."""
    if not card.owners:
        unseen = card.device.availability in ("busy", "held") or card.device.hidden_processes
        words = "owner not visible" if unseen else "desktop" if card.has_desktop else ""
        return span(words[: max(width, 0)], DIM)
    if any(each.job and each.job.progress_percent is not None for each in card.owners):
        return _listed.__wrapped__(tuple(card.owners), card.more_owners, width)
    # Without their jobs, which change on every tick, most owners read as they did a tick ago.
    owners = tuple(Owner(each.user, each.name, None) for each in card.owners)
    return _listed(owners, card.more_owners, width)


@lru_cache(maxsize=128)
def _listed(owners: tuple[Owner, ...], more: int, width: int) -> Line:
    first, *others = owners
    room = width - len(f" +{len(others) + more}") if others or more else width
    text = owner_text(first, room)
    while others and lines.width(text) + len(others[0].user) + len(others[0].name) + 3 <= room:
        text = lines.apart((text, owner_text(others.pop(0), room - lines.width(text) - 2)))
    if lines.width(text) > room:
        text = lines.fit(text, room)
    return lines.join(text, span(f" +{len(others) + more}", DIM)) if others or more else text


def owners_and_flag(card: Card, width: int) -> Line:
    """Exactly `width` cells."""
    flag = finding_flag(card.findings)
    if lines.width(flag) > width * 3 // 5:
        flag = span("!", WARN)
    room = width - lines.width(flag) - 1 if flag[0] else width
    return lines.fit(lines.apart((owners_text(card, room), flag), lines.SPACE), width)


def temperature(celsius: float | None, cells: int = 0) -> Line:
    text = units.celsius(celsius).rjust(cells)
    if celsius is None or celsius < _WARM_CELSIUS:
        return span(text)
    return span(text, WARN if celsius < HOT_CELSIUS else BAD)


def power(device: Device, with_limit: bool) -> Line:
    """As wide as it is at the limit, so that what is beside it stays in its place."""
    limit = device.power_limit_watts
    cells = len(units.power_of(limit, limit if with_limit else None))
    return span(units.power_of(device.power_watts, limit if with_limit else None).rjust(cells))


def sensors(device: Device, with_limit: bool = True) -> Line:
    heat, has_power = temperature(device.temperature_celsius), device.can_report("power_watts")
    return lines.apart(
        (
            heat if device.can_report("temperature_celsius") else EMPTY,
            span("package", DIM) if device.integrated and with_limit and has_power else EMPTY,
            power(device, with_limit) if has_power else EMPTY,
        )
    )


def free_memory(device: Device) -> int | None:
    """An older accmon does not report it, and then what the driver reserves counts as free."""
    used, total = device.memory_used_bytes, device.memory_total_bytes
    is_older = device.missing.get("memory_free_bytes", "unreported") == "unreported"
    if device.memory_free_bytes is None and is_older and used is not None and total:
        return max(total - used, 0)
    return device.memory_free_bytes


def gibibytes(size: int | None) -> str:
    if size is None:
        return units.number(None)
    return f"{size / (1 << 30):.{1 if size < 99.9 * (1 << 30) else 0}f}"


def memory_style(device: Device) -> str:
    return WARN if (device.memory_percent or 0) >= _NEARLY_FULL_PERCENT else PLAIN


def memory_row(device: Device, width: int, with_label: bool = True) -> Line:
    """A bar, what is used, and what is free."""
    used = units.used_of(device.memory_used_bytes, device.memory_total_bytes).rjust(13)
    unit = " GiB" if width >= 56 or not used.endswith("GiB") else ""
    free = span(f"{gibibytes(free_memory(device)):>4}{unit}", memory_style(device))
    figures = lines.join(span(f" {used}  "), free, span(" free", DIM))
    name = "Shared" if device.memory_shared else vendors.labels_of(device).short_memory
    label = span(f"{name} ", DIM) if with_label else EMPTY
    if device.memory_used_bytes is None:
        why = clean(explain(device.missing.get("memory_used_bytes")))
        return lines.fit(lines.join(label, span(f"{used.strip()}  "), span(why, DIM)), width)
    cells = max(width - lines.width(label) - lines.width(figures), 0)
    return lines.join(label, bar(device.memory_percent, cells, lines.MEMORY), figures)


def facts(device: Device) -> list[Line]:
    """What else is worth a place, the most wanted first. What is unknown or usual is left out."""
    found = []

    def add(label: str, value: float | None, text: str, cells: int = 0) -> None:
        if value is not None:
            found.append(lines.labelled(label, text.rjust(cells)))

    for label, percent in (
        ("SM", device.sm_activity_percent),
        ("tensor", device.tensor_activity_percent),
        ("fan", device.fan_percent),
        ("enc", device.encoder_percent or None),
        ("dec", device.decoder_percent or None),
    ):
        add(label, percent, units.percent(percent), 3)
    if device.compute_mode not in (None, "default"):
        found.append(span(units.text(device.compute_mode), ACCENT))
    if device.sm_clock_hertz is not None:
        found.append(span(units.hertz(device.sm_clock_hertz).rjust(8), DIM))
    for label, received, sent in (
        ("PCIe", device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        ("NVLink", device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    ):
        if received is not None and sent is not None and device.availability != "free":
            found.append(span(f"{label} {units.rate(received + sent):>10}", DIM))
    loads = [each.utilization_percent for each in device.instances if not device.partitions]
    if any(load is not None for load in loads):
        found.append(lines.labelled("cores", " ".join(map(units.percent, loads))))
    if not device.can_report("power_watts"):
        label = f"{vendors.labels_of(device).short_memory} bandwidth"
        add(label, device.memory_bandwidth_percent, units.percent(device.memory_bandwidth_percent))
    add("HLO queue", device.hlo_queue_size, units.number(device.hlo_queue_size))
    add("idle", device.idle_seconds or None, units.duration(device.idle_seconds))
    return found
