"""A fault is seen as a state with a reason, and what comes right again is read again."""

import os
import signal

import psutil
import pytest

from tests.collector.jobs import without_figures
from tests.collector.stepped import SteppedCollector
from tests.collector.test_faults import states
from tests.machine import descendants, is_gone
from tests.output.test_topo import wire
from tests.standins.nvml import GIB, bus, uuid

ERR = ("UtilizationRates", "Temperature", "PowerUsage", "FanSpeed", "PerformanceState", "ClockInfo")
RAISE_IN = """
import os, pynvml
name = os.environ["RAISE_IN"]
real = getattr(pynvml, name)

def failing(*arguments):
    if os.path.exists(os.environ["RAISE_WHILE"]):
        raise LookupError("hf_5ec2e7")
    return real(*arguments)

setattr(pynvml, name, failing)
"""


def raise_in(machine, function):
    """A fault of Python's, which no driver could cause. Delete the result to end it."""
    switch = machine.write("/raise")
    folder = machine.write("/site/sitecustomize.py", RAISE_IN).parent
    machine.env |= {"PYTHONPATH": str(folder), "RAISE_IN": function, "RAISE_WHILE": str(switch)}
    return switch


def first_gpu(snapshot):
    return snapshot["devices"][0]


def test_a_gpu_whose_readings_nearly_all_fail_is_failing(machine, driver):
    driver.set(0, {f"fault.nvmlDeviceGet{each}": 999 for each in ERR})
    driver.fault(1, "nvmlDeviceGetTemperature", 999)
    stream = machine.stream()
    gpu = first_gpu(snapshot := stream.next())
    assert (states(snapshot), gpu["memory_total_bytes"]) == (["failing", "ok"], 40 * GIB)
    assert "GPU 0: failing" in machine.accmon("--once").stdout
    assert "GPU 0: failing" in machine.accmon("doctor", status=1).stdout
    driver.set(0, {f"fault.nvmlDeviceGet{each}": None for each in ERR})
    stream.until(lambda each: states(each) == ["ok", "ok"])


def test_what_fails_once_comes_back_whatever_the_error(machine):
    driver, pid = machine.gpus(3), machine.sleeper()
    calls = (
        "Temperature",
        "MaxClockInfo",
        "Samples",
        "ProcessUtilization",
        "UUID",
        "Name",
        "MigMode",
    )
    for gpu, code in enumerate((2, 3, 999)):
        driver.run(gpu, (pid, GIB, 40))
        driver.set(gpu, {f"fault.nvmlDeviceGet{each}": f"once {code}" for each in calls})
        driver.fault(gpu, "nvmlDeviceRegisterEvents", f"once {code}")
    keys = "temperature_celsius", "sm_clock_max_hertz", "utilization_mean_percent", "xid_errors"

    def readings(snapshot):
        rows = [
            [*map(each.get, keys), each["mig_enabled"], each["id"]] for each in snapshot["devices"]
        ]
        return rows, [each["utilization_percent"] for each in snapshot["processes"]]

    stream = SteppedCollector(machine, interval=2, needs_samples=True)
    assert [row[:3] for row in readings(stream.next())[0]] == [[None] * 3] * 3
    whole = [[41, 1_410_000_000, 40, 0, False, uuid(gpu)] for gpu in range(3)], [40] * 3
    stream.until(lambda each: readings(each) == whole)


@pytest.mark.parametrize(
    ("device", "function"),
    [(None, "nvmlEventSetCreate"), (None, "nvmlEventSetWait_v2"), (0, "nvmlDeviceRegisterEvents")],
)
def test_a_broken_event_queue_does_not_count_0_xids(machine, driver, device, function):
    driver.fault(device, function, 999)
    stream = SteppedCollector(machine)
    gpu = first_gpu(stream.next())
    assert (gpu["xid_errors"], gpu["missing"]["xid_errors"]) == (None, "error")
    driver.fault(device, function, None)
    stream.until(lambda each: first_gpu(each)["xid_errors"] == 0)


