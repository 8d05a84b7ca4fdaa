"""Asks Slurm's controller what a node cannot tell: other users' jobs, and those with no process.

The whole cluster shares the controller. It is asked for this node's jobs once a minute, and for
a job's GPUs once in that job's life.
"""

import os
import re
import time
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from accmon import hostnames, log, system
from accmon.backoff import Backoff
from accmon.collector.schedulers import MAX_GPUS, given_name
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.system.files import system_path
from accmon.system.tasks import Failed, Task

_MAX_JOBS = 1024
# In one range, such as gpu[0001-2048].
_MOST_NODES = 100_000
_SLURM_CONFIGS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")
_PERIOD_SECONDS = 60.0
_DEADLINE_SECONDS = 10.0
# Only the first snapshot waits for an answer, since it may be the only one.
_FIRST_ANSWER_SECONDS = 1.0
_MOST_DETAILS_AT_ONCE = 16
_RESOURCES = ("tres-alloc", "tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")
_FIELDS = ("JobID", "JobArrayID", "UserName", "StartTime", *_RESOURCES, "Name")


class ListedJob(Struct, frozen=True):
    job: Job
    wants_gpus: bool
    # Its GPUs' numbers on this node. None until the controller has been asked for them.
    gpus: tuple[str, ...] | None = None


def find_commands() -> str | None:
    """The folder of Slurm's commands, if they have a cluster to ask."""
    if (squeue := system.find_program("squeue")) is None:
        return None
    folder = os.path.dirname(squeue)
    if named := os.environ.get("SLURM_CONF"):
        return folder if os.path.exists(named) else None
    # A site's own build knows where its configuration is. A distribution's that finds none
    # would search the DNS for a controller.
    is_packaged = os.path.realpath(folder) in ("/usr/bin", "/bin")
    configs = (system_path(f"{each}/slurm.conf") for each in _SLURM_CONFIGS)
    return folder if not is_packaged or any(map(os.path.exists, configs)) else None


class Controller:
    def __init__(self, folder: str) -> None:
        """`folder` holds Slurm's commands."""
        self.jobs: dict[str, ListedJob] = {}
        self.has_failed = False
        self._folder = folder
        self._task = Task("slurm", self._ask)
        self._has_been_asked = self._is_awaited = False
        self._backoff = Backoff(first=2 * _PERIOD_SECONDS, longest=10 * _PERIOD_SECONDS)
        self._known_here: frozenset[str] = frozenset()

    def update(self, known_here: Collection[str]) -> None:
        """`known_here` are the jobs whose GPUs the node itself has told."""
        waited = time.monotonic() - self._task.started_at
        is_due = waited >= _PERIOD_SECONDS and self._backoff.is_due
        if not self._is_awaited and (is_due or not self._has_been_asked):
            self._known_here, self._is_awaited = frozenset(known_here), True
            self._task.start()
            if not self._has_been_asked:
                self._task.wait(_FIRST_ANSWER_SECONDS)
            self._has_been_asked = True
        if self._is_awaited and not self._task.in_flight:
            self._is_awaited = False
            self._take(self._task.outcome)

    def forget(self) -> None:
        """For while it need not be asked, so that no old answer is later taken for new."""
        self.jobs, self.has_failed, self._is_awaited = {}, False, False

    def _take(self, outcome: dict[str, ListedJob] | Failed) -> None:
        if isinstance(outcome, Failed):
            log.note("Slurm's controller gave no answer, so its last one stands")
            # A host that has Slurm's commands and is no node fails every time.
            self._backoff.failed()
        else:
            self.jobs = outcome
            self._backoff.succeeded()
        self.has_failed = isinstance(outcome, Failed)

    def _ask(self) -> dict[str, ListedJob]:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        node = os.environ.get("SLURMD_NODENAME")
        separator = f"|{os.urandom(8).hex()}|"
        fields = ",".join(f"{field}:0{separator}" for field in _FIELDS)
        # squeue turns "localhost" into this host's name in the cluster.
        options = "-a", "-h", "-t", "R", "-w", node or "localhost", "-O", fields
        jobs = parse_queue(self._run(deadline, "squeue", *options), separator)
        node, asked = node or system.host_name().partition(".")[0], 0
        for id, listed in jobs.items():
            before = self.jobs.get(id)
            # A job that was queued again keeps its number, and may have other GPUs.
            if before and before.gpus is not None and before.job.started == listed.job.started:
                jobs[id] = replace(listed, gpus=before.gpus)
            elif listed.wants_gpus and id not in self._known_here and asked < _MOST_DETAILS_AT_ONCE:
                raw, asked = id.partition(":")[2], asked + 1
                try:
                    text = self._run(deadline, "scontrol", "-d", "show", "job", listed.job.name)
                except OSError as error:
                    # The job may just have ended. If not, the next round asks again.
                    log.exception("asking Slurm for a job's GPUs", error)
                else:
                    jobs[id] = replace(listed, gpus=parse_gpus(text, raw, node))
        return jobs

    def _run(self, deadline: float, program: str, *options: str) -> str:
        # Imported late, since a host without Slurm would spend 8 ms on subprocess and json.
        from accmon.system import programs

        # The user's own defaults would filter or reshape the answer.
        ignored = "SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS"
        variables = dict.fromkeys(name for name in os.environ if name.startswith(ignored))
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time is left")
        command = [os.path.join(self._folder, program), *options]
        finished = programs.run(command, variables | {"SLURM_TIME_FORMAT": "%s"}, seconds)
        if finished.status != 0:
            raise ChildProcessError(f"{program} failed, or did not end in time")
        return finished.stdout


