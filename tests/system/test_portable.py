"""macOS and Windows. On Linux a setting forces their path, and `make test-windows` needs none."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.collector import test_boinc, test_faults
from tests.machine import ACCMON, IS_WINDOWS, descendants, is_gone
from tests.recording import test_record
from tests.standins.boinc import BoincServer, result
from tests.standins.nvml import uuid
from tests.standins.sshd import SSHD, Sshd
from tests.terminal import wait_for

LINUX_WORDS = re.compile(
    r"/(?:proc|sys|dev|etc|usr|var)\b|\.so\b|kernel log|sudo|(?:as|needs|for) root|"
    r"modprobe|systemctl|ulimit|LD_LIBRARY|unset |persistence mode|NVRM|Xid lines|WSL|bin/python"
)
DESKTOP = ["dwm", "explorer", "msedge", "Code", "steamwebhelper", *(f"app{n}" for n in range(15))]

# Ordinary tests, which here take the portable path.
test_lost_gpu = test_faults.test_a_lost_gpu_keeps_its_name_and_comes_back
test_silent_boinc = test_boinc.test_a_task_keeps_its_verdict_between_its_end_and_the_client_noticing
if not IS_WINDOWS:
    test_recorder_restart = test_record.test_a_job_that_spans_a_kill_and_a_restart_is_one_job


@pytest.fixture
def machine(machine):
    if not IS_WINDOWS:
        machine.env["ACCMON_TEST_SYSTEM"] = "Windows"
    return machine


@pytest.fixture
def boinc(machine, driver):
    return BoincServer(machine)


def program(machine, name, *words):
    """The pid of an idle process with this name."""
    path = machine.directory / f"{name}.exe"
    shutil.copy(shutil.which("program" if IS_WINDOWS else "sh"), path)
    return machine.spawn(path, "-c", "read line", *words, stdin=subprocess.PIPE).pid


def advice_in(value):
    """Every sentence in some JSON."""
    if isinstance(value, list):
        return " ".join(map(advice_in, value))
    if not isinstance(value, dict):
        return ""
    own = (value.get(key) or "" for key in ("detail", "summary", "fix"))
    return " ".join([*own, *map(advice_in, value.values())])


def test_a_desktop_is_no_job_and_a_volunteers_tasks_have_their_verdicts(machine, driver, boinc):
    desktop = [program(machine, name) for name in DESKTOP]
    driver.use_wddm(0, desktop, (desktop[2], 12))
    driver.use_wddm(1)
    driver.set(1, memory=(0, 8 << 30, 0))
    stream = machine.stream()
    idle = stream.next()
    assert [device["availability"] for device in idle["devices"]] == ["free", "free"]
    assert (idle["jobs"], len(idle["processes"])) == ([], 20)
    for row in idle["processes"]:
        assert (row["type"], row["device_memory_bytes"], row["job"]) == ("C+G", None, None)
        assert row["missing"]["device_memory_bytes"] == "wddm"
        assert row["user"] and row["started"] and row["host_memory_bytes"]
    assert idle["devices"][0]["missing"]["memory_unaccounted_bytes"] == "wddm"

    # OpenCL's tasks may draw too, and a game is a job once it clearly works.
    busy, lazy = program(machine, "acemd"), program(machine, "einstein")
    core = program(machine, "FahCore_24", "-dir", "Xy7unit")
    boinc.results = result("busy", busy) + result("lazy", lazy, slot=1)
    wait_for(lambda: len(stream.next()["jobs"]) == 2, "BOINC's tasks")
    driver.use_wddm(0, [*desktop, core], (core, 20), (desktop[4], 60))
    driver.use_wddm(1, [busy], (busy, 25))
    verdicts = {"busy": "used", "lazy": "never_opened", "Xy7unit": "used", "steamwebhelper": "used"}
    working = stream.until(lambda s: {j["name"]: j["verdict"] for j in s["jobs"]} == verdicts)
    assert [device["availability"] for device in working["devices"]] == ["busy", "busy"]
    assert [job["application"] for job in working["jobs"] if job["kind"] == "fah"] == ["FahCore_24"]


def test_tcc_gives_each_process_its_memory(machine, driver):
    driver.run(0, (machine.sleeper("train.py"), 1 << 30, 50), model=(1, 1))
    snapshot = machine.snapshot()
    assert snapshot["processes"][0]["device_memory_bytes"] == 1 << 30
    assert snapshot["devices"][0]["memory_unaccounted_bytes"] == 0
    assert snapshot["host"]["missing"]["shm_total_bytes"] == "unsupported"
    states = {each["name"]: each["state"] for each in snapshot["backends"]}
    assert states == {"nvidia": "ok", "tpu": "absent", "amd": "absent", "intel": "absent"}


def test_a_crash_and_a_hang_stay_in_a_child_that_ends_with_its_parent(machine):
    driver = machine.gpus(3)
    driver.set(linger=0)
    driver.fault(0, "nvmlDeviceGetUtilizationRates", "segv")
    driver.fault(1, "nvmlDeviceGetUtilizationRates", "hang")
    stream = machine.stream()
    states = ["lost", "unresponsive", "ok"]
    snapshot = stream.until(lambda each: [d["state"] for d in each["devices"]] == states)
    assert "crashed" in snapshot["devices"][0]["detail"]
    assert not LINUX_WORDS.search(advice_in(stream.seen))
    parent, collectors = machine.interpreters(stream.process)
    assert collectors
    parent.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in collectors), "the collector's end")


def test_no_advice_is_for_linux(machine):
    script = """if 1:
        from accmon.vendors.nvidia import explain
        from accmon.vendors.nvidia.checks import start
        from accmon.doctor import report
        from accmon.model.snapshot import status_snapshot
        snapshot = status_snapshot("host", "ok", "", 1)
        causes = [start.cause_of_load_error("no"), start.cause_of_crash("x", start.InitReport())]
        for code in range(1, 1000):
            print(explain.start_failure(code, ""), explain.device_failure(code, False))
            causes.append(start.cause_of_code(code, start.InitReport(), snapshot))
        for cause, fix in causes:
            print(cause, report.here().word([fix]))
    """
    said = subprocess.check_output([sys.executable, "-c", script], env=machine.env, text=True)
    assert "Device Manager" in said and "Event Viewer" in said
    assert not LINUX_WORDS.findall(said)


@pytest.mark.parametrize(
    ("cuda", "words"), [(0, "A job can start here, on GPU 0"), ("segv", "crashes with")]
)
def test_the_doctor_tries_cuda_and_skips_what_only_linux_has(machine, cuda, words):
    driver = machine.gpus(1)
    driver.use_wddm(0, [pid := program(machine, "dwm")])
    driver.set(None, {"cuda.init": cuda})
    report = machine.json("doctor", "--pid", pid, status=1 if cuda else 0)
    assert words in report["answer"]["summary"]
    checks = {each["id"]: each for each in report["checks"]}
    assert {checks[id]["status"] for id in ("shm", "kernel-log", "process-libraries")} == {"skip"}
    assert checks["process-devices"]["status"] == "pass"
    # Linux's libcuda stands in for nvcuda.dll, and is named by its path.
    assert not LINUX_WORDS.findall(re.sub(r"\S+libcuda.so.1", "", advice_in(report)))


def test_the_doctor_knows_remote_desktop_by_its_effect(machine, boinc):
    boinc.queued = result("waits").replace("<state>", "<coproc_missing/><state>")
    (check,) = [each for each in machine.json("doctor")["checks"] if each["id"] == "boinc"]
    assert check["status"] == "warn"
    assert "Remote Desktop" in check["summary"] and "no_rdp_check" in check["fix"]


def test_run_claims_a_gpu_follows_its_command_and_gives_its_status(machine, driver):
    script = "import os; print(os.getpid(), os.environ['CUDA_VISIBLE_DEVICES']); input(); exit(3)"
    report = machine.directory / "report.json"
    command = "run", "--gpus", 1, "--report", report, "--", sys.executable, "-uc", script
    run = machine.start(*command, stdin=subprocess.PIPE)
    pid, given = run.stdout.readline().decode().split()
    assert given in ("0", uuid(0))
    assert machine.accmon("free").stdout == "1\n"
    driver.use_wddm(0, [], (int(pid), 80))
    machine.snapshot()
    _, summary = run.communicate(b"\n")
    assert run.returncode == 3 and b"failed (exit 3), used the GPU" in summary
    assert json.loads(report.read_text())["devices"] == [uuid(0)]
    assert "cannot run" in machine.accmon("run", "--", "no-such-program", status=127).stderr


def test_data_is_utf8_in_a_pipe_and_text_fits_its_code_page(machine, driver):
    machine.env["PYTHONIOENCODING"] = "cp1252"
    driver.run(0, (machine.sleeper("träin_模型.py"), 1 << 30, 50))
    csv = machine.start("--once", "--csv", "--table", "processes").communicate()[0]
    assert "träin_模型.py".encode() in csv and b"\r\r" not in csv
    assert machine.start("--once").communicate()[0].isascii()


@pytest.mark.skipif(IS_WINDOWS, reason="it imitates macOS")
def test_a_mac_is_pointed_to_other_hosts(machine, driver):
    machine.env["ACCMON_TEST_SYSTEM"] = "macOS"
    shown = machine.terminal().wait_for("Apple's GPUs are not supported", "--host")
    assert not LINUX_WORDS.findall(shown + advice_in(machine.json("doctor", status=1)))
    machine.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = machine.accmon("--demo", "--once").stderr
    assert "accmon.system.portable" in imports and "accmon.system.linux" not in imports


@pytest.mark.skipif(IS_WINDOWS or not SSHD, reason="it imitates macOS, and needs sshd")
def test_a_mac_watches_a_linux_host_and_leaves_no_ssh_behind(machine, driver):
    del machine.env["ACCMON_TEST_SYSTEM"]
    driver.run(0, (machine.sleeper("train.py"), 1 << 30, 50))
    sshd = Sshd(machine.directory / "sshd", machine.env)
    machine.on_exit(sshd.close)
    machine.env |= {"ACCMON_TEST_SYSTEM": "macOS", "PATH": f"{sshd.bin}:{machine.env['PATH']}"}
    stream = machine.stream("--host", "gpu1", "--remote-command", ACCMON)
    stream.until(lambda each: [job["verdict"] for job in each["jobs"]] == ["used"])
    (ssh,) = descendants(stream.process.pid, lambda each: each.name() == "ssh")
    stream.process.kill()
    wait_for(lambda: is_gone(ssh.pid), "ssh to end")
