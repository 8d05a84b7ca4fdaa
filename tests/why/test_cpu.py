"""The CPU readings of real processes, in cgroups that are only files."""

import os
import subprocess
import sys

import pytest

from accmon.system import files
from tests.terminal import wait_for

if sys.platform != "linux":
    pytest.skip("reads /proc", allow_module_level=True)

from accmon.why.cpu import CpuMeter
from accmon.why.processes import ProcessTree


def measured(meter, ranks, workers=()):
    def readings():
        meter.poll([*ranks, *workers])
        meter.stop()
        found = meter.readings(ranks, workers)
        return found.main_threads and found.loader_workers is not None and found

    return wait_for(readings)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "free"),
    [
        ("0::/pods/a/b", "pods", {"cpu.max": "50000 100000"}, 0),
        ("3:cpu,cpuacct:/pods/a", "cpu/pods", {"cpu.cfs_quota_us": "50000"}, None),
        # A container has its own cgroup mounted at the top.
        ("3:cpu,cpuacct:/docker/ab", "cpu", {"cpu.cfs_quota_us": "50000"}, None),
        ("0::/pods/a/b", "pods", {"cpu.max": "max 100000"}, "no limit"),
        ("3:cpu:/pods/a", "cpu/pods", {"cpu.cfs_quota_us": "-1"}, "no limit"),
        ("0::/pods/a/b", "pods/c", {"cpu.max": "50000 100000"}, "no limit"),
    ],
)
def test_a_limit_above_the_jobs_cgroup_is_found(machine, monkeypatch, line, folder, limit, free):
    def count(periods, throttled, seconds):
        used = f"usage_usec {seconds * 10**6}\n" if "cpu.max" in limit else ""
        text = f"{used}nr_periods {periods}\nnr_throttled {throttled}\n"
        machine.write(f"/sys/fs/cgroup/{folder}/cpu.stat", text)

    monkeypatch.setattr(files, "ROOT", str(machine.root))
    pid = machine.sleeper()
    machine.write(f"/proc/{pid}/cgroup", f"4:memory:/other\n{line}\n")
    for name, text in {"cpu.cfs_period_us": "100000", **limit}.items():
        machine.write(f"/sys/fs/cgroup/{folder}/{name}", f"{text}\n")
    count(1000, 10, 5)
    meter = CpuMeter([pid], [pid])
    count(1100, 90, 500)
    found = measured(meter, [pid])
    if free == "no limit":
        assert (found.throttled_percent, found.allowed_cores) == (0, len(os.sched_getaffinity(0)))
    else:
        assert (found.throttled_percent, found.allowed_cores, found.free_cores) == (80, 0.5, free)


def test_workers_on_one_core_wait_for_it(machine):
    on_one_core = "taskset", "-c", min(os.sched_getaffinity(0))
    main = machine.spawn(*on_one_core, "sleep", 600).pid
    workers = [machine.spawn(*on_one_core, "sh", "-c", "while :; do :; done").pid for _ in "abc"]
    wait_for(lambda: all(len(os.sched_getaffinity(pid)) == 1 for pid in (main, *workers)))
    meter = CpuMeter([main, *workers], [main])

    def is_settled():
        found = measured(meter, [main], workers)
        return min(each.queue_percent for each in found.loader_workers) > 50 and found

    found = wait_for(is_settled)
    assert len(found.loader_workers) == 3 and found.main_threads[0].cpu_percent < 10
    assert found.allowed_cores == 1 and found.free_cores < 0.5


def test_each_epochs_workers_are_not_added_up(machine):
    main = machine.sleeper()
    meter, workers = CpuMeter([main], [main]), []
    for _ in range(2):
        epoch = [machine.sleeper(), machine.sleeper()]
        wait_for(lambda: len(measured(meter, [main], epoch).loader_workers) == 2)  # noqa: B023
        workers += epoch
    assert len(meter.readings([main], workers).loader_workers) == 2


def test_only_a_launcher_is_taken_for_the_root(machine):
    script = "sleep 600 & echo $!; sleep 600 & echo $!; wait"
    shell = machine.spawn("sh", "-c", script, stdout=subprocess.PIPE)
    one, other = (int(shell.stdout.readline()) for _ in range(2))
    tree = ProcessTree()
    assert tree.roots_of([one], one) == [one]
    assert tree.roots_of([one, other], None) == tree.roots_of([one], shell.pid) == [shell.pid]
    assert sorted(tree.family([shell.pid])) == sorted([shell.pid, one, other])
