"""What only a Windows Python can show. tests/system/test_portable.py has the rest."""

import json
import os
import shutil
import subprocess
import sys
import winreg
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from accmon import system
from accmon.collector import boinc_client, boinc_xml
from accmon.model.settings import Settings
from accmon.sources.local import LocalSource
from tests.machine import is_gone, line_with
from tests.standins.boinc import URL, BoincServer, result, state
from tests.standins.nvml import uuid
from tests.system.test_portable import DESKTOP, LINUX_WORDS, advice_in, program
from tests.terminal import wait_for
from tests.tui.view import view_of

NVML = Path(os.environ["SYSTEMROOT"], "System32", "nvml.dll")


def on_linux(command):
    """The host's home has a link, c, to this machine's drive C."""
    ssh = ["ssh", "-o", "ControlPath=none", "gpu1", f"cd && {command}"]
    return subprocess.run(ssh, capture_output=True, check=True).stdout


def linux_path(path):
    return "c/" + path.relative_to("C:/").as_posix()


def record_some(machine, path, *arguments):
    recorder = machine.start("record", path, "--interval", "0.2", *arguments)
    line_with("recording to", recorder)
    wait_for(lambda: machine.accmon("report", path, status=None).returncode == 0, "a flush")
    return recorder


async def test_the_live_view_shows_a_task_above_the_desktop_and_can_end_it(
    machine, driver, monkeypatch
):
    task = program(machine, "acemd")
    BoincServer(machine).results = result("fold_7", task)
    driver.use_wddm(0, [program(machine, name) for name in DESKTOP], (task, 88))
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    with closing(LocalSource(Settings(interval=0.2))) as source:
        async with view_of(source, size=(100, 24)) as view:
            await view.shows("RTX 2080 SUPER", "fold_7", "▸ 20")
            await view.press("2")
            await view.shows("uses the GPU")
            assert "dwm" not in view.text
            await view.press("1")
            await view.click("fold_7  ")
            await view.press("k")
            await view.shows(f"Send SIGKILL to {task}")
            assert "TERM" not in view.text
            await view.press("y")
            await view.until(lambda: is_gone(task))


def test_serve_answers_and_keeps_its_port_to_itself(machine, driver):
    def metrics():
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    said = machine.start("serve", "--listen", "127.0.0.1:0").stderr.readline().decode()
    address = said.split("/")[2]
    wait_for(lambda: uuid(1) in metrics(), "a reading")
    assert "cannot listen" in machine.accmon("serve", "--listen", address, status=1).stderr


def test_the_python_api(machine, driver):
    script = "import accmon\nwith accmon.track() as each: print(len(accmon.snapshot().devices))"
    command = [sys.executable, "-c", f"{script}\nprint(each.job.state)"]
    assert subprocess.check_output(command, env=machine.env).split() == [b"2", b"finished"]


def test_each_command_reads_a_linux_host(machine):
    hosts = "--host", "gpu1,gpu2"
    lines = machine.accmon("--once", "--json", *hosts).stdout.splitlines()
    for name, snapshot in zip(("gpu1", "gpu2"), map(json.loads, lines), strict=True):
        assert snapshot["host"]["name"] == name
        assert snapshot["processes"][0]["command"].endswith("träin.py")
    assert "GPU1" in machine.accmon("topo", *hosts).stdout.replace(" ", "")
    assert machine.json("doctor", *hosts)["answer"]["can_start"] is True
    event = machine.json("events", "--on", "device_free", "--count", 1, "--host", "gpu1")
    assert (event["host"], event["kind"]) == ("gpu1", "device_free")


def test_ssh_ends_with_an_accmon_that_is_killed(machine):
    stream = machine.stream("--host", "gpu1")
    stream.until(lambda each: each["devices"])
    own, children = machine.interpreters(stream.process)
    assert [Path(each.cmdline()[0]).stem for each in children if "-T" in each.cmdline()] == ["ssh"]
    own.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in children), "the end of ssh")


