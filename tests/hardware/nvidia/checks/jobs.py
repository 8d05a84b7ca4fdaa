"""`accmon run` on jobs whose behaviour is known."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tests.hardware.findings import Finding
from tests.hardware.nvidia.checks import job_figures
from tests.hardware.nvidia.checks.job_runs import JobRun, run_jobs
from tests.hardware.nvidia.rig import Rig

# accmon's first tick covers the last 5 s. An earlier check's job in them would be unexplained work.
_LOOK_BACK_SECONDS = 5.5


def never(rig: Rig) -> Iterator[Finding]:
    yield from _single(rig, "never", 4)


def hold(rig: Rig) -> Iterator[Finding]:
    yield from _single(rig, "hold", 6)


def spin(rig: Rig) -> Iterator[Finding]:
    yield from _single(rig, "spin", 12)


def half(rig: Rig) -> Iterator[Finding]:
    yield from _single(rig, "half", 12)


def copy(rig: Rig) -> Iterator[Finding]:
    yield from _single(rig, "copy-in", 6)


def burst(rig: Rig) -> Iterator[Finding]:
    """It comes after `run` has slowed to a tick a second, so only the samples can show it."""
    yield from _single(rig, "burst", 7)


def pair(rig: Rig) -> Iterator[Finding]:
    """Two jobs take turns on the GPU, so only pmon knows their shares."""
    for run in run_jobs(rig, ["spin", "half"], rig.seconds(14)):
        findings = [*_common(rig, run), job_figures.against_pmon(run)]
        yield from _named_after(run, findings)


def beside_a_busy_job(rig: Rig) -> Iterator[Finding]:
    """A neighbour's load must not be credited to a job that does nothing."""
    with rig.load("spin"):
        time.sleep(_LOOK_BACK_SECONDS)
        runs = run_jobs(rig, ["hold", "never"], rig.seconds(6))
    for run in runs:
        yield from _named_after(run, _common(rig, run))


def _single(rig: Rig, mode: str, seconds: float) -> Iterator[Finding]:
    (run,) = run_jobs(rig, [mode], rig.seconds(seconds))
    yield from _common(rig, run)
    figures = list(job_figures.alone(run))
    if mode in ("spin", "half"):
        figures.append(job_figures.against_pmon(run))
    yield from _briefly("figures", figures)


def _common(rig: Rig, run: JobRun) -> Iterator[Finding]:
    yield job_figures.verdict(run)
    yield from _briefly("account", job_figures.general(run, rig.gpu))


def _briefly(name: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Those that pass share one line."""
    passed = []
    for finding in findings:
        if finding.status == "pass":
            passed.append(finding)
        else:
            yield finding
    if passed:
        text = ", ".join(f"{each.name} {each.text.partition(',')[0]}" for each in passed)
        yield Finding(name, "pass", text, any(each.needs_gpu_alone for each in passed))


def _named_after(run: JobRun, findings: Iterable[Finding]) -> Iterator[Finding]:
    return (replace(each, name=f"{run.mode}.{each.name}") for each in findings)
