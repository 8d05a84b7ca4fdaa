"""The one rule for whether a device can be had."""

import pytest
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.model.device import Device
from accmon.model.filters import Filters
from accmon.model.snapshot import Job
from tests.snapshots import GIB, gpu, process, snapshot, task

MIB = 1 << 20
EMPTY = {"memory_used_bytes": 4 * MIB}
MIG = {"mig_enabled": True, "power_limit_watts": 700}
DESKTOP = [
    process("shell", 2, type="G", device_memory_bytes=400 * MIB),
    process("helper", 0, type="C+G", device_memory_bytes=60 * MIB),
]
GIVEN = task("waiting", assigned_devices=("GPU-0",))


def judged(device, processes=(), tasks=()):
    return HostAccounts().add(snapshot(0, [device], processes, tasks)).devices[0].availability


def tpu(state, **more):
    return Device("GPU-0", "tpu", 0, "TPU", runtime_state=state, **more)


CASES = {
    "a job at work": ("busy", gpu(0, 90), [process("a", 90)]),
    "a job with no share of its own": ("busy", gpu(0, 3), [process("a")]),
    "a game": ("busy", gpu(0, 95), [process("game", 95, type="G")]),
    "work that no list shows": ("busy", gpu(0, 80, hidden_processes=True)),
    "a parked job": ("held", gpu(memory_used_bytes=39 * GIB), [process("a", 0)]),
    "a parked job beside a desktop": ("held", gpu(0, 2), [*DESKTOP, process("a", 0)]),
    "a bare context": ("held", gpu(), [process("a", 0, device_memory_bytes=MIB)]),
    "a simulator with no desktop": ("held", gpu(), [process("a", 0, type="C+G")]),
    "a paused game": ("held", gpu(), [process("a", 0, type="G", device_memory_bytes=6 * GIB)]),
    "a task that also draws": (
        "held",
        gpu(),
        [*DESKTOP, process("t", 0, type="C+G")],
        [task("t")],
    ),
    "memory that no list shows": ("held", gpu(memory_used_bytes=39 * GIB, hidden_processes=True)),
    "a chip's job with no metrics": ("held", tpu("no_metrics"), [process("a")]),
    "MIG at work": ("busy", gpu(0, None, **MIG, power_watts=432), [process("a")]),
    "MIG at rest": ("held", gpu(0, None, **MIG, power_watts=120), [process("a")]),
    "nothing": ("free", gpu(**EMPTY)),
    "a job that has just left": ("free", gpu(**EMPTY, utilization_peak_percent=90)),
    "a desktop": ("free", gpu(0, 2, memory_used_bytes=460 * MIB), DESKTOP),
    "a desktop of unknown sizes": (
        "free",
        gpu(0, 8, memory_used_bytes=3 * GIB),
        [process(f"app{n}", type="C+G", device_memory_bytes=None) for n in range(20)],
    ),
    "the host's RAM": ("free", gpu(memory_used_bytes=30 * GIB, memory_shared=True)),
    "asleep": ("free", gpu(0, None, state="asleep", memory_used_bytes=None)),
    "a chip with no job": ("free", tpu("no_job")),
    "a suspended task": ("free", gpu(**EMPTY), [], [replace(GIVEN, state="suspended")]),
    "given out": ("allocated", gpu(**EMPTY), [], [GIVEN]),
    "given out, with a desktop": ("allocated", gpu(0, 2), DESKTOP, [GIVEN]),
    "given out, and closed to us": ("allocated", gpu(0, None, state="denied"), [], [GIVEN]),
    "lost": ("unusable", gpu(0, None, state="lost"), [], [GIVEN]),
    "failing": ("unusable", gpu(0, 90, state="failing"), [process("a", 90)]),
    "ECC": ("unusable", gpu(**EMPTY, ecc_uncorrected_errors=2)),
    "a failed remap": ("unusable", gpu(**EMPTY, memory_repair="failed")),
    "in need of a reset": ("unusable", gpu(**EMPTY, recovery_action="reset the GPU")),
    "prohibited": ("unusable", gpu(**EMPTY, compute_mode="prohibited")),
    "hidden processes": ("unknown", gpu(**EMPTY, hidden_processes=True)),
    "no readings": ("unknown", gpu(0, None, memory_used_bytes=None)),
    "hung": (
        "unknown",
        gpu(0, None, state="unresponsive", hidden_processes=True),
        [process("a")],
    ),
    "a state of a later release": ("unknown", gpu(**EMPTY, state="draining")),
    "a chip whose owner is hidden": ("unknown", tpu("owner_hidden", hidden_processes=True)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule(case):
    expected, *machine = CASES[case]
    assert judged(*machine) == expected


def test_a_pause_between_batches_is_still_busy_and_an_end_is_free_at_once():
    accounts, loads = HostAccounts(), [90, 0, 0, 0, 0, 0, 90]
    ticks = [snapshot(n, [gpu(0, load)], [process("a", load)]) for n, load in enumerate(loads)]
    ticks += [snapshot(7, [gpu(**EMPTY)]), snapshot(8, [gpu()], [process("b", 0)])]
    seen = [accounts.add(each).devices[0].availability for each in ticks]
    assert seen == ["busy"] * 5 + ["held", "busy", "free", "held"]


def test_no_filter_changes_it_even_when_the_result_is_read_again():
    given = Job("slurm:7", "slurm", "7", user="other", assigned_devices=("GPU-1",))
    devices = [gpu(0), gpu(1, **EMPTY), gpu(2, 2), gpu(3, 90)]
    desktop = [replace(each, device="GPU-2") for each in DESKTOP]
    rows = [process("parked", 0), *desktop, process("mine", 90, device=3)]
    kept = Filters(users=("mine-user",)).apply(
        HostAccounts().add(snapshot(0, devices, rows, [given]))
    )
    again = HostAccounts().add(kept)
    assert [each.availability for each in again.devices] == ["held", "allocated", "free", "busy"]
