"""Which batch job a process belongs to, from what its own node shows.

Variables alone prove nothing, since a login or a tmux server may carry them too. A job is known
by its cgroup, or by a daemon or job script among the process's ancestors.
"""

import os
import re
from collections.abc import Iterable
from functools import partial

from msgspec import Struct

from accmon import system
from accmon.collector import trees
from accmon.collector.cgroups import BatchGroup, Origin, origin_of
from accmon.collector.processes import VISIBILITY_VARIABLES, TrackedProcess, shortened
from accmon.model import secrets
from accmon.model.snapshot import Job, JobKind
from accmon.system import tasks
from accmon.system.files import read_text
from accmon.system.job_ids import opaque_key
from accmon.system.tasks import Failed

MAX_GPUS = 256
_LONGEST_NAME = 256
_MAX_FILE_BYTES = 1 << 20
_FILE_PATIENCE_SECONDS = 0.3
_NUMBER = "[0-9]{1,12}"
STEP_TITLE = rf"slurmstepd: \[({_NUMBER})\.(\w*)"
_SLURM_SCRIPT = rf"/job0*({_NUMBER})/slurm_script\b"
# Torque writes an array's task as -7 in a file's name.
_PBS_ID = rf"({_NUMBER})(?:[\[-]({_NUMBER})\]?)?(?=\.|$)"


class Placement(Struct, frozen=True):
    job: Job
    # As the scheduler names them: numbers across the node, or UUIDs.
    gpus: tuple[str, ...] = ()
    # False where the job may have more than `gpus`, as when those are only one step's.
    has_all_gpus: bool = False


def placement_of(process: TrackedProcess, origin: Origin) -> Placement | None:
    hinted = any(each.hints_at_scheduler for each in (process, *process.ancestors))
    if not (hinted or origin.slurm_job or origin.batch):
        return None
    lineage = _Lineage(process, origin)
    found = (find(lineage) for find in (_slurm, _pbs, _lsf, _grid_engine, _condor))
    return next(filter(None, found), None)


class _Lineage:
    """A process and its ancestors, the nearest first."""

    def __init__(self, process: TrackedProcess, origin: Origin) -> None:
        self.process, self.origin = process, origin
        self.members = [process, *process.ancestors]

    def daemon(self, *names: str) -> TrackedProcess | None:
        for each in self.process.ancestors:
            if each.stat.name in names or each.program.partition(" ")[0] in names:
                return each
        return None

    def search(self, pattern: str) -> re.Match[str] | None:
        """In the command lines, from the top, where the scheduler's own are."""
        matches = (re.search(pattern, each.command or "") for each in reversed(self.members))
        return next(filter(None, matches), None)

    def titled(self, pattern: str) -> tuple[TrackedProcess, re.Match[str]] | tuple[None, None]:
        for each in self.process.ancestors:
            if match := re.match(pattern, each.command or ""):
                return each, match
        return None, None

    def group(self, kind: str) -> BatchGroup | None:
        batch = self.origin.batch
        return batch if batch and batch.kind == kind else None

    def inside(self, daemon: TrackedProcess | None) -> list[TrackedProcess]:
        """The members that are the job's own."""
        if daemon:
            return self.members[: self.members.index(daemon)]
        own = [self.process]
        for each in self.process.ancestors:
            if each.uid != self.process.uid or origin_of(each.stat.pid) != self.origin:
                break
            own.append(each)
        return own


def _variables(inside: list[TrackedProcess], *names: str) -> dict[str, str]:
    """Of the topmost that has one of them: a script may change them, and a title erases them."""
    found = (each.variables for each in reversed(inside) if each.variables.keys() & names)
    return next(found, {})


def _number(text: str | None) -> str | None:
    return text if text and re.fullmatch(_NUMBER, text) else None


def gpus_in(text: str | None) -> tuple[str, ...]:
    words = re.split(r'[,\s"]+', text or "", maxsplit=MAX_GPUS)[:MAX_GPUS]
    return tuple(word for word in words if re.fullmatch(r"(?i)(GPU|MIG)-[\w/-]+|\D*[0-9]+", word))


def _uuids(variables: dict[str, str]) -> tuple[str, ...]:
    """Numbers there are no use: they restart at 0 in a job, and anybody may have set them."""
    words = (word for name in VISIBILITY_VARIABLES for word in gpus_in(variables.get(name)))
    return tuple(word for word in words if word.startswith(("GPU-", "MIG-")))