@pytest.mark.parametrize(
    "function", ["GetP2PStatus", "GetNvLinkState", "GetNvLinkRemoteDeviceType", "no fault"]
)
def test_a_path_whose_query_fails_is_unknown(machine, function):
    driver = machine.gpus(3)
    for gpu in range(3):
        wire(driver, gpu, "FFFFFFFF:FF:FF.0", 6)
    driver.fault(2, f"nvmlDevice{function}", 999)
    path = "NV6" if function == "no fault" else None
    topology = machine.json("topo")
    assert topology["matrix"] == [["X", "NV6", path], ["NV6", "X", path], [path, path, "X"]]
    assert (topology["summary"] == "NVLink joins every pair.") is bool(path)


def test_a_slow_driver_is_read_whole(machine):
    driver = machine.gpus(8)
    driver.set(delay=8000)
    for gpu in range(8):
        driver.run(gpu, (machine.sleeper(), GIB, 90))
        wire(driver, gpu, bus(gpu ^ 1), 4)
    stream = machine.stream("--interval", "1")
    matrix = machine.json("topo")["matrix"]
    assert [sorted(row) for row in matrix] == [["NV4", *["SYS"] * 6, "X"]] * 8
    for snapshot in (stream.next() for _ in range(3)):
        assert states(snapshot) == ["ok"] * 8
        assert [each["utilization_percent"] for each in snapshot["processes"]] == [90] * 8


def test_a_hang_that_keeps_the_drivers_lock_stops_every_gpu_and_no_more(machine):
    driver = machine.gpus(8)
    driver.run(5, (machine.sleeper(), GIB, 90))
    stream = machine.stream()
    jobs = stream.next()["jobs"]
    driver.fault(0, "nvmlDeviceGetUtilizationRates", "hang_all")
    hung = stream.until(lambda each: states(each) == ["unresponsive"] * 8)
    assert without_figures(hung["jobs"]) == without_figures(jobs)
    driver.fault(0, "nvmlDeviceGetUtilizationRates", None)
    stream.until(lambda each: states(each) == ["ok"] * 8)


def test_a_gpu_that_crashed_the_driver_once_comes_back_and_its_job_never_ends(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 90))
    stream = machine.stream()
    (job,) = stream.next()["jobs"]
    driver.fault(0, "nvmlDeviceGetUtilizationRates", "once segv")
    assert first_gpu(stream.until(lambda each: states(each) == ["lost", "ok"]))["id"] == uuid(0)
    stream.until(lambda each: first_gpu(each)["utilization_percent"] == 90)
    assert all(without_figures(each["jobs"]) == without_figures([job]) for each in stream.seen)


