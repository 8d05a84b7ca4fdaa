"""The programs that accmon starts end when it does, and no sooner."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.machine import is_gone
from tests.terminal import wait_for

START = """
import os, sys, threading, time
from accmon.system.programs import Program, run

def shell(script):
    program = Program(["sh", "-c", script], {})
    print(int(program.stdout.readline()), flush=True)
    return program

def sleeper():
    return shell("sleep 600 & echo $!; wait")
"""


def parent_of(machine, code):
    """A process that runs the code and waits, and a function that gives each number it prints."""
    source = f"{START}\n{code}\ntime.sleep(600)"
    parent = machine.spawn(sys.executable, "-c", source, stdout=subprocess.PIPE)
    return parent, lambda: int(parent.stdout.readline())


@pytest.mark.parametrize("system", ["Linux", "macOS"])
def test_all_that_they_started_ends_with_the_parent(machine, system):
    machine.env["ACCMON_TEST_SYSTEM"] = system
    deaf = """shell("trap '' TERM; sleep 600 & echo $!; wait")"""
    parent, said = parent_of(machine, f"kept = sleeper(), {deaf}; run(['true'], {{}}, 9)")
    pids = said(), said()
    assert not any(map(is_gone, pids))
    parent.kill()
    wait_for(lambda: all(map(is_gone, pids)))


def test_a_program_outlives_the_thread_that_started_it(machine):
    code = """
kept = []
thread = threading.Thread(target=lambda: kept.append(Program(["cat"], {}, stdin=-1)))
thread.start(), thread.join()
while len(os.listdir("/proc/self/task")) > 1: time.sleep(0.01)
print(kept[0].communicate(b"7")[0].decode() or 0, flush=True)
"""
    assert parent_of(machine, code)[1]() == 7


def test_no_python_runs_between_the_fork_and_the_exec(machine):
    """Another thread may hold a lock at the fork, on which that code would wait for ever."""
    code = "os.register_at_fork(after_in_child=lambda: os._exit(3))\n"
    assert parent_of(machine, f"{code}print(run(['true'], {{}}, 9).status, flush=True)")[1]() == 0


def test_a_fork_of_the_parent_keeps_no_program_alive(machine):
    parent, said = parent_of(machine, "kept = sleeper(); print(os.fork(), flush=True)")
    pid, fork = said(), max(said(), said())
    parent.kill()
    wait_for(lambda: is_gone(pid))
    assert not is_gone(fork)


def test_nothing_is_left_once_a_program_has_ended(machine):
    code = "print(run(['sh', '-c', 'sleep 600 & echo $!'], {}, 9).stdout, flush=True)"
    parent, said = parent_of(machine, code)
    pid = said()
    assert psutil.Process(parent.pid).children() == []
    wait_for(lambda: is_gone(pid))


def test_a_wrapper_may_pass_the_end_on(machine):
    """As `docker run` and `srun` do, whose program no signal of ours can reach."""
    far = machine.spawn("sleep", "600")
    script = f"(trap 'kill {far.pid}' TERM; sleep 600 & wait); :"
    parent_of(machine, f"run(['sh', '-c', {script!r}], {{}}, 1)")
    assert far.wait(30) == -signal.SIGTERM
