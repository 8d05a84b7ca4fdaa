"""How long each NVML call takes while a job runs, and whether any fails."""

from collections.abc import Iterator
from statistics import median

from tests.hardware.commands import CommandError, Record, describe
from tests.hardware.findings import Finding, judged
from tests.hardware.nvidia import probe
from tests.hardware.nvidia.rig import Rig

# Answers that mean "not here" or "ask again", and no fault.
_ORDINARY_CODES = {
    2: "INVALID_ARGUMENT",
    3: "NOT_SUPPORTED",
    4: "NO_PERMISSION",
    6: "NOT_FOUND",
    7: "INSUFFICIENT_SIZE",
    13: "FUNCTION_NOT_FOUND",
    25: "ARGUMENT_VERSION_MISMATCH",
    26: "DEPRECATED",
}
# pynvml raises a code of 0 where a list is empty.
_EMPTY_LIST = 0
_INTERVAL_SECONDS = 1.0


def timings(rig: Rig) -> Iterator[Finding]:
    with rig.load("spin"), rig.neighbours.paused(), probe.start("timings", rig.gpu) as command:
        try:
            reply = command.wait()
            problem = describe(reply) if reply.status != 0 else None
        except CommandError as error:
            problem = str(error)
        records = command.records()
    calls = [each for each in records if "call" in each]
    rig.report.record("median and longest time in ms", "\n" + "\n".join(map(_row, calls)))
    if problem:
        name = records[-1].get("calling") if records else "nvmlInit"
        yield Finding("", "fail", f"the probe stopped in {name}: {problem}")
        return
    ordinary = {*_ORDINARY_CODES, _EMPTY_LIST}
    failing = [f"{each['call']} {each['codes']}" for each in calls if set(each["codes"]) - ordinary]
    text = ", ".join(failing) or f"none in {len(calls)} calls"
    yield judged("errors", not failing, text)
    medians = {each["call"]: median(each["seconds"]) for each in calls}
    total, slowest = sum(medians.values()), sorted(medians, key=medians.__getitem__)[:-4:-1]
    text = (
        f"init {records[0]['init_seconds'] * 1000:.0f} ms; every call once {total * 1000:.1f} ms, "
        f"of a tick's {_INTERVAL_SECONDS * 1000:.0f}; "
        + ", ".join(f"{name} {medians[name] * 1000:.1f}" for name in slowest)
    )
    yield judged("time", total < _INTERVAL_SECONDS, text, needs_gpu_alone=True)


def _row(call: Record) -> str:
    codes = " ".join(_ORDINARY_CODES.get(code, str(code)) for code in call["codes"])
    middle, longest = median(call["seconds"]) * 1000, max(call["seconds"]) * 1000
    return f"{call['call']:<29}{middle:8.3f}{longest:9.3f} {codes}".rstrip()
