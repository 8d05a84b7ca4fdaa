"""The pieces that all of a device's forms share: its state, its readings, and who is on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, starmap
from typing import NamedTuple

from accmon import vendors
from accmon.accounts import verdicts
from accmon.accounts.availability import split_desktop
from accmon.accounts.events import HOT_CELSIUS
from accmon.accounts.history import Key
from accmon.accounts.hosts import percent_of
from accmon.accounts.namesakes import job_differences
from accmon.formatting import units
from accmon.formatting.text import DASH, shorten, shorten_middle
from accmon.model.device import Device, Instance
from accmon.model.snapshot import Finding, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import ACCENT, BAD, BOLD, DIM, EMPTY, PLAIN, SPACE, WARN, Line, span
from accmon.tui.drawing.graphs import NEARLY_FULL_PERCENT, Plot, bar

AVAILABILITY_STYLES = {
    "free": lines.FREE,
    "busy": PLAIN,
    "held": lines.HELD,
    "allocated": ACCENT,
    "unusable": lines.ALERT,
}
# For a figure in GiB.
MEMORY_CELLS = 4
_GIB = 1 << 30
_USUAL_CAPTION_CELLS = len(" 12.9/40.0 GiB 27.1 free")
_WHOLE_CAPTION_CELLS = len(" 12.9/40.0 GiB  27.1 GiB free")
_WARM_CELSIUS = HOT_CELSIUS - 5
_SHORTEST_NAME = 6
_MOST_OWNERS = 4
UTIL_CAPTION_CELLS = len("Util 100%")
_USE_BAR_CELLS = 10
# A device is busy and yet nearly empty from this utilisation, below this use and this power.
_BUSY_PERCENT, _EMPTY_PERCENT, _LOW_POWER_PERCENT = 80, 15, 50


class DeviceOwner(NamedTuple):
    user: str
    name: str
    job: Job | None


class DeviceCard(NamedTuple):
    """A device together with who is on it."""

    device: Device
    # Those with a finding, then those with the most memory, then those that are not on it yet.
    owners: list[DeviceOwner]
    # How many are left out of `owners`, since no form has room for them.
    more_owners: int
    has_desktop: bool
    findings: list[Finding]


# Its state and its readings


def has_failed(device: Device) -> bool:
    """A state that this accmon does not know counts as a failure."""
    return device.state not in ("ok", "asleep")


def title_style(device: Device, selected: bool = False) -> str:
    if selected:
        return lines.SELECTED
    return lines.ALERT if has_failed(device) else lines.TITLE


def availability(device: Device) -> Line:
    """A failure says more than that the device is unusable."""
    if has_failed(device):
        return span(clean(device.state), lines.ALERT)
    value = device.availability
    return span(wording.availability(value), AVAILABILITY_STYLES.get(value, DIM))


def temperature(celsius: float | None, cells: int = 0) -> Line:
    text = units.celsius(celsius).rjust(cells)
    if celsius is None or celsius < _WARM_CELSIUS:
        return span(text)
    return span(text, WARN if celsius < HOT_CELSIUS else BAD)


def power(device: Device, with_limit: bool) -> str:
    """As wide as it is at the limit, so that what is beside it stays in its place."""
    limit = device.power_limit_watts
    cells = len(units.power_of(limit, limit if with_limit else None))
    return units.power_of(device.power_watts, limit if with_limit else None).rjust(cells)


def sensors(device: Device, with_limit: bool = True) -> Line:
    heat, has_power = temperature(device.temperature_celsius), device.can_report("power_watts")
    return lines.apart(
        (
            heat if device.can_report("temperature_celsius") else EMPTY,
            span("package", DIM) if device.integrated and with_limit and has_power else EMPTY,
            span(power(device, with_limit)) if has_power else EMPTY,
        )
    )


def memory_title(device: Device) -> str:
    return "Shared" if device.memory_shared else vendors.labels_of(device).short_memory


def free_memory(device: Device) -> Line:
    """In GiB."""
    percent = percent_of(device.memory_used_bytes, device.memory_total_bytes) or 0
    text = units.gibibytes(device.memory_free_bytes, MEMORY_CELLS).rjust(MEMORY_CELLS)
    return span(text, WARN if percent >= NEARLY_FULL_PERCENT else PLAIN)


def use_style(device: Device) -> str:
    """Yellow for "100%, and nearly empty". Integer work shows in no unit, but does draw power."""
    compute, bandwidth = device.compute_percent, device.bandwidth_percent
    if compute is None or bandwidth is None or max(compute, bandwidth) >= _EMPTY_PERCENT:
        return PLAIN
    power = percent_of(device.power_watts, device.power_limit_watts) or 0
    is_busy = (device.utilization_percent or 0) >= _BUSY_PERCENT
    return WARN if is_busy and power < _LOW_POWER_PERCENT else PLAIN


def use(device: Device, cells: int, part: Instance | None = None) -> Line:
    """How much of its compute and memory bandwidth is used, or of a partition's.

    With bars, in words or in brief, as `cells` allow. Empty if it is unknown, or cannot fit.
    """
    percents = (part or device).compute_percent, (part or device).bandwidth_percent
    if percents == (None, None):
        return EMPTY
    style, words = PLAIN if part else use_style(device), wording.use_labels(device)
    for labels, bar_cells in (words, _USE_BAR_CELLS), (words, 0), (("comp", "bw"), 0):
        known = [pair for pair in zip(labels, percents, strict=True) if pair[1] is not None]
        texts = (
            lines.apart(
                (
                    lines.labelled(label, units.percent(percent).rjust(3), style),
                    bar(percent, bar_cells, lines.UTIL if style == PLAIN else style),
                ),
                SPACE,
            )
            for label, percent in known
        )
        # Each has two blanks after it but the last, and a blank and a figure after its label.
        if sum(len(label) + 6 + bar_cells + bool(bar_cells) for label, _ in known) - 2 <= cells:
            return lines.apart(texts)
    return EMPTY


def facts(device: Device) -> Iterator[Line]:
    """What else is worth a place, the most wanted first. What is unknown or usual is left out."""
    has_multiprocessors = device.sm_activity_percent is not None
    for label, percent in (
        ("SM", device.sm_activity_percent),
        ("tensor", device.tensor_activity_percent if has_multiprocessors else None),
        ("fan", device.fan_percent),
        ("enc", device.encoder_percent or None),
        ("dec", device.decoder_percent or None),
    ):
        if percent is not None:
            yield lines.labelled(label, units.percent(percent).rjust(3))
    if device.compute_mode not in (None, "default"):
        yield span(units.text(device.compute_mode), ACCENT)
    if device.sm_clock_hertz is not None:
        yield span(units.hertz(device.sm_clock_hertz).rjust(8), DIM)
    for label, received, sent in (
        ("PCIe", device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        ("NVLink", device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    ):
        if received is not None and sent is not None and device.availability != "free":
            yield span(f"{label} {units.rate(received + sent):>10}", DIM)
    percents = [each.utilization_percent for each in device.instances if not device.partitions]
    if any(each is not None for each in percents):
        yield lines.labelled("cores", " ".join(map(units.percent, percents)))
    if device.hlo_queue_size is not None:
        yield lines.labelled("HLO queue", units.number(device.hlo_queue_size))
    if device.idle_seconds:
        yield lines.labelled("idle", units.duration(device.idle_seconds))


# Its plots


def utilization_plot(device: Device, width: int) -> Plot:
    """Its caption has the `use`, if that fits."""
    key, title = "utilization_percent", vendors.labels_of(device).short_utilization
    why = wording.why_missing(device, key) if device.utilization_percent is None else ""
    figure, aside = wording.reading(device, key), use_beside_utilization(device, width)
    if aside[0]:
        figure, aside = figure.ljust(4), lines.join(lines.GAP, aside)
    return Plot(title, figure, ("utilization", device.id), lines.UTIL, aside=aside, why_blank=why)


def use_beside_utilization(device: Device, width: int) -> Line:
    return use(device, width - UTIL_CAPTION_CELLS - lines.width(lines.GAP))


def memory_plot(device: Device, width: int) -> Plot:
    """Its caption has what is used and free. A narrow one loses the second unit, then the total."""
    used, total, title = device.memory_used_bytes, device.memory_total_bytes, memory_title(device)
    figure, room = units.gibibytes(used, MEMORY_CELLS), width - len(title)
    if total and room >= _USUAL_CAPTION_CELLS:
        figure += f"/{units.gibibytes(total, MEMORY_CELLS)}"
    free = lines.join(SPACE, free_memory(device))
    if room >= _WHOLE_CAPTION_CELLS:
        free = lines.join(SPACE, free, span(" GiB"))
    why = "" if total else "its size is unknown"
    return Plot(
        title,
        figure if figure == DASH else f"{figure} GiB",
        ("memory", device.id),
        lines.MEMORY,
        full=(total or 0) / _GIB,
        aside=EMPTY if device.memory_free_bytes is None else lines.join(free, span(" free", DIM)),
        why_blank=wording.why_missing(device, "memory_used_bytes") if used is None else why,
    )


def held_plot(title: str, held: int | None, total: int | None, key: Key) -> Plot:
    """Some of a device's memory, against the whole of it."""
    return Plot(title, units.size(held), key, lines.MEMORY, (total or 0) / _GIB)


