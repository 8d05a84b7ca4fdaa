"""The tables of processes and jobs, their keys, and the pages that they open."""

import os
import re
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from accmon import system
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.sources.demo import DemoSource
from accmon.system.inspection import inspect
from tests.snapshots import GIB, START, gpu, process, snapshot
from tests.terminal import wait_for
from tests.tui.view import Scripted, view_of

ME = system.user_name(system.own_user_id())


def shared(second=0, without=None):
    """A job of mine on GPUs 0 and 2, under its launcher, and a neighbour on GPU 1."""
    mine = {"user": ME, "parents": ("10 torchrun", "5 bash", "1 init")}
    long_command = f"/opt/conda/envs/big/bin/python other.py {'--flag 1 ' * 12}--last"
    rows = [
        process("other", 50, 1, pid=20, command=long_command),
        process("train", 90, 2, pid=12, **mine),
        process("train", 90, 0, pid=11, **mine),
    ]
    rows = [each for each in rows if each.pid != without]
    places = tuple(each.device for each in rows if each.job == "train")
    job = Job("train", "process", "train", user=ME, pid=10, started=instant(START), devices=places)
    return snapshot(second, [gpu(n, 90) for n in range(3)], rows, [job])


def local(*snapshots):
    source = Scripted(*snapshots)
    source.is_local = True
    return source


def pids(view):
    rows = view.lines[view.lines.index(view.line_with("COMMAND")) + 1 : -1]
    return [int(found[1]) for row in rows if (found := re.match(r".{6} +(\d+) ", row))]


async def test_nothing_is_selected_at_first_nor_once_the_selected_process_has_ended():
    source = local(shared())
    async with view_of(source) as view:
        assert view.selection == ""
        await view.press("down", "down")
        assert " 12 " in view.selection
        source.give(shared(1, without=12))
        await view.until(lambda: pids(view) == [11, 20])
        await view.press("k")
        assert (view.selection, "Send" in view.text) == ("", False)
        assert "Nothing is selected" in view.lines[-1]


async def test_ranks_stay_together_also_under_their_parents_in_the_tree():
    async with view_of(Scripted(shared())) as view:
        assert pids(view) == [11, 12, 20]
        assert "python other.py --flag" in view.text
        await view.press("t")
        assert pids(view) == [5, 10, 11, 12, 20]
        assert [view.line_with(each).count(each) for each in ("└ torchrun", "  ├ python")] == [1, 1]
        await view.press("t")
        assert pids(view) == [11, 12, 20]


async def test_only_mine_hides_the_others_processes_until_it_is_pressed_again():
    async with view_of(Scripted(shared())) as view:
        await view.press("u")
        assert pids(view) == [11, 12]
        assert f"Hiding 1 of 3 processes: only {ME}'s" in view.text
        await view.press("u")
        assert pids(view) == [11, 12, 20]


async def test_the_commands_scroll_sideways_and_left_from_their_start_selects_the_device():
    async with view_of(Scripted(shared())) as view:
        await view.press("down", "right")
        assert ("other.py" in view.text, "--last" in view.text) == (False, False)
        await view.press("$")
        assert "--last" in view.text
        await view.press("^", "left")
        assert ("python other.py" in view.text, view.selection) == (True, "0 Test GPU")


@pytest.mark.parametrize("folder", ["data", "训练数据"])
async def test_each_command_scrolls_to_its_own_end_and_no_further(folder):
    commands = ["python short.py", *(f"python {f'{folder}/' * n}end{n}.py" for n in (20, 40))]
    rows = [process(f"job{n}", 50, pid=910 + n, command=each) for n, each in enumerate(commands)]
    async with view_of(Scripted(snapshot(0, [gpu(0, 90)], rows))) as view:
        assert "end20.py" not in view.text
        await view.press("$")
        endings = [view.line_with(f" {pid} ").rstrip()[-10:] for pid in (910, 911, 912)]
        assert endings == ["n short.py", f"{folder[-1]}/end20.py", f"{folder[-1]}/end40.py"]


async def test_a_parent_is_in_the_tree_once_however_deep_its_descendants_are():
    line = tuple(f"{pid} sh" for pid in range(113, 100, -1))
    rows = [
        process("a", 50, 0, pid=200, parents=line[:12]),
        process("b", 50, 0, pid=201, parents=line[5:]),
        process("loop", 50, 0, pid=300, parents=("301 sh", "300 sh")),
    ]
    async with view_of(Scripted(snapshot(0, [gpu(0, 90)], rows)), (120, 60)) as view:
        await view.press("t")
        assert pids(view) == [*range(101, 114), 200, 201, 301, 300]


