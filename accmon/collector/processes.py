"""What the system knows of the processes that the drivers name, and of their ancestors."""

import time
from collections.abc import Collection
from functools import partial

from accmon import system
from accmon.collector.loaders import LoaderMeter
from accmon.model import secrets
from accmon.model.snapshot import Job, Loader
from accmon.model.times import Instant, instant
from accmon.system import tasks
from accmon.system.command_lines import program_of
from accmon.system.job_names import LLAMA_MODEL_VARIABLES
from accmon.system.tasks import Failed, Task
from accmon.vendors import VENDORS

_MAX_COMMAND_LENGTH = 32 << 10
RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
VISIBILITY_VARIABLES = tuple(filter(None, (each.visibility_variable for each in VENDORS)))
SCHEDULER_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
    *("SLURM_HET_SIZE", "SLURM_JOB_ID_HET_GROUP_0", "SLURM_NODEID"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
    *("PBS_JOBID", "PBS_JOBNAME", "PBS_GPUFILE"),
    *("LSB_JOBID", "LSB_JOBINDEX", "LSB_JOBNAME", "CUDA_VISIBLE_DEVICES_ORIG"),
    *("JOB_ID", "JOB_NAME", "SGE_TASK_ID", "SGE_HGR_gpu"),
    *("_CONDOR_JOB_AD", "_CONDOR_AssignedGPUs"),
)
# All that is ever kept of a process's environment.
_VARIABLES = (
    *(*RANK_VARIABLES, *VISIBILITY_VARIABLES, *SCHEDULER_VARIABLES),
    *("HOSTNAME", "JPY_SESSION_NAME", *LLAMA_MODEL_VARIABLES),
)
_SCHEDULER_HINTS = ("slurm", "pbs_mom", "mom_priv", "sbatchd", ".lsbatch", "sge_shep", "condor_st")
_HINT_LENGTH = 512
_LONGEST_REREAD_SECONDS = 60.0
# With 300 processes, CPU and RAM are read every 3 s, and so on.
_CROWD = 100
# In a crowd, this grows in the same way.
_LOADER_SECONDS = 4.9
_MOST_ANCESTORS, _PARENTS_SHOWN = 64, 12
# A command line or a user's name that takes longer than this is left to a later tick.
_PATIENCE_SECONDS = 0.3
# Each read that is stuck keeps a thread.
_MOST_STUCK = 32


class TrackedProcess:
    """One live process. What seldom changes is read once in a while."""

    def __init__(self, stat: system.Stat, user_names: dict[int, str]) -> None:
        self.stat = stat
        # False while it lives, but /proc no longer shows it.
        self.is_visible = True
        self.cpu_percent: float | None = None
        self.loader: Loader | None = None
        self.uid: int | None = None
        self.started: Instant | None = None
        self.arguments: list[str] = []
        self.program = ""
        self.command: str | None = None
        self.variables: dict[str, str] = {}
        # Whether it may be a scheduler's daemon or job script.
        self.hints_at_scheduler = False
        # The nearest first.
        self.ancestors: list[TrackedProcess] = []
        self.parents: tuple[str, ...] = ()
        self.job: Job | None = None
        # False until the first reading of its command line has come back.
        self.has_texts = False
        # By system.uptime().
        self.sampled_at: float | None = None
        self.reread_at = self.loader_due_at = 0.0
        self.loader_meter = LoaderMeter()
        # Its own task, because the read blocks while the process is stuck in the kernel.
        self.text_reader = Task("process texts", self._read_texts)
        self._user_names = user_names

    @property
    def user(self) -> str | None:
        """The user id stands in until a slow directory server has given the name."""
        return None if self.uid is None else self._user_names.get(self.uid) or str(self.uid)

    def sample(self, stat: system.Stat, uptime: float) -> None:
        """CPU use is since the last sample, and at first since the process began."""
        if self.sampled_at is None:
            used, seconds = stat.cpu_seconds, uptime - stat.started_after_boot
        else:
            used, seconds = stat.cpu_seconds - self.stat.cpu_seconds, uptime - self.sampled_at
        if seconds > 0:
            self.cpu_percent = round(100 * used / seconds, 1)
        self.stat, self.sampled_at, self.is_visible = stat, uptime, True

    def _read_texts(self) -> None:
        arguments = system.arguments(self.stat.pid)
        if arguments is not None:
            self._take_texts(arguments)
        self.has_texts = True

    def _take_texts(self, arguments: list[str]) -> None:
        self.variables = system.environment(self.stat.pid, _VARIABLES) or {}
        arguments = secrets.hide_in_arguments(arguments)
        command = " ".join(arguments) or f"[{secrets.hide(self.stat.name)}]"
        start = f"{self.stat.name} {command[:_HINT_LENGTH]}"
        self.hints_at_scheduler = "LSB_JOBID" in self.variables or any(
            map(start.__contains__, _SCHEDULER_HINTS)
        )
        self.command = shortened(command, _MAX_COMMAND_LENGTH)
        self.arguments = _leading(arguments, _MAX_COMMAND_LENGTH)
        self.program = program_of(self.arguments)


