"""BOINC's GPU tasks as jobs, whether or not they ever open a GPU."""

import math
import os
import time
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.collector.jobs import boinc_files as files
from accmon.collector.jobs import boinc_xml as xml
from accmon.collector.jobs.boinc_poll import Poll, Poller
from accmon.collector.jobs.boinc_vendors import Watched, lacks_address
from accmon.collector.jobs.naming import NamedJob
from accmon.collector.processes import ProcessTable, TrackedProcess
from accmon.model.checks import BOINC_LACKS_GPU
from accmon.model.device import Device
from accmon.model.snapshot import Backend, Job
from accmon.system.tasks import Failed, Task

_RETRY_SECONDS = 3.0
# Where nobody is looking, and there is no sign of a client.
_UNATTENDED_RETRY_SECONDS = 10.0
_FINISHED_SECONDS = 60.0


class Boinc:
    def __init__(self, unattended: bool) -> None:
        self._unattended = unattended
        self.status = Backend("boinc", "absent")
        self._poll_task = Task("boinc", Poller().poll)
        self._poll = Poll(problem="has not answered yet")
        self._listed: dict[tuple[str, str], Job] = {}
        self._finished: dict[tuple[str, str], tuple[float, Job]] = {}
        self._local_pids: dict[int, int | None] = {}
        self._assignments: dict[tuple[object, ...], tuple[str, ...] | None] = {}
        self._left_out: Collection[str] = ()
        self._files_at = -math.inf
        self._from_files: Poll | None = None
        self._file_state: tuple[float, xml.State] | None = None

    @property
    def _retry_seconds(self) -> float:
        can_wait = self._unattended and self.status.state == "absent"
        return _UNATTENDED_RETRY_SECONDS if can_wait else _RETRY_SECONDS

    def polling(self) -> list[Task[Poll]]:
        """For the caller to run, before `take_poll`."""
        waited = time.monotonic() - self._poll_task.started_at
        return [self._poll_task] if self._poll.state or waited >= self._retry_seconds else []

    def take_poll(self, left_out: Collection[str]) -> None:
        """`left_out` are the vendors with an integrated GPU that is not being read."""
        self._left_out = left_out
        outcome = self._poll_task.outcome
        if isinstance(outcome, Failed):
            outcome = Poll(problem=f"cannot be asked: the request {outcome.what_happened}")
        self._poll = outcome

    def tasks(
        self, table: ProcessTable, devices: Sequence[Device], on_devices: Sequence[TrackedProcess]
    ) -> list[NamedJob]:
        poll = self._poll if self._poll.state else self._read_files(table, on_devices)
        problem = self._poll.problem
        if poll is None or poll.state is None:
            detail = f"The BOINC client {problem}." if problem else "no BOINC client is running"
            self.status = Backend("boinc", "failed" if problem else "absent", detail)
            # A silent client's tasks go on, so their processes keep their names.
            stale = {"progress_percent": None, "elapsed_seconds": None, "remaining_seconds": None}
            alive = [job for job in self._listed.values() if job.pid and table.get(job.pid)]
            return [NamedJob(replace(job, **stale, detail=detail)) for job in alive]
        detail_of_files = f"The BOINC client {problem or 'serves no RPC'}, so its files are read."
        lacking = next((_missing_gpu(task) for task in poll.tasks if task.lacks_gpu), None)
        note = poll.obstacle or lacking or poll.suspension
        note = note if poll is self._poll else detail_of_files
        self.status = Backend("boinc", "ok" if poll is self._poll else "failed", note)
        watched = Watched(devices, on_devices, self._left_out)
        jobs = {task.key: self._job(task, poll, poll.state, table, watched) for task in poll.tasks}
        self._forget_all_but(poll.tasks)
        on_gpu = {task.key: jobs[task.key] for task in poll.tasks if task.gpu}
        finished = self._note_finished(on_gpu, poll, poll.state)
        started = [
            NamedJob(
                jobs[task.key], task.key in on_gpu, _uses_container(task, jobs[task.key], table)
            )
            for task in poll.tasks
        ]
        return [*started, *map(NamedJob, finished)]

    def _forget_all_but(self, tasks: list[xml.Result]) -> None:
        pids, keys = {task.pid for task in tasks}, {task.key for task in tasks}
        self._local_pids = {pid: each for pid, each in self._local_pids.items() if pid in pids}
        self._assignments = {key: v for key, v in self._assignments.items() if key[0] in keys}

    def _read_files(self, table: ProcessTable, on_devices: Iterable[TrackedProcess]) -> Poll | None:
        if time.monotonic() - self._files_at >= self._retry_seconds:
            self._files_at, self._from_files = time.monotonic(), None
            if directory := files.data_directory(on_devices):
                state = self._state_in(directory)
                tasks = files.started_tasks(directory, state, table)
                self._from_files = Poll(state, tasks) if tasks else None
        return self._from_files

    def _state_in(self, directory: str) -> xml.State:
        try:
            changed = os.stat(f"{directory}/client_state.xml").st_mtime
        except OSError:
            changed = 0.0
        if self._file_state is None or self._file_state[0] != changed:
            self._file_state = changed, xml.state(files.read(directory, "client_state.xml"))
        return self._file_state[1]

    def _job(
        self,
        task: xml.Result,
        poll: Poll,
        state: xml.State,
        table: ProcessTable,
        watched: Watched,
    ) -> Job:
        running = task.task_state == xml.EXECUTING
        pid = self._local_pid(task.pid, table) if task.pid and task.task_state else None
        tracked = table.get(pid) if pid else None
        gpu = task.gpu or ""
        doubt = watched.why_unjudged(gpu, tracked) if lacks_address(gpu) else None
        detail = None
        if task.lacks_gpu and not running:
            detail = f"waits for its {task.gpu}, which BOINC cannot find"
        elif not running:
            held = "suspended by the user" if task.held_by_user else "waiting to run"
            detail = poll.suspension or held
        elif doubt:
            detail = doubt
        elif pid is None:
            # One that was found and has ended is another matter: BOINC is about to notice.
            detail = "its process cannot be identified from here"
        done = task.fraction_done
        return Job(
            f"boinc:{files.project_folder(task.url)}/{task.name}",
            "boinc",
            task.name,
            project=state.projects.get(task.url, task.url),
            application=state.applications.get((task.url, task.workunit)),
            user=tracked.user if tracked else None,
            pid=pid if tracked and not doubt else None,
            state="running" if running else "suspended",
            detail=detail,
            progress_percent=None if done is None else round(100 * done, 2),
            elapsed_seconds=None if task.elapsed is None else round(task.elapsed),
            remaining_seconds=None if task.remaining is None else round(task.remaining),
            assigned_devices=self._assigned(task, state, watched, tracked)
            if running and gpu
            else None,
        )

    def _local_pid(self, pid: int, table: ProcessTable) -> int | None:
        if self._local_pids.get(pid) is None:
            self._local_pids[pid] = _find_locally(pid, table)
        return self._local_pids[pid]

    def _assigned(
        self,
        task: xml.Result,
        state: xml.State,
        watched: Watched,
        tracked: TrackedProcess | None,
    ) -> tuple[str, ...] | None:
        if lacks_address(gpu := task.gpu or ""):
            return watched.only_device_for(gpu)
        gpus = {_address(d.bus_id): d.id for d in watched.devices_for(gpu) if d.bus_id}
        key = task.key, task.pid, task.ordinals, *gpus.values()
        if key not in self._assignments:
            addresses = _assigned_addresses(task, state, len(gpus), tracked)
            complete = addresses and all(each in gpus for each in addresses)
            self._assignments[key] = tuple(gpus[each] for each in addresses) if complete else None
        return self._assignments[key]

    def _note_finished(
        self, on_gpu: dict[tuple[str, str], Job], poll: Poll, state: xml.State
    ) -> list[Job]:
        """A task that has left the active ones stays for a while, to deliver its exit status."""
        now = time.monotonic()
        for key in self._listed.keys() - on_gpu.keys():
            result = state.results.get(key)
            status = result.exit_status if result else poll.exit_statuses.get(key)
            # One that is merely back in the queue has not finished.
            if result is None or status is not None:
                job = replace(self._listed[key], state="finished", exit_status=status, pid=None)
                job = replace(job, detail=None, remaining_seconds=None)
                job = replace(job, progress_percent=100.0) if status == 0 else job
                self._finished[key] = now + _FINISHED_SECONDS, job
        self._listed = on_gpu
        self._finished = {k: v for k, v in self._finished.items() if v[0] > now and k not in on_gpu}
        return [job for _, job in self._finished.values()]


