"""Real cards' recorded replies, and the round trip that makes tests of them."""

import getpass
import gzip
import json
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest

from tests.hardware.nvidia.replies import FILE_NAME
from tests.hardware.test_kit import SECRET, Run, proof, quickly
from tests.machine import REPOSITORY, Machine
from tests.playback import Playback, judge, recordings_in
from tests.standins.gpu_machine import GpuMachine
from tests.standins.nvml import GIB, uuid

CARDS = recordings_in(REPOSITORY / "tests" / "cards")


def failures(findings):
    return {name: each.text for name, each in findings.items() if each.status == "fail"}


def passes(findings):
    return {name for name, each in findings.items() if each.status == "pass"}


@pytest.mark.parametrize("name", CARDS)
def test_accmon_is_right_on_a_real_cards_replies(machine, name):
    assert CARDS[name]["gpu"] not in (uuid(0), uuid(1)), "this is the stand-in's"
    findings = judge(machine, CARDS[name])
    assert not failures(findings) and passes(findings)


@pytest.fixture
def another_machine(machine):
    """Makes machines that know nothing of the one that recorded."""

    def make(name):
        (machine.directory / name).mkdir()
        made = Machine(machine.directory / name)
        machine.on_exit(made.close)
        return made

    return make


def altered(recording, changes):
    """`changes` has a function of the reply for each call that is to lie."""
    copy = deepcopy(recording)
    for _, replies in copy["polls"]:
        for call in changes.keys() & replies.keys():
            replies[call] = changes[call](replies[call])
    return copy


NO_WORK = {
    "nvmlDeviceGetUtilizationRates": lambda _: [0, [0, 0]],
    "nvmlDeviceGetSamples": lambda old: [[0, 0, [[stamp, 0] for stamp, _ in old[0][2]]]],
    "nvmlDeviceGetProcessUtilization": lambda _: [[0, 6, []]],
    "nvmlDeviceGetProcessesUtilizationInfo": lambda _: [[0, 6, []]],
}
MORE_OF_ALL = {
    "nvmlDeviceGetFieldValues 83 0": lambda old: [0, [*old[1][:-1], 9 * old[1][-1]]],
    "nvmlDeviceGetComputeRunningProcesses_v2": lambda old: [
        0,
        [[pid, size + GIB, *rest] for pid, size, *rest in old[1]],
    ],
}


def test_a_recorded_command_is_a_test_that_can_fail_and_holds_nothing_private(
    machine, another_machine
):
    GpuMachine(machine)
    load = f"{shlex.quote(sys.executable)} -m tests.hardware.nvidia.load_main spin --seconds 4"
    command = f'TOKEN={SECRET} {load} --gpu "$CUDA_VISIBLE_DEVICES" >/dev/null; echo {SECRET}'
    run = Run(machine, "--record", command, "--name", "spinning", "--time-scale", 0.1)
    assert run.statuses["record.verdict"] == "pass" and SECRET in run.output
    text = gzip.decompress((machine.directory / FILE_NAME).read_bytes()).decode()
    for private in (SECRET, "load_main", sys.executable, str(REPOSITORY), str(machine.directory)):
        assert private not in text + run.report
    assert f'"{getpass.getuser()}' not in text and f'"{socket.gethostname()}' not in text

    ((name, true),) = recordings_in(machine.directory).items()
    assert name.endswith("spinning")
    recordings = true, altered(true, NO_WORK), altered(true, MORE_OF_ALL)
    with ThreadPoolExecutor(3) as pool:
        right, no_work, more = pool.map(judge, map(another_machine, "abc"), recordings)
    assert not failures(right)
    figures = "verdict", "duration_seconds", "mean_percent", "memory_mib", "energy_joules"
    assert passes(right) >= {f"command.{each}" for each in figures}
    assert failures(no_work)["command.verdict"] == "idle, expected used"
    assert failures(more).keys() == {"command.memory_mib", "command.energy_joules"}


def test_the_checks_jobs_are_played_beside_their_neighbours(machine, another_machine):
    gpus = GpuMachine(machine)
    gpus.neighbours = [(machine.sleeper(), GIB, 70)]
    gpus.step()
    Run(machine, "--only", "job.hold", "--gpu", 0, "--time-scale", 0.5)
    Run(machine, "--only", "job.never", "--gpu", 0, "--time-scale", 0.75)
    hold, never = recordings_in(machine.directory).values()
    assert (hold["name"], never["name"]) == ("job.hold", "job.never")
    findings = judge(another_machine("a"), hold) | judge(another_machine("b"), never)
    assert not failures(findings)
    assert passes(findings) >= {"hold.verdict", "hold.memory_mib", "never.verdict"}


