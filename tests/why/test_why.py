"""The installed `accmon why`, with the real py-spy, on real processes and the stand-in driver."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from accmon import system
from accmon.why import sampler
from tests.machine import ACCMON, descendants, is_gone, line_with
from tests.run import test_run_invisible as invisible
from tests.run.test_run import after
from tests.standins.nvml import GIB
from tests.terminal import PATIENCE, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Only the names of PyTorch's files and functions, for its waits. test_pytorch.py has the real one.
TORCH = {
    "utils/data/dataloader.py": """
import ctypes, multiprocessing, time
def _worker_loop(load):
    ctypes.CDLL(None).prctl(15, b"pt_data_worker", 0, 0, 0)
    load()
def batches(load):
    multiprocessing.get_context("fork").Process(target=_worker_loop, args=[load]).start()
    yield time.sleep(600)
""",
    "distributed/distributed_c10d.py": "import time\ndef all_reduce(): time.sleep(600)",
}
TRAIN = """import os, time
from torch.utils.data.dataloader import batches
def load():
    password = "a local variable"
    print(os.getppid(), flush=True)
    time.sleep(600)
for batch in batches(load):
    pass
"""
RANK = """import os, time
from torch.distributed.distributed_c10d import all_reduce
os.write(1, f"{os.environ['RANK']} {os.getpid()}\\n".encode())
if os.environ["RANK"] == "1":
    time.sleep(600)
all_reduce()
"""
LAUNCH = """import os, subprocess, sys
for rank in "012":
    subprocess.Popen([sys.executable, "-S", "rank.py"], env=os.environ | {"RANK": rank})