async def test_a_process_names_its_jobs_kind_once():
    async with view_of(DemoSource("server", 1), (80, 50)) as view:
        await view.press("down", "enter")
        assert view.line_with("Job  ").split() == ["Job", "slurm", "4242"]


async def test_the_help_explains_the_words_for_availability():
    async with view_of(Scripted(shared()), (80, 50)) as view:
        await view.press("?")
        marks = view.text.partition("Marks")[2]
        assert all(each in marks for each in ("free", "busy", "held", "reserved", "unusable"))


async def test_a_key_that_can_go_no_further_says_so():
    async with view_of(Scripted(shared()), (80, 24)) as view:
        for page in ("1", "2", "?"):
            await view.press(page, "end")
            assert "This is the" not in view.text
            await view.press("down")
            assert "This is the end." in view.text
            await view.press("home", "home")
            assert "This is the top." in view.text


async def test_the_dialog_lists_tagged_rows_even_hidden_ones_and_a_whole_job():
    def listed():
        return re.findall(r"│ +(\d+) \S+ +(?:python|torchrun)", view.text)

    source = local(shared())
    async with view_of(source) as view:
        await view.press("down", "space", "down", "space", *"/train", "enter", "k")
        assert f"to 2 processes, of {ME} and other-user?" in view.text
        assert listed() == ["11", "20"]
        await view.press("q")
        source.give(shared(1, without=20))
        await view.shows("1 tagged")
        await view.press("U", "home", "K")
        assert listed() == ["10", "12", "11"]
        await view.press("escape", "2", *"/train", "enter", "down", "k")
        assert listed() == ["10", "12", "11"]


async def test_a_dialog_too_long_for_the_window_scrolls_to_its_last_process():
    ranks = [process("big", 1, pid=1000 + n) for n in range(40)]
    async with view_of(local(snapshot(0, [gpu()], ranks)), (80, 24)) as view:
        await view.press("down", "K")
        await view.shows("to 40 processes", "1-15 of 40", "KILL")
        await view.press("down", "down")
        await view.shows("26-40 of 40", "1039 big-user")


async def test_no_key_fails_silently_and_q_goes_back_from_a_page():
    async with view_of(Scripted(shared())) as view:
        for key, words in (
            ("x", "x does nothing here"),
            ("]", "only in a replay"),
            ("enter", "Nothing is selected"),
            ("space", "none is selected"),
            ("k", "No signals"),
            ("J", "Select a process"),
            ("U", "Nothing is tagged"),
            ("d", "no desktop programs"),
            ("escape", "first page"),
        ):
            await view.pilot.press(key)
            assert words in view.lines[-1]
        await view.press("down", "enter", "J")
        await view.shows("PEAK MEM", "q back")
        await view.press("q")
        await view.shows("PID 11", "Unknown: it is not running on this machine")
        await view.press("q", "4", "w")
        assert "there are none here" in view.lines[-1]


async def test_jobs_with_findings_come_first():
    async with view_of(DemoSource("server", 3600, lambda: START), (80, 30)) as view:
        await view.press("2")
        assert re.match(" JOB +USER .* PEAK MEM", view.lines[2])
        assert ["starved" in view.lines[3], "idle" in view.lines[4]] == [True, True]


async def test_a_jobs_page_has_its_command_and_a_line_for_each_device():
    async with view_of(DemoSource("server", 3600, lambda: START), (80, 30)) as view:
        await view.press("2", *"/13b.y", "enter", "down", "enter")
        assert "python train.py --config 13b.yaml" in view.line_with("Command")
        assert len(re.findall(r"GPU \d +8\d% +100% +7\d.\d/79.6 GiB +9\d%", view.text)) == 2
        assert re.search(r"Mean +utilisation 8\d%, compute 4\d%, bandwidth 3\d%", view.text)


async def test_a_devices_page_starts_with_what_is_free_and_who_is_on_it():
    async with view_of(DemoSource("server", 3600, lambda: START), (80, 30)) as view:
        await view.press("left", "enter")
        assert "compute 50%  bandwidth 34%" in view.lines[3] and "7.2 GiB free" in view.lines[3]
        assert "84210" in view.lines[6]


