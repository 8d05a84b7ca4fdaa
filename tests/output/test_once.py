"""The text of --once."""

import getpass
import json
import re
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.formatting.text import width
from accmon.model.device import Xid
from accmon.model.snapshot import Backend, status_snapshot
from accmon.model.times import instant
from accmon.model.wire import decode
from accmon.output import once
from accmon.output.lines import as_text
from accmon.output.once_hosts import host_lines
from tests.accounts.test_sweeps import sweep
from tests.snapshots import GIB, START, gpu, process, snapshot, task, write_recording

COLOUR = re.compile("\x1b\\[[0-9;]*m")


def squeezed(text):
    return " ".join(text.split())


def full(whole, cells, styled=False):
    accounts = HostAccounts()
    return as_text(once.render(accounts.add(whole), accounts, cells, False), styled)


def brief(whole, cells, styled=False):
    return as_text(host_lines(HostAccounts().add(whole), cells), styled)


def test_a_pipe_gets_what_nvidia_smi_shows_and_the_work_once(machine, driver):
    pid, user = machine.sleeper("--config", "x" * 200), getpass.getuser()
    driver.run(0, (pid, 31 * GIB, 93), throttle=4, fan=55)
    printed = machine.accmon("--once").stdout
    for words in (
        "driver 550.127.08 CUDA 12.4",
        "0 NVIDIA A100-SXM4-40GB 00000000:2F:00.0 93% 31.0/40.0 GiB",
        f"41°C 62/400 W 55% P0 busy {user}",
        "0.0/40.0 GiB 41°C 62/400 W – P0 free",
        f"0 {pid} {user} 31.0 GiB 93",
        "GPU 0-1: persistence on, display off, ECC on (0 uncorrected), compute mode default",
    ):
        assert words in squeezed(printed)
    assert printed.count("x" * 200) == 1
    assert not re.search("\x1b|slowed|power limit", printed)


def test_a_terminal_gets_colour_and_its_width(machine, driver):
    driver.run(0, (machine.sleeper("x" * 200), 31 * GIB, 93), fan=55)

    def shown():
        terminal = machine.terminal("--once", size=(80, 30))
        assert terminal.exit_status() == 0
        return terminal.received.decode()

    coloured = shown()
    assert "\x1b[1;32mfree" in coloured
    assert max(map(width, COLOUR.sub("", coloured).splitlines())) == 80
    assert "A100-SXM4-40GB 93% 31.0/40.0 GiB 41°C 62/400 W 55%" in squeezed(
        COLOUR.sub("", coloured)
    )
    machine.env["NO_COLOR"] = "1"
    assert "\x1b" not in shown()
    del machine.env["NO_COLOR"]
    machine.env["ACCMON_CONFIG"] = str(machine.write("/config.toml", "color = false"))
    assert "\x1b" not in shown()


def test_under_watch_a_pipe_is_fitted_to_columns(machine):
    def printed(**variables):
        machine.env |= variables
        return machine.accmon("--once", "--demo").stdout

    assert max(map(width, printed(COLUMNS="60").splitlines())) == 60
    assert "BUS ID" in printed(COLUMNS="wide")
    assert "\x1b[1;32mfree" in printed(FORCE_COLOR="1")


@pytest.mark.parametrize("name", MACHINES)
def test_every_machine_fits_every_width_and_colour_changes_no_text(name):
    for each in MACHINES[name]:
        whole = snapshot_at(each, START, START, 1.0)
        for form in full, brief:
            for cells in 20, 40, 59, 72, 80, 100, 132:
                plain = form(whole, cells).splitlines()
                assert max(map(width, plain)) <= cells
                coloured = COLOUR.sub("", form(whole, cells, True)).splitlines()
                assert list(map(str.rstrip, coloured)) == list(map(str.rstrip, plain))