def given_name(text: str | None) -> str | None:
    """LSF names a job for its whole command unless told otherwise, so it may hold a secret."""
    return shortened(secrets.hide(text), _LONGEST_NAME) if text else None


def _job(
    kind: JobKind, key: str, shown: str, name: str | None, inside: list[TrackedProcess]
) -> Job:
    top = inside[-1]
    user, pid = inside[0].user, top.stat.pid
    return Job(f"{kind}:{key}", kind, shown, None, given_name(name), user, pid, top.started)


def _key_of(process: TrackedProcess) -> str:
    """For a job whose number this user cannot learn."""
    return opaque_key(process.stat.pid, process.stat.start_ticks)


def _read_job_file(path: str | None) -> str:
    """The job's owner chose the path, so it may be a device, or on a server that hangs."""
    outcome = path and tasks.run("job file", partial(_regular_file, path), _FILE_PATIENCE_SECONDS)
    return "" if isinstance(outcome, Failed) else outcome or ""


def _regular_file(path: str) -> str | None:
    return read_text(path, _MAX_FILE_BYTES) if os.path.isfile(path) else None


def _slurm(lineage: _Lineage) -> Placement | None:
    daemon, title = lineage.titled(STEP_TITLE)
    script = title or lineage.search(_SLURM_SCRIPT)
    group = lineage.origin.slurm_job
    if not (group or script):
        return None
    inside = lineage.inside(daemon)
    variables = _variables(inside, "SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_JOB_GPUS")
    raw = _number(group) or (script and script[1]) or _number(variables.get("SLURM_JOB_ID"))
    raw = raw or _number_of_opaque(group or "")
    if variables.get("SLURM_JOB_ID", raw) != raw and "SLURM_HET_SIZE" not in variables:
        variables = {}
    job = _job("slurm", raw, slurm_name(raw, variables), variables.get("SLURM_JOB_NAME"), inside)
    of_step = gpus_in(variables.get("SLURM_STEP_GPUS"))
    # A step on another node inherits the first node's SLURM_JOB_GPUS.
    on_first_node = variables.get("SLURM_NODEID", "0") == "0"
    of_job = gpus_in(variables.get("SLURM_JOB_GPUS")) if on_first_node and not of_step else ()
    gpus = of_job or of_step
    return Placement(job, gpus and (_uuids(variables) or gpus), bool(of_job))


def _number_of_opaque(group: str) -> str:
    """From Slurm 26.05 on, only a job's other members may tell the number behind its cgroup."""
    found = tasks.run("slurm job number", partial(_ask_members, group), _FILE_PATIENCE_SECONDS)
    return group if isinstance(found, Failed) or found is None else found


def _ask_members(group: str) -> str | None:
    for pid in system.all_pids():
        tasks.note_progress("looking for a Slurm job's script")
        if origin_of(pid).slurm_job == group:
            command = " ".join(system.arguments(pid) or ())
            if match := re.match(STEP_TITLE, command) or re.search(_SLURM_SCRIPT, command):
                return match[1]
            variables = system.environment(pid, ("SLURM_JOB_ID",)) or {}
            if number := _number(variables.get("SLURM_JOB_ID")):
                return number
    return None


def slurm_name(raw: str, variables: dict[str, str]) -> str:
    """As squeue shows it. An array's last task has the whole array's number for its raw one."""
    array = _number(variables.get("SLURM_ARRAY_JOB_ID"))
    if array and (task := _number(variables.get("SLURM_ARRAY_TASK_ID"))):
        return f"{array}_{task}"
    leader = _number(variables.get("SLURM_JOB_ID_HET_GROUP_0"))
    size = _number(variables.get("SLURM_HET_SIZE"))
    if leader and size and _number(raw) and 0 <= int(raw) - int(leader) < int(size):
        return f"{leader}+{int(raw) - int(leader)}"
    return raw


def _in_brackets(number: str, task: str | None) -> str:
    return f"{number}[{task}]" if task else number


