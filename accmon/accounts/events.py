"""Things that happened, found by comparing each snapshot with those before it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from accmon.accounts import verdicts
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.namesakes import differences_of
from accmon.formatting import units
from accmon.formatting.text import shorten
from accmon.formatting.words import named
from accmon.model.device import POWER_CAPS, Device
from accmon.model.events import RECORDED_KINDS, Event
from accmon.model.job_report import JobReport
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import FINDING_KINDS, SCHEDULER_KINDS, Job, Snapshot
from accmon.model.times import Instant, epoch

HOT_CELSIUS, _COOLED_CELSIUS = 85, 80
# A GPU leaves and re-enters a limit many times a minute. Within this time, it is the same event.
_QUIET_SECONDS = 300.0
# How long a device must stay free, and how long if it came free not long ago, as in a sweep.
_SETTLE_SECONDS, _SETTLE_AGAIN_SECONDS = 5.0, 30.0
# `idle` clears with the first work, so a server with a request now and then has it again and again.
_FINDING_QUIET_SECONDS = 3600.0
_LONGEST_ARGUMENTS = 200


class EventFinder:
    """Finds the events of one host. It looks only for `kinds`, and may give others on its way."""

    def __init__(
        self,
        last_time: float | None = None,
        kinds: frozenset[str] = RECORDED_KINDS,
        with_already_free: bool = False,
    ) -> None:
        """`last_time` is that of the host's last snapshot in an earlier run."""
        self._previous: Snapshot | None = None
        self._last_time = last_time
        self._failure: str | None = None
        self._devices: dict[str, Device] = {}
        # By device and limit: when it was last seen there.
        self._limited_at: dict[tuple[str, str], float] = {}
        self._quiet = _QUIET_SECONDS
        self._free = _FreeDevices(with_already_free) if "device_free" in kinds else None
        self._jobs = _JobEvents() if kinds & _JobEvents.KINDS else None
        self._findings = _FindingEvents() if kinds & _FindingEvents.KINDS else None

    def add(self, snapshot: Snapshot, accounts: HostAccounts | None = None) -> list[Event]:
        """Jobs' starts and ends need the `accounts` that have just judged the snapshot."""
        now, host = snapshot.timestamp, snapshot.host.name
        previous, self._previous = self._previous, snapshot
        if (state := snapshot.host.state) != "ok":
            if state in ("starting", self._failure):
                return []
            self._failure = state
            return [Event(now, host, None, "state", snapshot.host.detail or state)]
        self._failure = None
        self._quiet = max(_QUIET_SECONDS, snapshot.overdue_after)
        is_unbroken = bool(snapshot.seconds_since(previous))
        events = []
        if self._last_time is not None and not is_unbroken:
            events.append(Event(now, host, None, "gap", gap_text(now - self._last_time)))
        self._last_time = now
        before, self._devices = self._devices, {each.id: each for each in snapshot.devices}
        for device in snapshot.devices:
            events += self._changes(snapshot, device, before.get(device.id))
        for id in before.keys() - self._devices.keys():
            if before[id].state == "ok":
                events.append(_device_event(snapshot, "state", before[id], "no longer listed"))
        if self._jobs and accounts:
            events += self._jobs.add(snapshot, accounts, before, is_unbroken)
        if self._findings:
            events += self._findings.add(snapshot)
        if self._free:
            events += self._free.add(snapshot, is_unbroken)
        return events

    def _changes(
        self, snapshot: Snapshot, device: Device, before: Device | None
    ) -> Iterator[Event]:
        now = snapshot.timestamp
        for xid in device.xids:
            if before is None or xid not in before.xids:
                event = _device_event(snapshot, "xid", device, f"Xid {xid.code}, {xid.meaning}")
                yield event._replace(time=epoch(xid.time))
        was = before.state if before else "ok"
        if device.state != was and {device.state, was} != {"ok", "asleep"}:
            what = "back" if device.state == "ok" else device.state
            yield _device_event(snapshot, "state", device, what)
        for reason in device.slowdowns:
            if not self._was_lately_at(device, reason, now):
                # The recording format has it that this text ends in the reason.
                event = _device_event(snapshot, "throttle", device, f"slowed by its {reason}")
                yield event._replace(is_routine=reason in POWER_CAPS)
            self._limited_at[device.id, reason] = now
        if (celsius := device.temperature_celsius or 0) >= _COOLED_CELSIUS:
            was_hot = self._was_lately_at(device, "hot", now)
            if was_hot or celsius >= HOT_CELSIUS:
                self._limited_at[device.id, "hot"] = now
                if not was_hot:
                    yield _device_event(snapshot, "hot", device, f"hot, at {celsius:.0f}°C")

    def _was_lately_at(self, device: Device, limit: str, now: float) -> bool:
        return abs(now - self._limited_at.get((device.id, limit), -math.inf)) <= self._quiet


