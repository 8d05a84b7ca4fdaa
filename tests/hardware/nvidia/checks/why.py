"""`accmon why` against jobs whose limit is known. A wrong cause fails, whatever the card."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tests.hardware import accmon_cli
from tests.hardware.commands import PATIENCE_SECONDS, Command, CommandError, Record, describe
from tests.hardware.findings import Finding, Skip, Status, in_range, judged, skipped
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.checks import overhead
from tests.hardware.nvidia.load import load_words
from tests.hardware.nvidia.rig import Rig

_TORCH_MAIN = str(Path(__file__).parent.parent / "torch_main.py")
# `why -- COMMAND` lets a job work for 5 s first, and needs a moment at each end.
_AROUND_WINDOW_SECONDS = 10
_LATE_SECONDS = 2
# The system forbids reading them, or py-spy does not know this Python.
_NO_STACKS_HERE = "denied", "unsupported"
_OVERHEAD_PERCENT = 3.0


class Case(NamedTuple):
    limit: str
    # The answers that are excused on a card without GPM.
    without_gpm: tuple[str, ...] = ()
    # A function that must be among the places.
    function: str | None = None
    # A reading of GPM's, and the least that it may be.
    reading: tuple[str, float] | None = None
    processes: int = 1


_UNKNOWN = ("unknown",)
_TORCH_CASES = {
    "bf16": Case("compute", _UNKNOWN, reading=("tensor_activity_percent", 30)),
    "fp32": Case("precision", ("unknown", "compute"), reading=("fp32_activity_percent", 40)),
    "fp64": Case("compute", _UNKNOWN, reading=("fp64_activity_percent", 20)),
    "device-copy": Case("memory_bandwidth", _UNKNOWN, reading=("dram_activity_percent", 60)),
    "tiny-model": Case("cpu", function="step"),
    "no-workers": Case("input", function="__getitem__"),
    "two-workers": Case("input", function="__getitem__"),
    "slow-storage": Case("input", function="__getitem__"),
    "late-rank": Case("waiting", _UNKNOWN, function="step", processes=2),
}


def idle(rig: Rig) -> Iterator[Finding]:
    yield from _running(rig, "hold", Case("idle", function="rest"))


def small_kernels(rig: Rig) -> Iterator[Finding]:
    yield from _running(rig, "single", Case("small_kernels", _UNKNOWN))


def transfer(rig: Rig) -> Iterator[Finding]:
    if smi.gpus(["c2c.mode"])[rig.gpu].get("c2c.mode") == "Enabled":
        raise Skip("this GPU's copies go over NVLink-C2C, not PCIe")
    yield from _running(rig, "copy-in", Case("transfer", _UNKNOWN))


def main_thread(rig: Rig) -> Iterator[Finding]:
    seconds = str(_window(rig) + _AROUND_WINDOW_SECONDS)
    words = load_words("python", "--gpu", rig.gpu, "--seconds", seconds)
    yield from _started(rig, words, Case("cpu", function="_think_and_launch"))


def pytorch(rig: Rig) -> Iterator[Finding]:
    if rig.python is None:
        raise Skip("give --python PATH, of a Python that has PyTorch for CUDA")
    rig.require_gpu_alone()
    # The kit's own modules may be for another version of Python.
    python = "env", "-u", "PYTHONPATH", "-u", "PYTHONNOUSERSITE"
    python += f"CUDA_VISIBLE_DEVICES={rig.gpu}", rig.python
    seconds = str(_window(rig) + _AROUND_WINDOW_SECONDS)
    for name, case in _TORCH_CASES.items():
        try:
            for each in _started(rig, [*python, _TORCH_MAIN, name, seconds], case):
                yield replace(each, name=f"{name}.{each.name}")
        except CommandError as error:
            yield Finding(name, "fail", str(error))


def slowdown(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    watched = []
    with rig.load("launch") as load, rig.neighbours.paused():
        rig.sleep(1)
        unwatched = [overhead.rate(rig, load)]
        for _ in range(2):
            began = time.monotonic()
            _job_of(accmon_cli.ask("why", str(load.pid), "--for", f"{_window(rig)}s"))
            watched.append(round(load.steps_per_second(began, time.monotonic()), 1))
            unwatched.append(overhead.rate(rig, load))
    rig.report.record("kernels a second", {"no monitor": unwatched, "why": watched})
    yield overhead.judge(unwatched, {"accmon": watched}, _OVERHEAD_PERCENT)


def _window(rig: Rig) -> int:
    return max(round(rig.seconds(6)), 4)


def _running(rig: Rig, mode: str, case: Case) -> Iterator[Finding]:
    """`why PID`."""
    rig.require_gpu_alone()
    with rig.load(mode) as load:
        if mode == "copy-in" and load.wait_for("ready")["integrated"]:
            raise Skip("this GPU shares the host's memory, so its copies do not cross PCIe")
        rig.sleep(1)
        began = time.monotonic()
        job = _job_of(accmon_cli.ask("why", str(load.pid), "--for", f"{_window(rig)}s"))
        late = time.monotonic() - began - _window(rig)
    yield from _judged(rig, job, case)
    yield in_range("late_seconds", late, 0, _LATE_SECONDS)


def _started(rig: Rig, words: Sequence[str], case: Case) -> Iterator[Finding]:
    """`why -- COMMAND`."""
    rig.require_gpu_alone()
    for _ in range(case.processes):
        rig.neighbours.count_own_process()
    why = accmon_cli.words("why", "--json", "--for", f"{_window(rig)}s", "--", *words)
    with Command("accmon why", why) as command:
        reply = command.wait(_window(rig) + _AROUND_WINDOW_SECONDS + PATIENCE_SECONDS)
    if reply.status != 0:
        raise CommandError(f"the job failed: {describe(reply)}")
    yield from _judged(rig, _job_of(json.loads(reply.output.splitlines()[-1])), case)


def _job_of(answer: Record) -> Record:
    if len(answer["jobs"]) != 1:
        raise CommandError(f"accmon why answers for {len(answer['jobs'])} jobs, and not for one")
    job: Record = answer["jobs"][0]
    return job


def _judged(rig: Rig, job: Record, case: Case) -> Iterator[Finding]:
    # A summary may name a neighbour, and a place's file the user's folder.
    functions = [each["function"].rpartition(".")[2] for each in job["places"]]
    told = {"limit": job["limit"], "evidence": job["evidence"], "functions": functions}
    rig.report.record(f"expecting {case.limit}", told)
    yield judge_limit(job, case)
    if case.function and (reason := job["missing"].get("places")):
        status: Status = "skip" if reason in _NO_STACKS_HERE else "fail"
        yield Finding("place", status, f"there are no stacks ({reason})")
    elif case.function:
        text = f"in {', '.join(functions[:3]) or 'no function'}, expected {case.function}"
        yield judged("place", case.function in functions[:3], text)
    if case.reading and _has_gpm(job):
        key, least = case.reading
        yield in_range(key, job["evidence"].get(key), least, 100)


def judge_limit(job: Record, case: Case) -> Finding:
    text = f"{job['limit']}, expected {case.limit}"
    if job["limit"] in case.without_gpm and not _has_gpm(job):
        return skipped("limit", f"{text}, on a card without GPM")
    if job["limit"] == "unknown" and case.function and "places" in job["missing"]:
        return skipped("limit", f"{text}, with no stacks")
    return judged("limit", job["limit"] == case.limit, text, needs_gpu_alone=True)


def _has_gpm(job: Record) -> bool:
    return "sm_activity_percent" in job["evidence"]
