"""`accmon run`: the command passes through untouched, and its use of the GPU is accounted."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from accmon.model.snapshot import overdue_after
from tests.machine import ACCMON, descendants, is_gone
from tests.standins.nvml import GIB
from tests.terminal import Terminal, wait_for

COUNT_SIGNALS = """
import signal, sys
caught = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda n, _: caught.append(n))
tty = sys.stdin.isatty()
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("caught", caught, "tty", tty)))
print("ready", flush=True)
while True:
    signal.pause()
"""


def after(code):
    """The words that run the installed command in an interpreter that has first run `code`."""
    return sys.executable, "-c", f"import sys; del sys.argv[1]\n{code}\nimport accmon.__main__"


def wait_for_ticks(driver, count):
    def ticks():
        return driver.calls().count(("nvmlDeviceGetMemoryInfo_v2", "0"))

    goal = ticks() + count
    wait_for(lambda: ticks() >= goal, "more ticks")


class Run:
    """A command whose orphaned grandchild is the one that may use the GPU."""

    def __init__(self, machine, driver, *options, before=()):
        driver.start_log()
        self.path = machine.directory / "report.json"
        script = "(setsid sleep 600 >/dev/null 2>&1 & echo $!); read line; exit 3"
        self.process = machine.start(
            "run",
            "--report",
            self.path,
            "--interval",
            0.1,
            *options,
            "--",
            "sh",
            "-c",
            script,
            stdin=subprocess.PIPE,
            before=before,
        )
        self.worker = worker = int(self.process.stdout.readline())
        machine.on_exit(lambda: os.kill(worker, signal.SIGKILL))
        wait_for_ticks(driver, 3)

    def finish(self):
        _, summary = self.process.communicate(b"\n", 30)
        assert self.process.returncode == 3
        return json.loads(self.path.read_text()), summary.decode()


def test_the_whole_tree_is_followed_and_summed_up(machine, driver):
    driver.run(1, (machine.sleeper(), GIB, 99))
    run = Run(machine, driver)
    driver.run(0, (run.worker, 6 * GIB, 80), throttle=4)
    # A share is the mean of a second, which these ticks outlast.
    wait_for_ticks(driver, 15)
    job, summary = run.finish()
    assert (job["verdict"], job["utilization_peak_percent"], job["device_memory_peak_bytes"]) == (
        "used",
        80,
        6 * GIB,
    )
    assert 0 < job["utilization_mean_percent"] < 80
    assert 0 < job["first_use_seconds"] < job["duration_seconds"]
    assert 0 < job["throttled_seconds"] < job["watched_seconds"] <= job["duration_seconds"]
    assert (job["exit_status"], job["energy_estimated"]) == (3, False)
    for words in (
        "used the GPU",
        "GPU 0",
        "first use",
        "peak 80%",
        "6.0 GiB",
        "energy",
        "power limit",
    ):
        assert words in summary


def test_a_neighbours_work_is_not_the_commands(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 99))
    job, summary = Run(machine, driver).finish()
    assert (job["verdict"], job["utilization_peak_percent"]) == ("never_opened", 0)
    assert "never opened the GPU" in summary


def test_a_burst_by_nobody_listed_leaves_the_verdict_open(machine, driver):
    run = Run(machine, driver)
    driver.burst(0, None, 90, began_ago=0.4)
    wait_for_ticks(driver, 3)
    assert run.finish()[0]["verdict"] == "unknown"


def test_work_from_before_the_command_began_is_not_held_against_it(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 30))
    driver.burst(0, 4_000_000, 60, began_ago=3, ended_ago=0.5)
    driver.burst(1, 4_000_001, 90, began_ago=3, ended_ago=0.5)
    assert Run(machine, driver).finish()[0]["verdict"] == "never_opened"


def test_the_last_jobs_samples_do_not_make_the_gpu_look_shared(machine, driver):
    driver.burst(0, 4_000_000, 90, began_ago=4, ended_ago=2)
    run = Run(machine, driver)
    # The utilisation shows the command's work before its own samples do.
    driver.run(0, (run.worker, GIB, 0), util=(80, 40))
    wait_for_ticks(driver, 3)
    assert run.finish()[0]["energy_estimated"] is False


def test_the_summary_keeps_the_last_arguments_of_a_long_command(machine, driver):
    summary = machine.accmon("run", "--", "true", "--config", "x" * 60, "--lr", "3e-4").stderr
    assert summary.startswith("accmon: true --config x") and "--lr 3e-4: " in summary


def test_a_stretch_that_was_not_watched_leaves_the_verdict_open(machine, driver):
    driver.start_log()
    process = machine.start("run", "--interval", 0.1, "cat", stdin=subprocess.PIPE)
    wait_for_ticks(driver, 3)
    (collector,) = descendants(process.pid, lambda each: each.name() == "accmon")
    collector.suspend()
    # The length of the stretch that no tick sees is what this is about.
    time.sleep(overdue_after(0.1) + 0.2)
    # One that stays silent for longer still is replaced.
    with suppress(psutil.NoSuchProcess):
        collector.resume()
    wait_for_ticks(driver, 3)
    summary = process.communicate(timeout=30)[1].decode()
    assert "cannot tell" in summary
    assert "were not watched" in summary


def test_a_signal_for_everything_named_accmon_reaches_the_command(machine, driver):
    process = machine.start("run", "sh", "-c", "echo; exec sleep 600")
    process.stdout.readline()

    def observers():
        return descendants(process.pid, lambda each: each.name() == "signal-witness")

    assert "accmon" not in " ".join(wait_for(observers, "an observer")[0].cmdline())
    for each in descendants(process.pid, lambda each: "accmon" in " ".join(each.cmdline())):
        each.terminate()
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM


def test_input_output_and_environment_pass_through(machine, driver):
    machine.env["LANG"] = "C"
    done = machine.accmon(
        "run", "--", "sh", "-c", "cat; env; echo oops >&2; exit 7", input="in\n", status=7
    )
    plain = subprocess.check_output(["sh", "-c", "env"], env=machine.env, text=True)
    assert sorted(done.stdout.split("\n")) == sorted(f"in\n{plain}".split("\n"))
    assert done.stderr.startswith("oops\naccmon: ")


def test_signal_dispositions_and_descriptors_are_the_callers(machine, driver):
    probe = "sh", "-c", "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
    plain = subprocess.check_output(["nohup", *probe], text=True, stdin=subprocess.DEVNULL)
    assert machine.accmon("run", *probe, before=["nohup"], stdin=subprocess.DEVNULL).stdout == plain


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["no-such-command"], 127),
        (["/dev/null"], 126),
        (["sh", "-c", "kill -SEGV $$"], 139),
        (["true", "--json"], 0),
    ],
)
def test_exit_statuses_are_a_shells(machine, command, status):
    assert machine.accmon("run", "--", *command, status=status).stderr.startswith("accmon: ")


def test_a_script_without_a_shebang_runs(machine):
    script = machine.write("/job", "echo $1")
    script.chmod(0o755)
    assert machine.accmon("run", script, "ran").stdout == "ran\n"


def test_each_signal_arrives_once_whether_sent_to_accmon_or_to_the_terminal(machine, driver):
    terminal = Terminal([ACCMON, "run", sys.executable, "-c", COUNT_SIGNALS], machine.env)
    machine.on_exit(terminal.close)
    terminal.wait_for("ready")
    terminal.send("\x03")
    terminal.wait_for("^C")
    terminal.process.send_signal(signal.SIGTERM)
    status = f"/proc/{terminal.process.pid}/status"

    def all_taken():
        with open(status) as file:
            return "ShdPnd:\t0000000000000000" in file.read()

    wait_for(all_taken, "accmon to take the signals")
    terminal.process.send_signal(signal.SIGUSR1)
    assert terminal.exit_status() == 0
    assert "caught [2, 15] tty True" in terminal.text


@pytest.mark.parametrize("fault", ["hang", "segv", 9])
def test_no_fault_in_the_driver_reaches_the_command(machine, driver, fault):
    driver.fault(None, "nvmlInitWithFlags", fault)
    driver.start_log()
    process = machine.start(
        "run", "--report", machine.directory / "r", "cat", stdin=subprocess.PIPE
    )
    wait_for(driver.calls, "the driver's start")
    family = descendants(process.pid)
    assert process.communicate(b"data", 30)[0] == b"data"
    job = json.loads((machine.directory / "r").read_text())
    assert (process.returncode, job["verdict"], job["utilization_mean_percent"]) == (
        0,
        "unknown",
        None,
    )
    wait_for(lambda: all(is_gone(each.pid) for each in family), "every helper's end")


def test_the_command_starts_before_anything_slow_is_imported(machine):
    tell = "import os; os.register_at_fork(before=lambda: print(*sys.modules, flush=True))"
    words = "run", "--report", machine.directory / "report.json", "true"
    imported = set(machine.accmon(*words, before=after(tell)).stdout.splitlines()[0].split())
    assert "accmon.run.supervisor" in imported
    slow = {"accmon.accounts", "accmon.output", "accmon.vendors", "accmon.sources.local", "shutil"}
    assert not slow & imported


def test_with_no_thread_left_to_sum_up_on_the_report_is_still_written(machine, driver):
    only_one = """
import threading
def start(thread, start=threading.Thread.start):
    if threading.current_thread() is threading.main_thread() and started:
        raise RuntimeError("can't start new thread")
    started.append(start(thread))
started, threading.Thread.start = [], start
"""
    path = machine.directory / "report.json"
    done = machine.accmon("run", "--report", path, "false", before=after(only_one), status=1)
    assert json.loads(path.read_text())["exit_status"] == 1
    assert done.stderr.count("accmon: false: ") == 1


def test_a_report_that_cannot_be_written_leaves_the_status_alone(machine):
    assert (
        "cannot write the report"
        in machine.accmon("run", "--report", "/no/such/dir", "true").stderr
    )