def sensor_plots(device: Device) -> list[Plot]:
    """Those that the device has readings for."""
    id, found = device.id, []
    if device.temperature_celsius is not None:
        heat = units.celsius(device.temperature_celsius)
        found.append(Plot("Temp", heat, ("temperature", id), lines.HEAT))
    if device.power_watts is not None and (limit := device.power_limit_watts):
        title, watts = "Package" if device.integrated else "Power", units.watts(device.power_watts)
        found.append(Plot(title, watts, ("power", id), lines.POWER, limit))
    if device.fan_percent is not None:
        found.append(Plot("Fan", units.percent(device.fan_percent), ("fan", id), lines.HOST))
    return found


# Who is on it


def cards_of(whole: Snapshot, devices: Iterable[Device]) -> list[DeviceCard]:
    """`whole` is from before any filter, which must not hide who has a device."""
    jobs: dict[str | int, Job] = {job.id: job for job in whole.jobs}
    desktop, told = desktop_programs(whole), job_differences(whole)
    skipped, with_desktop = set(map(id, desktop)), {row.device for row in desktop}
    # By device, the user of each job, or of each process that has no job.
    users: defaultdict[str, dict[str | int, str | None]] = defaultdict(dict)
    for row in sorted(whole.processes, key=lambda row: -(row.device_memory_bytes or 0)):
        if id(row) not in skipped:
            users[row.device].setdefault(row.job or row.pid, row.user)
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    for job in whole.jobs:
        for device_id in wording.claimed_devices(job):
            users[device_id].setdefault(job.id, job.user)
        for finding in job.findings:
            for device_id in finding.devices:
                findings[device_id].append(finding)
                users[device_id] = {job.id: job.user} | users[device_id]

    def owner(key: str | int, user: str | None) -> DeviceOwner:
        job = jobs.get(key)
        name = wording.job_title_with_name(job, told.get(job.id, "")) if job else f"pid {key}"
        return DeviceOwner(clean(user or "?"), clean(name), job)

    return [
        DeviceCard(
            device,
            list(starmap(owner, islice(users[device.id].items(), _MOST_OWNERS))),
            max(len(users[device.id]) - _MOST_OWNERS, 0),
            device.id in with_desktop,
            findings[device.id],
        )
        for device in devices
    ]


