"""What can be seen of the queue: `accmon queue`, and waiters as jobs."""

import csv
import json
import signal
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon import system
from accmon.run import queue
from accmon.run.plan import DeviceRequest
from accmon.system import claims, notices
from accmon.system.claims import Claims, KnownDevice
from accmon.system.waiters import place_in_words, read_waiters
from tests import releases
from tests.machine import ACCMON, can_unshare, line_with
from tests.run.test_queue import Run, availabilities, needs_root
from tests.standins.nvml import uuid
from tests.terminal import PATIENCE, wait_for

# The capability only lets it read this checkout, wherever that is.
_CAPS = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
STRANGER = "setpriv", "--reuid=4242", "--regid=4242", "--clear-groups", *_CAPS


@pytest.fixture
def own_queues(monkeypatch, tmp_path):
    """In this process, and of a machine that no other test has. Gives a way to add a waiter."""
    monkeypatch.setattr(claims, "ROOT", str(tmp_path))
    opened = []

    def wait(ticket, ids, request=None):
        opened.append(queues := queue.DeviceQueues(ticket))
        queues.stand_in_line(ids, 0)
        if request:
            queues.announce(request, 0, ())

    yield wait
    for each in opened:
        each.close()


def test_a_waiter_is_listed_keeps_a_gpu_and_is_cancelled_by_its_pid(machine, driver):
    running = Run(machine, 1, "--name", "base").starts()
    large = Run(machine, 2, "--wait", "--name", "big\x1b[2J", script=": --token hunter2").waits()
    small = Run(machine, 1, "--wait", "--memory", "9G", "--share", script=": --lr 3").waits()
    user = system.user_name(system.own_user_id())
    assert large.reason.startswith("accmon: 1st in line; ")
    assert small.reason.startswith(f"accmon: 2nd in line, after {user}; ")

    snapshot, listed = machine.snapshot(), machine.json("queue")["jobs"]
    assert availabilities(snapshot) == ["allocated", "allocated"]
    keys = "id", "state", "queue_position", "pid", "user", "name", "started", "command"
    seen = [[job[key] for key in keys] for job in snapshot["jobs"]]
    assert seen == [[job[key] for key in keys] for job in listed]
    assert [each[1:5] for each in seen] == [
        ["running", None, running.pid, user],
        ["waiting", 1, large.process.pid, user],
        ["waiting", 2, small.process.pid, user],
    ]
    assert [job["assigned_devices"] for job in snapshot["jobs"]] == [[uuid(0)], [uuid(1)], None]
    assert "--lr 3" in listed[2]["command"]
    text = machine.accmon("queue").stdout
    assert "hunter2" not in text + json.dumps(listed) and "\x1b" not in text
    title, _, first, second, third = text.splitlines()
    assert title == "1 running, 2 waiting" and "GPU 0" in first and "base" in first
    assert "2 GPUs" in second and "9.0 GiB of 1 GPU" in third
    rows = machine.accmon("--once", "--csv", "--table", "jobs").stdout.splitlines()
    assert [row["state"] for row in csv.DictReader(rows)] == ["running", "waiting", "waiting"]

    large.process.terminate()
    assert large.process.wait(PATIENCE) == 128 + signal.SIGTERM
    line_with("cancelled (SIGTERM) after waiting", large.process)
    assert small.process.wait(PATIENCE) == 0


@pytest.mark.skipif(not can_unshare("-Urm"), reason="no user namespaces here")
def test_the_queue_is_listed_without_a_driver(machine, driver):
    # With locks of its own, since another test's would be those of a GPU that nobody has named.
    zero, out = machine.write("/zero"), machine.directory / "out"
    script = f"""
        mount --bind {zero} /dev/zero
        {ACCMON} run --gpus 1 -- sh -c 'echo; exec sleep 600' | (read line
            {ACCMON} run --gpus 2 --wait -- true 2>&1 | (read line
                FAKE_NVML=/none LD_LIBRARY_PATH= {ACCMON} queue > {out}.new 2>&1; mv {out}.new {out}
            )
        )
    """
    machine.spawn("unshare", "-Urm", "sh", "-c", script)
    wait_for(out.exists, "the listing")
    title, _, running, waiting = out.read_text().splitlines()
    assert title == "1 running, 1 waiting" and "GPU 0" in running and waiting.startswith("1st")


@needs_root
def test_another_users_arguments_are_not_listed_and_hidepid_hides_the_rest(machine):
    machine.gpus(1)
    Run(machine, 1, "--name", "first").starts()
    Run(machine, 1, "--wait", "--name", "second").waits()
    machine.env["HOME"] = str(machine.directory / "stranger")
    for words in ("queue", "--once"):
        jobs = machine.json(words, before=STRANGER)["jobs"]
        assert [job["name"] for job in jobs] == ["first", "second"]
        assert [job["command"] for job in jobs] == [None, None]
    mount = 'mount -t proc -o hidepid=2 proc /proc; exec "$@"'
    hidden = "unshare", "-m", "sh", "-ec", mount, "sh", *STRANGER
    for words in ("queue", "--once"):
        jobs = machine.json(words, before=hidden)["jobs"]
        assert [(job["state"], job["queue_position"]) for job in jobs] == [
            ("running", None),
            ("waiting", 1),
        ]
        assert {(job["name"], job["user"], job["pid"]) for job in jobs} == {
            ("accmon run", None, None)
        }


