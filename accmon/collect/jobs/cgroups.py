"""Reads a Slurm job, a pod or a container out of /proc/PID/cgroup."""

import re
from typing import NamedTuple

MAX_BYTES = 16 << 10

# From Slurm 26.05 on, the path holds an opaque id in place of the job's number.
_SLURM = r"/(?:slurm[^/]{0,99}/uid_\d{1,10}|[^/]{0,99}slurmstepd[^/]{0,99}\.scope)/(?:job_([0-9]{1,10})|(s[0-9A-HJKMNP-TV-Z]{13}))(?:/|$)"  # noqa: E501
_POD = r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])"
_CONTAINER = r"[/:-]([0-9a-f]{64})(?=\.scope|/|$)"


class Origin(NamedTuple):
    slurm_job: str | None = None
    pod: str | None = None
    container: str | None = None


def parse(text: str) -> Origin:
    """Every line counts: a hybrid host has the answer on a v1 line and nothing on the v2 one."""
    slurm_job = pod = container = None
    for path in {line.split(":", 2)[-1] for line in text[:MAX_BYTES].splitlines()}:
        if "slurm" in path and (match := re.search(_SLURM, path)):
            slurm_job = match[1] or match[2]
        if "kubepods" in path and (match := re.search(_POD, path)):
            pod = match[1].replace("_", "-")
        # In nested containers the last one is the process's own.
        if len(path) > 64 and (ids := re.findall(_CONTAINER, path)):
            container = ids[-1]
    return Origin(slurm_job, pod, container)
