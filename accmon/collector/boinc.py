"""BOINC's GPU tasks as jobs, whether or not they ever open a GPU."""

import time
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.collector import attribution, boinc_client
from accmon.collector import boinc_xml as xml
from accmon.collector.boinc_client import Poll
from accmon.collector.processes import ProcessTracker, TrackedProcess
from accmon.collector.vendors import Listing
from accmon.model.device import Device
from accmon.model.snapshot import Backend, Job
from accmon.system import tasks
from accmon.system.tasks import Failed, Task
from accmon.vendors import VENDORS

# By the exit statuses that the client itself gives a task.
_CAUSES: dict[int | None, str] = {
    196: "it used more disk space than its project allows",
    197: "it ran for longer than its project allows",
    198: "it used more memory than BOINC allows",
    200: "it was not started before its deadline",
    201: "its GPU was missing",
}
_FINISHED_SECONDS = 60.0
_LEFT_OUT = "integrated GPU, which `--vendor all` shows"


class BoincTask(Struct, frozen=True):
    """The descendants of its job's pid belong to it."""

    job: Job
    # One that wants none is listed only while it is on a device all the same.
    wants_gpu: bool = True
    # Whether its work runs in a container, whose processes do not descend from its pid.
    uses_container: bool = False


class _BoincContext(Struct, frozen=True):
    """What one tick has seen, by which tasks are matched to devices.

    Each `gpu` is BOINC's name for one, such as "AMD/ATI GPU" or "intel_gpu GPU".
    """

    devices: Sequence[Device]
    on_devices: Sequence[TrackedProcess]
    # As in `Listing`.
    left_out: Collection[str]

    def devices_for(self, gpu: str) -> list[Device]:
        vendor = _vendor_of(gpu)
        return [each for each in self.devices if each.vendor == vendor]

    def only_device_for(self, gpu: str) -> tuple[str, ...] | None:
        own = self.devices_for(gpu)
        return (own[0].id,) if len(own) == 1 and own[0].vendor not in self.left_out else None

    def why_unjudged(self, gpu: str, task: TrackedProcess | None) -> tuple[str, str] | None:
        """Why it proves nothing that the task is seen on no device: the reason, and in words."""
        is_left_out = _vendor_of(gpu) in self.left_out
        if not self.devices_for(gpu):
            where = f"the {_LEFT_OUT}" if is_left_out else f"an {gpu}, which accmon cannot watch"
            return "unsupported", f"runs on {where}"
        if task is None or any(task in (each, *each.ancestors) for each in self.on_devices):
            return None
        if is_left_out:
            return "unsupported", f"may run on the {_LEFT_OUT}"
        if system.open_files(task.stat.pid) is None:
            return "denied", f"what it has open can be read only as the user {task.user}"
        return None