def parse_queue(text: str, separator: str) -> dict[str, ListedJob]:
    """By job id. Each field ends with the separator, which no job's name can be made to hold."""
    cells = text.split(separator, _MAX_JOBS * len(_FIELDS))[:-1]
    found = {}
    for start in range(0, len(cells) - len(_FIELDS) + 1, len(_FIELDS)):
        raw, shown, user, began, *resources, name = cells[start : start + len(_FIELDS)]
        if re.fullmatch("[0-9]{1,12}", raw := raw.strip()):
            shown = shown if re.fullmatch("[0-9]{1,12}[_+][0-9]{1,12}", shown) else raw
            started = instant(int(began)) if re.fullmatch("[0-9]{1,10}", began) else None
            job = Job(f"slurm:{raw}", "slurm", shown, None, given_name(name), user, None, started)
            found[job.id] = ListedJob(job, any("gpu" in each for each in resources))
    return found


def parse_gpus(text: str, raw: str, node: str) -> tuple[str, ...]:
    """From `scontrol -d show job`, which for an array's own number describes every task."""
    records = (each for each in text.split("\n\n") if each.lstrip().startswith(f"JobId={raw} "))
    rows = re.findall(r"(?m)^ {1,9}Nodes=(\S+) CPU_IDs=(.*)$", next(records, ""))
    for nodes, rest in rows:
        # The job is known to be on this node, so a lone row is its own, whatever Slurm calls it.
        if len(rows) == 1 or _is_among(node, nodes):
            lists = re.findall(r"[=,]gpu[^=(,]{0,99}\(IDX:([0-9,-]{1,999})\)", rest)
            found = re.findall("([0-9]{1,9})(?:-([0-9]{1,9}))?", ",".join(lists))
            spans = [range(int(first), int(last or first) + 1) for first, last in found]
            numbers = (n for n in range(MAX_GPUS) if any(n in span for span in spans))
            return tuple(map(str, numbers))
    return ()


def _is_among(node: str, nodes: str) -> bool:
    """`nodes` is a list such as gpu[01-04,07],login."""
    try:
        return node in hostnames.expand(nodes, _MOST_NODES)
    except ValueError as error:
        log.exception("reading a Slurm job's nodes", error)
        return False
