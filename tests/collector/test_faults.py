"""When the driver fails, the rest stays live and the user reads the cause and the fix."""

import ctypes.util
import getpass
import os
import signal

import pytest

from tests.collector.jobs import without_figures
from tests.collector.stepped import SteppedCollector
from tests.machine import can_unshare, descendants, is_gone, line_with
from tests.standins.nvml import GIB, bus, uuid
from tests.terminal import wait_for


def states(snapshot):
    return [device["state"] for device in snapshot["devices"]]


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="a real driver is here")
def test_with_no_accelerator_it_says_what_it_looked_for(machine):
    machine.without_library()
    done = machine.accmon(status=1)
    assert done.stdout == ""
    for words in ("libnvidia-ml.so.1", "no TPU on the PCI bus", "--demo"):
        assert words in done.stderr
    snapshot = machine.snapshot(status=1)
    assert [each["state"] for each in snapshot["backends"]] == ["absent"] * 4
    assert (snapshot["devices"], snapshot["simulated"]) == ([], False)


@pytest.mark.parametrize(
    ("fault", "container", "words"),
    [
        (9, False, "modprobe nvidia"),
        (18, False, "kernel module is 535.54.03"),
        (4, False, "/dev/nvidia*"),
        (17, False, "TCC"),
        (28, False, "lists no GPU"),
        (999, False, "Unknown Error"),
        (999, True, "Recreate the container"),
        ("segv", False, "crashed as it started"),
    ],
)
def test_a_driver_that_does_not_start(machine, driver, fault, container, words):
    machine.write(
        "/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Kernel Module  535.54.03  Tue"
    )
    if container:
        machine.enter_container()
    driver.fault(None, "nvmlInitWithFlags", fault)
    backend = machine.snapshot(status=1)["backends"][0]
    assert backend["state"] == "failed"
    assert words in backend["detail"]
    assert words in machine.accmon("--once", status=1).stderr


def test_a_library_that_does_not_load_gives_the_loaders_reason(machine):
    machine.env["LD_LIBRARY_PATH"] = str(machine.write("/lib/libnvidia-ml.so.1", "x").parent)
    assert "too short" in machine.snapshot(status=1)["backends"][0]["detail"]


def test_a_pynvml_from_another_package_is_named(machine, driver):
    machine.env["PYTHONPATH"] = str(machine.write("/site/pynvml.py").parent)
    assert "replaced pynvml" in machine.accmon("--once", status=1).stderr