class Boinc:
    def __init__(self, processes: ProcessTracker) -> None:
        self.status = Backend("boinc", "absent")
        self._processes = processes
        self._rpc = Task("boinc", boinc_client.RpcClient().poll)
        self._files = boinc_client.ClientFiles(processes)
        self._poll = Poll(problem="has not answered yet")
        self._listed: dict[tuple[str, str], Job] = {}
        self._finished: dict[tuple[str, str], tuple[float, Job]] = {}
        self._local_pids: dict[int, int | None] = {}
        self._assignments: dict[tuple[object, ...], tuple[str, ...] | None] = {}

    def poll(self) -> None:
        """Before `tasks`, under a deadline of its own."""
        waited = time.monotonic() - self._rpc.started_at
        if self._poll.state or waited >= boinc_client.RETRY_SECONDS:
            tasks.run_all([self._rpc])
        outcome = self._rpc.outcome
        if isinstance(outcome, Failed):
            outcome = Poll(problem=f"cannot be asked: the request {outcome.what_happened}")
        self._poll = outcome

    def tasks(self, listing: Listing, on_devices: Sequence[TrackedProcess]) -> list[BoincTask]:
        answer = self._poll
        poll = answer if answer.state else self._files.poll(on_devices)
        self.status = _status(answer, has_files=poll is not None)
        if poll is None or poll.state is None:
            return self._last_known()
        context = _BoincContext(listing.devices, on_devices, listing.left_out)
        jobs = {task.key: self._job(task, poll, poll.state, context) for task in poll.tasks}
        self._forget_all_but(poll.tasks)
        on_gpu = {task.key: jobs[task.key] for task in poll.tasks if task.gpu}
        finished = self._note_finished(on_gpu, poll, poll.state)
        started = [
            BoincTask(jobs[task.key], bool(task.gpu), self._uses_container(task, jobs[task.key]))
            for task in poll.tasks
        ]
        return [*started, *map(BoincTask, finished)]

    def _last_known(self) -> list[BoincTask]:
        """A silent client's tasks go on, so their processes keep their names."""
        stale = {"progress_percent": None, "elapsed_seconds": None, "remaining_seconds": None}
        alive = (job for job in self._listed.values() if job.pid and self._processes.get(job.pid))
        return [BoincTask(replace(job, **stale, detail=self.status.detail)) for job in alive]

    def _forget_all_but(self, tasks: list[xml.BoincResult]) -> None:
        pids, keys = {task.pid for task in tasks}, {task.key for task in tasks}
        self._local_pids = {pid: each for pid, each in self._local_pids.items() if pid in pids}
        self._assignments = {key: v for key, v in self._assignments.items() if key[0] in keys}

    def _job(
        self, task: xml.BoincResult, poll: Poll, state: xml.ClientState, context: _BoincContext
    ) -> Job:
        is_running = task.task_state == xml.EXECUTING
        pid = self._local_pid(task.pid) if task.pid and task.task_state else None
        process = self._processes.get(pid) if pid else None
        doubt = context.why_unjudged(task.gpu, process) if task.gpu and not task.is_cuda else None
        done = task.fraction_done
        job = Job(
            f"boinc:{boinc_client.project_folder(task.url)}/{task.name}",
            "boinc",
            task.name,
            project=state.projects.get(task.url, task.url),
            application=state.applications.get((task.url, task.workunit)),
            user=process.user if process else None,
            pid=pid if process and not doubt else None,
            state="running" if is_running else "suspended",
            progress_percent=None if done is None else round(100 * done, 2),
            elapsed_seconds=None if task.elapsed is None else round(task.elapsed),
            remaining_seconds=None if task.remaining is None else round(task.remaining),
            assigned_devices=self._assigned(task, state, context, process) if is_running else None,
        )
        if not is_running:
            why = _why_suspended(task, poll)
            return replace(job, detail=why) if job.pid else attribution.unjudged(job, "gone", why)
        if doubt:
            return attribution.unjudged(job, *doubt)
        if pid is None:
            # One that was found and has ended is another matter: BOINC is about to notice.
            return attribution.unjudged(job, "gone", "its process cannot be identified from here")
        return job

    def _local_pid(self, pid: int) -> int | None:
        if self._local_pids.get(pid) is None:
            self._local_pids[pid] = _find_locally(pid, self._processes)
        return self._local_pids[pid]

    def _uses_container(self, task: xml.BoincResult, job: Job) -> bool:
        wrapper = self._processes.get(job.pid) if job.pid else None
        return task.uses_container or "docker_wrapper" in ((wrapper and wrapper.command) or "")

    def _assigned(
        self,
        task: xml.BoincResult,
        state: xml.ClientState,
        context: _BoincContext,
        process: TrackedProcess | None,
    ) -> tuple[str, ...] | None:
        if not task.gpu:
            return None
        if not task.is_cuda:
            # Its number is a place in OpenCL's list, where one card may stand twice.
            return context.only_device_for(task.gpu)
        gpus = {_address(d.bus_id): d.id for d in context.devices_for(task.gpu) if d.bus_id}
        key = task.key, task.pid, task.ordinals, *gpus.values()
        if key not in self._assignments:
            addresses = _assigned_addresses(task, state, len(gpus), process)
            complete = addresses and all(each in gpus for each in addresses)
            self._assignments[key] = tuple(gpus[each] for each in addresses) if complete else None
        return self._assignments[key]

    def _note_finished(
        self, on_gpu: dict[tuple[str, str], Job], poll: Poll, state: xml.ClientState
    ) -> list[Job]:
        """A task that has left the active ones stays for a while, to deliver its exit status."""
        now = time.monotonic()
        for key in self._listed.keys() - on_gpu.keys():
            result = state.results.get(key)
            status = result.exit_status if result else poll.exit_statuses.get(key)
            # One that is merely back in the queue has not finished.
            if result is None or status is not None:
                job = replace(self._listed[key], state="finished", exit_status=status, pid=None)
                job = replace(job, detail=_CAUSES.get(status), missing={}, remaining_seconds=None)
                job = replace(job, progress_percent=100.0) if status == 0 else job
                self._finished[key] = now + _FINISHED_SECONDS, job
        self._listed = on_gpu
        self._finished = {k: v for k, v in self._finished.items() if v[0] > now and k not in on_gpu}
        return [job for _, job in self._finished.values()]