def test_recordings_open_on_the_other_system(machine, driver):
    driver.use_wddm(0, [program(machine, "dwm")], (machine.sleeper("träin.py"), 70))
    ours, theirs = machine.directory / "windows.db", machine.directory / "linux.db"
    recorder = record_some(machine, ours)
    assert "already recording" in machine.accmon("record", ours, status=1).stderr
    machine.interpreters(recorder)[0].kill()
    recorder.wait()
    on_linux(f"timeout --preserve-status -s INT 8 bin/accmon record {linux_path(theirs)}")
    for path in (ours, theirs):
        here = machine.json("report", path)
        assert [job["verdict"] for job in here["jobs"]] == ["used"]
        there = json.loads(on_linux(f"bin/accmon report --json {linux_path(path)}"))
        assert (there["jobs"], there["devices"]) == (here["jobs"], here["devices"])


def test_a_recorder_of_a_linux_host_removes_its_lock_when_asked_to_stop(machine):
    script = """if 1:
        import signal, sys, threading
        from accmon.cli.main import run
        stop = lambda: (sys.stdin.read(), signal.raise_signal(signal.SIGINT))
        threading.Thread(target=stop, daemon=True).start()
        run()
    """
    path = machine.directory / "hosts.db"
    command = sys.executable, "-c", script, "record", path, "--host", "gpu1"
    recorder = machine.spawn(*command, stdin=subprocess.PIPE)
    wait_for(lambda: "A100" in machine.accmon("report", path, status=None).stdout, "a flush")
    recorder.communicate()
    assert recorder.returncode == 0
    assert not path.with_suffix(".db.lock").exists()


def test_a_report_is_made_of_stdin_and_a_reader_may_leave(machine):
    lines = machine.accmon("--demo", "--json", "--count", 2, "--interval", 0.1).stdout
    assert machine.json("report", "-", input=lines)["devices"]
    endless = machine.start("--demo", "--json", "--interval", 0.1)
    endless.stdout.readline()
    endless.stdout.close()
    assert (endless.wait(), endless.stderr.read()) == (0, b"")


def test_nvml_is_found_where_older_drivers_put_it_and_its_absence_is_told(machine, driver):
    older = Path(os.environ["PROGRAMFILES"], "NVIDIA Corporation", "NVSMI", "nvml.dll")
    older.parent.mkdir(parents=True, exist_ok=True)
    machine.on_exit(lambda: shutil.copy(aside, NVML))
    aside = shutil.move(NVML, machine.directory)
    said = machine.accmon("--once", status=1).stderr
    assert "no NVIDIA driver library (nvml.dll)" in said
    assert not LINUX_WORDS.findall(said + advice_in(machine.json("doctor", status=1)))
    machine.on_exit(older.unlink)
    shutil.copy(aside, older)
    assert len(machine.snapshot()["devices"]) == 2


def test_the_doctor_knows_that_boinc_runs_as_a_service(machine, driver):
    def check():
        return next(each for each in machine.json("doctor")["checks"] if each["id"] == "boinc")

    BoincServer(machine)
    assert check()["status"] == "pass"
    service = f"{shutil.which('program')} --service"
    subprocess.run(["sc", "create", "BOINC", "binpath=", service], check=True)
    machine.on_exit(lambda: [subprocess.run(["sc", verb, "BOINC"]) for verb in ("stop", "delete")])
    subprocess.run(["sc", "start", "BOINC"], check=True)
    wait_for(lambda: psutil.win_service_get("BOINC").status() == "running", "the service")
    found = check()
    assert found["status"] == "warn" and "Windows service" in found["summary"]
    assert "Service Install" in found["fix"]


def test_a_remote_session_is_an_obstacle_unless_boinc_ignores_it(tmp_path, monkeypatch):
    nothing = boinc_xml.state("")
    assert boinc_client.obstacle(nothing, []) is None
    # Wine has no remote sessions.
    monkeypatch.setattr(system, "session_is_remote", lambda: True)
    assert "Remote Desktop session such as this one" in boinc_client.obstacle(nothing, [])
    assert boinc_client.obstacle(nothing, boinc_xml.results(result("running"))) is None
    monkeypatch.setenv("ACCMON_BOINC_DIR", str(tmp_path))
    (tmp_path / "client_state.xml").touch()
    (tmp_path / "cc_config.xml").write_text("<options><no_rdp_check>1</no_rdp_check></options>")
    assert boinc_client.obstacle(nothing, []) is None


