"""Keeps the doctor's reports up to date, without running its checks on every tick.

The doctor is imported late, so that the first frame does not wait for it.
"""

import time
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from accmon.accounts.hosts import HostState
from accmon.doctor.results import CheckRequest, Result
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.output import topology
from accmon.system import tasks

if TYPE_CHECKING:
    from accmon.doctor.report import DoctorReport
    from accmon.doctor.results import Observation

_RECHECK_SECONDS = 5.0
# For what `_health` does not cover, such as a filling /dev/shm.
_RECHECK_UNCHANGED_SECONDS = 20.0
_RECHECK_MACHINE_SECONDS = 300.0
_TRIAL_SECONDS = 30.0


class _Checked(NamedTuple):
    at: float
    health: object
    report: "DoctorReport"
    # Counted once: every frame asks, for each of a cluster's hosts.
    alarms: int


def _states(snapshot: Snapshot) -> tuple[str, ...]:
    """A change in any of these is a reason to check again early."""
    backends = (each.state for each in snapshot.backends)
    return snapshot.host.state, *backends, *(each.state for each in snapshot.devices)


_health = attrgetter(
    *("ecc_uncorrected_errors", "memory_repair", "recovery_action", "xid_errors", "fabric_state"),
    *("compute_mode", "runtime_state", "hidden_processes"),
)


class _MachineChecks:
    """One run of the checks of this machine. They can block, so they run as a task."""

    def __init__(self, snapshot: Snapshot, filters: Filters, may_try: bool) -> None:
        from accmon.doctor import examining

        self.snapshot = snapshot
        request = CheckRequest(
            deadline=time.monotonic() + _TRIAL_SECONDS,
            devices=tuple(device.id for device in filters.apply(snapshot).devices),
            may_try=may_try,
            may_wake=may_try,
        )
        self.task = tasks.Task("doctor", partial(examining.observe_machine, snapshot, request))
        self.task.start()

    def observations(self, latest: Snapshot) -> list["Observation"]:
        from accmon.doctor.results import Observation

        outcome = self.task.outcome
        if isinstance(outcome, tasks.Failed):
            summary = f"Checking this machine {outcome.what_happened}."
            everything = tuple(device.id for device in latest.devices)
            fix = "Run `accmon doctor`."
            return [Observation("driver", Result("warn", summary, fix, "unknown", everything))]
        # A GPU that was asleep has another id once it wakes.
        id_at = {device.bus_id: device.id for device in latest.devices if device.bus_id}
        new_ids = {each.id: id_at.get(each.bus_id or "", each.id) for each in self.snapshot.devices}

        def renamed(result: Result) -> Result:
            return replace(result, devices=tuple(new_ids.get(id, id) for id in result.devices))

        return [replace(each, result=renamed(each.result)) for each in outcome]


class DoctorCache:
    def __init__(self, filters: Filters, is_local: bool) -> None:
        self._filters, self._is_local = filters, is_local
        # Whether this machine's whole report is on the screen, and not only a count of its alarms.
        self.is_in_view = False
        # While this is set, nothing is checked.
        self.is_held = False
        self._by_host: dict[str, _Checked] = {}
        self._running: _MachineChecks | None = None
        self._trying: _MachineChecks | None = None
        # The latest of each that has finished. They stand while the checks run again.
        self._finished: _MachineChecks | None = None
        self._tried: _MachineChecks | None = None

    def of(self, host_state: HostState) -> "DoctorReport | None":
        checked = self._by_host.get(host_state.host)
        return checked.report if checked else None

    def alarms_of(self, host_state: HostState) -> int:
        checked = self._by_host.get(host_state.host)
        return checked.alarms if checked else 0

    def forget(self, host_state: HostState) -> None:
        self._by_host.pop(host_state.host, None)

    @property
    def is_busy(self) -> bool:
        return self._running is not None or self.is_trying

    @property
    def is_trying(self) -> bool:
        return self._trying is not None

    @property
    def tried_at(self) -> float | None:
        return self._tried.snapshot.timestamp if self._tried else None

    def start_trying(self, host_state: HostState) -> None:
        """Only the user starts this, since it changes the machine and may wake a GPU."""
        if host_state.latest and not self.is_trying:
            self._trying = _MachineChecks(host_state.latest, self._filters, may_try=True)

    def update(self, host_state: HostState) -> None:
        snapshot = host_state.latest
        if self.is_held or snapshot is None or snapshot.host.state == "starting":
            self.forget(host_state)
            return
        now, states = snapshot.timestamp, _states(snapshot)
        last = self._by_host.get(host_state.host)
        has_news = self._take_finished()
        health = states, list(map(_health, snapshot.devices))
        wait = _RECHECK_SECONDS if self.is_in_view else _RECHECK_UNCHANGED_SECONDS
        if has_news or not last or last.health != health or abs(now - last.at) >= wait:
            built = self._build(snapshot)
            self._by_host[host_state.host] = _Checked(now, health, built, built.alarms)
        if self._is_local and topology.is_mapped(snapshot) and self._machine_is_due(states):
            self._running = _MachineChecks(snapshot, self._filters, may_try=False)

    def _take_finished(self) -> bool:
        before = self._finished, self._tried
        if self._running and not self._running.task.in_flight:
            self._finished, self._running = self._running, None
        if self._trying and not self._trying.task.in_flight:
            self._tried, self._trying = self._trying, None
            self._finished = self._tried
        return before != (self._finished, self._tried)

    def _machine_is_due(self, states: tuple[str, ...]) -> bool:
        if self.is_busy or self._finished is None:
            return not self.is_busy
        is_unchanged = states == _states(self._finished.snapshot)
        wait = _RECHECK_MACHINE_SECONDS if is_unchanged else _RECHECK_SECONDS
        return time.monotonic() - self._finished.task.started_at >= wait

    def _build(self, whole: Snapshot) -> "DoctorReport":
        from accmon.doctor import examining, report

        of_machine = self._finished.observations(whole) if self._finished else []
        if self._tried:
            tried = [
                each for each in self._tried.observations(whole) if examining.is_trial(each.id)
            ]
            of_machine = tried + [each for each in of_machine if not examining.is_trial(each.id)]
        # --user and --pid must not hide the process that has taken a device.
        snapshot = self._filters._replace(users=(), pids=()).apply(whole)
        place = report.here() if self._is_local else report.Surroundings()
        return report.build(snapshot, examining.observe_snapshot(snapshot) + of_machine, place)