@pytest.mark.parametrize("branch", [450, 535, 610])
def test_accmon_reads_the_same_from_the_replies_as_from_the_driver(
    machine, another_machine, branch
):
    """So this also fails when accmon makes a new call that the recorder does not."""
    gpus = GpuMachine(machine, branch)
    gpus.neighbours = [(machine.sleeper(), GIB, 30), (machine.sleeper(), 2 * GIB, 50)]
    more = {"gpm": (61, 17), "fan": 44, "jpeg": (5, 1), "ecc_errors": (12, 0, 0, 0)}
    gpus.nvml_lie = lambda processes, keys: (processes, keys | more)
    gpus.step()
    quickly(machine, "job.never", "--gpu", 0)
    (recording,) = recordings_in(machine.directory).values()
    played = another_machine("played")
    playback = Playback(played, recording)
    playback.start(recording["jobs"][0]["launched"])

    def readings(machine):
        snapshot = machine.snapshot("--device", 0)
        (device,) = snapshot["devices"]
        # The first moves, and the others are not recorded.
        for key in ("energy_joules", "xid_errors", "links", "cpu_affinity", "numa_affinity"):
            del device[key]
            device["missing"].pop(key, None)
        keys = "pid", "device_memory_bytes", "utilization_percent"
        return device, sorted([row[key] for key in keys] for row in snapshot["processes"])

    (device, rows), (true_device, true_rows) = readings(played), readings(machine)
    assert device == true_device and device["utilization_mean_percent"] == 80
    assert rows == sorted([playback.live[pid], *rest] for pid, *rest in true_rows)
    assert len(rows) == 2
    if branch >= 535:
        played.stream("--gpm").until(lambda s: s["devices"][0]["tensor_activity_percent"] == 17)


def test_a_share_is_that_of_the_last_second_from_the_first_poll_on(machine, another_machine):
    """The stand-in, like a driver, averages over all its 12 s of samples when asked with 0."""
    gpus = GpuMachine(machine)
    gpus.driver.set(0, past=f"{round((time.time() - 2) * 1e6)} 0")
    gpus.neighbours = [(machine.sleeper(), GIB, 70)]
    gpus.step()
    quickly(machine, "job.never", "--gpu", 0)
    (recording,) = recordings_in(machine.directory).values()
    del recording["polls"][1:]
    played = another_machine("played")
    Playback(played, recording).start(0)
    assert [row["utilization_percent"] for row in played.snapshot()["processes"]] == [70]


ASK = """
import json, sys, pynvml as n
n.nvmlInit()
gpu, since = n.nvmlDeviceGetHandleByIndex(0), int(sys.argv[1])
try:
    samples = [each.timeStamp for each in n.nvmlDeviceGetSamples(gpu, 1, since)[1]]
    shares = [each.smUtil for each in n.nvmlDeviceGetProcessUtilization(gpu, since)]
    print(json.dumps([samples, shares]))
except n.NVMLError as error:
    print(error.value)
"""


@pytest.mark.parametrize(
    ("moment", "since", "answer"),
    [
        (5, 0, [[300, 100, 200], [10, 20]]),
        (5, 150, [[300, 200], [20]]),
        (5, 200, [[300], [90]]),
        (5, 299, [[300], [90]]),
        (5, 300, 6),
        (500, 0, 999),
    ],
)
def test_any_stamp_at_any_moment_gets_rows_that_the_card_gave(machine, moment, since, answer):
    samples, shares = "nvmlDeviceGetSamples", "nvmlDeviceGetProcessUtilization"
    whole = [[7, 100, 10, 0, 0, 0], [8, 300, 20, 0, 0, 0]]
    first = {
        samples: [[0, 0, [[300, 90], [100, 10], [200, 0]]]],
        shares: [[0, 0, whole], [200, 0, [[8, 300, 90, 0, 0, 0]]]],
    }
    recording = {
        "format": 1,
        "in_container": False,
        "jobs": [],
        "pids": {},
        "symbols": [samples, shares],
        "layouts": {samples: "QQ", shares: "IQ4I"},
        "polls": [[0, first], [400, {samples: [[0, 999, []]]}]],
    }
    Playback(machine, recording).start(moment)
    asking = machine.spawn(sys.executable, "-c", ASK, since, stdout=subprocess.PIPE)
    assert json.loads(asking.communicate(timeout=60)[0]) == answer


def test_a_command_that_fails_is_not_kept(machine):
    GpuMachine(machine)
    run = Run(machine, "--record", f"echo {SECRET} >&2; exit 7", "--time-scale", 0.1)
    assert run.statuses == {"record": "fail"} and "exit 7" in run.report
    assert SECRET not in run.report and not recordings_in(machine.directory)


def test_a_recorder_that_crashes_is_reported_and_the_check_goes_on(machine):
    GpuMachine(machine).driver.fault(0, "nvmlDeviceGetMinorNumber", "once segv")
    run = Run(machine, "--only", "job.never", "--gpu", 0, "--time-scale", 1)
    assert (run.statuses["replies"], run.statuses["job.never.verdict"]) == ("fail", "pass")
    assert not recordings_in(machine.directory)


@proof
def test_every_job_of_the_checks_plays_back(machine, another_machine):
    GpuMachine(machine, branch=610)
    assert Run(machine, "--only", "job").status == 0
    recordings = recordings_in(machine.directory)
    assert len(recordings) == 8
    for name, recording in recordings.items():
        findings = judge(another_machine(name), recording)
        assert not failures(findings) and passes(findings), name
