"""Looks for batch jobs that hold a GPU and have no process on one.

Every few seconds it lists the pids, and looks only at those that are new.
"""

import time
from collections import deque

from accmon import system
from accmon.collector.processes import SCHEDULER_VARIABLES, ProcessTracker
from accmon.system import tasks
from accmon.system.tasks import Task

_PERIOD_SECONDS = 3.0
_PATIENCE_SECONDS = 0.3
# Each read that is stuck keeps a thread.
_MOST_STUCK = 4
_MARKS = (
    *("SLURM_JOB_GPUS=", "SLURM_STEP_GPUS=", "PBS_JOBID=", "CUDA_VISIBLE_DEVICES_ORIG="),
    *("SGE_HGR_gpu=", "_CONDOR_AssignedGPUs="),
)


class BatchScan:
    def __init__(self, processes: ProcessTracker, with_step_daemons: bool) -> None:
        # Processes that carry the same variables of a scheduler, the first found first.
        self.groups: dict[tuple[str, ...], list[int]] = {}
        self.step_daemons: set[int] = set()
        self._processes = processes
        self._with_step_daemons = with_step_daemons
        self._due_at = 0.0
        self._seen: set[int] = set()
        self._young: set[int] = set()
        self._queue: deque[int] = deque()
        # A step daemon comes with no variables.
        self._found: deque[tuple[int, tuple[str, ...] | None]] = deque()
        self._lookers: list[Task[None]] = []

    def update(self) -> None:
        if time.monotonic() >= self._due_at:
            self._look_at_new_processes()
            self._due_at = time.monotonic() + _PERIOD_SECONDS
        while self._found:
            pid, variables = self._found.popleft()
            if variables is None:
                self.step_daemons.add(pid)
            elif pid not in self.groups.setdefault(variables, []):
                self.groups[variables].append(pid)

    def _look_at_new_processes(self) -> None:
        pids = set(system.all_pids())
        self.step_daemons &= pids
        alive = ((key, [pid for pid in group if pid in pids]) for key, group in self.groups.items())
        self.groups = {key: group for key, group in alive if group}
        self._lookers = [each for each in self._lookers if each.in_flight]
        if len(self._lookers) >= _MOST_STUCK:
            return
        new = pids - self._seen
        # Each is looked at twice, as the first look may fall between its fork and its exec.
        due = new | (self._young & pids)
        self._queue.extend(sorted(due - self._known_to_have_no_job()))
        self._seen, self._young = pids, new
        while self._queue and len(self._lookers) < _MOST_STUCK:
            self._lookers.append(Task("batch scan", self._look_at_queue))
            tasks.run_all(self._lookers[-1:], _PATIENCE_SECONDS)

    def _known_to_have_no_job(self) -> set[int]:
        """Reading their environments again would add 10 ms to `--once` with 320 of them."""
        return {
            each.stat.pid
            for each in self._processes.current()
            if each.command
            and not each.hints_at_scheduler
            and each.variables.keys().isdisjoint(SCHEDULER_VARIABLES)
        }

    def _look_at_queue(self) -> None:
        """Reading an environment blocks while its process is stuck in the kernel."""
        while self._queue:
            pid = self._queue.popleft()
            tasks.note_progress("looking for batch jobs")
            stat = system.stat(pid) if self._with_step_daemons else None
            if stat and stat.name == "slurmstepd":
                self._found.append((pid, None))
            # A scheduler inside a container numbers the GPUs as that container sees them.
            elif system.environment_holds(pid, _MARKS) and system.shares_namespace(pid, "pid"):
                variables = system.environment(pid, SCHEDULER_VARIABLES) or {}
                self._found.append((pid, tuple(f"{k}={v}" for k, v in variables.items())))
