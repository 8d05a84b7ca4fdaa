"""Gathers a running job's evidence on each tick, and applies the rules to it once a minute."""

from operator import attrgetter
from zlib import crc32

from msgspec import Struct

from accmon.accounts.findings import health, work
from accmon.accounts.findings.case import LASTING_SECONDS, Case, Part, minutes_in
from accmon.accounts.findings.minutes import Minute, Past, Use, add_load, add_sample
from accmon.accounts.findings.orphans import orphaned, orphans_among
from accmon.accounts.usage import Usage
from accmon.model.snapshot import Finding, Job, Snapshot

# Evidence outlasts a restart or a dropped connection, but not a break in which much may change.
_LONGEST_GAP_SECONDS = 300
_SAMPLE_SECONDS = 9.5
# A reading without the driver's mean is one glance, and speaks for no longer than this.
_LONGEST_GLANCE_SECONDS = 150
_MOST_MINUTES = 30


class Evidence(Struct, array_like=True, gc=False):
    """Recordings store it by position: add new fields at the end, with a default."""

    last_seen: float
    last_worked: float
    sampled_at: float = 0.0
    judge_at: float = 0.0
    current: Minute | None = None
    # This and Place.rows are tuples, which the garbage collector stops searching. With 256 hosts,
    # lists made a full collection take 53 ms instead of 42.
    minutes: tuple[Minute, ...] = ()
    # By device id.
    pasts: dict[str, Past] = {}
    orphaned_since: float | None = None
    findings: tuple[Finding, ...] = ()

    def reaches(self, now: float, seconds: float) -> bool:
        """Whether a tick of `seconds` that ends `now` carries on from this evidence."""
        return 0 <= now - self.last_seen <= seconds + _LONGEST_GAP_SECONDS

    @property
    def is_long_enough(self) -> bool:
        """Whether every rule has had the time that it needs."""
        return bool(self.minutes) and self.last_seen - self.minutes[0].start >= LASTING_SECONDS

    def add(self, snapshot: Snapshot, job: Job, usage: Usage, now: float, seconds: float) -> None:
        self.last_seen = now
        if usage.peak or usage.may_have_worked:
            self.last_worked = now
            if self.findings:
                self.findings = tuple(each for each in self.findings if each.kind != "idle")
        if not seconds:
            return
        if (minute := self.current) is None:
            minute = self.current = Minute(round(now - seconds, 3))
            self.judge_at, self.sampled_at = _end_of_minute(job, minute.start), 0.0
        if seconds > _LONGEST_GLANCE_SECONDS and any(
            place.device.utilization_mean_percent is None for place in usage.places
        ):
            seconds = _LONGEST_GLANCE_SECONDS
        minute.ticks += 1
        minute.milliseconds += round(1000 * seconds)
        if is_sampled := now - self.sampled_at >= _SAMPLE_SECONDS:
            self.sampled_at = now
        for place in usage.places:
            id = place.device.id
            use = minute.uses.get(id) or minute.uses.setdefault(id, Use())
            past = self.pasts.get(id) or self.pasts.setdefault(id, Past())
            add_load(use, past, place)
            if is_sampled:
                add_sample(use, past, place)
        if now >= self.judge_at:
            self._close(minute)
            self._judge(snapshot, job, usage, now)

    def _close(self, minute: Minute) -> None:
        for id, use in minute.uses.items():
            if use.ticks:
                self.pasts[id].learn(use, minute.milliseconds / 1000)
        self.current = None
        minutes = (*self.minutes, minute)
        self.minutes = minutes[-(minutes_in(minutes, LASTING_SECONDS) or _MOST_MINUTES) :]

    def _judge(self, snapshot: Snapshot, job: Job, usage: Usage, now: float) -> None:
        parts = [
            Part(
                place, self.pasts[place.device.id], [m.known(place.device.id) for m in self.minutes]
            )
            for place in usage.places
            if not place.rows or any(row.type != "G" for row in place.rows)
        ]
        standing = {finding.kind: finding for finding in self.findings}
        case = Case(snapshot, job, now, self.minutes, parts, self.last_worked, standing)
        found = [health.throttled(case)]
        if case.is_long_enough:
            stopped = work.idle(case) or health.stalled(case)
            found += [stopped, health.memory_growth(case)]
            # A job that is idle or hung is uneven too, which would only distract.
            if not stopped:
                found += [work.unused_device(case), work.starved(case)]
                if not health.may_be_stalled(case):
                    found.append(work.imbalance(case))
        if orphans := orphans_among(job, [row for place in usage.places for row in place.rows]):
            self.orphaned_since = self.orphaned_since or now
            found.append(orphaned(case, orphans, self.orphaned_since))
        else:
            self.orphaned_since = None
        self.findings = tuple(sorted(filter(None, found), key=attrgetter("since", "kind")))


def _end_of_minute(job: Job, start: float) -> float:
    """Tied to the clock, so that two monitors agree, at a second that spreads the jobs' judging."""
    second = crc32(job.id.encode(errors="surrogatepass")) % 60
    return start + 60 - (start - second) % 60


def is_whole(snapshot: Snapshot, job: Job, usage: Usage) -> bool:
    """False where a filter has left out some of the job's devices or processes."""
    if len(usage.places) < len(job.devices):
        return False
    if not snapshot.hidden_devices:
        return True
    shown = {device.id for device in snapshot.devices}
    return shown.issuperset(job.devices + (job.assigned_devices or ()))