def test_a_driver_that_crashed_once_as_it_started_is_started_again(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", "once segv")
    stream = machine.stream()
    assert "crashed" in stream.next()["backends"][0]["detail"]
    stream.until(lambda each: states(each) == ["ok", "ok"])


@pytest.mark.parametrize("sign", ["count", "bus", "node"])
def test_a_gpu_that_is_added_later_is_seen(machine, sign):
    driver = machine.gpus(1)
    driver.set(hotplug=1 if sign == "count" else None, xids=["0:31"])
    stream = SteppedCollector(machine)
    stream.next()
    driver.add_gpu()
    driver.run(1, (machine.sleeper(), GIB, 90))
    if sign == "bus":
        machine.pci("0000:30:00.0")
    elif sign == "node":
        machine.write("/dev/nvidia1")
    grown = stream.until(lambda each: states(each) == ["ok", "ok"])
    assert [each["verdict"] for each in grown["jobs"]] == ["used"]
    assert first_gpu(grown)["xid_errors"] == 1


def test_gpus_that_a_container_has_lost_keep_one_state_though_their_handles_open(machine):
    driver = machine.gpus(4)
    machine.enter_container()
    driver.set(delay=1000)
    for gpu in range(4):
        driver.set(gpu, {f"fault.nvmlDeviceGet{each}": 999 for each in (*ERR, "MemoryInfo_v2")})
    driver.start_log()
    stream = SteppedCollector(machine)
    stream.until(lambda _: driver.calls().count(("nvmlDeviceGetHandleByIndex_v2", "3")) > 1)
    stream.next()
    assert {state for each in stream.seen for state in states(each)} == {"denied"}


@pytest.mark.parametrize(
    ("function", "state", "key"),
    [
        ("nvmlDeviceGetHandleByIndex", "failing", "utilization_percent"),
        ("nvmlDeviceRegisterEvents", "failing", "utilization_percent"),
        ("nvmlEventSetWait_v2", "ok", "xid_errors"),
        ("nvmlDeviceGetTopologyCommonAncestor", "ok", "links"),
    ],
)
def test_an_exception_becomes_a_state_with_a_reason(machine, driver, function, state, key):
    switch, stream = raise_in(machine, function), SteppedCollector(machine)
    gpu = first_gpu(stream.until(lambda each: first_gpu(each)["missing"].get(key) == "error"))
    assert (gpu["state"], "LookupError" in gpu["detail"]) == (state, True)
    switch.unlink()
    gpu = first_gpu(stream.until(lambda each: first_gpu(each)[key] is not None))
    assert (gpu["state"], gpu["detail"]) == ("ok", None)
    assert len({each["stream"] for each in stream.seen}) == 1


def test_the_log_names_each_bad_call_and_exception_and_no_secret(machine, driver):
    log = machine.directory / "log"
    machine.env["ACCMON_LOG"] = str(log)
    raise_in(machine, "nvmlDeviceGetComputeMode")
    driver.run(0, (machine.sleeper("--token=hf_5ec2e7", env={"KEY": "hf_5ec2e7"}), GIB, 50))
    driver.fault(0, "nvmlDeviceGetTemperature", 999)
    driver.fault(0, "nvmlDeviceGetPerformanceState", "sleep 80")
    driver.fault(1, "nvmlDeviceGetEccMode", "hang")
    assert first_gpu(machine.snapshot())["missing"]["compute_mode"] == "error"
    text = log.read_text()
    for words in (
        "nvmlDeviceGetTemperature for GPU 0, temperature_celsius: error 999",
        "nvmlDeviceGetPerformanceState for GPU 0, performance_state: took",
        "in nvmlDeviceGetEccMode for GPU 1, ecc_enabled",
        "GPU 0, compute_mode: LookupError",
    ):
        assert words in text
    assert "hf_5ec2e7" not in text
    assert "/site/" not in text


def test_a_log_that_cannot_be_written_is_said_and_costs_nothing_else(machine, driver):
    machine.env["ACCMON_LOG"] = "/no/such/folder/log"
    done = machine.accmon("--once")
    assert ("ACCMON_LOG cannot be written" in done.stderr, "A100" in done.stdout) == (True, True)


@pytest.mark.parametrize("interval", ["1", "600"])
def test_a_stopped_collector_is_said_to_be_so_before_it_is_replaced(machine, driver, interval):
    stream = machine.stream("--interval", interval)
    stream.next()
    (collector,) = descendants(stream.process.pid)
    collector.send_signal(signal.SIGSTOP)
    host = stream.until(lambda each: each["host"]["state"] == "failed")["host"]
    assert host["detail"] in [f"The collector has not answered for {n} s." for n in (2, 3)]
    collector.send_signal(signal.SIGCONT)
    stream.until(lambda each: each["devices"])


def test_a_collector_that_outlives_sigkill_is_not_joined_by_a_second(machine, driver):
    driver.set(linger=4000)
    driver.fault(0, "nvmlDeviceGetUtilizationRates", "hang")
    stream = machine.stream()
    stream.next()
    (collector,) = psutil.Process(stream.process.pid).children()
    threads = f"/proc/{collector.pid}/task"
    statuses = [open(f"{threads}/{each}/status").read() for each in os.listdir(threads)]  # noqa: SIM115
    if all("TracerPid:\t0\n" in each for each in statuses):
        pytest.skip("ptrace is not allowed here")
    collector.kill()
    stream.until(lambda each: each["host"]["state"] == "failed")
    assert psutil.Process(stream.process.pid).children() == [collector]
    driver.fault(0, "nvmlDeviceGetUtilizationRates", None)
    stream.until(lambda each: each["devices"])
    assert is_gone(collector.pid)


def test_a_gpu_that_comes_back_is_registered_for_xids_again(machine, driver):
    driver.start_log()
    stream = SteppedCollector(machine)
    stream.until(lambda each: states(each) == ["ok", "ok"])
    driver.fault(0, "*", 15)
    stream.until(lambda each: states(each) == ["lost", "ok"])
    driver.fault(0, "*", None)
    stream.until(lambda each: states(each) == ["ok", "ok"])
    registered = [gpu for name, gpu in driver.calls() if name == "nvmlDeviceRegisterEvents"]
    assert sorted(registered) == ["0", "0", "1"]
