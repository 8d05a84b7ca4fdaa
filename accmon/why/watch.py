"""Watches jobs for a window: adds up the host's snapshots, and probes each job meanwhile."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.errors import Failure
from accmon.formatting import units
from accmon.model.snapshot import Job, Snapshot
from accmon.why import DEFAULT_SECONDS
from accmon.why.answer import Answer, answer_for, rows_of
from accmon.why.demo import SimulatedProbe
from accmon.why.probe import Probe
from accmon.why.processes import ProcessTree
from accmon.why.sampler import Runner

_POLL_SECONDS = 0.1
# A look at a process takes about 0.1 ms, so the polls of a large job stay at 2% of a core.
_POLL_SECONDS_A_PROCESS = 0.005
_TREE_SECONDS = 0.5

# Waits for at most that many seconds, and gives the snapshots that have come.
Receive = Callable[[float], Iterable[Snapshot]]


class Watch:
    """Watches some of the jobs in the snapshot `first`."""

    def __init__(self, jobs: Sequence[Job], first: Snapshot, receive: Receive) -> None:
        self._jobs, self._receive = {job.id: job for job in jobs}, receive
        self._accounts = HostAccounts(with_profiles=False)
        self._answers: dict[str, Answer] = {}
        self._probes: dict[str, Probe | SimulatedProbe] = {}
        # Why the devices are not being read just now.
        self._trouble: str | None = None
        self._add(first)

    def answers(
        self,
        seconds: float,
        is_stopped: Callable[[], bool],
        with_stacks: bool = True,
        below: tuple[Runner, int] | None = None,
    ) -> list[Answer]:
        """Block for up to `seconds`, then answer. `below` is as for `Probe.sample_stacks`."""
        tree = ProcessTree()
        with ExitStack() as cleanup:
            for job in self._jobs.values():
                rows = rows_of(job, self._latest)
                probe = (
                    SimulatedProbe(job, rows) if self._latest.simulated else Probe(job, rows, tree)
                )
                self._probes[job.id] = cleanup.enter_context(closing(probe))
                if with_stacks:
                    probe.sample_stacks(seconds, below)
            self._began = refreshed = time.monotonic()
            while self._probes and not is_stopped() and (left := seconds - self._seconds) > 0:
                processes = sum(len(probe.family) for probe in self._probes.values())
                pause = min(max(_POLL_SECONDS, processes * _POLL_SECONDS_A_PROCESS), left)
                for snapshot in self._receive(pause):
                    self._take(snapshot)
                if time.monotonic() - refreshed >= _TREE_SECONDS:
                    refreshed = time.monotonic()
                    tree.refresh()
                for probe in self._probes.values():
                    probe.poll()
            is_short = self._seconds < seconds
            self._finish(list(self._probes), "it was watched for only {}" if is_short else None)
        return [self._answers[id] for id in self._jobs]

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _take(self, snapshot: Snapshot) -> None:
        if snapshot.host.state != "ok":
            self._trouble = snapshot.host.detail or "the devices could not be read"
            return
        # The fold drops what it knows of a job's last seconds when that leaves its devices.
        before, now = ({row.job for row in each.processes} for each in (self._latest, snapshot))
        left = [id for id in self._probes if id in before - now]
        self._finish(left, "it ended, or let go of its devices, after {}")
        self._add(snapshot)

    def _add(self, snapshot: Snapshot) -> None:
        self._latest = self._accounts.add(snapshot)
        self._trouble = None

    def _finish(self, ids: Sequence[str], note: str | None) -> None:
        """Answer for these jobs. The `{}` in `note` becomes how long they were watched."""
        seconds, probes = self._seconds, {id: self._probes.pop(id) for id in ids}
        note = self._trouble or (note and note.format(units.duration(seconds)))
        for probe in probes.values():
            probe.stop()
        for id, probe in probes.items():
            asked = self._jobs[id]
            job = next((each for each in self._latest.jobs if each.id == id), asked)
            gathered = replace(probe.gathered(), note=note)
            self._answers[id] = answer_for(
                replace(job, name=asked.name), self._accounts, self._latest, gathered, seconds
            )


def examine(
    job_id: str,
    latest: Callable[[], Snapshot | None],
    *,
    with_stacks: bool,
    seconds: float = DEFAULT_SECONDS,
    stop: threading.Event | None = None,
) -> Answer:
    """Watch one job from a thread of the live view. `latest` gives the view's newest snapshot."""
    stop, last = stop or threading.Event(), latest()
    if last is None or last.host.state != "ok":
        raise Failure("there are no readings")
    if not (jobs := [job for job in last.jobs if job.id == job_id and job.state != "finished"]):
        raise Failure("the job has ended")

    def receive(timeout: float) -> list[Snapshot]:
        nonlocal last
        stop.wait(timeout)
        before, last = last, latest()
        return [last] if last and last is not before else []

    return Watch(jobs, last, receive).answers(seconds, stop.is_set, with_stacks)[0]
