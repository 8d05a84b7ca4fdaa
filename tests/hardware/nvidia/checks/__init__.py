"""Every check, in the order in which they run. A check takes the Rig, and yields Findings."""

from collections.abc import Callable, Iterator

from tests.hardware.findings import Finding
from tests.hardware.nvidia.checks import (
    calls,
    doctor,
    energy,
    gpm,
    jobs,
    kernel,
    overhead,
    pids,
    processes,
    readings,
    samples,
    topology,
    traffic,
    why,
)
from tests.hardware.nvidia.rig import Rig

CHECKS: dict[str, Callable[[Rig], Iterator[Finding]]] = {
    "readings.idle": readings.idle,
    "topology": topology.matrix,
    "nvlink": traffic.nvlink,
    "doctor": doctor.tries_cuda,
    # Before any load, whose samples would rightly make accmon doubt this job.
    "job.never": jobs.never,
    "job.hold": jobs.hold,
    "kernel": kernel.runs,
    "readings.load": readings.under_load,
    "processes": processes.listed,
    "job.spin": jobs.spin,
    "job.half": jobs.half,
    "job.copy": jobs.copy,
    "job.burst": jobs.burst,
    "job.pair": jobs.pair,
    "job.beside": jobs.beside_a_busy_job,
    "samples": samples.buffers,
    "pcie": traffic.pcie,
    "energy": energy.against_power,
    "gpm": gpm.activity,
    "why.idle": why.idle,
    "why.small-kernels": why.small_kernels,
    "why.transfer": why.transfer,
    "why.cpu": why.main_thread,
    "why.overhead": why.slowdown,
    "why.torch": why.pytorch,
    "pids.other-user": pids.job_of_another_user,
    "pids.unprivileged": pids.accmon_as_another_user,
    "pids.job-inside": pids.job_in_a_namespace,
    "pids.accmon-inside": pids.accmon_in_a_namespace,
    "pids.both-inside": pids.both_in_a_namespace,
    "calls": calls.timings,
    "overhead": overhead.slowdown,
}
