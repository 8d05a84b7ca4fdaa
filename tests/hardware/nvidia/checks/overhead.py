"""How much each monitor, at 1 Hz, slows a job that does nothing but launch short kernels."""

import importlib.util
import time
from collections.abc import Iterator
from statistics import median

from tests.hardware import accmon_cli
from tests.hardware.commands import Command, CommandError, describe, python_module
from tests.hardware.findings import Finding, skipped
from tests.hardware.nvidia.load import Load
from tests.hardware.nvidia.rig import Rig

_ROUNDS = 3
_MEASURED_SECONDS = 3
_LIMIT_PERCENT = 2.0


def slowdown(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    monitors = {
        "accmon": accmon_cli.words("--json", "--interval", "1"),
        "nvidia-smi": ["nvidia-smi", "-l", "1"],
    }
    if importlib.util.find_spec("nvitop"):
        monitors["nvitop"] = python_module("nvitop", "--monitor", "--interval", "1")
    else:
        yield skipped("nvitop", "it is not installed")
    rates: dict[str, list[float]] = {name: [] for name in monitors}
    with rig.load("launch") as load, rig.neighbours.paused():
        rig.sleep(1)
        unwatched = [rate(rig, load)]
        # In turns, so that a GPU that warms up does not count against the last monitor.
        for _ in range(_ROUNDS):
            for name, words in list(monitors.items()):
                try:
                    rates[name].append(_rate_beside(rig, load, name, words))
                except CommandError as error:
                    del monitors[name]
                    yield Finding(name, "fail" if name == "accmon" else "skip", str(error))
            unwatched.append(rate(rig, load))
    rig.report.record("kernels a second", {"no monitor": unwatched, **rates})
    if "accmon" in monitors:
        yield judge(unwatched, {name: rates[name] for name in monitors})


def judge(
    unwatched: list[float], rates: dict[str, list[float]], limit: float = _LIMIT_PERCENT
) -> Finding:
    """Only accmon is judged. The others are there to compare with."""
    base = median(unwatched)
    noise = 100 * (max(unwatched) - min(unwatched)) / base
    percents = {name: 100 * (1 - median(values) / base) for name, values in rates.items()}
    figures = ", ".join(f"{name} {percent:.1f}%" for name, percent in percents.items())
    text = f"slower by: {figures}; noise {noise:.1f}%; accmon's limit {limit:g}%"
    margin = noise / 2
    if percents["accmon"] - margin > limit:
        return Finding("", "fail", text, needs_gpu_alone=True)
    if max(percents["accmon"], 0) + margin <= limit:
        return Finding("", "pass", text, needs_gpu_alone=True)
    return skipped("", f"too noisy to judge ({text})")


def rate(rig: Rig, load: Load) -> float:
    began = time.monotonic()
    time.sleep(max(rig.seconds(_MEASURED_SECONDS), 0.5))
    return round(load.steps_per_second(began, time.monotonic()), 1)


def _rate_beside(rig: Rig, load: Load, name: str, words: list[str]) -> float:
    # Each has a terminal, as when a person runs it. What they print never reaches the report.
    with Command(name, words, terminal=True) as monitor:
        monitor.wait_for(lambda: monitor.has_output or None, "output")
        # Starting up is not the cost of watching.
        rig.sleep(1)
        watched = rate(rig, load)
        if not monitor.is_running:
            raise CommandError(f"{name} ended early: {describe(monitor.wait())}")
        return watched
