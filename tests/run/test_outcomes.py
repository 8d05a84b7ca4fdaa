"""How a run's end reaches its summary, its user's snapshots, `events` and a webhook."""

import json
import os
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from accmon.accounts.profile import Profile
from accmon.cli.parser import _options_of
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import Job
from accmon.output.events import line_of
from accmon.run.summary import summary
from accmon.system.run_arguments import FLAGS, run_arguments
from tests.accounts.test_event_finder import JOBS, found
from tests.cli.test_events import finish, watch
from tests.run.test_run import wait_for_ticks
from tests.snapshots import START, fold, gpu, process, snapshot, task
from tests.standins.nvml import GIB, uuid
from tests.standins.webhook import WebhookServer
from tests.terminal import PATIENCE

TRAIN = "import os, sys; print(os.getpid(), flush=True); sys.exit(int(input()))"


def train(machine, *options, wrapper=(), arguments=("--lr", "3e-4")):
    """The run, and the pid of its script, which exits with the status that it is sent."""
    script = machine.directory / "train.py"
    script.write_text(TRAIN)
    command = *wrapper, sys.executable, script, *arguments
    run = machine.start("run", "--interval", 0.1, *options, "--", *command, stdin=subprocess.PIPE)
    return run, int(run.stdout.readline())


def end(run, status):
    stderr = run.communicate(f"{status}\n".encode(), PATIENCE)[1].decode()
    assert run.returncode == status
    return stderr


def remembered_jobs(machine):
    (path,) = (machine.directory / ".local/state/accmon/runs").iterdir()
    jobs = (json.loads(line)["job"] for line in path.read_text().split("\n")[1:])
    return [job for job in jobs if job["state"] == "finished"]


@pytest.mark.parametrize(
    ("fields", "words", "is_failure"),
    [
        ({"exit_status": 0}, "exit 0", False),
        ({"exit_status": 1}, "failed (exit 1)", True),
        ({"exit_status": 137}, "failed (exit 137)", True),
        ({"exit_status": 137, "exit_signal": "SIGKILL"}, "killed (SIGKILL)", True),
        ({"exit_status": 130, "exit_signal": "SIGINT"}, "cancelled (Ctrl-C)", False),
        ({"exit_signal": "SIGTERM"}, "cancelled", False),
        ({"exit_status": 203, "kind": "boinc"}, "cancelled (by its user)", False),
        ({"exit_status": 203}, "failed (exit 203)", True),
        ({"exit_status": -226, "kind": "boinc"}, "failed (exit -226)", True),
        ({"exit_status": 1, "exit_signal": "\x1b[2J"}, "killed (\\x1b[2J)", True),
        ({}, "ended", False),
    ],
)
def test_an_outcome_is_worded_from_the_fields(fields, words, is_failure):
    known = {"id": "a", "kind": "process", "name": "a", "state": "finished"}
    outcome = outcome_of(Job(**known | fields))
    assert (outcome.words, outcome.is_failure) == (words, is_failure)


@pytest.mark.parametrize(
    ("line", "name", "command"),
    [
        ("/v/bin/python /v/bin/accmon run --name a -- x --name b", "a", "x --name b"),
        ("python3 -m accmon --ascii run --wait --gpus 1 --name=a x", "a", "x"),
        ("accmon run --name run --report run -- run", "run", "run"),
        ("accmon run x --name b", None, "x --name b"),
        ("timeout 1h accmon run --name a x", None, None),
        ("python accmon why -- x", None, None),
        ("accmon run --name", None, None),
    ],
)
def test_a_name_is_read_from_the_command_line_of_run_alone(line, name, command):
    run = run_arguments(line.split())
    assert (run and run.name, run and " ".join(run.command)) == (name, command)


def test_the_reader_of_that_command_line_knows_every_flag():
    assert {name for name, each in _options_of("run").items() if each.nargs == 0} == FLAGS


def test_a_failure_reaches_snapshots_and_events_with_its_cause(machine, driver):
    driver.start_log()
    snapshots, events = machine.stream(), watch(machine, "--on", "job_failed")
    report = machine.directory / "job.json"
    # A wrapper that stays, and no claim.
    wrapper = "timeout", "--foreground", "1h"
    run, pid = train(machine, "--name", "big batch", "--report", report, wrapper=wrapper)
    by_pid = watch(machine, "--pid", run.pid, "--on", "job_ended", "--count", 1)
    by_worker = watch(machine, "--pid", pid, "--on", "job_failed")
    driver.run(0, (pid, 39 * GIB, 80))
    (running,) = snapshots.until(lambda each: each["jobs"])["jobs"]
    assert (running["name"], running["application"]) == ("big batch", "big batch")
    wait_for_ticks(driver, 20)
    driver.run(0)
    stderr = end(run, 1)
    cause = "likely out of memory: GPU 0 had 39.0 GiB of 40.0 GiB in use"
    assert stderr.startswith("accmon: big batch: failed (exit 1), used the GPU\n  cause ")
    assert cause in stderr

    (job,) = snapshots.until(lambda each: each["jobs"] != [] and each["jobs"][0]["exit_status"])[
        "jobs"
    ]
    assert (job["id"], job["state"], job["detail"]) == (running["id"], "finished", cause)
    first = next(n for n, each in enumerate(snapshots.seen) if each["jobs"])
    assert all(each["jobs"] for each in snapshots.seen[first:])
    written = json.loads(report.read_text())
    assert (written["id"], written["name"], written["detail"]) == (job["id"], "big batch", cause)
    for status, (event,), _ in finish(by_pid), finish(by_worker), (0, [events.next()], ""):
        assert (status, event["kind"], event["exit_status"]) == (0, "job_ended", 1)
        assert event["text"].startswith("failed (exit 1): big batch (")
        assert f"; {cause}; used the GPU, mean " in event["text"]
        assert event["text"].endswith("peak memory 39.0 GiB")


