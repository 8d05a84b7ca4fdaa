"""Keeps the account of one process and its descendants, on a thread of its own."""

import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from accmon import log, system
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import Fleet
from accmon.accounts.job import LONE_SAMPLE_SECONDS, JobAccount
from accmon.accounts.profile import Profile
from accmon.errors import Failure
from accmon.formatting import units
from accmon.model.filters import Filters
from accmon.model.settings import Followed, Settings
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Job, Snapshot
from accmon.model.times import instant
from accmon.sources.local import LocalSource
from accmon.system.child import Start

# More than the default interval leaves unwatched after the last tick.
_NOTABLE_TAIL_SECONDS = 2.0
_LAST_TICK_SECONDS = 0.8
# Until it has been seen at work, a process is looked for this often, whatever the interval.
_SEARCH_SECONDS = 1.0


class Following:
    def __init__(
        self,
        settings: Settings,
        followed: Followed,
        filters: Filters,
        name: str,
        start: Start = "disown",
        after_update: Callable[["Following"], None] = lambda _: None,
    ) -> None:
        """`after_update` is called on the thread. An exception from it ends the watching."""
        self.accounts, self.profile = HostAccounts(), Profile()
        # The newest snapshot, from before the filters.
        self.latest: Snapshot | None = None
        # Why the watching ended early, and what `account_so_far` found unwatched.
        self.failure: str | None = None
        self.unwatched: str | None = None
        self._followed, self._filters, self._name = followed, filters, name
        self._interval, self._after_update = settings.interval, after_update
        self._account: JobAccount | None = None
        self._lock = threading.Lock()
        self._asked_at = 0.0
        self._whole_host = Fleet()
        self._wants_tick = self._ended = self._is_final = False
        settings = replace(settings, topology=False, followed=followed)
        self._source = LocalSource(settings, start)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._source.close()
            raise

    def look_now(self) -> None:
        """Have `after_update` called at once, and again after a tick. It does not block."""
        if not self._wants_tick:
            self._wants_tick = True
            self._source.interrupt()

    def _watch(self) -> None:
        try:
            while not self._ended:
                self._take(_SEARCH_SECONDS / 4 if self._is_searching else self._interval + 1)
                if self._wants_tick or self._is_search_due():
                    self._wants_tick, self._asked_at = False, time.time()
                    self._source.ask_for_tick()
                self._after_update(self)
            self._take(0)
            self._take_last_tick()
        except Exception as error:
            log.exception("watching the command", error)
            is_explained = isinstance(error, Failure)
            self.failure = str(error) if is_explained else f"the watching failed: {error!r}"
        finally:
            self._source.close()

    @property
    def _is_searching(self) -> bool:
        is_unseen = self._account is not None and self._account.verdict != "used"
        return is_unseen and self._interval > _SEARCH_SECONDS

    def _is_search_due(self) -> bool:
        """Only once the last request has been answered, so that none pile up."""
        if not (self._is_searching and self.latest):
            return False
        return self._asked_at <= self.latest.timestamp <= time.time() - _SEARCH_SECONDS

    def _take_last_tick(self) -> None:
        """Its only work may have come after the last tick."""
        if self._account and self._account.verdict != "used":
            asked_at = time.time()
            self._source.ask_for_tick()
            while (
                self._account.last_seen < asked_at and time.time() < asked_at + _LAST_TICK_SECONDS
            ):
                self._take(0.05)

    def _take(self, timeout: float) -> None:
        update = self._source.receive(timeout)
        with self._lock:
            if not self._is_final:
                # With --device, the job brings its verdict from all devices.
                judged = self._filters.by_device
                for snapshot in self._whole_host.take(update) if judged else update.snapshots:
                    self._add(snapshot)

    def _add(self, whole: Snapshot) -> None:
        self.latest = whole
        jobs = tuple(job for job in whole.jobs if job.pid == self._followed.leader)
        # Its neighbours' processes stay, which is all that its own account needs of them.
        self.accounts.account_for(replace(self._filters.apply(whole), jobs=jobs))
        for job in jobs:
            self._account = self.accounts.jobs[job.id]
            if (percent := self.accounts.usages[job.id].known_percent) is not None:
                weight = self.accounts.last_seconds or LONE_SAMPLE_SECONDS
                self.profile.add(whole.timestamp, weight, percent)

    def finish(self, status: int | None, seconds: float) -> JobAccount:
        """Stop watching. `ledger` and `profile` change no more, and may be read."""
        self._ended = True
        self._source.interrupt()
        self._thread.join(1.0)
        with self._lock:
            self._is_final = True
        account = self.account_so_far(seconds)
        account.job = replace(account.job, state="finished", exit_status=status)
        return account

    def account_so_far(self, seconds: float) -> JobAccount:
        """A copy, for the first `seconds` of the process, which is still running."""
        started = self._followed.started
        unwatched = Job("process:unwatched", "process", "", pid=self._followed.leader)
        with self._lock:
            account = replace(self._account or JobAccount(unwatched, started, started + seconds))
        account.age = seconds
        account.watched_seconds = min(account.watched_seconds, seconds)
        head, tail = account.first_seen - started, started + seconds - account.last_seen
        # The first tick looks back, through the driver's samples.
        unseen = (head if head > FIRST_WINDOW_SECONDS else 0) + (
            tail if tail > _NOTABLE_TAIL_SECONDS else 0
        )
        gaps = account.last_seen - account.first_seen - account.watched_seconds
        unseen += gaps if gaps > _NOTABLE_TAIL_SECONDS else 0
        self.unwatched = None
        if unseen and account.verdict != "used":
            account.miss(ticks=math.ceil(unseen / min(self._interval, _SEARCH_SECONDS)))
            self.unwatched = f"{units.duration(unseen)} of it were not watched"
        account.job = replace(
            account.job,
            name=self._name,
            user=system.user_name(system.own_user_id()),
            started=instant(started),
            state="running",
        )
        return account
