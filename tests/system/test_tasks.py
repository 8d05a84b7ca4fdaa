"""Tasks, where the system refuses them a thread."""

import threading

import pytest

from accmon.system import tasks
from accmon.system.tasks import Failed, Task


@pytest.fixture
def refusals(monkeypatch):
    """Each thread that is started takes an item, and a true one refuses it as a limit does."""
    planned, start = [], threading.Thread.start

    def start_or_refuse(thread):
        if planned and planned.pop(0):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    monkeypatch.setattr(tasks, "_idle_threads", [])
    return planned


def test_a_task_that_got_no_thread_says_so_and_can_be_started_again(refusals):
    task = Task("reading", lambda: 42)
    refusals.append(True)
    task.start()
    assert not task.in_flight and "ulimit -u" in task.outcome.what_happened
    task.start()
    assert task.wait(30) and task.outcome == 42


def test_one_refusal_costs_no_reading(refusals):
    refusals.append(True)
    assert tasks.run("reading", lambda: 42) == 42


def test_behind_a_hung_task_and_with_no_more_threads_the_others_fail_and_recover(refusals):
    release = threading.Event()
    hung, behind = Task("hung", release.wait), Task("behind", lambda: 42)
    refusals.extend([False, *[True] * 1000])
    tasks.run_all([hung, behind], patience=0.1)
    assert hung.outcome.reason == "timeout"
    assert isinstance(behind.outcome, Failed) and not behind.in_flight
    release.set()
    refusals.clear()
    tasks.run_all([behind])
    assert behind.outcome == 42