def test_a_run_that_dies_before_any_tick_is_a_job_and_an_event(machine, driver):
    machine.accmon("run", "--name", "earlier", "false", status=1)
    events = watch(machine, "--on", "job_failed")
    machine.accmon("run", "true")
    run = machine.start("run", "--", "env", sys.executable, "-m", "no_such_module", "--lr", "3")
    assert run.wait(PATIENCE) == 1
    event = events.next()
    assert (event["job_name"], event["exit_status"]) == ("no_such_module", 1)
    # As when it is over before `accmon events --pid $!` has started.
    told = machine.json("events", "--pid", run.pid, "--count", 1)
    assert (told["job"], told["exit_status"]) == (event["job"], 1)
    assert machine.snapshot()["jobs"] == []


def test_a_run_that_never_opened_a_gpu_is_told_from_its_sweep_by_its_arguments(machine, driver):
    snapshots, events = machine.stream(), watch(machine, "--on", "job_failed")
    _, pid = train(machine, arguments=("--token", "hunter2", "--lr", "3e-4"))
    driver.run(0, (pid, GIB, 80))
    snapshots.until(lambda each: each["jobs"])
    crashed, _ = train(machine, arguments=("--token", "hunter2", "--lr", "1e-2"))
    end(crashed, 1)
    assert "train.py --lr 1e-2" in events.next()["text"]
    snapshots.until(lambda each: len(each["jobs"]) == 2)
    lines, page = machine.directory / "sweep.jsonl", machine.directory / "sweep.html"
    lines.write_text("".join(json.dumps(each) + "\n" for each in snapshots.seen))
    assert "hunter2" not in lines.read_text()
    text = machine.accmon("report", lines).stdout
    assert "train.py --lr 1e-2" in text and "train.py --lr 3e-4" in text
    machine.accmon("report", lines, "--html", page)
    assert "train.py #2" in page.read_text() and "--lr" not in page.read_text()


def test_a_signal_is_told_from_a_status_that_looks_like_one(machine, driver):
    killed = machine.accmon("run", "sh", "-c", "kill -9 $$", status=137)
    exited = machine.accmon("run", "sh", "-c", "exit 137", status=137)
    missing = machine.accmon("run", "no-such-program", status=127)
    assert ": killed (SIGKILL)" in killed.stderr
    assert ": failed (exit 137)" in exited.stderr
    assert [(job["exit_signal"], job["detail"]) for job in remembered_jobs(machine)] == [
        ("SIGKILL", None),
        (None, None),
        (None, missing.stderr.removeprefix("accmon: ").strip()),
    ]


def test_a_job_does_not_end_before_its_run_has_given_the_status(machine, driver):
    snapshots = machine.stream()
    run, pid = train(machine)
    driver.run(0, (pid, GIB, 80))
    snapshots.until(lambda each: each["jobs"])
    run.send_signal(signal.SIGSTOP)
    os.kill(pid, signal.SIGKILL)
    driver.run(0)
    snapshots.until(lambda each: not each["processes"])
    assert [job["state"] for _ in range(3) for job in snapshots.next()["jobs"]] == ["running"] * 3
    run.send_signal(signal.SIGCONT)
    (job,) = snapshots.until(lambda each: each["jobs"][0]["state"] != "running")["jobs"]
    assert (job["name"], job["exit_status"], job["exit_signal"]) == ("train.py", 137, "SIGKILL")


def test_a_run_whose_accmon_is_killed_too_has_no_outcome(machine, driver):
    driver.start_log()
    events = watch(machine, "--on", "job_started,job_ended")
    run, pid = train(machine)
    driver.run(0, (pid, GIB, 80))
    assert events.next()["kind"] == "job_started"
    wait_for_ticks(driver, 10)
    os.killpg(run.pid, signal.SIGKILL)
    driver.run(0)
    event = events.next()
    assert (event["kind"], event["exit_status"]) == ("job_ended", None)
    assert " ended after " in event["text"]


