"""The doctor's try of cuInit, against CUDA itself. It makes no context."""

import time
from collections.abc import Iterator

from tests.hardware import accmon_cli
from tests.hardware.commands import Command, Record
from tests.hardware.findings import Finding, Skip, judged
from tests.hardware.nvidia.load import Load, load_words
from tests.hardware.nvidia.rig import Rig

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LIMIT_SECONDS = 10


def _try(rig: Rig, visible: str | None) -> Record:
    """The doctor's `cuda-start`, with that value of the variable, or with the kit's own."""
    prefix = [] if visible is None else ["env", f"{_VARIABLE}={visible}"]
    report = accmon_cli.ask("doctor", "--device", rig.gpu, prefix=prefix)
    start: Record = next(each for each in report["checks"] if each["id"] == "cuda-start")
    rig.report.record(f"accmon doctor, {prefix[-1] if prefix else 'as it is'}", start)
    return start


def tries_cuda(rig: Rig) -> Iterator[Finding]:
    with Command("CUDA", load_words("list")) as command:
        offered = Load("list", command).wait_for("devices")["uuids"]
    if rig.gpu not in offered:
        raise Skip("CUDA does not offer this GPU")
    began = time.monotonic()
    start = _try(rig, None)
    seconds = time.monotonic() - began
    has_started = start["status"] in ("pass", "note") and "CUDA starts on GPU" in start["summary"]
    yield judged("starts", has_started, start["summary"])
    yield judged("seconds", seconds < _LIMIT_SECONDS, f"{seconds:.1f}")
    for name, visible in (("empty", ""), ("negative", "-1"), ("repeat", "0,0")):
        start = _try(rig, visible)
        is_blamed = start["status"] == "fail" and _VARIABLE in start["summary"]
        yield judged(name, is_blamed, start["summary"])