def _status(answer: Poll, has_files: bool) -> Backend:
    """`answer` is that of the RPC."""
    if answer.state:
        stranded = (_missing_gpu(task) for task in answer.tasks if task.lacks_gpu)
        if lack := answer.obstacle or next(stranded, None):
            return Backend("boinc", "no_gpu", lack)
        return Backend("boinc", "ok", answer.suspension)
    if has_files:
        problem = answer.problem or "serves no RPC"
        return Backend("boinc", "failed", f"The BOINC client {problem}, so its files are read.")
    if answer.problem:
        return Backend("boinc", "failed", f"The BOINC client {answer.problem}.")
    return Backend("boinc", "absent", "no BOINC client is running")


def _missing_gpu(task: xml.BoincResult) -> str:
    return (
        f"BOINC cannot find the {task.gpu} that its tasks need. "
        "Restart the BOINC client once the driver is loaded: it looks for GPUs only as it starts."
    )


def _why_suspended(task: xml.BoincResult, poll: Poll) -> str:
    if task.lacks_gpu:
        return f"waits for its {task.gpu}, which BOINC cannot find"
    return poll.suspension or ("suspended by the user" if task.held_by_user else "waiting to run")


def _vendor_of(gpu: str) -> str | None:
    named = (v.name for v in VENDORS if gpu.lower().startswith((v.name, *v.boinc_names)))
    return next(named, None)


def _address(bus_id: str) -> tuple[int, ...]:
    try:
        return tuple(int(part, 16) for part in bus_id.partition(".")[0].split(":"))
    except ValueError:
        return ()


def _assigned_addresses(
    task: xml.BoincResult, state: xml.ClientState, gpu_count: int, process: TrackedProcess | None
) -> list[tuple[int, int, int]]:
    """BOINC numbers GPUs as CUDA does, fastest first, so the PCI address is the way to NVML's."""
    used, ordinals = state.cuda_addresses, task.ordinals
    # With one GPU in use, BOINC names no number.
    if not ordinals and len(used) == 1:
        return used
    directory = boinc_client.data_directory([process] if process else ())
    if (
        not ordinals
        and directory
        and (ordinal := boinc_client.slot_facts(directory, task)[0]) is not None
    ):
        ordinals = (ordinal,)
    # The state leaves out GPUs that BOINC ignores, which shifts the numbers.
    if len(used) != gpu_count:
        used = (
            xml.cuda_addresses(boinc_client.read_file(directory, "coproc_info.xml"))
            if directory
            else []
        )
    return [used[each] for each in ordinals] if all(each < len(used) for each in ordinals) else []


def _find_locally(pid: int, processes: ProcessTracker) -> int | None:
    """The client may be in another PID namespace than we are."""
    process = processes.get(pid)
    if process and (
        "projects/" in (process.command or "")
        or any(boinc_client.is_client(a.stat) for a in process.ancestors)
    ):
        return pid
    stats = [stat for each in system.all_pids() if (stat := system.stat(each))]
    clients = {stat.pid for stat in stats if boinc_client.is_client(stat)}
    for stat in stats:
        if stat.parent in clients and system.innermost_pid(stat.pid) == pid:
            return stat.pid
    return pid if process and pid != 1 and system.sees_host_pids() else None