class ProcessTracker:
    """It keeps a process for as long as that is asked about on every tick."""

    def __init__(self) -> None:
        # Between two readings of a process's CPU and RAM.
        self._sample_period = 0.0
        self._last_tick: dict[int, TrackedProcess] = {}
        self._this_tick: dict[int, TrackedProcess | None] = {}
        self._texts_due: list[TrackedProcess] = []
        self._stuck: list[TrackedProcess] = []
        self._user_names: dict[int, str] = {}
        self._user_lookups: dict[int, Task[None]] = {}
        self._uptime = self._boot_time = self._clock_offset = 0.0

    def begin_tick(self, pids: Collection[int]) -> None:
        """Raises OSError where the system cannot be asked, as when no descriptor is left."""
        self._last_tick = {pid: each for pid, each in self._this_tick.items() if each}
        self._this_tick = {}
        self._uptime = system.uptime()
        hundreds = len(pids) // _CROWD
        self._sample_period = hundreds - 0.1 if hundreds >= 2 else 0
        offset = time.time() - self._uptime
        if abs(offset - self._clock_offset) > 0.01:
            # A step of the clock moves the boot time, and every start time with it.
            self._clock_offset, self._boot_time = offset, system.boot_time()
            for process in self._last_tick.values():
                process.started = self._start_of(process)
        for each in filter(None, map(self._refresh, pids)):
            if self._uptime >= each.loader_due_at:
                each.loader = each.loader_meter.read(each.stat.pid, self._uptime)
                each.loader_due_at = self._uptime + _LOADER_SECONDS * max(hundreds, 1)
        self._read_slow_facts()

    def get(self, pid: int) -> TrackedProcess | None:
        if pid not in self._this_tick:
            self._refresh(pid)
            self._read_slow_facts()
        return self._this_tick[pid]

    def current(self) -> list[TrackedProcess]:
        """Those that this tick has asked about so far."""
        return list(filter(None, self._this_tick.values()))

    def ended_among(self, pids: Collection[int]) -> set[int]:
        """Those that were there on the last tick, and are now seen to be gone."""
        return {pid for pid in pids if pid in self._last_tick and not self._this_tick.get(pid)}

    def _start_of(self, process: TrackedProcess) -> Instant:
        return instant(self._boot_time + process.stat.started_after_boot)

    def _refresh(self, pid: int) -> TrackedProcess | None:
        if pid in self._this_tick:
            return self._this_tick[pid]
        process, now = self._last_tick.get(pid), self._uptime
        is_recent = process and now - self._sample_period < (process.sampled_at or 0)
        if process and is_recent and now < process.reread_at:
            self._this_tick[pid] = process
            return process
        tasks.note_progress("reading /proc")
        if (stat := system.stat(pid)) is None:
            if process:
                process.is_visible = False
            self._this_tick[pid] = process if process and system.is_hidden(pid) else None
            return self._this_tick[pid]
        if process is None or process.stat.start_ticks != stat.start_ticks:
            process = TrackedProcess(stat, self._user_names)
        self._this_tick[pid] = process
        before = process.stat.name, process.stat.parent
        has_changed = not process.started or before != (stat.name, stat.parent)
        process.sample(stat, now)
        is_due = now >= process.reread_at
        if has_changed or (is_due and _has_lost_its_grandparent(process)):
            self._identify(process)
        if has_changed or is_due:
            self._texts_due.append(process)
        return process

    def _identify(self, process: TrackedProcess) -> None:
        process.uid = system.user_id(process.stat.pid)
        parent = self._refresh(process.stat.parent) if process.stat.parent else None
        process.ancestors = [parent, *parent.ancestors][:_MOST_ANCESTORS] if parent else []
        process.parents = (_label(parent.stat), *parent.parents)[:_PARENTS_SHOWN] if parent else ()
        process.started = self._start_of(process)
        if process.uid is not None and process.uid not in self._user_names:
            uid = process.uid
            self._user_lookups.setdefault(uid, Task("user name", partial(self._name_user, uid)))

    def _name_user(self, uid: int) -> None:
        self._user_names[uid] = system.user_name(uid)

    def _read_slow_facts(self) -> None:
        """Those whose reading can block: users' names, command lines and environments."""
        due, self._texts_due = self._texts_due, []
        self._stuck = [each for each in self._stuck if each.text_reader.in_flight]
        while due and (room := _MOST_STUCK - len(self._stuck)) > 0:
            batch, due = [each for each in due[:room] if each not in self._stuck], due[room:]
            tasks.run_all([each.text_reader for each in batch], _PATIENCE_SECONDS)
            for process in batch:
                self._schedule_reread(process)
        self._user_lookups = {
            uid: task for uid, task in self._user_lookups.items() if uid not in self._user_names
        }
        if not any(task.in_flight for task in self._user_lookups.values()):
            tasks.run_all(self._user_lookups.values(), _PATIENCE_SECONDS)

    def _schedule_reread(self, process: TrackedProcess) -> None:
        # A young process is the likeliest to retitle itself.
        age = self._uptime - process.stat.started_after_boot
        wait = 1.0 if isinstance(process.text_reader.outcome, Failed) else max(4 * age, 1.0)
        process.reread_at = self._uptime + min(wait, _LONGEST_REREAD_SECONDS)
        if process.text_reader.in_flight:
            self._stuck.append(process)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def _has_lost_its_grandparent(process: TrackedProcess) -> bool:
    """As when a server dies, and its engine lives on with the workers."""
    if len(process.ancestors) < 2:
        return False
    parent = system.stat(process.stat.parent)
    return parent is not None and parent.parent != process.ancestors[1].stat.pid


def _label(stat: system.Stat) -> str:
    """A process that retitles itself has the start of that title for its name."""
    return f"{stat.pid} {secrets.hide(stat.name)}"


def _leading(words: list[str], length: int) -> list[str]:
    kept = []
    for word in words:
        if length <= 0:
            break
        kept.append(word[:length])
        length -= len(word) + 1
    return kept
