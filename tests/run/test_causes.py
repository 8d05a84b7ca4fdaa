"""The likely cause of a failure is named only on evidence."""

import pytest

from accmon.model.device import Xid
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.run.causes import Evidence
from accmon.system import files
from tests.snapshots import GIB, START, gpu, process, snapshot

FAILED, KILLED, PASSED_ON = (1, None), (137, "SIGKILL"), (137, None)


@pytest.fixture(autouse=True)
def root(machine, monkeypatch):
    monkeypatch.setattr(files, "ROOT", str(machine.root))


def cause_of(ending, state_at, seconds=200, given=()):
    """`state_at` gives each second's devices and rows."""
    evidence = Evidence(START, given)
    for second in range(seconds + 1):
        evidence.add(snapshot(second, *state_at(second)), ["ours"])
    job = Job("ours", "process", "", exit_status=ending[0], exit_signal=ending[1])
    return evidence.likely_cause(job, START + seconds)


def holding(own, others=0):
    rows = [process("ours", device_memory_bytes=own * GIB)] if own else []
    return [gpu(memory_used_bytes=(own + others) * GIB)], rows


def test_memory_that_has_just_filled_is_a_cause():
    def fills(second):
        return holding(39 if second == 195 else 20)

    full = "likely out of memory: GPU 0 had 39.0 GiB of 40.0 GiB in use"
    assert cause_of(FAILED, fills) == full
    assert cause_of(FAILED, lambda _: holding(39)) == full.replace("likely", "perhaps")
    assert cause_of(FAILED, lambda _: holding(9, 30), 5) == f"{full}, 30.0 GiB of it by others"
    # It could not even open the GPU that it was given.
    assert cause_of(FAILED, lambda _: holding(0, 39), 5, ["GPU-0"]).startswith(full)
    assert cause_of(KILLED, fills) is None
    assert cause_of(FAILED, fills, 300) is None
    assert cause_of(FAILED, lambda _: holding(36)) is None
    assert cause_of(FAILED, lambda _: holding(0, 39)) is None
    assert cause_of(FAILED, lambda second: holding(1) if second < 195 else holding(0, 39)) is None


def test_an_xid_or_a_loss_is_a_cause_only_on_its_own_gpu():
    def with_xid(code, at, index=0):
        xids = (Xid(instant(START + at), code, "its meaning"),)
        return lambda _: ([gpu(index, xids=xids), gpu(1 - index)], [process("ours")])

    def losing(index):
        return lambda second: (
            [gpu(index, state="ok" if second < 100 else "lost"), gpu(1 - index)],
            [process("ours")] if second < 100 else [],
        )

    assert cause_of(FAILED, with_xid(31, 199)) == "GPU 0 reported Xid 31, its meaning"
    assert cause_of(FAILED, losing(0)) == "GPU 0 is lost"
    for other in with_xid(31, 20), with_xid(45, 199), with_xid(31, 199, index=1), losing(1):
        assert cause_of(FAILED, other) is None
    assert cause_of(FAILED, with_xid(31, -2), seconds=3) is None


@pytest.mark.parametrize(
    ("line", "counts", "limit"),
    [
        ("0::/job/step", "job/step/memory.events", "job/memory.max"),
        (
            "4:memory:/job\n0::/",
            "memory/job/memory.oom_control",
            "memory/job/memory.limit_in_bytes",
        ),
        ("4:memory:/docker/a", "memory/memory.oom_control", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_oom_killer_is_a_cause_if_it_has_just_struck_here(machine, line, counts, limit):
    machine.write("/proc/self/cgroup", line)
    machine.write(f"/sys/fs/cgroup/{limit}", f"{64 << 20}\n")

    def cause(ending, at, is_here=True):
        def state_at(second):
            if second in (0, at):
                machine.write("/proc/vmstat", f"pgfault 9\noom_kill {7 + bool(second)}\n")
                own = int(bool(second) and is_here)
                machine.write(f"/sys/fs/cgroup/{counts}", f"oom_kill_disable 0\noom_kill {own}\n")
            return holding(1)

        return cause_of(ending, state_at)

    struck = "likely out of host memory: the OOM killer struck just then"
    assert cause(KILLED, 200) == f"{struck}, under a limit of 64 MiB"
    assert cause(PASSED_ON, 200, is_here=False) == struck
    assert cause(FAILED, 190).startswith("perhaps out of host memory")
    assert cause(KILLED, 100) is None
    assert cause(KILLED, 200, is_here=False) is None
    assert cause(FAILED, 200, is_here=False) is None
    assert cause((143, "SIGTERM"), 200) is None