def test_a_shell_loops_runs_start_in_its_order_though_the_first_is_slow_to_start(machine, driver):
    # The first spins before it gets to the queue, as it would on a busier core.
    spin = "import os, time\nwhile os.getenv('RUN') == '1' and time.process_time() < 0.6: pass"
    folder, out = machine.write("/slow/sitecustomize.py", spin).parent, machine.directory / "out"
    run = f"RUN=$i {ACCMON} run --gpus 1 --wait -- sh -c 'echo $RUN >> {out}'"
    loop = f"for i in 1 2 3; do {run} & done; wait"
    assert machine.spawn("bash", "-c", loop, env={"PYTHONPATH": str(folder)}).wait(60) == 0
    assert out.read_text().split() == ["1", "2", "3"]


def test_tickets_keep_the_order_of_pids_within_one_tick_of_the_clock(monkeypatch):
    ticks = {126: 500, 127: 500, 128: 500, 129: 500, 130: 501, 131: 502}
    stats = {pid: system.Stat(pid, "", 9, 0, tick, tick / 100, 0) for pid, tick in ticks.items()}
    monkeypatch.setattr(system, "stat", stats.get)
    monkeypatch.setattr(system, "all_pids", lambda: list(stats))
    monkeypatch.setattr(system, "uptime", lambda: 6.0)
    tickets = []
    for pid in stats:
        with monkeypatch.context() as patch:
            patch.setattr(queue.os, "getpid", lambda pid=pid: pid)
            tickets.append(queue.new_ticket()[0])
    assert tickets == sorted(set(tickets))


def test_a_place_counts_only_those_who_want_the_same_gpus(own_queues):
    one = DeviceRequest(count=1)
    own_queues(10, ["a"], one)
    own_queues(20, [], one)
    own_queues(30, ["b"], one)
    # As accmon 0.2 does, with no notice.
    own_queues(40, ["a", "b"])
    own_queues(50, [claims.ARRIVING], one)
    with closing(Claims()) as seen:
        waiters = read_waiters(seen, ["a", "b"])
    assert [each.position for each in waiters] == [1, None, 1, 3, 4]
    user = system.user_name(system.own_user_id())
    assert [place_in_words(ticket, waiters) for ticket in (20, 30, 40, 50)] == [
        None,
        "1st in line",
        f"3rd in line, after 2 runs of {user}",
        f"4th in line, after 3 runs of {user} and others",
    ]


@given(st.lists(st.tuples(st.text(max_size=25), st.integers(0, 1 << 60)), max_size=5, unique=True))
def test_notices_are_read_as_they_were_posted(facts):
    area = claims._area(0, "a test of", id(facts), system.uptime())
    posted = {KnownDevice(text, "gpu", number, None) for text, number in facts}
    with closing(claims.open_locks()) as ours, closing(claims.open_locks()) as theirs:
        for each in posted:
            notices.post(theirs, area, each)
        assert set(notices.read(ours, area, KnownDevice)) == posted
        assert notices.read(ours, area, claims.WaitingRun) == []


@given(st.lists(st.tuples(st.integers(0, 31), st.integers(0, 1 << 19), st.integers(1, 1 << 19))))
def test_stray_locks_are_no_notice(strays):
    area = claims._area(0, "a test of", id(strays), system.uptime())
    with closing(claims.open_locks()) as ours, closing(claims.open_locks()) as theirs:
        for row, start, length in strays:
            theirs.add(area[row << 35 :][start : start + length])
        assert notices.read(ours, area, claims.WaitingRun) == []


def test_accmon_0_2_shares_the_queue_and_sees_a_shared_gpu_as_taken(machine):
    machine.gpus(1)
    old = releases.command_of(machine, releases.source_of(releases.VERSION_0_2))
    # `Run` names today's command, which this drops.
    as_old = "sh", "-c", f'shift; exec {old} "$@"', "sh"
    share = 1, "--memory", "1G", "--share", "--wait"
    first = Run(machine, *share).starts()
    second = Run(machine, 1, "--wait", "--memory", "1G", before=as_old).waits()
    assert "allocated" in second.reason
    third = Run(machine, *share).waits()
    assert "2nd in line" in third.reason
    jobs = machine.json("queue")["jobs"]
    assert [job["queue_position"] for job in jobs] == [None, 1, 2]
    first.finish()
    second.starts()
    assert machine.json("queue")["jobs"][0]["pid"] == second.pid and not third.has_output
    second.finish()
    assert third.starts().gpus == "0"
