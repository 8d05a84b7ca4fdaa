"""The Python API, from programs of its users."""

import json
import os
import re
import subprocess
import sys
import time

import psutil
import pytest

import accmon
from accmon import system
from tests.machine import REPOSITORY, descendants, is_gone
from tests.run.test_queue import line_of
from tests.run.test_run import wait_for_ticks
from tests.standins.nvml import GIB, PROMPT, uuid
from tests.terminal import PATIENCE, wait_for

# What the API must leave as it found it.
STATE = """
import gc, os, psutil, random, signal, sys, threading
def state():
    gc.collect()
    return (
        [signal.getsignal(each) for each in sorted(signal.valid_signals())],
        signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1),
        random.getstate(), gc.isenabled(), dict(os.environ), threading.active_count(),
        psutil.Process().children(), sorted(os.listdir("/proc/self/fd")),
        "libnvidia" in open("/proc/self/maps").read(), {"pynvml", "grpc"} & sys.modules.keys(),
    )
"""


def start(machine, script, before=()):
    """From a file with no `__main__` guard."""
    path = machine.write("/train.py", "import accmon, json, msgspec, os, sys\n" + script)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return machine.spawn(*before, sys.executable, "-u", path, bufsize=0, **pipes)


def output_of(program, given=b""):
    out, errors = program.communicate(given, PATIENCE)
    assert (program.returncode, errors.decode()) == (0, "")
    return out.decode()


def test_each_function_works_in_a_thread_and_leaves_nothing_behind(machine, driver):
    driver.run(0, (machine.sleeper(), 8 * GIB, 90))
    script = f"""{STATE}
before = state()
def work():
    for each in accmon.stream(interval=0.1):
        print(each.devices[0].availability)
        break
    print([each.id for each in accmon.free_devices(count=2, memory=30e9)])
    with accmon.track() as tracked:
        pass
    print(tracked.job.verdict, tracked.job.name)
    kept.append(tracked)
kept = []
thread = threading.Thread(target=work)
thread.start()
print(accmon.snapshot().devices[0].memory_used_bytes, file=open(os.devnull, "w"))
thread.join()
assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
"""
    lines = output_of(start(machine, script)).splitlines()
    assert lines == ["busy", str([uuid(1), uuid(0)]), "never_opened train.py"]


def test_importing_it_imports_nothing_else():
    script = "import sys; old = set(sys.modules); import accmon; print(*sys.modules.keys() - old)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"accmon\n"


def test_a_tracked_job_has_the_reports_keys_and_only_the_work_of_its_block(machine, driver):
    script = """
print(os.getpid()); input()
with accmon.track(interval=0.1) as before:
    pass
import subprocess, time
with accmon.track(interval=0.1) as tracked:
    worker = subprocess.Popen("exec sleep 600 >&- 2>&-", shell=True)
    print(worker.pid)
    while tracked.job.verdict != "used":
        time.sleep(0.02)
    print(tracked.job.state); input()
print(before.job.verdict, msgspec.json.encode(tracked.job).decode())
"""
    program = start(machine, script)
    pid = int(line_of(program.stdout))
    driver.run(0, (pid, GIB, 0))
    driver.burst(0, pid, 90, began_ago=3, ended_ago=0.5)
    program.stdin.write(b"\n")
    worker = int(line_of(program.stdout))
    driver.run(1, (worker, GIB, 80))
    assert line_of(program.stdout) == "running\n"
    driver.run(1, (worker, 5 * GIB, 80))
    earlier_verdict, text = output_of(program, b"\n").split(" ", 1)
    job = json.loads(text)
    assert earlier_verdict != "used"
    assert (job["state"], job["pid"], job["devices"]) == ("finished", pid, [uuid(0), uuid(1)])
    assert job["device_memory_peak_bytes"] == 6 * GIB
    machine.accmon("run", "--report", machine.directory / "report.json", "--", "true")
    assert job.keys() == json.loads((machine.directory / "report.json").read_text()).keys()


def test_too_few_devices_are_an_empty_list_or_an_error_or_are_waited_for(machine):
    driver = machine.gpus(1)
    driver.run(0, (machine.sleeper(), 39 * GIB, 0))
    script = """
print(accmon.free_devices())
try:
    accmon.free_devices(1, wait=True, timeout=0)
except accmon.AccmonError as error:
    print(error)
print(accmon.free_devices(1, wait=True)[0].index)
"""
    program = start(machine, script)
    assert line_of(program.stdout) == "[]\n"
    assert "GPU 0: held" in line_of(program.stdout)
    driver.run(0)
    assert output_of(program) == "0\n"


