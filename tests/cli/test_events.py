"""`accmon events`, on the stand-in driver and real processes."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.machine import ACCMON, SLEEP, Stream, descendants, is_gone, line_with
from tests.run.test_run import wait_for_ticks
from tests.standins.nvml import GIB, uuid
from tests.standins.sshd import write_script
from tests.standins.webhook import WebhookServer
from tests.terminal import PATIENCE, wait_for


def watch(machine, *options, **more):
    """It has taken its first snapshot when this returns."""
    process = machine.start("events", "--json", "--interval", "0.1", *options, **more)
    line_with("watching", process)
    return Stream(process)


def finish(events):
    """Its status, the events that were not yet taken, and the rest of stderr."""
    status = events.process.wait(PATIENCE)
    rest = (events._buffer + events.process.stdout.read()).splitlines()
    return status, list(map(json.loads, rest)), events.process.stderr.read().decode()


def fake_ssh(machine):
    # The last word is the command, and the one before it the host.
    last_two = (
        'shift $(($# - 2)); [ "$1" = down -o -e ~/down ] && { echo "no route" >&2; exit 255; }'
    )
    write_script(machine.directory / "bin" / "ssh", f'{last_two}; exec sh -c "$2"')
    machine.env["PATH"] = f"{machine.directory}/bin:{ACCMON.parent}:/usr/bin:/bin"


def test_a_job_starts_and_ends_and_a_card_fails(machine, driver):
    old, new = machine.sleeper(), machine.sleeper()
    driver.run(1, (old, GIB, 50))
    events = watch(machine)
    driver.run(0, (new, GIB, 70))
    started = events.next()
    assert (started["kind"], started["pid"], started["device"]) == ("job_started", new, uuid(0))
    assert (started["job_name"], started["simulated"]) == ("sleep", False)
    os.kill(new, signal.SIGKILL)
    driver.run(0)
    assert {**events.next(), "text": 0, "time": 0} == {
        **started,
        "kind": "job_ended",
        "text": 0,
        "time": 0,
    }
    driver.set(xids="1:79")
    assert events.until(lambda each: each["kind"] == "xid")["device"] == uuid(1)
    driver.fault(1, "*", 15)
    assert events.until(lambda each: each["kind"] == "state")["text"] == "GPU 1: lost"
    assert old not in [each["pid"] for each in events.seen]


def test_the_end_of_one_pid_is_one_line_and_other_jobs_are_left_out(machine, driver):
    mine, other = machine.sleeper(), machine.sleeper()
    driver.run(0, (mine, GIB, 50), (other, GIB, 20))
    driver.start_log()
    everything = watch(machine, "--on", "job_ended")
    events = watch(machine, "--pid", mine, "--on", "job_ended", "--count", 1)
    driver.run(0, (mine, GIB, 50))
    assert everything.next()["pid"] == other
    # It leaves the GPU, and goes on to save its results.
    driver.run(0)
    assert everything.next()["pid"] == mine
    wait_for_ticks(driver, 10)
    assert events.process.poll() is None
    os.kill(mine, signal.SIGKILL)
    status, (only,), _ = finish(events)
    assert (status, only["pid"]) == (0, mine) and "used the GPU" in only["text"]


SWEEP = """
import multiprocessing, sys, time
for line in sys.stdin:
    trial = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    trial.start()
    print(trial.pid, flush=True)
    trial.join()