def _pbs(lineage: _Lineage) -> Placement | None:
    daemon, group = lineage.daemon("pbs_mom"), lineage.group("pbs")
    script = lineage.search(rf"/mom_priv/jobs/{_PBS_ID}")
    if not (daemon or group or script):
        return None
    inside = lineage.inside(daemon)
    variables = _variables(inside, "PBS_JOBID")
    if group:
        key = shown = _in_brackets(group.number, group.task)
    elif match := script or re.match(_PBS_ID, variables.get("PBS_JOBID", "")):
        key = shown = _in_brackets(match[1], match[2])
    else:
        key, shown = _key_of(inside[-1]), trees.title(lineage.process)
    lines = _read_job_file(variables.get("PBS_GPUFILE")).split()
    gpus = _uuids(variables) or _torque_gpus(lines)
    return Placement(_job("pbs", key, shown, variables.get("PBS_JOBNAME"), inside), gpus, True)


def _torque_gpus(lines: Iterable[str]) -> tuple[str, ...]:
    """Each line is <host>-gpu<number>, for all the job's hosts."""
    here = system.host_name().partition(".")[0]
    rows = (line.rpartition("-gpu") for line in lines)
    return gpus_in(",".join(n for host, _, n in rows if host.partition(".")[0] == here))


def _lsf(lineage: _Lineage) -> Placement | None:
    daemon, group = lineage.daemon("res", "sbatchd"), lineage.group("lsf")
    folder = "" if lineage.daemon("sbatchd") else r"/\.lsbatch"
    script = lineage.search(rf"{folder}/[0-9]{{9,11}}\.({_NUMBER})(?:\.({_NUMBER}))?\b")
    if not (daemon or group or script):
        return None
    inside = lineage.inside(daemon)
    variables = _variables(inside, "LSB_JOBID")
    number = (group and group.number) or (script and script[1]) or variables.get("LSB_JOBID")
    if not (number := _number(number)):
        return None
    tasks = _number(variables.get("LSB_JOBINDEX")), script and script[2], group and group.task
    # The index is 0 outside an array.
    shown = _in_brackets(number, next((each for each in tasks if each and each != "0"), None))
    job = _job("lsf", shown, shown, variables.get("LSB_JOBNAME"), inside)
    return Placement(job, gpus_in(variables.get("CUDA_VISIBLE_DEVICES_ORIG")), True)


def _grid_engine(lineage: _Lineage) -> Placement | None:
    daemon, title = lineage.titled(rf"(?:\S*/)?sge_shepherd-({_NUMBER})\b")
    daemon, group = daemon or lineage.daemon("sge_shepherd"), lineage.group("sge")
    if not (daemon or group):
        return None
    inside = lineage.inside(daemon)
    variables = _variables(inside, "JOB_ID")
    number = (title and title[1]) or (group and group.number) or _number(variables.get("JOB_ID"))
    if not number:
        return None
    task = (group and group.task) or _number(variables.get("SGE_TASK_ID"))
    key = shown = f"{number}.{task}" if task else number
    if daemon and not (group or variables):
        # It may be a task of an array, and each of those has a shepherd of its own.
        key = f"{number}:{_key_of(daemon)}"
    job = _job("sge", key, shown, variables.get("JOB_NAME"), inside)
    return Placement(job, gpus_in(variables.get("SGE_HGR_gpu")), True)


def job_ad(text: str) -> tuple[str | None, str | None]:
    """An HTCondor job's number and name. The file also holds its environment, which is not read."""
    values = dict(re.findall(r"(?m)^(ClusterId|ProcId|JobBatchName) ?= ?(.*)$", text))
    cluster, process = _number(values.get("ClusterId")), _number(values.get("ProcId"))
    name = values.get("JobBatchName", "").removeprefix('"').removesuffix('"')
    return f"{cluster}.{process}" if cluster and process else None, name or None


def _condor(lineage: _Lineage) -> Placement | None:
    daemon, group = lineage.daemon("condor_starter"), lineage.group("condor")
    if not (daemon or group):
        return None
    inside = lineage.inside(daemon)
    variables = _variables(inside, "_CONDOR_JOB_AD", "_CONDOR_AssignedGPUs")
    number, name = job_ad(_read_job_file(variables.get("_CONDOR_JOB_AD")))
    slot = re.search(r"\bslot[0-9_]{1,20}\b", (daemon and daemon.command) or "")
    shown = number or (slot and slot[0]) or (group and group.number) or trees.title(inside[0])
    # A slot is used again and again, so it is no key.
    job = _job("condor", number or _key_of(daemon or inside[-1]), shown, name, inside)
    return Placement(job, gpus_in(variables.get("_CONDOR_AssignedGPUs")), True)
