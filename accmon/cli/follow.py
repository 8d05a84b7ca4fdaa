"""Keeps the account of the command that `accmon run` started, and reports it."""

import math
import os
import pwd
import shlex
import sys
import threading
from argparse import Namespace
from contextlib import suppress

from msgspec.structs import replace

from accmon.accounts.job import LONE_SAMPLE_SECONDS, JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.profile import Profile
from accmon.cli.console import needs_ascii, settle, tell
from accmon.cli.sources import filters_of, settings_of, why_none_listed
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.text import shorten, to_ascii
from accmon.model.snapshot import SCHEMA, Job, Snapshot
from accmon.model.times import instant
from accmon.model.wire import encode
from accmon.outputs.run_summary import summary
from accmon.sources.local import LocalSource

_REST_SECONDS = 5.0
# More than the default interval leaves unwatched after the last tick.
_NOTABLE_TAIL_SECONDS = 2.0


class Follower:
    def __init__(
        self, options: Namespace, words: list[str], root: int, leader: int, started: float
    ) -> None:
        self._options = options
        self._filters = filters_of(options)
        self._name = shorten(shlex.join([os.path.basename(words[0]), *words[1:]]), 60)
        self._leader, self._started = leader, started
        self._ledger, self._profile = Ledger(), Profile()
        self._account: JobAccount | None = None
        self._problem: str | None = None
        self._lock = threading.Lock()
        self._ended = False
        settings = settings_of(
            options, topology=False, unattended=True, follow_root=root, follow_leader=leader
        )
        self._source = LocalSource(settings)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        settle()

    def _watch(self) -> None:
        try:
            while not self._ended:
                self._take(self._options.interval + 1)
                if not self._ended:
                    self._source.rest(_REST_SECONDS)
            self._take(0)
        except Exception as error:
            self._problem = f"the watching failed: {error!r}"
        finally:
            self._source.close()

    def _take(self, timeout: float) -> None:
        for snapshot in self._source.read(timeout):
            with self._lock:
                self._add(snapshot)

    def _add(self, whole: Snapshot) -> None:
        snapshot = self._filters.apply(whole)
        self._problem = None if snapshot.devices else self._why_no_device(whole)
        # The other jobs' processes stay, as neighbours. Their accounts are not needed.
        jobs = tuple(
            replace(j, started=instant(self._started)) for j in whole.jobs if j.pid == self._leader
        )
        seconds = snapshot.seconds_since(self._ledger.previous)
        self._ledger.add(replace(snapshot, jobs=jobs))
        for job in jobs:
            self._account, usage = self._ledger.jobs[job.id], self._ledger.usages[job.id]
            if (percent := usage.known_percent) is not None:
                weight = seconds or LONE_SAMPLE_SECONDS
                self._profile.add(snapshot.timestamp, weight, percent)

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
        unwatched = Job("process:unwatched", "process", "", pid=self._leader)
        account = self._account or JobAccount(unwatched, self._started, self._started + seconds)
        account.age = seconds
        tail = self._started + seconds - account.last_seen
        if tail > _NOTABLE_TAIL_SECONDS and account.verdict != "used":
            account.miss(ticks=math.ceil(tail / self._options.interval))
            self._problem = self._problem or f"its last {units.duration(tail)} were not watched"
        account.job = replace(
            account.job,
            name=self._name,
            user=_own_name(),
            started=instant(self._started),
            state="finished",
            exit_status=status,
        )
        text = summary(account, self._ledger, self._profile, self._started, self._problem)
        tell(to_ascii(text) if needs_ascii(self._options.ascii, sys.stderr) else text)
        if path := self._options.report:
            try:
                with open(path, "w") as file:
                    file.write(encode({"schema": SCHEMA} | account.summary()) + "\n")
            except OSError as error:
                raise Failure(f"cannot write the report to {path}: {error.strerror}") from None


def _own_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())
