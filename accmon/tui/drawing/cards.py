"""A device together with who is on it, and how that reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice, starmap
from typing import NamedTuple

from accmon.accounts.availability import split_desktop
from accmon.formatting import units
from accmon.formatting.text import shorten, shorten_middle
from accmon.model.device import Device
from accmon.model.snapshot import Finding, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output.job_columns import job_differences, job_title_with_name
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import bar
from accmon.tui.drawing.lines import ACCENT, BOLD, DIM, EMPTY, WARN, Line, span

_SHORTEST_NAME = 6
_MOST_OWNERS = 4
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


def finding_flag(findings: Iterable[Finding]) -> Line:
    words = dict.fromkeys(_FINDING_WORDS.get(each.kind, each.kind) for each in findings)
    return span(clean(f"! {', '.join(words)}"), WARN) if words else EMPTY


def short_name(title: str, job: Job | None, cells: int) -> str:
    """A name is known by its start, but a task and a sweep's run differ from others at the end."""
    differs_at_end = job and (job.kind == "boinc" or (job.kind == "process" and " " in title))
    return shorten_middle(title, cells) if differs_at_end else shorten(title, cells)


def owner_text(owner: Owner, width: int) -> Line:
    """A volunteer's task is known by its project, and by how far it has come."""
    job = owner.job
    if job is None or job.progress_percent is None:
        text = short_name(owner.name, job, max(width - len(owner.user) - 1, _SHORTEST_NAME))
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
    return _listed(tuple(card.owners), card.more_owners, width)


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
