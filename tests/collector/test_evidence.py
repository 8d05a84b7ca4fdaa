"""Verdicts on an awkward driver: none from missing evidence, and the right one from evidence."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.collector.jobs import without_figures
from tests.recording.test_record import record
from tests.run.test_run import Run, wait_for_ticks
from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for

LIST = "nvmlDeviceGetComputeRunningProcesses_v2"


def shares(snapshot):
    return [each["utilization_percent"] for each in snapshot["processes"]]


def verdicts(snapshot):
    return [each["verdict"] for each in snapshot["jobs"]]


def ticks(stream, count):
    return [stream.next() for _ in range(count)]


@pytest.mark.parametrize("device_samples", [1, None], ids=["both buffers", "process buffer alone"])
@pytest.mark.parametrize("clock", [0, -2000, -12000, 3000, "boot"])
def test_a_share_is_right_on_any_clock_and_never_0_on_the_way(machine, clock, device_samples):
    driver = machine.gpus(1)
    driver.set(clock=clock)
    driver.run(0, (machine.sleeper(), GIB, 90), (machine.sleeper(), GIB, 0), sampled=device_samples)
    seen = ticks(machine.stream(), 14)
    assert shares(seen[0]) == shares(seen[-1]) == [90, 0]
    assert {shares(each)[0] for each in seen} <= {90, None}
    assert verdicts(seen[0]) == ["used", "idle"]


def test_shares_go_on_after_the_drivers_clock_has_gone_back(machine, driver):
    driver.set(clock=0)
    driver.run(0, (machine.sleeper(), GIB, 90))
    stream = machine.stream()
    stream.next()
    driver.set(clock=-3_600_000)
    driver.set(0, temperature=66)
    stream.until(lambda each: each["devices"][0]["temperature_celsius"] == 66)
    stream.until(
        lambda each: each["devices"][0]["utilization_mean_percent"] == 90 == shares(each)[0]
    )
    assert 0 not in [shares(each)[0] for each in stream.seen]


def test_work_after_a_long_rest_is_not_averaged_over_the_rest(machine, driver):
    pid = machine.sleeper()
    driver.run(0, (pid, GIB, 0))
    stream = machine.stream("--interval", "1")
    stream.next()
    driver.run(0, (pid, GIB, 90))
    assert shares(stream.until(lambda each: shares(each)[0]))[0] > 14


@pytest.mark.parametrize(
    ("branch", "zeros", "share"),
    [(550, 1, 100), (550, 2, None), (535, 1, None)],
    ids=["the newer call is right", "both give 0", "there is no newer call"],
)
def test_samples_of_0_do_not_make_a_job_on_a_busy_gpu_idle(machine, branch, zeros, share):
    driver = machine.gpus(3, branch)
    driver.run(0, (machine.sleeper(), GIB, 100), zeros=zeros)
    driver.run(1, (machine.sleeper(), GIB, 0), zeros=zeros)
    driver.run(2, (machine.sleeper(), GIB, 100), (machine.sleeper(), GIB, 0), zeros=zeros)
    snapshot = machine.snapshot()
    assert shares(snapshot)[:2] == [share, 0]
    pair = ["used", "idle"] if share else ["unknown", "unknown"]
    assert verdicts(snapshot) == ["used", "idle", *pair]


def test_samples_that_stop_do_not_make_a_job_idle(machine, driver):
    neighbour, alone, first, second = (machine.sleeper() for _ in range(4))
    driver.run(0, (neighbour, GIB, 50))
    driver.run(1, (first, GIB, 0), (second, GIB, 0))
    stream = machine.stream()
    assert verdicts(ticks(stream, 30)[-1]) == ["used", "idle", "idle"]
    for gpu in (0, 1):
        driver.set(gpu, sampled_until=time.time_ns() // 1000 - 500_000)
    driver.run(0, (alone, GIB, 100))
    driver.run(1, (first, GIB, 100), (second, GIB, 0))
    last = stream.until(lambda each: verdicts(each) == ["used", "unknown", "unknown"])
    assert [each["pid"] for each in last["processes"]] == [alone, first, second]
    # On GPU 0, the last samples of the neighbour explain the load for up to a second.
    stream.until(lambda each: shares(each) == [None] * 3)
    assert shares(stream.next()) == [None] * 3


def test_without_the_devices_load_no_job_is_idle(machine, driver):
    for gpu in (0, 1):
        driver.run(gpu, (machine.sleeper(), GIB, 0))
    driver.fault(0, "nvmlDeviceGetUtilizationRates", 999)
    assert verdicts(machine.snapshot()) == ["unknown", "idle"]


@pytest.mark.parametrize(("share", "verdict"), [(30, "used"), (0, "idle"), (None, "never_opened")])
def test_beside_a_busy_neighbour_the_three_verdicts_are_told_apart(machine, driver, share, verdict):
    neighbour = machine.sleeper()
    driver.run(0, (neighbour, GIB, 70))
    run = Run(machine, driver)
    own = [] if share is None else [(run.worker, GIB, share)]
    for load in (20, 70, 0, 70):
        driver.run(0, (neighbour, GIB, load), *own)
        wait_for_ticks(driver, 4)
    assert run.finish()[0]["verdict"] == verdict


def sampled_but_not_listed(machine, driver, worker):
    neighbour = machine.sleeper()
    driver.run(0, (neighbour, GIB, 50), shares=[f"{neighbour}:50", f"{worker}:5"])


def load_with_nobody_listed(machine, driver, worker):
    driver.set(0, util=(90, 40))


def load_beyond_the_listed_shares(machine, driver, worker):
    driver.run(0, (machine.sleeper(), GIB, 10), util=(95, 40))


def an_mps_server_at_work(machine, driver, worker):
    server = shutil.copy(shutil.which("sleep"), machine.directory / "nvidia-cuda-mps-server")
    driver.run(0, (machine.spawn(server, 600).pid, GIB, 90))


def a_pid_that_proc_does_not_show(machine, driver, worker):
    driver.run(0, (4_000_000, GIB, 0))


def mig(driver, **faults):
    driver.set(0, mig=(1, 1), util=None, shares=None)
    for slot in (0, 1):
        driver.set(
            f"0/{slot}", uuid=f"MIG-{slot}", name="MIG 1g", instance=(slot, 0), memory=(0, GIB, 0)
        )
    driver.set("0/1", {f"fault.{name}": code for name, code in faults.items()})


def a_list_that_fails(machine, driver, worker):
    driver.fault(0, "nvmlDeviceGetComputeRunningProcesses_v2", 999)


@pytest.mark.parametrize(
    "doubt",
    [
        sampled_but_not_listed,
        load_with_nobody_listed,
        load_beyond_the_listed_shares,
        an_mps_server_at_work,
        a_pid_that_proc_does_not_show,
        a_list_that_fails,
    ],
)
def test_a_command_that_may_have_been_on_a_gpu_is_not_said_never_to_have(machine, driver, doubt):
    run = Run(machine, driver)
    doubt(machine, driver, run.worker)
    wait_for_ticks(driver, 12)
    assert run.finish()[0]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("faults", "verdict"),
    [
        ({}, "never_opened"),
        ({"nvmlDeviceGetMigDeviceHandleByIndex": 999}, "unknown"),
        ({"nvmlDeviceGetUUID": 999}, "unknown"),
        ({LIST: 4}, "unknown"),
    ],
    ids=str,
)
def test_never_opened_needs_every_mig_instance(machine, driver, faults, verdict):
    mig(driver, **faults)
    assert Run(machine, driver).finish()[0]["verdict"] == verdict


def test_a_neighbour_that_ends_while_still_listed_casts_no_doubt(machine, driver):
    neighbour = machine.spawn("sleep", 600)
    driver.run(0, (neighbour.pid, GIB, 0))
    run = Run(machine, driver)
    neighbour.kill()
    neighbour.wait()
    wait_for_ticks(driver, 15)
    assert run.finish()[0]["verdict"] == "never_opened"


def test_a_job_stays_while_its_list_cannot_be_read_and_until_it_is_seen_to_be_gone(machine, driver):
    pid = machine.sleeper()
    driver.run(0, (pid, GIB, 70))
    stream = machine.stream()
    (job,) = stream.next()["jobs"]
    driver.fault(0, LIST, 999)
    failed = stream.until(lambda each: each["devices"][0]["hidden_processes"])
    assert (without_figures(failed["jobs"]), shares(failed)) == (without_figures([job]), [None])
    assert failed["processes"][0]["missing"]["device_memory_bytes"] == "error"
    assert all(without_figures(each["jobs"]) == without_figures([job]) for each in ticks(stream, 3))
    os.kill(pid, signal.SIGKILL)
    stream.until(lambda each: not each["jobs"])


def test_a_job_stays_while_proc_does_not_answer(machine, driver):
    pid, gate = machine.sleeper(), machine.directory / "gate"
    machine.preload("slow_proc.c", PROC_GATE=gate, PROC_FILE=f"/proc/{pid}/stat")
    gate.touch()
    driver.run(0, (pid, GIB, 70))
    stream = machine.stream()
    (job,) = stream.next()["jobs"]
    gate.unlink()
    blocked = stream.until(lambda each: each["host"]["detail"])
    (row,) = blocked["processes"]
    assert (row["job"], row["utilization_percent"]) == (job["id"], 70)
    assert row["missing"] == {"cpu_percent": "timeout", "host_memory_bytes": "timeout"}
    gate.touch()
    stream.until(lambda each: each["processes"][0]["host_memory_bytes"])
    assert all(each["jobs"] == [job] for each in stream.seen)


def test_a_long_interval_is_watched_whole_or_said_not_to_be(machine):
    """At 6 samples the buffer holds a second, and at 30 five, of an interval of six."""
    streams = {}
    for depth in (6, 30):
        (machine.directory / str(depth)).mkdir()
        driver, early = machine.gpus(1, directory=machine.directory / str(depth)), machine.sleeper()
        driver.set(depth=depth)
        driver.run(0, (early, GIB, 0), (machine.sleeper(), GIB, 0))
        streams[depth] = machine.stream("--interval", "6")
        streams[depth].next()
        began = time.time()
        driver.run(
            0, (early, GIB, 90), compute=driver.keys["0.compute"], memory=(2 * GIB, 40 * GIB, 0)
        )
        # The burst must last for a sample or two.
        wait_for(lambda: time.time() > began + 0.4)  # noqa: B023
        driver.set(0, util=(0, 0), shares="")
    shallow, deep = streams[6].next(), streams[30].next()
    assert (verdicts(deep), deep["devices"][0]["utilization_peak_percent"]) == (
        ["used", "idle"],
        90,
    )
    assert (verdicts(shallow), shares(shallow)) == (["unknown"] * 2, [None] * 2)
    assert shallow["devices"][0]["missing"]["utilization_mean_percent"] == "partial"
    lines = machine.write("/lines", "".join(json.dumps(each) + "\n" for each in streams[6].seen))
    report = machine.json("report", lines)
    assert [each["watched_seconds"] for each in report["devices"] + report["jobs"]] == [0, 0, 0]


def test_run_judges_before_it_filters(machine, driver):
    run = Run(machine, driver, "--device", "0")
    driver.run(1, (run.worker, GIB, 80))
    wait_for_ticks(driver, 5)
    job, _ = run.finish()
    assert (job["verdict"], job["devices"]) == ("used", [uuid(1)])
    assert job["utilization_mean_percent"] is None
    driver.run(1)
    driver.set(1, past=None)
    assert Run(machine, driver, "--device", "0").finish()[0]["verdict"] == "never_opened"


def test_record_judges_before_it_filters(machine, driver):
    """Folding@home's job was given GPU 0, so it passes the filter, and it works on GPU 1."""
    core = shutil.copy(sys.executable, machine.directory / "FahCore_23")
    script = "import time; time.sleep(600)"
    words = "-c", script, "-dir", "unit7", "-gpu-uuid", uuid(0)
    environment = {"PYTHONHOME": sys.base_prefix}
    driver.run(1, (machine.spawn(core, *words, env=environment).pid, GIB, 80))
    driver.start_log()
    path = machine.directory / "a.db"
    recorder = record(machine, path, "--device", 0)
    wait_for_ticks(driver, 5)
    recorder.terminate()
    recorder.wait(30)
    report = machine.json("report", path)
    assert [(each["kind"], each["verdict"]) for each in report["jobs"]] == [("fah", "used")]
    assert [each["index"] for each in report["devices"]] == [0]