async def test_three_runs_of_a_sweep_differ_on_their_devices_and_in_the_table():
    rows = [
        process(f"run{n}", 90, n, user="ada", command=f"python train.py {'-v ' * 30}--lr 0.{n}")
        for n in (1, 2, 3)
    ]
    sweep = snapshot(0, [gpu(n, 90) for n in (1, 2, 3)], rows)
    sweep = replace(sweep, jobs=tuple(replace(job, name="train.py") for job in sweep.jobs))
    async with view_of(local(sweep), (120, 30)) as view:
        for n in (1, 2, 3):
            assert f"ada train.py --lr 0.{n}" in view.text
            assert re.search(rf"train.py --lr 0.{n} +python train.py", view.text)
        await view.press("down", "space", "space", "k")
        assert re.findall(r"ada +python train.py -v.*… --lr (0.\d)", view.text) == ["0.1", "0.2"]


def test_a_pid_that_has_been_reused_is_not_inspected():
    own = process("me", pid=os.getpid(), started=instant(psutil.Process().create_time()))
    assert inspect(own).folder == os.getcwd()
    assert "has ended" in inspect(replace(own, started=instant(START)))


PARENT = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'input()', *sys.argv[1:]])"


def test_a_process_page_has_its_folder_environment_and_children_and_no_secret(machine, driver):
    secrets = {"HF_TOKEN": "hush1", "NCCL_AUTH_KEY": "hush2", "MY_DB": "hush3"}
    secrets["JAX_COORDINATOR"] = "http://me:hush4@head/"
    environment = os.environ | secrets | {"CUDA_VISIBLE_DEVICES": "0,3"}
    command = sys.executable, "-c", PARENT, "--api-key", "hush5"
    with psutil.Popen(command, env=environment, cwd=machine.directory, stdin=-1) as parent:
        (child,) = wait_for(parent.children)
        driver.run(0, (parent.pid, GIB, 5))
        terminal = machine.terminal(size=(200, 60))
        terminal.wait_for(str(parent.pid))
        terminal.send("\x1b[B\r")
        terminal.wait_for(f"Folder   {machine.directory}", "CUDA_VISIBLE_DEVICES=0,3", "me:***@")
        terminal.wait_for(f"{child.pid} python -c input() --api-key ***")
        assert b"hush" not in terminal.received


def test_tagged_processes_get_the_signal_and_their_neighbour_does_not(machine, driver):
    first, spared, last = sorted(
        (machine.spawn("sleep", "600") for _ in "abc"), key=lambda p: p.pid
    )
    driver.run(0, *((each.pid, GIB, 5) for each in (first, spared, last)))
    terminal = machine.terminal()
    terminal.wait_for(str(last.pid))
    terminal.send("\x1b[B \x1b[B k")
    terminal.wait_for("Send SIGTERM to 2 processes")
    terminal.send("y")
    terminal.wait_for("Sent SIGTERM to 2 processes")
    assert (first.wait(), last.wait(), spared.poll()) == (-signal.SIGTERM, -signal.SIGTERM, None)


def test_a_column_that_the_config_misspells_is_refused_before_the_view_starts(machine, driver):
    path = machine.directory / ".config/accmon/config.toml"
    path.parent.mkdir(parents=True)
    path.write_text('[view]\nprocess_columns = ["pid", "comand"]\n')
    terminal = machine.terminal(size=(250, 20))
    assert terminal.exit_status() == 2
    assert "view.process_columns: no column 'comand'; did you mean command?" in terminal.text


@pytest.mark.parametrize(
    ("reason", "words"),
    [("power limit", "At the power limit for"), ("power brake", "Throttled for")],
)
async def test_a_jobs_page_tells_a_power_cap_from_throttling_and_names_its_arguments(reason, words):
    devices = [gpu(0, 90, throttle_reasons=(reason,))]
    rows = [process(id, 40, command=f"python a.py --lr {id}", user=ME) for id in "12"]
    jobs = [Job(id, "process", "a.py", user=ME, devices=("GPU-0",)) for id in "12"]
    source = Scripted(*(snapshot(second, devices, rows, jobs) for second in range(3)))
    async with view_of(source, (120, 50)) as view:
        await view.press("end", "enter", "J")
        await view.shows(words)
        assert view.lines[2].startswith(" a.py --lr 2")
