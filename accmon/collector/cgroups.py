"""Reads a scheduler's job, a pod or a container out of /proc/PID/cgroup."""

import re

from msgspec import Struct

from accmon import system

MAX_BYTES = 16 << 10

# From Slurm 26.05 on, the path holds an opaque id in place of the job's number.
_SLURM = r"/(?:slurm[^/]{0,99}/uid_\d{1,10}|[^/]{0,99}slurmstepd[^/]{0,99}\.scope)/(?:job_([0-9]{1,10})|(s[0-9A-HJKMNP-TV-Z]{13}))(?:/|$)"  # noqa: E501
_POD = r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])"
_CONTAINER = r"[/:-]([0-9a-f]{64})(?=\.scope|/|$)"
_NUMBER_AND_TASK = r"([0-9]{1,12})(?:\[([0-9]{1,10})\])?(?=[./]|$)"
# A kind, a word without which the pattern is not tried, and the pattern.
_OTHER_SCHEDULERS = (
    ("pbs", ".service/jobid/", rf"\.service/jobid/{_NUMBER_AND_TASK}"),
    ("pbs", "/torque/", rf"/torque/{_NUMBER_AND_TASK}"),
    ("lsf", "/lsf/", rf"/lsf/[^/]{{1,99}}/job\.{_NUMBER_AND_TASK}"),
    ("sge", "-jobs.slice/", r"-jobs\.slice/[\w-]{1,99}\.([0-9]{1,12})(?:\.([0-9]{1,10}))?\.scope"),
    ("condor", "htcondor", r"/htcondor[^@]{1,300}_(slot[0-9_]{1,20})()@"),
)


class BatchGroup(Struct, frozen=True):
    """The cgroup of a job of any scheduler but Slurm."""

    kind: str
    # HTCondor's names only the slot.
    number: str
    task: str | None = None


class Origin(Struct, frozen=True):
    slurm_job: str | None = None
    pod: str | None = None
    container: str | None = None
    batch: BatchGroup | None = None


def origin_of(pid: int | None) -> Origin:
    """Of that process, or of our own."""
    return parse(system.cgroups_of(pid, MAX_BYTES) or "")


def parse(text: str) -> Origin:
    """Every line counts: a hybrid host has the answer on a v1 line and nothing on the v2 one."""
    slurm_job = pod = container = batch = None
    for path in {line.split(":", 2)[-1] for line in text[:MAX_BYTES].splitlines()}:
        if "slurm" in path and (match := re.search(_SLURM, path)):
            slurm_job = match[1] or match[2]
        if "kubepods" in path and (match := re.search(_POD, path)):
            pod = match[1].replace("_", "-")
        # In nested containers the last one is the process's own.
        if len(path) > 64 and (ids := re.findall(_CONTAINER, path)):
            container = ids[-1]
        for kind, word, pattern in _OTHER_SCHEDULERS:
            if word in path and (match := re.search(pattern, path)):
                batch = BatchGroup(kind, match[1], match[2] or None)
    return Origin(slurm_job, pod, container, batch)