def test_run_finds_its_own_job_among_400_with_few_descriptors(machine, driver):
    script = "for n in $(seq 400); do sleep 600 & echo $!; done; wait"
    crowd = machine.spawn("sh", "-c", script, stdout=subprocess.PIPE)
    others = [(int(crowd.stdout.readline()), 1 << 20, 0) for _ in range(400)]
    driver.run(0, *others)
    run = Run(machine, driver, before=("prlimit", "--nofile=256"))
    driver.run(0, *others, (run.worker, GIB, 80))
    wait_for_ticks(driver, 5)
    assert run.finish()[0]["verdict"] == "used"


@pytest.mark.parametrize("letter", ["x", "\x01", "🙂"])
def test_long_commands_on_many_gpus_do_not_cost_the_snapshot(machine, letter):
    driver, word = machine.gpus(8), letter * (33_000 // len(letter.encode()))
    pids = [machine.spawn("sh", "-c", "read _", word, stdin=subprocess.PIPE).pid for _ in range(66)]
    for gpu in range(8):
        driver.run(gpu, *((pid, 1 << 20, 1) for pid in pids))
    commands = [each["command"] for each in machine.snapshot()["processes"]]
    assert len(commands) == 66 * 8
    assert all(
        each.startswith(f"sh -c read _ {letter}") and each.endswith("…") for each in commands
    )
