"""Keeps the doctor's findings up to date, without running its checks on every tick."""

import time
from functools import partial
from typing import NamedTuple

from accmon.accounts.watch import Watch
from accmon.doctor import checks
from accmon.doctor.findings import Finding
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.outputs import topology
from accmon.system import tasks

_RECHECK_SECONDS = 5.0
_RECHECK_MACHINE_SECONDS = 300.0


class _Checked(NamedTuple):
    at: float
    states: tuple[str, ...]
    findings: list[Finding]


def _states(snapshot: Snapshot) -> tuple[str, ...]:
    """A change in any of these is a reason to check again early."""
    backends = (each.state for each in snapshot.backends)
    return snapshot.host.state, *backends, *(each.state for each in snapshot.devices)


class Findings:
    def __init__(self, filters: Filters, is_local: bool) -> None:
        self._filters, self._is_local = filters, is_local
        self._by_host: dict[str, _Checked] = {}
        # The checks of this machine read files, which can block, so they run as a task.
        self._machine_task: tasks.Task[list[Finding]] | None = None
        self._machine_states: tuple[str, ...] = ()
        self._machine_findings: list[Finding] = []

    def of(self, watch: Watch) -> list[Finding]:
        checked = self._by_host.get(watch.host)
        return checked.findings + self._of_this_machine() if checked else []

    def forget(self, watch: Watch) -> None:
        self._by_host.pop(watch.host, None)

    def update(self, watch: Watch) -> None:
        snapshot = watch.latest
        if snapshot is None or snapshot.host.state == "starting":
            self.forget(watch)
            return
        now, states, last = snapshot.timestamp, _states(snapshot), self._by_host.get(watch.host)
        if last is None or last.states != states or abs(now - last.at) >= _RECHECK_SECONDS:
            findings = checks.of_snapshot(self._filters.apply(snapshot))
            self._by_host[watch.host] = _Checked(now, states, findings)
        if self._is_local and topology.is_mapped(snapshot) and self._machine_is_due(states):
            self._machine_states = states
            self._machine_task = tasks.Task("doctor", partial(checks.of_this_machine, snapshot))
            self._machine_task.start()

    def _machine_is_due(self, states: tuple[str, ...]) -> bool:
        if (task := self._machine_task) is None:
            return True
        wait = _RECHECK_MACHINE_SECONDS if states == self._machine_states else _RECHECK_SECONDS
        return not task.in_flight and time.monotonic() - task.started_at >= wait

    def _of_this_machine(self) -> list[Finding]:
        """The last findings stand while the checks run again."""
        if self._machine_task and not self._machine_task.in_flight:
            outcome = self._machine_task.outcome
            if isinstance(outcome, tasks.Failed):
                summary = f"Checking this machine {outcome.what_happened}."
                outcome = [Finding("machine", "warn", summary, None)]
            self._machine_findings = outcome
        return self._machine_findings