"""


def test_a_sweep_is_one_job_that_ends_with_its_process_and_not_with_a_trial(machine, driver):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    sweep = machine.spawn(sys.executable, machine.write("sweep.py", SWEEP), bufsize=0, **pipes)
    named = watch(machine, "--pid", sweep.pid, "--on", "job_ended", "--count", 1)
    everything, stream = watch(machine, "--on", "job_started,job_ended"), machine.stream()
    driver.start_log()
    for _ in range(2):
        sweep.stdin.write(b"\n")
        trial = int(sweep.stdout.readline())
        driver.run(0, (trial, GIB, 50))
        stream.until(lambda each: each["processes"])
        wait_for_ticks(driver, 12)
        driver.run(0)
        os.kill(trial, signal.SIGKILL)
        (job,) = stream.until(lambda each: not each["processes"])["jobs"]
        assert (job["name"], job["devices"], job["verdict"]) == ("sweep.py", [], "used")
        wait_for_ticks(driver, 12)
    assert named.process.poll() is None
    sweep.stdin.close()
    status, (only,), _ = finish(named)
    assert (status, only["pid"]) == (0, sweep.pid) and "used the GPU" in only["text"]
    assert [everything.next()["kind"] for _ in range(2)] == ["job_started", "job_ended"]


def test_a_named_worker_or_script_is_told_when_it_ends_and_a_missing_one_at_once(machine, driver):
    forks = f"import os; print(os.fork() or os.getpid(), flush=True); {SLEEP}"
    parent = machine.spawn(sys.executable, "-c", forks, stdout=subprocess.PIPE)
    worker, script = int(parent.stdout.readline()), machine.sleeper()
    driver.run(0, (parent.pid, GIB, 10), (worker, GIB, 10))
    events = watch(machine, "--pid", f"{worker},{script}", "--on", "job_ended")
    driver.start_log()
    os.kill(worker, signal.SIGKILL)
    # A driver lists a process until it has freed that process's memory.
    wait_for_ticks(driver, 4)
    driver.run(0, (parent.pid, GIB, 10))
    assert f"process {worker}, which ended, and the job goes on" in events.next()["text"]
    os.kill(script, signal.SIGKILL)
    assert events.next()["text"].startswith(f"process {script} ended")
    assert f"no process {script}" in machine.accmon("events", "--pid", script, status=1).stderr


def test_a_job_that_the_driver_lists_past_its_end_is_told_by_name_and_once(machine, driver):
    pid, later = machine.sleeper(), machine.sleeper()
    driver.run(0, (pid, GIB, 50))
    events = watch(machine, "--pid", f"{pid},{later}", "--on", "job_ended", "--count", 2)
    driver.start_log()
    os.kill(pid, signal.SIGKILL)
    wait_for_ticks(driver, 4)
    driver.run(0)
    wait_for_ticks(driver, 4)
    os.kill(later, signal.SIGKILL)
    status, (end, last), _ = finish(events)
    assert (status, end["pid"]) == (0, pid) and "used the GPU" in end["text"]
    assert last["text"].startswith(f"process {later} ended")


def test_with_no_such_device_it_ends_but_waits_for_a_failed_driver_or_a_lost_host(machine, driver):
    said = machine.accmon("events", "--device", 7, status=1).stderr
    assert "No device matches --device 7" in said and "nothing to watch" in said
    fake_ssh(machine)
    machine.accmon("events", "--device", 7, "--host", "a,b", status=1)
    watch(machine, "--device", 7, "--host", "a,down")
    driver.fault(None, "nvmlInitWithFlags", 18)
    watch(machine, "--device", 7)


def test_with_no_accelerator_it_waits_only_for_a_process(machine):
    machine.without_library()
    assert "No accelerator was found" in machine.accmon("events", status=1).stderr
    watch(machine, "--pid", machine.sleeper())


def test_a_free_gpu_on_any_host_of_a_group_ends_the_wait_and_a_lost_host_is_told(machine, driver):
    fake_ssh(machine)
    machine.env["ACCMON_CONFIG"] = str(machine.write("/c.toml", '[groups]\nlab = ["up", "down"]'))
    driver.run(0, (machine.sleeper(), GIB, 0))
    options = "--host", "@lab", "--interval", "0.5"
    waiting = watch(machine, *options, "--on", "device_free", "--count", 1, "--user", "nobody")
    lost = watch(machine, *options, "--on", "state").next()
    assert (lost["host"], lost["device"], "no route" in lost["text"]) == ("down", None, True)
    status, (free,), _ = finish(waiting)
    assert (status, free["host"], free["device"]) == (0, "up", uuid(1))


def test_a_job_outlives_a_lost_host_and_its_end_is_told_when_the_host_is_back(machine, driver):
    fake_ssh(machine)
    pid, down = machine.sleeper(), machine.directory / "down"
    driver.run(0, (pid, GIB, 50))
    events = watch(machine, "--host", "a", "--pid", pid, "--on", "job_ended", "--count", 1)
    down.touch()
    for each in descendants(events.process.pid):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    line_with("a gives no readings", events.process)
    assert not select.select([events.process.stdout], [], [], 0)[0]
    driver.run(0)
    down.unlink()
    status, (only,), _ = finish(events)
    assert (status, only["host"], only["pid"]) == (0, "a", pid)


def test_a_jobs_name_is_only_ever_data(machine, driver):
    name = "$(touch pwned) `touch pwned` '; touch pwned #\x1b[2J\n.py"
    script = machine.directory / name
    script.write_text(SLEEP)
    command = (
        'cat > event.json; printf %s "$ACCMON_JOB_NAME" > name; echo $ACCMON_KIND $ACCMON_TEXT'
    )
    options = "events", "--interval", "0.1", "--count", 1, "--exec", command
    process = machine.start(*options, cwd=machine.directory)
    line_with("watching", process)
    driver.run(0, (machine.spawn(sys.executable, script).pid, GIB, 5))
    out, err = (each.decode() for each in process.communicate(timeout=PATIENCE))
    assert process.returncode == 0
    assert not (machine.directory / "pwned").exists()
    assert json.loads((machine.directory / "event.json").read_text())["job_name"] == name
    spelt = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert (machine.directory / "name").read_text() == spelt
    assert (out.count("\n"), spelt in out, "\x1b" in out) == (1, True, False)
    assert err.startswith("job_started ")


def test_count_waits_for_the_last_actions_which_hold_up_no_event(machine, driver):
    server, gate = WebhookServer(machine, "hang"), machine.directory / "gate"
    command = f"until [ -e {gate} ]; do sleep 0.05; done; echo $ACCMON_KIND"
    events = watch(machine, "--count", 2, "--exec", command, "--notify", server.url)
    (collector,) = descendants(events.process.pid)
    driver.run(0, (machine.sleeper(), GIB, 5))
    assert events.next() == server.wait().json
    driver.run(0)
    assert events.next()["kind"] == "job_ended"
    wait_for(lambda: is_gone(collector.pid), "the collector to end")
    assert events.process.poll() is None
    server.release.set()
    gate.touch()
    status, rest, stderr = finish(events)
    assert (status, rest, sorted(stderr.split())) == (0, [], ["job_ended", "job_started"])
    assert len(server.posts) == 2


def test_a_failed_action_is_reported_and_shows_in_the_status(machine):
    url = f"{WebhookServer(machine, 404).url}/hunter2"
    done = machine.accmon(
        "events", "--demo", "--count", 1, "--exec", "exit 3", "--notify", url, status=1
    )
    assert "--exec: the command exited with 3" in done.stderr
    assert "--notify (the webhook): HTTP 404 Not Found; 1 event not sent" in done.stderr
    assert "hunter2" not in done.stderr + done.stdout
    assert "SIMULATED" in done.stdout


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_it_and_its_collector(machine, driver, number, status):
    events = watch(machine, "--count", 1)
    (collector,) = descendants(events.process.pid)
    events.process.send_signal(number)
    assert finish(events) == (status, [], "")
    wait_for(lambda: is_gone(collector.pid))


def test_a_signal_does_not_wait_long_for_a_hung_webhook_and_says_what_is_lost(machine):
    server = WebhookServer(machine, "hang")
    events = watch(machine, "--demo", "--count", 1, "--notify", server.url)
    server.wait()
    events.process.terminate()
    status, _, stderr = finish(events)
    assert (status, "not finished for 1 event" in stderr) == (143, True)


def test_it_ends_with_its_reader(machine, driver):
    events = watch(machine)
    events.process.stdout.close()
    assert events.process.wait(PATIENCE) == 0


def test_a_full_disk_stops_no_action(machine):
    server = WebhookServer(machine)
    with open("/dev/full", "w") as full:
        options = "events", "--demo", "--count", 2, "--notify", server.url
        done = machine.accmon(*options, stdout=full, stderr=subprocess.PIPE, status=1)
    assert ("No space left" in done.stderr, len(server.posts)) == (True, 2)


def test_the_actions_outlive_a_terminal_that_is_closed_after_disown(machine, driver):
    server, (master, slave) = WebhookServer(machine), os.openpty()
    events = watch(machine, "--notify", server.url, stdout=slave)
    os.close(slave)
    os.close(master)
    driver.run(0, (machine.sleeper(), GIB, 5))
    server.wait()
    driver.run(0)
    assert server.wait(2).json["kind"] == "job_ended"
    assert events.process.poll() is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--on", "job_end"), "did you mean job_ended?"),
        (("--exec", " "), "the command is empty"),
        (("--notify", "ntfy.sh/hunter2"), "starts with https://"),
    ],
)
def test_wrong_usage_is_named(machine, options, words):
    stderr = machine.accmon("events", *options, status=2).stderr
    assert (words in stderr, "hunter2" in stderr) == (True, False)
