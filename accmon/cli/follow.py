"""Keeps the account of the command that `accmon run` started, and reports it."""

import math
import os
import shlex
import sys
import threading
import time
from argparse import Namespace

from msgspec.structs import replace

from accmon import log, system
from accmon.accounts.job import LONE_SAMPLE_SECONDS, JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.profile import Profile
from accmon.cli.console import needs_ascii, tell
from accmon.cli.sources import filters_of, settings_of, why_none_listed
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.text import shorten, to_ascii
from accmon.model import secrets
from accmon.model.settings import Followed
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, SCHEMA, Job, Snapshot
from accmon.model.times import instant
from accmon.model.wire import encode
from accmon.outputs.run_summary import summary
from accmon.sources.local import LocalSource

# More than the default interval leaves unwatched after the last tick.
_NOTABLE_TAIL_SECONDS = 2.0
_LAST_TICK_SECONDS = 0.8


class Follower:
    def __init__(self, options: Namespace, words: list[str], followed: Followed) -> None:
        self._options, self._followed = options, followed
        self._filters = filters_of(options)
        words = secrets.hide_in_arguments(words)
        self._name = shorten(shlex.join([os.path.basename(words[0]), *words[1:]]), 60)
        self._ledger, self._profile = Ledger(), Profile()
        self._account: JobAccount | None = None
        self._problem: str | None = None
        self._lock = threading.Lock()
        self._ended = False
        settings = replace(settings_of(options), topology=False, unattended=True, followed=followed)
        self._source = LocalSource(settings, may_fork=True)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        try:
            while not self._ended:
                self._take(self._options.interval + 1)
            self._take(0)
            self._take_last_tick()
        except Exception as error:
            log.exception("watching the command", error)
            self._problem = f"the watching failed: {error!r}"
        finally:
            self._source.close()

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
            for snapshot in self._source.apply(update):
                self._add(snapshot)

    def _add(self, whole: Snapshot) -> None:
        jobs = tuple(job for job in whole.jobs if job.pid == self._followed.leader)
        shown = self._filters.apply(whole)
        self._problem = None if shown.devices else self._why_no_device(whole)
        if self._filters.devices:
            # The figures are those of the chosen devices. The job brings its verdict from all.
            self._ledger.add(replace(shown, jobs=jobs))
        else:
            self._ledger = self._source.watch_of(whole).ledger
        for job in jobs:
            self._account = self._ledger.jobs[job.id]
            if (percent := self._ledger.usages[job.id].known_percent) is not None:
                weight = self._ledger.last_seconds or LONE_SAMPLE_SECONDS
                self._profile.add(whole.timestamp, weight, percent)

    def _why_no_device(self, whole: Snapshot) -> str:
        if whole.devices or whole.host.state != "ok":
            return why_none_listed(whole, self._filters)
        failures = [each.detail for each in whole.backends if each.state == "failed"]
        return next(filter(None, failures), "no accelerator was found; `accmon doctor` says more")

    def conclude(self, status: int, seconds: float) -> None:
        self._ended = True
        self._source.interrupt()
        self._thread.join(1.0)
        # Never released: whatever comes later must not change the account as it is read.
        self._lock.acquire()
        account, started = self._final_account(status, seconds), self._followed.started
        text = summary(account, self._ledger, self._profile, started, self._problem)
        tell(to_ascii(text) if needs_ascii(self._options.ascii, sys.stderr) else text)
        if path := self._options.report:
            try:
                with open(path, "w") as file:
                    file.write(encode({"schema": SCHEMA} | account.summary()) + "\n")
            except OSError as error:
                raise Failure(f"cannot write the report to {path}: {error.strerror}") from None

    def _final_account(self, status: int, seconds: float) -> JobAccount:
        started = self._followed.started
        unwatched = Job("process:unwatched", "process", "", pid=self._followed.leader)
        account = self._account or JobAccount(unwatched, started, started + seconds)
        account.age = seconds
        account.watched_seconds = min(account.watched_seconds, seconds)
        head, tail = account.first_seen - started, started + seconds - account.last_seen
        # The first tick looks back, through the driver's samples.
        unseen = (head if head > FIRST_WINDOW_SECONDS else 0) + (
            tail if tail > _NOTABLE_TAIL_SECONDS else 0
        )
        gaps = account.last_seen - account.first_seen - account.watched_seconds
        unseen += gaps if gaps > _NOTABLE_TAIL_SECONDS else 0
        if unseen and account.verdict != "used":
            account.miss(ticks=math.ceil(unseen / self._options.interval))
            self._problem = self._problem or f"{units.duration(unseen)} of it were not watched"
        account.job = replace(
            account.job,
            name=self._name,
            user=system.user_name(system.own_user_id()),
            started=instant(started),
            state="finished",
            exit_status=status,
        )
        return account