def desktop_programs(snapshot: Snapshot) -> list[Process]:
    if not (drawing := [row for row in snapshot.processes if "G" in row.type]):
        return []
    jobs = {job.id: job for job in snapshot.jobs}
    on_devices = ((d, [row for row in drawing if row.device == d.id]) for d in snapshot.devices)
    return [row for device, rows in on_devices for row in split_desktop(device, rows, jobs)[0]]


def is_reserved(card: DeviceCard) -> bool:
    return card.device.availability == "allocated" and bool(card.owners)


def availability_and_user(card: DeviceCard) -> Line:
    """Such as "busy", or "reserved for ml02"."""
    state = availability(card.device)
    if is_reserved(card) and not has_failed(card.device):
        return lines.join(state, span(f" for {shorten(card.owners[0].user, 12)}", ACCENT))
    return state


def finding_flag(card: DeviceCard) -> Line:
    return span(f"! {verdicts.findings_in_brief(card.findings)}", WARN) if card.findings else EMPTY


def owner_text(owner: DeviceOwner, width: int) -> Line:
    """A volunteer's task is known by its project, and by how far it has come."""
    job = owner.job
    if job is None or job.progress_percent is None:
        # A name is known by its start, but a task and a sweep's run differ from others at the end.
        is_sweep = job and job.kind == "process" and " " in owner.name
        cut = shorten_middle if is_sweep or (job and job.kind == "boinc") else shorten
        text = cut(owner.name, max(width - len(owner.user) - 1, _SHORTEST_NAME))
        return lines.join(span(f"{owner.user} ", BOLD), span(text, ACCENT))
    project = span(clean(job.project or owner.name), BOLD)
    done = span(units.percent(job.progress_percent))
    left = span(f"{units.duration(job.remaining_seconds)} left")
    spare = width - sum(lines.width(each) + 1 for each in (project, done, left))
    name = span(shorten_middle(owner.name, min(spare - 14, 32)), ACCENT) if spare > 26 else EMPTY
    cells = min(spare - lines.width(name) - 1, 24)
    progress = bar(job.progress_percent, cells, ACCENT) if cells >= 6 else EMPTY
    return lines.apart((project, name, progress, done, left), SPACE)


def owners_text(card: DeviceCard, width: int) -> Line:
    """At most `width` cells: as many owners as fit, and a count of the others."""
    if not card.owners:
        unseen = card.device.availability in ("busy", "held") or card.device.hidden_processes
        words = "owner not visible" if unseen else "desktop" if card.has_desktop else ""
        return span(words[: max(width, 0)], DIM)
    (first, *others), more = card.owners, card.more_owners
    room = width - len(f" +{len(others) + more}") if others or more else width
    text = owner_text(first, room)
    while others and lines.width(text) + len(others[0].user) + len(others[0].name) + 3 <= room:
        text = lines.apart((text, owner_text(others.pop(0), room - lines.width(text) - 2)))
    if lines.width(text) > room:
        text = lines.fit(text, room)
    return lines.join(text, span(f" +{len(others) + more}", DIM)) if others or more else text


def owners_and_flag(card: DeviceCard, width: int) -> Line:
    """Exactly `width` cells."""
    flag = finding_flag(card)
    if lines.width(flag) > width * 3 // 5:
        flag = span("!", WARN)
    room = width - lines.width(flag) - 1 if flag[0] else width
    # It follows the device's state, as in "reserved for ml02".
    lead = span("for ", ACCENT) if is_reserved(card) else EMPTY
    owners = lines.join(lead, owners_text(card, room - lines.width(lead)))
    return lines.fit(lines.apart((owners, flag), SPACE), width)
