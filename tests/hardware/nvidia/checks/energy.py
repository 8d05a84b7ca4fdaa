"""The energy counter against the power readings over the same time."""

from collections.abc import Iterator
from itertools import pairwise

from tests.hardware import accmon_cli
from tests.hardware.findings import Finding, Skip, in_range
from tests.hardware.nvidia.rig import Rig

_TOLERANCE = 0.1
# The counter advances in steps of up to 100 ms, and is read a moment after the snapshot's time.
_STEP_SECONDS = 0.2


def against_power(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    with rig.load("spin"):
        rig.sleep(2)
        snapshots = accmon_cli.watch(17, rig.seconds(0.5))[1:]
    rows = []
    for snapshot in snapshots:
        device = accmon_cli.device_in(snapshot, rig.gpu)
        if device["power_watts"] is not None and device["energy_joules"] is not None:
            time = accmon_cli.seconds_of(snapshot) - accmon_cli.seconds_of(snapshots[0])
            rows.append((round(time, 3), device["power_watts"], device["energy_joules"]))
    if len(rows) < 2:
        key = "power_watts" if device["power_watts"] is None else "energy_joules"
        raise Skip(accmon_cli.why_unknown(device, key))
    rig.report.record("accmon's seconds, watts and joules", rows)
    from_power = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in pairwise(rows))
    slack = _TOLERANCE * from_power + _STEP_SECONDS * rows[-1][1] + 1
    yield in_range("joules", rows[-1][2] - rows[0][2], from_power - slack, from_power + slack)