def test_a_broken_driver_is_no_answer_and_does_not_reach_the_block(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", 18)
    script = """
try:
    with accmon.track() as tracked:
        raise KeyError
except KeyError:
    print(tracked.job.verdict, tracked.job.detail)
try:
    accmon.free_devices()
except accmon.AccmonError as error:
    print(error)
"""
    tracked, refused, *_ = output_of(start(machine, script)).splitlines()
    assert tracked.startswith("unknown No accelerator can be read")
    assert refused == "No accelerator can be read."


def test_a_hung_driver_lets_the_block_run_and_leaves_no_zombie(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", "hang")
    script = """
with accmon.track() as tracked:
    pass
print(tracked.job.verdict, tracked.job.detail); input()
"""
    program = start(machine, script)
    assert line_of(program.stdout).startswith("unknown Waiting for the NVIDIA driver")
    wait_for(lambda: not collectors_of(machine), "the collector to end")
    assert not descendants(program.pid)


def collectors_of(machine):
    """They are no descendants of the program, but have its environment."""
    found = []
    for each in psutil.process_iter(["cmdline", "environ"]):
        is_ours = (each.info["environ"] or {}).get("HOME") == machine.env["HOME"]
        if is_ours and "run_as_child" in " ".join(each.info["cmdline"] or ()):
            found.append(each.pid)
    return found


def test_a_script_that_waits_for_all_of_its_children_does_not_meet_the_collector(machine, driver):
    script = """
snapshots = accmon.stream(0.1)
next(snapshots)
with accmon.track() as tracked:
    workers = [os.fork() or os._exit(0) for _ in range(2)]
    try:
        while True:
            workers.remove(os.wait()[0])
    except ChildProcessError:
        print(workers, len(next(snapshots).devices))
print(tracked.job.verdict)
"""
    assert output_of(start(machine, script)) == "[] 2\nnever_opened\n"
    wait_for(lambda: not collectors_of(machine), "the collectors to end")


def test_after_a_pause_a_stream_gives_the_present_and_takes_no_pipe(machine):
    driver = machine.gpus(32)
    driver.set(**PROMPT)
    driver.start_log()
    script = """
snapshots = accmon.stream(0.1)
next(snapshots)
print("pausing"); input()
print(next(snapshots).devices[0].memory_used_bytes); input()
"""
    program = start(machine, script)
    line_of(program.stdout)
    # Linux shrinks all of a user's new pipes once they have 64 MiB of them together.
    (collector,) = collectors_of(machine)
    assert not [each for each in system.open_files(collector).values() if "pipe:" in each][2:]
    wait_for_ticks(driver, 3)
    driver.run(0, (machine.sleeper(), 8 * GIB, 90))
    changed_at = time.time()
    wait_for(lambda: time.time() > changed_at + 1, "a pause of ten intervals")
    program.stdin.write(b"\n")
    assert int(line_of(program.stdout)) == 8 * GIB


def test_the_callers_forks_neither_stop_the_collector_nor_keep_it(machine, driver):
    script = """
snapshots = accmon.stream(0.1)
first = next(snapshots)
if os.fork() == 0:
    sys.exit()
os.wait()
if os.fork() == 0:
    sys.exit(next(snapshots).stream == first.stream)
assert os.wait()[1] == 0
assert all(next(snapshots).stream == first.stream for _ in range(3))
if (worker := os.fork()) == 0:
    input()
print(worker); input()
"""
    program = start(machine, script)
    worker = int(line_of(program.stdout))
    (collector,) = collectors_of(machine)
    program.kill()
    wait_for(lambda: is_gone(collector), "the collector to end")
    assert not is_gone(worker)


def test_it_works_in_a_daemon_with_no_standard_streams(machine, driver):
    script = """
import signal
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
out = os.dup(1)
os.closerange(0, 3)
os.write(out, b"%d" % len(accmon.snapshot().devices))
"""
    assert output_of(start(machine, script)) == "2"


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("stream", {"interval": 0}),
        ("stream", {"interval": float("nan")}),
        ("stream", {"interval": "5"}),
        ("free_devices", {"count": 0}),
        ("free_devices", {"count": 1.5}),
        ("free_devices", {"memory": "lots"}),
        ("free_devices", {"memory": -1}),
        ("free_devices", {"memory": float("inf")}),
        ("free_devices", {"timeout": 5}),
        ("free_devices", {"timeout": "5m", "wait": True}),
    ],
)
def test_a_bad_argument_is_named(function, arguments):
    with pytest.raises(accmon.AccmonError, match=f"^{next(iter(arguments))}") as raised:
        getattr(accmon, function)(**arguments)
    assert isinstance(raised.value, ValueError)


def test_every_public_name_exists_and_is_documented():
    page = (REPOSITORY / "docs" / "scripting.md").read_text()
    assert all(getattr(accmon, name) and name in page for name in accmon.__all__)
    assert os.path.exists(os.path.join(accmon.__path__[0], "py.typed"))


def test_the_examples_run(machine, driver):
    """With stand-ins for the user's own code, and for MLflow."""
    stubs = """
from unittest.mock import MagicMock
sys.modules["mlflow"] = MagicMock()
train_one_epoch = MagicMock()
"""
    examples = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/scripting.md").read_text(), re.S
    )
    assert examples and "A100" in output_of(start(machine, stubs + "\n".join(examples)))
