"""Keeps the account of one process and its descendants, for `accmon run` and for `track`."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from accmon import log, system
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import Fleet
from accmon.accounts.job import LONE_SAMPLE_SECONDS, JobAccount
from accmon.accounts.profile import Profile
from accmon.accounts.verdicts import why_unknown
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.filters import Filters
from accmon.model.job_report import JobReport
from accmon.model.outcome import outcome_of
from accmon.model.settings import Followed, Settings
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Job, Snapshot
from accmon.model.times import instant
from accmon.output.wording import why_no_device
from accmon.run.causes import Evidence
from accmon.run.summary import summary, why_none_was_read
from accmon.sources.local import LocalSource

# More than the default interval leaves unwatched after the last tick.
_NOTABLE_TAIL_SECONDS = 2.0
# Until it has been seen at work, a process is looked for this often, whatever the interval.
_SEARCH_SECONDS = 1.0
# A driver that is slow or hung must not hold a block of code up for long.
_FIRST_TICK_SECONDS = 5.0
# At the end: the wait for a last tick, and for that and the collector's end together.
_COMMAND_END_SECONDS = 0.8, 1.0
_BLOCK_END_SECONDS = 2.0, 3.0


class TrackedJob(Struct):
    """What a tracker has found."""

    account: JobAccount
    # The newest snapshot, from before the filters.
    latest: Snapshot | None = None
    # Why the watching ended early.
    failure: str | None = None
    # Why some of the job's work may have been missed.
    unwatched: str | None = None
    # The likely cause of the command's failure.
    cause: str | None = None

    @classmethod
    def never_watched(cls, job: Job, started: float, seconds: float) -> "TrackedJob":
        return cls(JobAccount(_as_ours(job, started), started, started + seconds, age=seconds))

    @property
    def misplaced(self) -> str | None:
        """Says so where it has opened a device that it was not given."""
        given, used = self.account.job.assigned_devices, self.account.devices
        devices = self.latest.devices if self.latest and given else ()
        others = named(each for each in devices if each.id in used and each.id not in (given or ()))
        own = named(each for each in devices if each.id in (given or ()))
        return f"was given {own}, but ran on {others}" if own and others else None

    def record(self) -> dict[str, Any]:
        """As `--report` has it. After a failure, `detail` would be taken for its cause."""
        job = self.account.job
        detail = "; ".join(filter(None, (self.cause, self.misplaced)))
        return self.account.summary() | {
            "detail": detail or (None if job.exit_status else job.detail)
        }

    def as_report(self) -> JobReport:
        """As `track` gives it."""
        job = msgspec.convert(msgspec.to_builtins(self.record()), JobReport)
        if self.latest and not self.latest.devices:
            return replace(job, detail=" ".join(map(str.strip, why_no_device(self.latest))))
        detail = self.failure or job.detail or self.unwatched or why_unknown(self.account)
        return replace(job, detail=detail)


class JobTracker:
    """Follows a job on a thread of its own.

    The job is a command, from its start to its end, or, where its leader is this very process,
    a block of code. A block begins with the first readings, and the process outlives it.
    """

    def __init__(
        self,
        followed: Followed,
        job: Job,
        settings: Settings,
        filters: Filters,
        after_update: Callable[["JobTracker"], None] = lambda _: None,
    ) -> None:
        """`job` has the id, the names and the devices that were given.

        `after_update` is called on the thread. An exception from it ends the watching.
        """
        self._accounts, self._profile = HostAccounts(), Profile()
        self._pid, self.job, self._filters = followed.leader, job, filters
        self._interval, self._after_update = settings.interval, after_update
        self._is_block = followed.leader == os.getpid()
        self._last_tick_seconds, self._closing_seconds = (
            _BLOCK_END_SECONDS if self._is_block else _COMMAND_END_SECONDS
        )
        # By time.time(), and by time.monotonic().
        self._started = followed.started
        self._began = time.monotonic() - (time.time() - followed.started)
        self._has_begun = threading.Event()
        if not self._is_block:
            self._has_begun.set()
        self._latest: Snapshot | None = None
        self._account: JobAccount | None = None
        self._failure: str | None = None
        self._evidence = Evidence(followed.started, job.assigned_devices or ())
        self._whole_host = Fleet()
        self._lock = threading.Lock()
        self._asked_at = 0.0
        self._wants_tick = self._ended = self._has_failed = self._is_final = False
        settings = replace(settings, topology=False, followed=followed)
        self._source = LocalSource(settings, "disown" if self._is_block else "fork")
        self._thread = threading.Thread(target=self._watch, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._source.close()
            raise

    def wait_until_watched(self) -> None:
        """Before a block runs."""
        self._has_begun.wait(_FIRST_TICK_SECONDS)
        with self._lock:
            if not self._has_begun.is_set():
                self._begin_block()

    def look_now(self) -> None:
        """Have `after_update` called at once, and again after a tick. It does not block."""
        if not self._wants_tick:
            self._wants_tick = True
            self._source.interrupt()

    @property
    def seconds(self) -> float:
        """Since the job began."""
        return time.monotonic() - self._began

    def so_far(self) -> TrackedJob:
        return self._job_after(self.seconds)

    def finish(
        self, seconds: float, status: int | None = None, signal: str | None = None
    ) -> TrackedJob:
        """Stop watching a job that has lasted `seconds`."""
        self._has_failed, self._ended = bool(status), True
        self._source.interrupt()
        self._thread.join(self._closing_seconds)
        with self._lock:
            self._is_final = True
        job = self._job_after(seconds)
        ended = replace(job.account.job, state="finished", exit_status=status, exit_signal=signal)
        job.account.job = ended
        if outcome_of(ended).is_failure:
            job.cause = self._evidence.likely_cause(ended, self._started + seconds)
        return job

    def summary_of(self, job: TrackedJob) -> str:
        """The text for stderr. Call `finish` first: the thread changes the accounts until then."""
        problem = job.failure or why_none_was_read(job.latest, self._filters) or job.unwatched
        notes = ("cause", job.cause), ("wrong GPU", job.misplaced)
        return summary(job.account, self._accounts, self._profile, self._started, problem, notes)

    def _job_after(self, seconds: float) -> TrackedJob:
        """With a copy of the account, for the first `seconds` of a job that is still running."""
        started = self._started
        with self._lock:
            account = replace(self._account or JobAccount(self.job, started, started + seconds))
        account.age = seconds
        account.watched_seconds = min(account.watched_seconds, seconds)
        unwatched = None
        if account.verdict != "used" and (missed := _unwatched_seconds(account, started, seconds)):
            account.miss(ticks=math.ceil(missed / min(self._interval, _SEARCH_SECONDS)))
            unwatched = f"{units.duration(missed)} of it were not watched"
        known = self.job
        account.job = replace(
            _as_ours(account.job, started),
            id=known.id,
            name=known.name,
            application=known.application,
            command=known.command,
            assigned_devices=known.assigned_devices or account.job.assigned_devices,
            state="running",
        )
        return TrackedJob(account, self._latest, self._failure, unwatched)

    def _watch(self) -> None:
        try:
            while not self._ended:
                self._take(_SEARCH_SECONDS / 4 if self._is_searching else self._interval + 1)
                if self._wants_tick or self._is_search_due():
                    self._wants_tick, self._asked_at = False, time.time()
                    self._source.ask_for_tick()
                self._after_update(self)
            self._take(0)
            # A command's only work may have come after the last tick. A block's process lives
            # on, and may now be at its peak. A failure's cause may show only now.
            if self._is_block or self._has_failed or self._has_seen_no_work:
                self._take_last_tick()
        except Exception as error:
            log.exception("watching the command", error)
            is_explained = isinstance(error, Failure)
            self._failure = str(error) if is_explained else f"the watching failed: {error!r}"
        finally:
            self._source.close()

    @property
    def _has_seen_no_work(self) -> bool:
        return self._account is not None and self._account.verdict != "used"

    @property
    def _is_searching(self) -> bool:
        return self._has_seen_no_work and self._interval > _SEARCH_SECONDS

    def _is_search_due(self) -> bool:
        """Only once the last request has been answered, so that none pile up."""
        if not (self._is_searching and self._latest):
            return False
        return self._asked_at <= self._latest.timestamp <= time.time() - _SEARCH_SECONDS

    def _take_last_tick(self) -> None:
        asked_at, deadline = time.time(), time.monotonic() + self._last_tick_seconds
        self._source.ask_for_tick()
        while time.monotonic() < deadline and (latest := self._latest) and latest.devices:
            if latest.timestamp >= asked_at:
                break
            self._take(0.05)

    def _take(self, timeout: float) -> None:
        update = self._source.receive(timeout)
        with self._lock:
            if self._is_final:
                return
            # With --device, the job brings its verdict from all devices.
            judged = self._filters.by_device
            for snapshot in self._whole_host.take(update) if judged else update.snapshots:
                self._latest = snapshot
                if self._has_begun.is_set():
                    self._add(snapshot)
                elif snapshot.host.state != "starting":
                    # It is not counted, since it looks back at work from before the block.
                    self._begin_block()

    def _begin_block(self) -> None:
        self._started, self._began = time.time(), time.monotonic()
        self._has_begun.set()

    def _add(self, whole: Snapshot) -> None:
        jobs = tuple(job for job in whole.jobs if job.pid == self._pid)
        self._evidence.add(whole, [job.id for job in jobs])
        if self._is_block:
            jobs = tuple(replace(job, started=instant(self._started)) for job in jobs)
        # Its neighbours' processes stay, which is all that its own account needs of them.
        self._accounts.account_for(replace(self._filters.apply(whole), jobs=jobs))
        for job in jobs:
            self._account = self._accounts.jobs[job.id]
            if (percent := self._accounts.usages[job.id].known_percent) is not None:
                weight = self._accounts.last_seconds or LONE_SAMPLE_SECONDS
                self._profile.add(whole.timestamp, weight, percent)


def _as_ours(job: Job, started: float) -> Job:
    return replace(job, user=system.user_name(system.own_user_id()), started=instant(started))


def _unwatched_seconds(account: JobAccount, started: float, seconds: float) -> float:
    """Before the first tick, between ticks and after the last, where each is long enough."""
    head = account.first_seen - started
    gaps = account.last_seen - account.first_seen - account.watched_seconds
    tail = started + seconds - account.last_seen
    # The first tick looks back, through the driver's samples.
    missed = head if head > FIRST_WINDOW_SECONDS else 0.0
    return missed + sum(each for each in (gaps, tail) if each > _NOTABLE_TAIL_SECONDS)