def _missing_gpu(task: xml.Result) -> str:
    return (
        f"{BOINC_LACKS_GPU} the {task.gpu} that its tasks need. "
        "Restart the BOINC client once the driver is loaded: it looks for GPUs only as it starts."
    )


def _uses_container(task: xml.Result, job: Job, table: ProcessTable) -> bool:
    wrapper = table.get(job.pid) if job.pid else None
    return task.uses_container or "docker_wrapper" in ((wrapper and wrapper.command) or "")


def _address(bus_id: str) -> tuple[int, ...]:
    try:
        return tuple(int(part, 16) for part in bus_id.partition(".")[0].split(":"))
    except ValueError:
        return ()


def _assigned_addresses(
    task: xml.Result, state: xml.State, gpu_count: int, tracked: TrackedProcess | None
) -> list[tuple[int, int, int]]:
    """BOINC numbers GPUs as CUDA does, fastest first, so the PCI address is the way to NVML's."""
    used, ordinals = state.cuda_addresses, task.ordinals
    # With one GPU in use, BOINC names no number.
    if not ordinals and len(used) == 1:
        return used
    directory = files.data_directory([tracked] if tracked else ())
    if not ordinals and directory and (ordinal := files.slot_facts(directory, task)[0]) is not None:
        ordinals = (ordinal,)
    # The state leaves out GPUs that BOINC ignores, which shifts the numbers.
    if len(used) != gpu_count:
        used = xml.cuda_addresses(files.read(directory, "coproc_info.xml")) if directory else []
    return [used[each] for each in ordinals] if all(each < len(used) for each in ordinals) else []


def _find_locally(pid: int, table: ProcessTable) -> int | None:
    """The client may be in another PID namespace than we are."""
    tracked = table.get(pid)
    if tracked and (
        "projects/" in (tracked.command or "")
        or any(files.is_client(a.stat) for a in tracked.ancestors)
    ):
        return pid
    stats = [stat for each in system.all_pids() if (stat := system.stat(each))]
    clients = {stat.pid for stat in stats if files.is_client(stat)}
    for stat in stats:
        if stat.parent in clients and system.innermost_pid(stat.pid) == pid:
            return stat.pid
    return pid if tracked and pid != 1 and system.sees_host_pids() else None