@pytest.mark.parametrize("cells", [None, 80, 120])
def test_four_hosts_of_eight_gpus_with_eight_owners_take_at_most_20_lines(cells):
    devices = [
        gpu(n, 100, temperature_celsius=70, throttle_reasons=("power limit",)) for n in range(8)
    ]
    whole = snapshot(0, devices, [process(f"j{n}", 100, n, user=f"ml0{n}") for n in range(8)])
    printed = brief(whole, cells)
    assert len(once.title(whole, cells, 4)) + 4 * len(printed.splitlines()) <= 20
    assert re.findall(r"70°C busy (\w+)", printed) == [f"ml0{n}" for n in range(8)]


def test_a_short_cell_keeps_the_owner_rather_than_busy():
    devices = [gpu(n, 100, temperature_celsius=70) for n in range(8)]
    whole = snapshot(0, devices, [process("j", 100, n, user="svc-train") for n in range(8)])
    assert brief(whole, 80).count("70°C svc-train") == 8


def test_a_screen_gets_only_the_settings_that_matter_to_a_program():
    usual = {"persistence_enabled": True, "ecc_enabled": True, "mig_enabled": False}
    devices = [gpu(0, compute_mode="default", **usual), gpu(1, compute_mode="exclusive", **usual)]
    printed = full(snapshot(0, devices), 80)
    assert printed.endswith("\n\nGPU 1: compute mode exclusive\n")


def test_the_demo_has_its_findings(machine):
    assert "memory growth" in machine.accmon("--once", "--demo-machine", "workstation").stdout


def test_fields_that_do_not_fit_go_on_below_and_lose_nothing(machine):
    words = "--demo", "--device", 0, "--fields", "index,name,id,bus_id,memory_total_bytes"
    row = machine.accmon(*words, "--no-header").stdout
    machine.env["COLUMNS"] = "40"
    assert machine.accmon(*words, "--no-header").stdout == row
    printed = machine.accmon(*words).stdout
    assert max(map(width, printed.splitlines())) <= 40 and printed.count("index") == 4
    assert all(cell in printed for cell in row.strip().split("  "))


def test_several_hosts_get_the_brief_form_and_one_table_on_request(machine):
    printed = machine.accmon("--once", "--demo-machine", "lab").stdout
    assert ("node8  GPU 2-7 free" in printed, "PID" in printed) == (True, False)
    lines = machine.accmon("--demo-machine", "lab", "--table", "processes").stdout.splitlines()
    assert [line.split()[0] for line in (lines[0], lines[1], lines[-1])] == [
        "HOST",
        "node7",
        "tpu-vm-0",
    ]


@pytest.mark.parametrize("form", [full, brief])
@pytest.mark.parametrize("cells", [None, 80])
def test_no_fault_and_no_reason_is_left_out(form, cells):
    unknown = {"utilization_percent": None, "missing": {"utilization_percent": "denied"}}
    devices = [
        gpu(0, None, state="lost", detail="it fell off the bus"),
        gpu(1, xids=(Xid(instant(START), 48, "double bit error"),), ecc_uncorrected_errors=2),
        gpu(2, 90, throttle_reasons=("power limit", "current limit", "thermal limit")),
        gpu(3, compute_mode="prohibited"),
        gpu(4, **unknown),
        gpu(5, memory_used_bytes=0, hidden_processes=True),
        gpu(6, memory_unaccounted_bytes=8 * GIB),
    ]
    stranger = process("a", 90, 2, 77, user=None, command=None, missing={"command": "gone"})
    whole = snapshot(0, devices, [stranger], [task("t", detail="its slot is unreadable")])
    whole = replace(whole, job_sources=(Backend("boinc", "failed", "the password is wrong"),))
    printed = squeezed(form(whole, cells))
    for words in (
        "GPU 0: lost: it fell off the bus",
        "GPU 1: Xid 48, double bit error",
        "GPU 1: uncorrected ECC errors: 2",
        "GPU 2: slowed by its thermal limit",
        "GPU 3: it has a compute mode that prohibits programs",
        "GPU 4: its utilisation is unknown: this user may not read it",
        "GPU 5: it may be in use",
        "GPU 6: 8.0 GiB is held by no visible process",
        "pid 77 cannot be named: the process has ended",
        "t: its slot is unreadable",
        "the password is wrong",
    ):
        assert words in printed
    down = status_snapshot("far", "unreachable", "Connection refused", 1)
    assert "Connection refused" in form(down, cells)


