"""The events of jobs: their starts, their ends and their findings."""

import math
from collections.abc import Iterator, Mapping, Sequence

from accmon.accounts import verdicts
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.events import Event
from accmon.model.snapshot import FINDING_KINDS, SCHEDULER_KINDS, Device, Job, Snapshot
from accmon.model.times import Instant

# `idle` clears with the first work, so a server with a request now and then has it again and again.
_FINDING_QUIET_SECONDS = 3600.0


def job_event(snapshot: Snapshot, kind: str, job: Job, ids: Sequence[str], what: str) -> Event:
    """`ids` are the devices concerned, and `what` follows the job's name."""
    name = job.name
    if job.kind in SCHEDULER_KINDS:
        name = f"{job.kind} {name} {job.application or ''}".rstrip()
    places = named(each for each in snapshot.devices if each.id in ids)
    facts = ", ".join(filter(None, (job.user, f"pid {job.pid}" if job.pid else None, places)))
    text = f"{name} ({facts}) {what}" if facts else f"{name} {what}"
    device = ids[0] if len(ids) == 1 else None
    return Event(snapshot.timestamp, snapshot.host.name, device, kind, text, job)


class JobEvents:
    KINDS = frozenset({"job_started", "job_ended"})

    def __init__(self) -> None:
        self._began: float | None = None
        # The jobs that have not been seen to end.
        self._running: dict[str, JobAccount] = {}
        self._listed: set[str] = set()
        # The job of each process on the last tick, by its pid and start.
        self._owners: dict[tuple[int, Instant | None], str] = {}

    def add(
        self,
        snapshot: Snapshot,
        accounts: HostAccounts,
        before: Mapping[str, Device],
        is_unbroken: bool,
    ) -> list[Event]:
        """`before` has the devices of the last snapshot that held readings."""
        listed = {job.id: job for job in snapshot.jobs}
        owners = {(row.pid, row.started): row.job for row in snapshot.processes if row.job}
        # A job gets another id when BOINC or a scheduler, asked in the background, claims it.
        renamed = {old: owners[key] for key, old in self._owners.items() if key in owners}
        continued = set(renamed.values())
        starts, ends = [], []
        for id, job in listed.items():
            if id in self._running or (job.state == "finished" and id in self._listed):
                continue
            if job.state == "finished" and self._began is None:
                continue
            self._running[id] = accounts.jobs[id]
            if id not in continued and self._has_just_started(snapshot, job, before):
                places = job.devices or job.assigned_devices or ()
                starts.append(job_event(snapshot, "job_started", job, places, "started"))
        for id, account in list(self._running.items()):
            if id in listed:
                if listed[id].state == "finished":
                    ends.append(_ended(snapshot, self._running.pop(id)))
            elif id in renamed:
                del self._running[id]
            elif _would_be_listed(snapshot, account.job, is_unbroken and id in self._listed):
                ends.append(_ended(snapshot, self._running.pop(id)))
        self._began = self._began or snapshot.timestamp
        self._listed, self._owners = set(listed), owners
        # One job may end as the next starts. A job that did both within a tick starts first.
        brief = {each.job.id for each in starts if each.job}
        return sorted(ends + starts, key=lambda each: _order(each, brief))

    def _has_just_started(self, snapshot: Snapshot, job: Job, before: Mapping[str, Device]) -> bool:
        if self._began is None:
            return False
        age = snapshot.age_of(job) if job.started else job.elapsed_seconds
        if age is not None and snapshot.timestamp - age >= self._began:
            return True
        # It may be older than the watching. It has started only if it was seen not to be there.
        is_given_devices = job.kind == "boinc" or job.kind in SCHEDULER_KINDS
        was_in_view = all(id in before and before[id].is_read for id in job.devices)
        return bool(job.devices) and was_in_view and not is_given_devices


def _order(event: Event, brief: set[str]) -> int:
    if event.kind == "job_started":
        return 1
    return 2 if event.job and event.job.id in brief else 0


def _would_be_listed(snapshot: Snapshot, job: Job, was_just_listed: bool) -> bool:
    """Whether its absence shows that it has ended."""
    if job.kind == "boinc" and any(each.state == "failed" for each in snapshot.job_sources):
        return False
    # A collector lists a job that it knows until it has seen it end. A new one knows none.
    read = {each.id for each in snapshot.devices if each.is_read}
    return was_just_listed or read.issuperset(job.devices or job.assigned_devices or ())


def _ended(snapshot: Snapshot, account: JobAccount) -> Event:
    job = account.job
    ids = account.devices or job.assigned_devices or ()
    kinds = {each.kind.upper() for each in snapshot.devices if each.id in ids}
    facts = [f"ended after {units.duration(account.duration_seconds)}"]
    if job.exit_status is not None:
        facts.append(f"exit {job.exit_status}")
    if account.verdict != "unknown":
        words, _ = verdicts.in_words(account, False, kinds.pop() if len(kinds) == 1 else "device")
        facts.append(words.rpartition(", ")[0])
    if account.verdict == "used" and account.mean_percent is not None:
        facts.append(f"mean {units.percent(account.mean_percent)}")
    if account.peak_memory_bytes:
        facts.append(f"peak memory {units.size(account.peak_memory_bytes)}")
    return job_event(snapshot, "job_ended", job, ids, ", ".join(facts))


class FindingEvents:
    KINDS = frozenset(FINDING_KINDS)

    def __init__(self) -> None:
        # By job and kind: when it last stood.
        self._stood_at: dict[tuple[str, str], float] = {}

    def add(self, snapshot: Snapshot) -> Iterator[Event]:
        for job in snapshot.jobs:
            for finding in job.findings:
                now, key = snapshot.timestamp, (job.id, finding.kind)
                if abs(now - self._stood_at.get(key, -math.inf)) > self._quiet(snapshot):
                    self._forget_old(snapshot)
                    what = f"is flagged {finding.kind}: {finding.summary}"
                    yield job_event(snapshot, finding.kind, job, finding.devices, what)
                self._stood_at[key] = now

    @staticmethod
    def _quiet(snapshot: Snapshot) -> float:
        return max(_FINDING_QUIET_SECONDS, snapshot.overdue_after)

    def _forget_old(self, snapshot: Snapshot) -> None:
        oldest = snapshot.timestamp - self._quiet(snapshot)
        self._stood_at = {key: at for key, at in self._stood_at.items() if at >= oldest}