def test_without_its_port_boinc_is_read_from_the_folder_that_the_registry_names(machine, driver):
    data = machine.directory / "BOINC data"
    (slot := data / "slots" / "0").mkdir(parents=True)
    exe = shutil.copy(shutil.which("program"), machine.directory / "boinc.exe")
    client = machine.spawn(exe, "--start", "program", cwd=slot, stdout=subprocess.PIPE)
    task = int(client.stdout.readline())
    active = f"<project_master_url>{URL}</project_master_url><result_name>fold</result_name>"
    active = f"<active_task>{active}<active_task_state>1</active_task_state><slot>0</slot>"
    queued = "<result><name>fold</name><state>2</state></result>"
    (data / "client_state.xml").write_text(
        f"{state(queued, [0x2F, 0x30])}<active_task_set>{active}</active_task></active_task_set>"
    )
    (slot / "init_data.xml").write_text(
        f"<result_name>fold</result_name><client_pid>{client.pid}</client_pid>"
        "<gpu_type>NVIDIA</gpu_type><gpu_device_num>0</gpu_device_num>"
    )
    key = (
        winreg.HKEY_LOCAL_MACHINE,
        r"SOFTWARE\Space Sciences Laboratory, U.C. Berkeley\BOINC Setup",
    )
    winreg.SetValueEx(winreg.CreateKey(*key), "DATADIR", 0, winreg.REG_SZ, r"%HOME%\BOINC data")
    machine.on_exit(lambda: winreg.DeleteKey(*key))
    driver.use_wddm(0, [], (task, 90))
    (job,) = machine.snapshot()["jobs"]
    assert (job["kind"], job["pid"], job["verdict"]) == ("boinc", task, "used")
    assert job["assigned_devices"] == [uuid(0)]


def test_a_closed_port_is_known_without_connecting(machine):
    server = BoincServer(machine)
    port = int(machine.env["ACCMON_BOINC_PORT"])
    assert system.may_connect(port)
    server.close()
    wait_for(lambda: not system.may_connect(port), "the port to close")


def test_run_starts_a_batch_file_and_passes_on_a_status_of_32_bits(machine, driver):
    (machine.directory / "train.bat").write_text("@echo %1\n@exit /b 7\n")
    machine.env["PATH"] += f";{machine.directory}"
    assert machine.accmon("run", "--", "train", "hello", status=7).stdout == "hello\n"
    crash = "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)"
    machine.accmon("run", "--", sys.executable, "-c", crash, status=0xC0000005)


def test_a_jobs_name_is_no_command_to_cmd(machine, driver):
    boinc = BoincServer(machine)
    boinc.results = result('a"&amp;echo.>made&amp;"b&amp;echo.>made', machine.sleeper())
    command = "--on", "job_ended", "--count", 1, "--exec", "echo %ACCMON_TEXT%"
    events = machine.start("events", "--interval", 0.1, *command, cwd=machine.directory)
    wait_for(lambda: "get_state" in boinc.requests, "the task to be seen")
    boinc.requests.clear()
    wait_for(lambda: "get_results" in boinc.requests, "another tick")
    boinc.results = ""
    assert b"made" in events.communicate()[1]
    assert not (machine.directory / "made").exists()


def test_the_doctor_sees_a_torch_for_the_cpu_alone(machine, driver):
    venv = machine.directory / "my venv"
    (torch := venv / "Lib" / "site-packages" / "torch").mkdir(parents=True)
    (venv / "pyvenv.cfg").touch()
    (torch / "version.py").write_text("__version__ = '2.8.0+cpu'\ncuda = None\n")
    machine.env["VIRTUAL_ENV"] = str(venv)
    answer = machine.json("doctor", status=1)["answer"]
    assert "torch 2.8.0+cpu is built for the CPU alone" in answer["summary"]
    assert r'my venv\Scripts\python.exe" -m pip install' in answer["fix"]


def test_the_doctor_tries_an_environments_python(machine, driver):
    checks = machine.json("doctor", "--python", sys.prefix)["checks"]
    assert "None of torch" in next(each["summary"] for each in checks if each["id"] == "framework")


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_nul_is_no_terminal(stream):
    script = "from accmon import system; exit(system.is_terminal(0) or system.is_terminal(1))"
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, stream: subprocess.DEVNULL}
    assert subprocess.run([sys.executable, "-c", script], **streams).returncode == 0
