"""Every way in which a GPU can work for a job without a share of the job's own to show it."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.collector.test_evidence import verdicts
from tests.collector.test_jobs import ID, in_cgroup, workers_of
from tests.drm import empty_tree
from tests.machine import ACCMON, SLEEP
from tests.run.test_run import Run, wait_for_ticks
from tests.snapshots import fold, gpu, process, snapshot, task
from tests.standins.nvml import GIB
from tests.terminal import wait_for

tree = pytest.fixture(empty_tree)
ORIN = {"name": "Orin (nvgpu)", "util": None, "memory": None, "mig": None, "shares": None}


@pytest.mark.parametrize(
    ("load", "availability", "verdict"),
    [(None, "unknown", "unknown"), ((0, 0), "free", "never_opened")],
    ids=["an Orin", "one that gives its load"],
)
def test_an_empty_list_proves_nothing_with_no_reading_beside_it(
    machine, load, availability, verdict
):
    driver = machine.gpus(1)
    driver.set(0, ORIN | {"util": load})
    (device,) = machine.snapshot()["devices"]
    assert (device["availability"], device["memory_shared"]) == (availability, True)
    assert Run(machine, driver).finish()[0]["verdict"] == verdict


@pytest.mark.parametrize("sign", ["count", "bus", "node"])
def test_run_sees_a_gpu_that_appears(machine, sign):
    driver = machine.gpus(1)
    driver.set(hotplug=1 if sign == "count" else None)
    run = Run(machine, driver)
    driver.add_gpu()
    driver.run(1, (run.worker, GIB, 90))
    if sign == "bus":
        machine.pci("0000:30:00.0")
    elif sign == "node":
        machine.write("/dev/nvidia1")
    wait_for_ticks(driver, 4)
    assert run.finish()[0]["verdict"] == "used"


@pytest.mark.parametrize("options", [(), ("--interval", "60")], ids=["config", "option"])
def test_a_long_interval_does_not_hide_a_short_job(machine, driver, options):
    machine.env["ACCMON_CONFIG"] = str(machine.write("config.toml", "interval = 60"))
    driver.start_log()
    report, pipes = machine.directory / "job.json", {"stdin": subprocess.PIPE}
    script = "setsid sleep 30 >&- 2>&- & echo $!; read line"
    run = machine.start("run", "--report", report, *options, "sh", "-c", script, **pipes)
    pid = int(run.stdout.readline())
    # The first ten ticks come quickly whatever the interval.
    wait_for_ticks(driver, 11)
    driver.run(0, (pid, GIB, 80))
    machine.on_exit(lambda: os.kill(pid, signal.SIGKILL))
    wait_for(lambda: ("nvmlDeviceGetProcessUtilization", "0") in driver.calls(), "a look at it")
    # The look may have come at once, and work that is shorter than a sample leaves none.
    time.sleep(0.5)
    driver.run(0)
    run.communicate(b"\n", 30)
    job = json.loads(report.read_text())
    assert (job["verdict"], job["device_memory_peak_bytes"]) == ("used", GIB)


def server(machine, name):
    return machine.spawn(sys.executable, machine.write(name, SLEEP)).pid


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ("a container that starts", "unknown"),
        ("a resting process that wakes", "unknown"),
        ("a busy inference server", "unknown"),
        ("a resting inference server", "never_opened"),
        ("a busy neighbour", "never_opened"),
        ("another accmon run", "never_opened"),
    ],
)
def test_work_that_may_be_done_for_a_command(machine, driver, other, verdict):
    pid = server(machine, "vllm" if "server" in other else "app.py")
    if "busy" in other or "resting" in other:
        driver.run(0, (pid, GIB, 90 if "busy" in other else 0))
    run = Run(machine, driver)
    if "container" in other:
        pid = in_cgroup(machine, f"0::/system.slice/docker-{ID}.scope")
    elif "accmon" in other:
        (pid,) = workers_of(machine.spawn(ACCMON, "run", "sh", "-c", "sleep 601; :"), 1, "601")
    if "busy" not in other and "server" not in other:
        driver.run(0, (pid, GIB, 0))
        wait_for_ticks(driver, 2)
        # Load that the shares have yet to show would itself cast doubt.
        driver.burst(0, pid, 90, began_ago=1, ended_ago=-1)
    wait_for_ticks(driver, 8)
    job, summary = run.finish()
    assert job["verdict"] == verdict
    assert (f"(pid {pid})" in " ".join(summary.split())) == (verdict == "unknown")


def test_the_jpeg_decoder_is_a_jobs_own_work_beside_a_busy_neighbour_or_not(machine):
    driver = machine.gpus(1, branch=550)
    driver.run(0, (machine.sleeper(), GIB, 40), (machine.sleeper(), GIB, 0), video=2, util=(0, 0))
    assert verdicts(machine.snapshot()) == ["used", "idle"]


@pytest.mark.parametrize("engine", ["encoder", "decoder", "jpeg", "optical_flow"])
@pytest.mark.parametrize("shares", ["", None], ids=["no share", "no figures at all"])
def test_an_engine_with_no_figure_for_each_process(machine, engine, shares):
    driver, pid = machine.gpus(1, branch=535), machine.sleeper()
    driver.run(0, (pid, GIB, 0), shares=shares, **{engine: (0, 1)})
    assert verdicts(machine.snapshot()) == ["idle"]
    run = Run(machine, driver)
    driver.run(0, (run.worker, GIB, 0), shares=shares, **{engine: (80, 1)})
    assert verdicts(machine.snapshot()) == ["unknown"]
    wait_for_ticks(driver, 4)
    assert run.finish()[0]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("readings", "verdict"),
    [
        ({}, "idle"),
        ({"pcie_rx_bytes_per_second": 3 << 20}, "idle"),
        ({"pcie_rx_bytes_per_second": 12 * GIB}, "unknown"),
        ({"nvlink_tx_bytes_per_second": 90 * GIB}, "unknown"),
        ({"memory_bandwidth_percent": 40}, "unknown"),
        ({"memory_bandwidth_percent": 40, "display_active": True}, "idle"),
    ],
)
def test_copies_that_the_utilisation_leaves_out(readings, verdict):
    ticks = (snapshot(n, [gpu(0, 0, **readings)], [process("a", 0)]) for n in range(5))
    assert fold(ticks).jobs["a"].verdict == verdict


@pytest.mark.parametrize(
    ("encoder", "verdict", "availability"), [(0, "never_opened", "free"), (80, "unknown", "busy")]
)
def test_video_that_no_listed_process_explains(encoder, verdict, availability):
    tick = snapshot(0, [gpu(0, 0, encoder_percent=encoder)], tasks=[task("unit")])
    judged = fold([]).add(tick)
    assert (judged.jobs[0].verdict, judged.devices[0].availability) == (verdict, availability)


@pytest.mark.parametrize(("share", "verdict"), [(0.0, "idle"), (0.5, "used")])
def test_a_rocm_process_that_only_decodes_video(machine, tree, share, verdict):
    card = tree.radeon()
    card.set({"gpu_busy_percent": 0, "mem_busy_percent": 0, "mem_info_vram_used": 4 * GIB})
    pid, descriptors = tree.holder(f"dri/{card.render_node}", "kfd")
    tree.describe(card, pid, descriptors[:1], 4 * GIB, share, "dec")
    tree.kfd_process(pid, {card.gpu_ids[0]: 4 * GIB})
    stream = machine.stream("--interval", "0.3")
    stream.next()
    assert verdicts(stream.next()) == [verdict]


def test_work_from_before_a_command_began_is_no_neighbour_of_it(machine):
    driver = machine.gpus(1)
    driver.count_energy(0, 200)
    driver.burst(0, 4_000_000, 90, began_ago=8, ended_ago=4)
    run = Run(machine, driver)
    driver.run(0, (run.worker, GIB, 0))
    wait_for_ticks(driver, 5)
    job, _ = run.finish()
    assert (job["verdict"], job["energy_estimated"]) == ("idle", False)