def test_a_driver_that_is_loaded_later_is_picked_up(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", 9)
    stream = SteppedCollector(machine)
    assert stream.next()["devices"] == []
    driver.fault(None, "nvmlInitWithFlags", None)
    stream.until(lambda snapshot: states(snapshot) == ["ok", "ok"])


def test_a_slow_start_is_waited_for_and_announced(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", "hang")
    process = machine.start("--once")
    line_with("Waiting for the NVIDIA driver", process)
    driver.fault(None, "nvmlInitWithFlags", None)
    assert b"A100" in process.stdout.read()
    assert process.wait() == 0


def test_gpus_that_are_all_slow_to_open_are_not_taken_for_hung(machine, driver):
    driver.fault(0, "nvmlDeviceGetHandleByIndex_v2", "sleep 2500")
    driver.fault(1, "nvmlDeviceGetHandleByIndex_v2", "sleep 5000")
    assert [each["temperature_celsius"] for each in machine.snapshot()["devices"]] == [41, 41]


@pytest.mark.parametrize(
    ("function", "fault", "state", "named"),
    [
        ("*", 15, "lost", False),
        ("*", 999, "lost", False),
        ("*", 4, "denied", False),
        ("*", "hang", "unresponsive", False),
        ("*", "segv", "lost", False),
        ("nvmlDeviceGetTemperature", 15, "lost", True),
        ("nvmlDeviceGetPowerUsage", 16, "lost", True),
        ("nvmlDeviceGetUtilizationRates", "hang", "unresponsive", True),
        ("nvmlDeviceGetComputeRunningProcesses_v2", "segv", "lost", True),
    ],
)
def test_one_bad_gpu_keeps_its_row_and_costs_the_others_nothing(
    machine, function, fault, state, named
):
    driver = machine.gpus(3)
    driver.run(2, (machine.sleeper(), GIB, 70))
    driver.fault(1, function, fault)
    snapshot = machine.snapshot()
    assert states(snapshot) == ["ok", state, "ok"]
    bad = snapshot["devices"][1]
    assert (bad["utilization_percent"], bad["memory_used_bytes"]) == (None, None)
    assert (bad["id"] == uuid(1)) is named
    assert len(bad["detail"]) > 40
    assert snapshot["devices"][2]["utilization_percent"] == 70
    assert len(snapshot["processes"]) == 1


def test_one_failing_reading_fails_alone_and_is_tried_again(machine, driver):
    stream = SteppedCollector(machine)
    stream.next()
    driver.fault(0, "nvmlDeviceGetTemperature", 999)
    gpu = stream.until(lambda each: each["devices"][0]["temperature_celsius"] is None)["devices"][0]
    assert (gpu["state"], gpu["missing"]["temperature_celsius"], gpu["power_watts"]) == (
        "ok",
        "error",
        62,
    )
    driver.fault(0, "nvmlDeviceGetTemperature", None)
    stream.until(lambda each: each["devices"][0]["temperature_celsius"] == 41)


def test_a_lost_gpu_keeps_its_name_and_comes_back(machine, driver):
    stream = machine.stream()
    stream.next()
    driver.fault(0, "*", 15)
    gpu = stream.until(lambda snapshot: states(snapshot) == ["lost", "ok"])["devices"][0]
    assert (gpu["id"], gpu["bus_id"], gpu["temperature_celsius"]) == (uuid(0), bus(0), None)
    driver.fault(0, "*", None)
    stream.until(lambda snapshot: snapshot["devices"][0]["temperature_celsius"] == 41)


@pytest.mark.parametrize(("fault", "reason"), [(15, "lost"), ("hang", "timeout")])
def test_a_job_on_a_failed_gpu_is_listed_for_as_long_as_it_lives(machine, driver, fault, reason):
    pid = machine.sleeper()
    driver.run(0, (pid, GIB, 70))
    stream = machine.stream()
    (job,) = stream.next()["jobs"]
    driver.fault(0, "*", fault)
    failed = stream.until(lambda snapshot: states(snapshot)[0] != "ok")
    (row,) = failed["processes"]
    assert (row["pid"], row["device_memory_bytes"], row["utilization_percent"]) == (pid, None, None)
    assert without_figures(failed["jobs"]) == without_figures([job])
    for each in (row, *failed["jobs"]):
        assert each["device_memory_bytes"] is None
        assert each["missing"]["device_memory_bytes"] == reason
    os.kill(pid, signal.SIGKILL)
    stream.until(lambda snapshot: not snapshot["processes"] and not snapshot["jobs"])


def test_a_container_that_loses_its_access_is_not_told_that_hardware_failed(machine, driver):
    machine.enter_container()
    stream = machine.stream()
    stream.next()
    driver.set(**{"0.fault.*": 999, "1.fault.*": 999})
    gpu = stream.until(lambda snapshot: states(snapshot) == ["denied"] * 2)["devices"][0]
    assert "Recreate the container" in gpu["detail"]


def test_a_call_that_is_still_out_is_not_made_again(machine, driver):
    stream = machine.stream()
    stream.next()
    driver.set(
        **{"log": driver.log, "0.fault.nvmlDeviceGetPowerUsage": "hang", "0.temperature": 50}
    )
    stream.until(lambda snapshot: states(snapshot) == ["unresponsive", "ok"])
    made = [call for call, device in driver.calls() if device == "0"]
    driver.set(1, temperature=77)
    hung = stream.until(lambda snapshot: snapshot["devices"][1]["temperature_celsius"] == 77)
    assert hung["devices"][0]["temperature_celsius"] is None
    assert [call for call, device in driver.calls() if device == "0"] == made
    driver.fault(0, "nvmlDeviceGetPowerUsage", None)
    stream.until(lambda snapshot: snapshot["devices"][0]["temperature_celsius"] == 50)


def test_a_gpu_that_is_always_slow_is_read_on_every_tick(machine, driver):
    stream = machine.stream()
    stream.next()
    driver.set(0, {"fault.nvmlDeviceGetPowerUsage": "sleep 700"}, temperature=66)

    def three_in_a_row(_):
        return [each["devices"][0]["temperature_celsius"] for each in stream.seen[-3:]] == [66] * 3

    stream.until(three_in_a_row)


def test_a_gpu_that_hung_once_is_read_again_at_a_long_interval(machine, driver):
    driver.fault(0, "nvmlDeviceGetPowerUsage", "hang")
    stream = SteppedCollector(machine, interval=4.5)
    assert states(stream.next()) == ["unresponsive", "ok"]
    driver.fault(0, "nvmlDeviceGetPowerUsage", "sleep 200")
    stream.until(lambda snapshot: snapshot["devices"][0]["power_watts"] == 62)


def test_a_user_name_that_comes_late_replaces_the_id(machine, driver):
    gate = machine.directory / "gate"
    machine.preload("slow_users.c", USERS_GATE=gate)
    driver.run(0, (machine.sleeper(), GIB, 70))
    stream = machine.stream()

    def users(snapshot):
        return [each["user"] for each in snapshot["processes"] + snapshot["jobs"]]

    stream.until(lambda snapshot: users(snapshot) == [str(os.getuid())] * 2)
    gate.touch()
    stream.until(lambda snapshot: users(snapshot) == [getpass.getuser()] * 2)


@pytest.mark.parametrize("function", ["*", "nvmlDeviceGetPowerUsage"])
def test_each_crash_names_its_gpu_though_other_threads_are_at_work(machine, function):
    driver = machine.gpus(16)
    driver.start_log()
    driver.fault(1, function, "segv")
    assert states(machine.snapshot()) == ["ok", "lost", *["ok"] * 14]
    assert [call for call, _ in driver.calls()].count("nvmlInitWithFlags") == 2


def test_a_crash_in_the_background_call_is_blamed_on_its_gpu(machine, driver):
    driver.fault(1, "nvmlDeviceGetPcieThroughput", "segv")
    gpu = machine.stream().until(lambda snapshot: states(snapshot) == ["ok", "lost"])["devices"][1]
    assert "crashed" in gpu["detail"]


@pytest.mark.parametrize("number", ["SIGKILL", "SIGTERM", "SIGSTOP"])
def test_a_collector_that_dies_or_stops_is_replaced(machine, driver, number):
    stream = machine.stream()
    first = stream.next()
    (collector,) = descendants(stream.process.pid)
    os.kill(collector.pid, signal.Signals[number])
    failed = stream.until(lambda snapshot: snapshot["host"]["state"] == "failed")
    assert failed["devices"] == []
    assert stream.until(lambda snapshot: snapshot["devices"])["stream"] != first["stream"]
    assert is_gone(collector.pid)


def test_the_collector_holds_no_terminal_and_ends_with_its_parent_though_a_gpu_hangs(
    machine, driver
):
    driver.fault(0, "nvmlDeviceGetPowerUsage", "hang")
    stream = machine.stream()
    stream.next()
    (collector,) = descendants(stream.process.pid)
    assert [os.readlink(f"/proc/{collector.pid}/fd/{n}") for n in range(3)] == [os.devnull] * 3
    assert os.getsid(collector.pid) == collector.pid
    stream.process.kill()
    wait_for(lambda: is_gone(collector.pid), "the collector's end")


def test_an_unreadable_process_list_is_not_an_empty_one(machine, driver):
    driver.fault(0, "nvmlDeviceGetComputeRunningProcesses_v2", 4)
    assert [each["hidden_processes"] for each in machine.snapshot()["devices"]] == [True, False]
    assert "No process is visible." in machine.accmon("--once").stdout


def test_memory_that_no_process_accounts_for_is_shown(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 0), memory=(9 * GIB, 40 * GIB, GIB))
    assert "GPU 0: 8.0 GiB is held by no visible process" in machine.accmon("--once").stdout


def test_in_a_container_a_host_pid_never_gets_a_local_name(machine, driver):
    machine.enter_container()
    innocent = machine.sleeper("innocent")
    with machine.write("/dev/nvidia0").open() as node:
        holder = machine.sleeper("holder", stdin=node)
    driver.run(0, (innocent, GIB, 5), (holder, GIB, 5))
    stranger, confirmed = machine.snapshot()["processes"]
    assert (stranger["command"], stranger["user"], stranger["job"]) == (None, None, None)
    assert stranger["missing"]["command"] == "other_namespace"
    assert confirmed["command"].endswith("holder")
    text = machine.accmon("--once").stdout
    assert "another PID namespace" in text
    assert "innocent" not in text


def test_the_open_module_translates_pids_so_they_are_believed(machine, driver):
    machine.enter_container()
    machine.write(
        "/proc/driver/nvidia/version",
        "NVIDIA UNIX Open Kernel Module for x86_64  550.54.14  Release",
    )
    driver.run(0, (machine.sleeper("ours"), GIB, 5))
    assert machine.snapshot()["processes"][0]["command"].endswith("ours")


@pytest.mark.skipif(not can_unshare("-rpf", "--mount-proc"), reason="no PID namespaces here")
def test_a_real_pid_namespace_is_recognised(machine, driver):
    machine.link("/proc/self", "/proc/self")
    driver.run(0, (1, GIB, 5))
    (process,) = machine.snapshot(before=("unshare", "-rpf", "--mount-proc"))["processes"]
    assert (process["command"], process["missing"]["command"]) == (None, "other_namespace")