def test_a_sweep_is_told_apart_at_80_columns():
    (whole,) = sweep(1)
    longer = (
        replace(
            row,
            pid=4_000_000 + n,
            user="researcher",
            command=f"python train.py {'--a b ' * 9}--lr 0.00{n // 2} --seed {n % 2}",
        )
        for n, row in enumerate(whole.processes)
    )
    printed = full(replace(whole, processes=tuple(longer)), 80)
    assert re.findall("train.py (--.*)", printed) == [
        "--lr 0.000 --seed 0",
        "--lr 0.000 --seed 1",
        "--lr 0.001",
    ]


def test_a_process_is_listed_once_unless_only_some_of_its_figures_are_known():
    rows = [process("a", share, n, 7) for n, share in enumerate((80, 40, None))]
    printed = squeezed(full(snapshot(0, [gpu(n, 50) for n in range(3)], rows), None))
    assert ("0-1 7 a-user 2.0 GiB 60 " in printed, "2 7 a-user 1.0 GiB – " in printed) == (
        True,
        True,
    )


def test_a_volunteer_keeps_project_and_progress_and_the_task_that_has_not_started():
    (machine,) = MACHINES["volunteer"]
    printed = squeezed(full(snapshot_at(machine, START, START, 1.0), 80))
    assert "Einstein@Home 38% 25m" in printed
    assert re.search(r"\(1\) – – GPUGRID 3% .* \(not yet on", printed)


@pytest.mark.parametrize(("ago", "is_shown"), [(-60, True), (600, False)])
def test_findings_come_from_a_recorder_that_is_running(machine, driver, ago, is_shown):
    driver.run(0, (machine.sleeper(), 20 * GIB, 0))
    now = machine.snapshot()
    row = replace(process("x", 0, device_memory_bytes=20 * GIB), job=now["jobs"][0]["id"])
    worked = replace(row, utilization_percent=90)
    # The running one is ahead of the clock, so that a slow test cannot make it stale.
    end = time.time() - START - ago
    parked = (
        snapshot(
            end - second,
            [gpu(0)],
            [worked if second > 1150 else row],
            host=now["host"]["name"],
            interval_seconds=10,
        )
        for second in range(1200, -1, -10)
    )
    path = machine.directory / ".local/state/accmon" / f"{now['host']['name']}.db"
    path.parent.mkdir(parents=True)
    write_recording(path, parked)
    assert ("sleep: idle. " in machine.accmon("--once").stdout) == is_shown
    told = ("used", ["idle"], None) if is_shown else ("idle", [], "watched_briefly")
    script = "import accmon, msgspec; print(msgspec.json.encode(accmon.snapshot()).decode())"
    from_python = json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=machine.env)
    )
    for (job,) in (machine.snapshot()["jobs"], from_python["jobs"]):
        kinds = [each["kind"] for each in job["findings"]]
        assert (job["verdict"], kinds, job["missing"].get("findings")) == told
    row = machine.accmon("--once", "--csv", "--table", "jobs", "--fields", "findings").stdout
    assert row.split() == ["findings", "idle" if is_shown else "none"]
    # As on the near side of ssh, where nothing has watched for long.
    (job,) = HostAccounts().add(decode(json.dumps(machine.snapshot()))).jobs
    assert ([each.kind for each in job.findings], job.missing.get("findings")) == told[1:]


def test_srun_without_a_pty_is_told_how_to_get_the_live_view(machine):
    def hint(*arguments):
        return machine.accmon("--demo", *arguments, stdin=subprocess.DEVNULL).stderr

    assert hint() == ""
    machine.env["SLURM_JOB_ID"] = "4242"
    assert ("srun --pty accmon" in hint(), hint("--once")) == (True, "")
