"""What happens between two ticks, after the last one, or while a device is off the list."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.collector.stepped import SteppedCollector
from tests.collector.test_evidence import shares, verdicts
from tests.collector.test_faults import states
from tests.run.test_run import Run, wait_for_ticks
from tests.standins.nvml import GIB, MIB, bus, uuid
from tests.terminal import wait_for

ADDRESS = "0000:2f:00.0"
POWER = f"/sys/bus/pci/devices/{ADDRESS}/power/runtime_status"


def restart_collector(stream):
    (collector,) = psutil.Process(stream.process.pid).children()
    os.kill(collector.pid, signal.SIGKILL)
    stream.until(lambda each: each["host"]["state"] == "failed")
    return stream.until(lambda each: each["host"]["state"] == "ok")


def wait_for_reading_between_ticks(driver):
    driver.start_log()
    count = driver.calls().count(("nvmlDeviceGetSamples", "0"))
    wait_for(lambda: driver.calls().count(("nvmlDeviceGetSamples", "0")) > count, "a reading")


def test_work_just_before_a_process_ends_is_its_own(machine, driver):
    job = machine.spawn("sleep", 600)
    driver.run(0, (job.pid, GIB, 0))
    stream = SteppedCollector(machine, interval=5, needs_samples=True)
    assert verdicts(first := stream.next()) == ["idle"]
    driver.run(0, (job.pid, GIB, 95))
    stream.between_ticks()
    job.kill()
    job.wait()
    driver.run(0)
    last = stream.next()
    assert [(each["id"], each["verdict"]) for each in last["jobs"]] == [
        (first["jobs"][0]["id"], "used")
    ]
    assert last["processes"][0]["command"] == "sleep 600"
    assert stream.next()["jobs"] == []


@pytest.mark.parametrize(("works", "verdict"), [(True, "used"), (False, "never_opened")])
def test_run_looks_once_more_when_its_command_has_ended(machine, driver, works, verdict):
    run = Run(machine, driver, "--interval", "60")
    # The quick ticks of its first seconds.
    wait_for(lambda: driver.calls().count(("nvmlDeviceGetMemoryInfo_v2", "0")) >= 11, "11 ticks")
    if works:
        driver.run(0, (run.worker, GIB, 95))
        wait_for_reading_between_ticks(driver)
    assert run.finish()[0]["verdict"] == verdict


@pytest.mark.parametrize(("interval", "share"), [(0.5, 0), (2.5, None)])
def test_without_samples_only_a_short_interval_shows_rest(machine, driver, interval, share):
    driver.run(0, (machine.sleeper(), GIB, 0))
    driver.fault(0, "nvmlDeviceGetSamples", 999)
    stream = SteppedCollector(machine, interval)
    stream.next()
    assert shares(stream.next()) == [share]


def test_a_gpu_that_was_out_between_two_ticks_does_not_show_rest(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 0))
    stream = SteppedCollector(machine, interval=5, needs_samples=True)
    assert shares(stream.next()) == [0]
    driver.fault(0, "nvmlDeviceGetSamples", "once 15")
    stream.between_ticks()
    assert stream.next()["processes"][0]["missing"]["utilization_percent"] == "partial"


def test_an_unreadable_mig_mode_is_not_taken_as_off(machine, driver):
    driver.set(0, mig=(1, 1), util=None, shares=None)
    driver.set("0/0", uuid="MIG-0", name="MIG 1g", instance=(0, 0), memory=(0, GIB, 0))
    driver.fault(0, "nvmlDeviceGetMigMode", 999)
    run = Run(machine, driver)
    driver.set("0/0", compute=f"{run.worker}:{500 * MIB}")
    wait_for_ticks(driver, 3)
    assert run.finish()[0]["verdict"] == "unknown"


@pytest.mark.parametrize("after_restart", ["the driver fails", "it counts one fewer"])
def test_a_gpu_that_leaves_the_list_is_lost_and_its_job_stays(machine, driver, after_restart):
    job = machine.spawn("sleep", 600)
    driver.run(1, (job.pid, GIB, 90))
    stream = machine.stream()
    stream.next()
    if after_restart == "the driver fails":
        driver.fault(None, "nvmlInitWithFlags", 18)
    else:
        driver.set(count=1)
    snapshot = restart_collector(stream)
    gpu = snapshot["devices"][1]
    assert (gpu["id"], gpu["bus_id"], gpu["state"]) == (uuid(1), bus(1), "lost")
    assert (verdicts(snapshot), shares(snapshot)) == (["used"], [None])
    job.kill()
    job.wait()
    stream.until(lambda each: not each["jobs"])


def test_a_lost_gpu_keeps_its_id_when_another_is_added(machine, driver):
    driver.set(hotplug=1)
    driver.run(1, (machine.sleeper(), GIB, 90))
    stream = SteppedCollector(machine)
    stream.next()
    driver.fault(1, "*", 15)
    driver.add_gpu()
    snapshot = stream.until(lambda each: states(each) == ["ok", "lost", "ok"])
    assert (snapshot["devices"][1]["id"], verdicts(snapshot)) == (uuid(1), ["used"])


def test_xids_outlast_the_collector(machine, driver):
    stream = machine.stream()
    stream.until(lambda each: each["devices"][0]["xid_errors"] == 0)
    driver.set(xids="0:48")
    stream.until(lambda each: each["devices"][0]["xid_errors"] == 1)
    driver.set(xids=None)
    gpu = restart_collector(stream)["devices"][0]
    assert (gpu["xid_errors"], [each["code"] for each in gpu["xids"]]) == (1, [48])


def test_a_process_stays_while_its_gpu_sleeps(machine):
    machine.gpus(1).run(0, (machine.sleeper(), GIB, 0))
    machine.pci(ADDRESS, power__runtime_status="active", power__control="auto")
    stream = machine.stream()
    stream.next()
    machine.write(POWER, "suspended")
    assert len(stream.until(lambda each: states(each) == ["asleep"])["jobs"]) == 1


def test_a_gpu_is_read_on_the_tick_on_which_it_wakes(machine):
    machine.gpus(1)
    machine.pci(ADDRESS, power__runtime_status="suspended", power__control="auto")
    stream = SteppedCollector(machine)
    assert states(stream.next()) == ["asleep"]
    machine.write(POWER, "active")
    assert states(stream.until(lambda each: states(each) != ["asleep"])) == ["ok"]


def test_a_gpu_that_woke_between_two_ticks_may_have_worked(machine):
    machine.gpus(1)
    machine.pci(ADDRESS, power__runtime_status="active", power__control="auto")
    stream = SteppedCollector(machine, interval=5)
    stream.next()
    stream.between_ticks()
    machine.write(POWER, "suspended")
    gpus = [stream.next()["devices"][0] for _ in range(2)]
    assert [(each["state"], each["hidden_processes"]) for each in gpus] == [
        ("asleep", True),
        ("asleep", False),
    ]


def test_a_worker_loses_a_grandparent_that_has_died(machine, driver):
    engine = "sleep 600 & echo $!; wait"
    server = machine.spawn("sh", "-c", f"sh -c '{engine}' & wait", stdout=subprocess.PIPE)
    worker = int(server.stdout.readline())
    machine.on_exit(lambda: os.kill(worker, signal.SIGKILL))
    driver.run(0, (worker, GIB, 0))
    stream = SteppedCollector(machine)
    assert f"{server.pid} sh" in stream.next()["processes"][0]["parents"]
    server.kill()
    server.wait()
    stream.until(lambda each: f"{server.pid} sh" not in each["processes"][0]["parents"])