def gap_text(seconds: float) -> str:
    if seconds < 0:
        return f"the clock went back {units.duration(-seconds)}"
    return f"not watched for {units.duration(max(seconds, 1))}"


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


def _device_event(snapshot: Snapshot, kind: str, device: Device, what: str) -> Event:
    return Event(snapshot.timestamp, snapshot.host.name, device.id, kind, f"{device.label}: {what}")


class _JobEvents:
    """Reports jobs' starts and ends."""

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
        listed = {job.id: job for job in snapshot.jobs if job.state != "waiting"}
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
                    ends.append(_ended(snapshot, self._running.pop(id), accounts))
            elif id in renamed:
                del self._running[id]
            elif _would_be_listed(snapshot, account.job, is_unbroken and id in self._listed):
                ends.append(_ended(snapshot, self._running.pop(id), accounts))
        self._began = self._began or snapshot.timestamp
        self._listed, self._owners = set(listed), owners
        # One job may end as the next starts. A job that did both within a tick starts first.
        brief = {each.job.id for each in starts if each.job}
        return sorted(ends + starts, key=lambda each: _order(each, brief))

    def _has_just_started(self, snapshot: Snapshot, job: Job, before: Mapping[str, Device]) -> bool:
        # A run whose wait for devices has ended has only an end.
        is_unstarted = job.state == "finished" and job.kind == "process" and job.pid is None
        if self._began is None or is_unstarted:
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


def _ended(snapshot: Snapshot, account: JobAccount, accounts: HostAccounts) -> Event:
    job, arguments = account.job, ""
    # Only our own user's runs have a status, so nobody else's arguments go out in a message.
    if job.kind == "process" and job.exit_status is not None:
        namesakes = (each for each in accounts.jobs.values() if each.job.name == job.name)
        arguments = differences_of([(each.job, each.command) for each in (account, *namesakes)])[0]
    summary: dict[str, Any] = account.summary()
    return end_event(snapshot, JobReport(**summary), arguments)


def end_event(snapshot: Snapshot, job: JobReport, arguments: str = "") -> Event:
    """An outcome that is known comes first. `arguments` tell the job from others of its name."""
    ids = job.devices or job.assigned_devices or ()
    kinds = {each.kind.upper() for each in snapshot.devices if each.id in ids or not ids}
    lived, figures = job.duration_seconds, []
    if job.verdict != "unknown":
        device = kinds.pop() if len(kinds) == 1 else "device"
        figures.append(verdicts.in_retrospect(job.verdict, lived, job.watched_seconds, device)[0])
    if job.verdict == "used" and job.utilization_mean_percent is not None:
        figures.append(f"mean {units.percent(job.utilization_mean_percent)}")
    if job.device_memory_peak_bytes:
        figures.append(f"peak memory {units.size(job.device_memory_peak_bytes)}")
    after, outcome = f"after {units.duration(lived)}", outcome_of(job)
    if outcome.kind == "unknown":
        return job_event(snapshot, "job_ended", job, ids, ", ".join([f"ended {after}", *figures]))
    what = "; ".join(filter(None, (after, job.detail, ", ".join(figures))))
    titled = replace(job, name=f"{job.name} {shorten(arguments, _LONGEST_ARGUMENTS)}".rstrip())
    event = job_event(snapshot, "job_ended", titled, ids, what)
    lead = "succeeded" if outcome.kind == "succeeded" else outcome.words
    return event._replace(text=f"{lead}: {event.text}", job=job)


class _FindingEvents:
    """Reports a finding once, though it may clear and return."""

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


class _FreeDevices:
    """Reports, once, a device that was seen taken and has then been seen free for a while."""

    def __init__(self, with_already_free: bool) -> None:
        self._with_already_free = with_already_free
        self._was_taken: dict[str, bool] = {}
        self._free_since: dict[str, float] = {}
        self._told_at: dict[str, float] = {}

    def add(self, snapshot: Snapshot, is_unbroken: bool) -> Iterator[Event]:
        now = snapshot.timestamp
        since, self._free_since = self._free_since if is_unbroken else {}, {}
        for device in snapshot.devices:
            id = device.id
            if device.availability not in ("free", "unknown"):
                self._was_taken[id] = True
            elif device.availability == "free" and self._was_taken.get(id, self._with_already_free):
                began = self._free_since[id] = since.get(id, now)
                is_again = abs(now - self._told_at.get(id, -math.inf)) <= _QUIET_SECONDS
                if now - began >= (_SETTLE_AGAIN_SECONDS if is_again else _SETTLE_SECONDS):
                    self._was_taken[id], self._told_at[id] = False, now
                    yield _device_event(snapshot, "device_free", device, _free_text(device))


def _free_text(device: Device) -> str:
    size = device.memory_free_bytes
    spare = "" if size is None else f", {units.size(size)}"
    return f"free ({device.name}{spare})"