def test_the_summary_says_when_the_command_ran_on_another_gpu(machine, driver):
    driver.start_log()
    report = machine.directory / "run.json"
    run, pid = train(machine, "--gpus", 1, "--device", 1, "--report", report)
    driver.run(0, (pid, GIB, 80))
    wait_for_ticks(driver, 5)
    assert "wrong GPU    was given GPU 1, but ran on GPU 0\n" in end(run, 0)
    assert (
        json.loads(machine.accmon("report", report, "--json").stdout)["jobs"][0]["verdict"]
        == "used"
    )
    run, pid = train(machine, "--gpus", 1, "--device", 1)
    driver.run(1, (pid, GIB, 80))
    wait_for_ticks(driver, 5)
    assert "wrong GPU" not in end(run, 0)
    assert [job["assigned_devices"] for job in remembered_jobs(machine)] == [[uuid(1)]] * 2


def test_a_message_leads_with_the_outcome_and_holds_neither_gpu_nor_status(machine, driver):
    server = WebhookServer(machine, "hang", 404)
    arguments = "--lr", "3e-4", "--token", "hunter2"
    options = "--gpus", 1, "--device", 0, "--notify", f"ntfy+{server.url}/topic"
    run, _ = train(machine, *options, arguments=arguments)
    run.stdin.write(b"3\n")
    run.stdin.flush()
    post = server.wait()
    assert (post.headers["Title"], post.headers["Priority"]) == ("accmon: job failed", "high")
    text = post.body.decode().partition(": ")[2]
    assert text.startswith("failed (exit 3): train.py --lr 3e-4 --token *** (")
    refused = machine.accmon("run", *options, "true")
    assert "HTTP 404" in refused.stderr
    assert "topic" not in refused.stderr
    assert ": succeeded: true (" in server.wait(2).body.decode()
    assert run.poll() is None
    server.release.set()
    assert run.wait(PATIENCE) == 3
    assert "hunter2" not in next(machine.directory.glob(".local/state/accmon/runs/*")).read_text()


def test_a_long_command_is_sent_as_what_differs_and_the_config_file_sends_nothing(machine, driver):
    server, common = WebhookServer(machine), [f"--option-{n}=value" for n in range(10)]
    config = machine.write("config.toml", f'[events]\nnotify = "{server.url}/config"')
    machine.env["ACCMON_CONFIG"] = str(config)
    machine.accmon("run", "true", *common, "--seed", 1)
    machine.accmon("run", "--notify", server.url, "true", *common, "--seed", 2)
    (post,) = server.posts
    assert post.json["text"].startswith("succeeded: true --seed 2 (")


def test_a_wait_that_runs_out_is_remembered_and_a_plain_refusal_is_not(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 80))
    options = "run", "--gpus", 1, "--device", 0
    machine.accmon(*options, "true", status=1)
    machine.accmon(*options, "--wait", "--timeout", "1s", "true", status=1)
    machine.accmon(*options, "--wait", "no-such-program", status=127)
    job, misspelt = remembered_jobs(machine)
    assert (job["exit_status"], job["pid"], misspelt["exit_status"]) == (1, None, 127)
    assert job["detail"].startswith("gave up after waiting")


def test_a_home_that_cannot_be_written_costs_only_the_memory_of_the_run(machine, driver):
    machine.env["XDG_STATE_HOME"] = str(machine.write("a-file"))
    stderr = machine.accmon("run", "sh", "-c", "exit 4", status=4).stderr
    assert stderr.count("this run is not remembered") == 1
    assert "failed (exit 4)" in stderr


def test_events_lead_with_a_failure_in_red_and_leave_waiters_out():
    waiter = Job("waiter", "process", "a.py", pid=5, state="waiting", queue_position=1)
    cancelled = replace(waiter, pid=None, state="finished", exit_signal="SIGTERM")
    running = [task(name) for name in ("bad", "good", "unknown")]
    ended = [
        replace(each, state="finished", exit_status=status)
        for each, status in zip(running, (197, 0, None), strict=True)
    ]
    ticks = running, [*running, waiter], running, [*ended, cancelled]
    snapshots = [snapshot(second, [gpu()], tasks=jobs) for second, jobs in enumerate(ticks)]
    lines = [line_of(each, False, colour=True) for each in found(snapshots, JOBS)]
    assert [(line.split("node: ")[1].split(" (pid")[0], "31m" in line) for line in lines] == [
        ("failed (exit 197): bad", True),
        ("succeeded: good", False),
        ("unknown", False),
        ("cancelled: a.py after 0s", False),
    ]


@pytest.mark.parametrize("has_gpm", [True, False])
def test_the_summary_says_what_limited_the_job_and_how_full_the_chip_was(has_gpm):
    activity = {"sm": 95, "tensor": 70, "dram": 30, "fp32": 5, "fp64": 0} if has_gpm else {}
    device = gpu(0, 99, **{f"{unit}_activity_percent": each for unit, each in activity.items()})
    accounts = fold(snapshot(second, [device], [process("a", 99)]) for second in range(40))
    text = " ".join(summary(accounts.jobs["a"], accounts, Profile(), START, None).split())
    assert ("chip in use compute 70%, memory bandwidth 30% " in text) == has_gpm
    assert ("limit keeping the arithmetic units busy, 100% of the time" in text) == has_gpm
    assert ("limit cannot tell" in text) != has_gpm