sys.exit(int(input()))
"""
BRIEFLY = "--for", "2s"
ODD_RANK = "2 ranks wait in all_reduce at rank.py:6; rank 1 is at rank.py:5"


@pytest.fixture
def project(machine):
    """The folder of the programs above."""
    folder, packages = machine.directory / "project", machine.directory / "site-packages"
    files = {packages / "torch" / name: text for name, text in TORCH.items()}
    files |= {folder / "train.py": TRAIN, folder / "rank.py": RANK, folder / "launch.py": LAUNCH}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (temporary := machine.directory / "tmp").mkdir()
    machine.env |= {"PYTHONPATH": str(packages), "TMPDIR": str(temporary)}
    yield folder
    assert os.listdir(temporary) == []


@pytest.fixture
def yama(machine):
    """accmon acts as under ptrace_scope=1, whatever this kernel does."""
    machine.write("/proc/sys/kernel/yama/ptrace_scope", "1\n")


def start(machine, project, script):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return machine.spawn(sys.executable, "-S", script, cwd=project, **pipes)


def training(machine, driver, project):
    pid = int(start(machine, project, "train.py").stdout.readline())
    driver.run(0, (pid, GIB, 22))
    return pid


def ranks_of(process):
    return dict(tuple(map(int, process.stdout.readline().split())) for _ in range(3))


def samplers(process):
    return descendants(process.pid, lambda each: each.name() == "py-spy")


def test_each_of_the_callers_jobs_is_explained(machine, driver, project):
    pid, native, desktop = training(machine, driver, project), machine.sleeper(), machine.sleeper()
    driver.run(1, (native, GIB, 0), graphics=[f"{desktop}:{GIB}"])
    process = machine.start("why", *BRIEFLY)
    words = wait_for(lambda: samplers(process))[0].cmdline()
    assert "--nonblocking" in words and not {"dump", "--locals", "-l"} & set(words)
    text, errors = (each.decode() for each in process.communicate(timeout=PATIENCE))
    trainer, sleeper = sorted(text.split("\n\n"), reverse=True)
    assert trainer.startswith(f"train.py (pid {pid}, GPU 0): waiting for its data.\n  GPU  ")
    assert "its loader worker is at 0% of a core" in trainer
    assert "  Where  100%  train.py:7  for batch in batches(load)\n" in trainer
    assert "         in the workers, 100%  train.py:6  load\n  Try  " in trainer
    assert sleeper.startswith(f"sleep (pid {native}, GPU 1): doing nothing")
    assert "no stacks: it is not a Python program" in sleeper
    assert (process.returncode, errors) == (0, "")
    assert "a local variable" not in text


def test_a_rank_that_has_opened_no_device_is_found_beside_the_others(machine, driver, project):
    ranks = ranks_of(start(machine, project, "launch.py"))
    for device, rank in enumerate((0, 2)):
        driver.run(device, (ranks[rank], GIB, 100))
    answer = machine.json("why", ranks[0], *BRIEFLY)
    (job,) = answer["jobs"]
    assert (answer["schema"], job["limit"], job["verdict"]) == (1, "waiting", "used")
    assert job["summary"] == f"waiting for rank 1; {ODD_RANK}"
    assert job["evidence"]["utilization_percent"] == 100
    assert [(each["line"], each["percent"], each["pids"]) for each in job["places"]] == [
        (6, 100, sorted((ranks[0], ranks[2]))),
        (5, 100, [ranks[1]]),
    ]


def test_without_stacks_it_answers_from_the_rest(machine, driver, project):
    pid = training(machine, driver, project)
    (worker,) = psutil.Process(pid).children()
    refused = "from accmon.system.linux import scheduling as s; s.may_read_memory = lambda _: 0"
    (job,) = machine.json("why", worker.pid, *BRIEFLY, before=after(refused))["jobs"]
    assert (job["pid"], job["places"], job["missing"]["places"]) == (pid, [], "denied")
    assert job["evidence"]["loader_workers"] == 1


def test_a_process_on_no_device_has_its_lines_shown(machine, driver, project):
    """As for ranks that hang before they open one."""
    ranks_of(launcher := start(machine, project, "launch.py"))
    text = machine.accmon("why", launcher.pid, *BRIEFLY).stdout
    assert f"(pid {launcher.pid}): not seen on any device.\n  Where  {ODD_RANK}\n" in text


@pytest.mark.parametrize(
    ("scope", "ours", "its", "words"),
    [
        (1, 1000, 1000, "`accmon why -- COMMAND`, or run sudo"),
        (1, 0, 0, "`accmon why -- COMMAND`, or give the container --cap-add SYS_PTRACE"),
        (1, 1000, 1001, "another user's"),
        (2, 1000, 1000, "To get them, run sudo"),
        (3, 0, 0, "lets nobody"),
    ],
)
def test_a_refusal_says_what_would_work(monkeypatch, scope, ours, its, words):
    from accmon.system.linux import scheduling

    assert sampler.refusal(os.getpid()) is None
    monkeypatch.setattr(scheduling, "may_read_memory", lambda _: False)
    monkeypatch.setattr(scheduling, "ptrace_scope", lambda: scope)
    monkeypatch.setattr(system, "own_user_id", lambda: ours)
    monkeypatch.setattr(system, "user_id", lambda _: its)
    assert words in sampler.refusal(42).text


@pytest.mark.parametrize("ended", ["job", "accmon"])
def test_a_window_that_is_cut_short_says_so_and_leaves_nothing(machine, driver, project, ended):
    pid = training(machine, driver, project)
    process = machine.start("why", "--for", "10m")
    running = wait_for(lambda: samplers(process))
    if ended == "job":
        driver.run(0)
    else:
        process.send_signal(signal.SIGINT)
    text = process.communicate(timeout=PATIENCE)[0].decode()
    note, status = (
        ("it ended, or let go", 0) if ended == "job" else ("it was watched for only", 130)
    )
    assert f"  Note   {note}" in text and process.returncode == status
    assert all(is_gone(each.pid) for each in running) and not is_gone(pid)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ((), 1, "no job of yours is seen on a GPU"),
        (("4194305",), 1, "there is no process 4194305"),
        (("0",), 2, "0 is not a pid"),
        (("1", "2"), 2, "name one pid"),
        (("python", "a b.py"), 2, "accmon why -- python 'a b.py'"),
        (("--",), 2, "name a command"),
        (("--for", "1h"), 2, "--for takes 2s to 10m"),
        (("--", "no-such-program"), 127, "cannot run no-such-program"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_its_cause(machine, driver, words, status, message):
    done = machine.accmon("why", *words, status=status)
    assert message in done.stderr and done.stdout == ""


def test_the_demo_has_a_healthy_job_and_a_starved_one(machine):
    jobs = {job["application"]: job for job in machine.json("why", "--demo")["jobs"]}
    assert (jobs["llm-13b"]["limit"], jobs["llm-13b"]["advice"]) == ("compute", None)
    assert (jobs["finetune"]["limit"], jobs["finetune"]["places"][0]["line"]) == ("input", 17)


# A command


def test_py_spy_is_every_ranks_ancestor_and_the_command_runs_on(machine, driver, project, yama):
    """That is what ptrace_scope=1 asks for, and it can be seen on a kernel without Yama too."""
    words = "why", *BRIEFLY, "--json", "--", sys.executable, "-S", "launch.py"
    process = machine.start(*words, cwd=project, stdin=subprocess.PIPE)
    ranks = ranks_of(process)
    launcher = psutil.Process(ranks[0]).parent()
    parent = launcher.ppid()
    for device, rank in enumerate((0, 2)):
        driver.run(device, (ranks[rank], GIB, 100))
    (reader,) = wait_for(lambda: samplers(process))
    assert all(reader in psutil.Process(pid).parents() for pid in ranks.values())
    assert ODD_RANK in line_with("Where", process)
    # A command may have asked to be killed when its parent ends.
    assert is_gone(reader.pid) and launcher.ppid() == parent
    process.stdin.write(b"7\n")
    process.stdin.flush()
    assert process.wait(PATIENCE) == 7
    assert json.loads(process.stdout.readline())["jobs"][0]["limit"] == "waiting"


def test_a_command_has_its_stacks_read_without_yama(machine, driver, project):
    process = machine.start("why", *BRIEFLY, "--", sys.executable, "-S", "train.py", cwd=project)
    driver.run(0, (int(process.stdout.readline()), GIB, 22))
    assert "train.py:7" in line_with("Where", process)


def test_a_command_that_hangs_before_it_opens_a_device_is_explained(machine, driver, project, yama):
    words = "why", *BRIEFLY, "--", sys.executable, "-S", "launch.py"
    hasty = after("import accmon.why.command as c; c._PATIENCE_SECONDS = 1")
    process = machine.start(*words, cwd=project, stdin=subprocess.PIPE, before=hasty)
    assert "not seen on any device" in line_with("launch.py (pid", process)
    assert ODD_RANK in line_with("Where", process)
    # It may only have been waiting for the ranks of another host.
    driver.run(0, (ranks_of(process)[0], GIB, 100))
    assert "GPU 0" in line_with("launch.py (pid", process)


def test_a_py_spy_that_was_still_starting_is_not_blamed_on_the_python(machine, monkeypatch):
    slow = machine.write("/bin/py-spy", "#!/bin/sh\nexec sleep 600\n")
    slow.chmod(0o755)
    monkeypatch.setattr(sampler, "_py_spy", lambda: str(slow))
    with closing(sampler.Sampler(2)) as stacks:
        stacks.add(os.getpid())
        stacks.stop()
        assert (stacks.threads(), stacks.problem.reason) == ({}, "pending")


def test_a_command_that_ends_while_it_is_watched_gives_its_status(machine, driver, project):
    script = "echo $$; read line; kill -KILL $$"
    process = machine.start(
        "why",
        "--for",
        "10m",
        "--",
        "sh",
        "-c",
        script,
        stdin=subprocess.PIPE,
        before=after("import accmon.why.command as c; c._WARM_UP_SECONDS = 0"),
    )
    driver.run(0, (int(process.stdout.readline()), GIB, 50))
    wait_for(lambda: samplers(process))
    output, errors = process.communicate(b"\n", PATIENCE)
    assert (process.returncode, output) == (137, b"")
    assert b"accmon: sh -c" in errors and b"  Note   it " in errors


@pytest.mark.parametrize(
    "test",
    [
        invisible.test_every_signal_reaches_the_command,
        invisible.test_what_the_command_closes_is_closed,
        invisible.test_the_caller_sees_a_stop_and_either_process_can_be_continued,
        invisible.test_a_command_with_a_group_of_its_own_has_the_terminal,
        invisible.test_a_shells_job_control_and_ctrl_c,
        lambda *given: invisible.test_a_signal_for_many_processes_arrives_once(*given, "own-group"),
    ],
    ids=["signals", "descriptors", "stops", "terminal", "job-control", "signals-once"],
)
def test_the_command_is_harmed_no_more_than_by_run(machine, driver, yama, test):
    test(machine, (ACCMON, "why", "--"))


def test_the_command_outlives_our_helpers(machine, yama):
    listener = invisible.Listener(machine, (ACCMON, "why", "--"))
    for each in descendants(listener.process.pid, lambda each: each.pid != listener.pid):
        each.kill()
    listener.process.terminate()
    listener.expect_once(signal.SIGTERM)
    os.kill(listener.pid, signal.SIGKILL)
    assert listener.process.wait(PATIENCE) == 137


@pytest.mark.parametrize("hardship", ["ulimit -n 9", "ulimit -n 15", "exec 2>/dev/full"])
def test_no_hardship_of_accmons_changes_the_status(machine, driver, yama, hardship):
    before = ["bash", "-c", f'{hardship}; exec "$@"', "bash"]
    words = "why", "--", "sh", "-c", "echo ran; exit 7"
    assert machine.accmon(*words, before=before, status=7).stdout == "ran\n"
