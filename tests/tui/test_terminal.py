"""The installed command in a real pty."""

import ctypes
import itertools
import os
import re
import signal
import sys
import termios

import psutil
import pytest

from accmon import system
from accmon.errors import Failure
from tests.machine import ACCMON, descendants, is_gone
from tests.snapshots import process
from tests.standins.nvml import GIB
from tests.terminal import Terminal, wait_for

ENTER_SCREEN, LEAVE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"


def live(machine, *options, **more):
    """Once Textual has taken over from the first frame, which has no footer."""
    terminal = machine.terminal("--interval", "0.1", *options, **more)
    terminal.wait_for("A100", "q quit")
    return terminal


def is_restored(terminal):
    switches = dict(re.findall(rb"\x1b\[\?(1049|25|1000|1006|2004)([hl])", terminal.received))
    expected = {b"1049": b"l", b"25": b"h", b"1000": b"l", b"1006": b"l", b"2004": b"l"}
    return switches == expected and termios.tcgetattr(terminal.slave) == terminal.modes_before


def all_end(processes):
    assert processes
    wait_for(lambda: all(is_gone(each.pid) for each in processes), "them to end")


@pytest.mark.parametrize("way", ["q", "\x03", signal.SIGTERM])
def test_quitting_with_a_hung_gpu_leaves_the_terminal_as_it_was_and_no_process(
    machine, driver, way
):
    terminal = live(machine)
    driver.fault(1, "*", "hang")
    terminal.wait_for("unresponsive", "1 problem")
    driver.set(0, temperature=66)
    terminal.wait_for("66°C")
    family = descendants(terminal.process.pid)
    terminal.send(way) if isinstance(way, str) else terminal.process.send_signal(way)
    assert terminal.exit_status() == 0
    assert is_restored(terminal)
    assert [is_gone(each.pid) for each in family] == [True]


def test_the_doctor_does_not_wait_for_a_second_snapshot(machine, driver):
    driver.fault(1, "*", 15)
    live(machine, "--interval", "3600").wait_for("1 problem")


def test_with_no_device_the_reason_is_on_the_screen_and_outlives_it(machine):
    terminal = machine.terminal()
    terminal.wait_for("driver is not loaded", "modprobe nvidia")
    terminal.send("q")
    assert terminal.exit_status() == 1
    assert b"modprobe nvidia" in terminal.received.rpartition(LEAVE_SCREEN)[2]


def test_a_slow_start_is_explained_meanwhile(machine, driver):
    driver.fault(None, "nvmlInitWithFlags", "hang")
    terminal = machine.terminal()
    terminal.wait_for("Waiting for the NVIDIA driver")
    driver.fault(None, "nvmlInitWithFlags", None)
    terminal.wait_for("A100")


def test_pause_lets_go_of_the_driver(machine, driver):
    driver.start_log()
    terminal = live(machine)
    temperatures = itertools.count(60)

    def last_call_before_a_pause():
        family = descendants(terminal.process.pid)
        terminal.send("p")
        terminal.wait_for("PAUSED")
        all_end(family)
        last_call = driver.calls()[-1][0]
        assert "libnvidia-ml" not in str(psutil.Process(terminal.process.pid).memory_maps())
        driver.set(0, temperature=(temperature := next(temperatures)))
        terminal.send("p")
        assert "PAUSED" not in terminal.wait_for(f"{temperature}°C")
        return last_call

    # A collector that is in the middle of a call, such as a PCIe sample, ends without this one.
    wait_for(lambda: last_call_before_a_pause() == "nvmlShutdown", "an orderly end")


def test_a_signal_is_sent_only_after_a_yes_to_a_question_that_names_the_process(machine, driver):
    victim = machine.spawn("sleep", "601")
    driver.run(0, (victim.pid, GIB, 5))
    # Behind a dialog each tick repaints the page, and pyte cannot follow ten of those a second.
    terminal = live(machine, "--interval", "2")
    terminal.send("\x1b[Bk")
    terminal.wait_for(f"Send SIGTERM to {victim.pid}", "sleep 601")
    terminal.send("\rn")
    terminal.wait_until(lambda text: "Send SIG" not in text)
    terminal.send("k\x1b[Cy")
    terminal.wait_for(f"Sent SIGINT to {victim.pid}")
    assert victim.wait() == -signal.SIGINT


@pytest.mark.parametrize(("readonly", "words"), [(True, "--readonly"), (False, "No signal for")])
def test_no_signal_when_read_only_or_for_a_pid_of_another_namespace(
    machine, driver, readonly, words
):
    pid = machine.sleeper()
    driver.run(0, (pid, GIB, 5))
    if not readonly:
        machine.enter_container()
    terminal = live(machine, *["--readonly"] * readonly)
    terminal.send("\x1b[Bk")
    terminal.wait_for(words)
    terminal.send("yQ")
    terminal.exit_status()
    assert not is_gone(pid)


def test_no_signal_for_a_pid_that_now_belongs_to_another_process(machine):
    pid = machine.sleeper()
    with pytest.raises(Failure, match="now a different process"):
        system.send_signal(process("earlier", pid=pid), "KILL")
    assert not is_gone(pid)


def test_outside_text_reaches_the_terminal_as_text(machine, driver):
    driver.run(0, (machine.sleeper("[/b]\x1b]0;owned\x07训练"), GIB, 5))
    terminal = live(machine, size=(200, 20))
    terminal.wait_for("[/b]\\x1b]0;owned\\x07训练")
    assert b"\x1b]0;owned" not in terminal.received


def test_the_mouse_and_the_help(machine, driver):
    terminal = live(machine)
    terminal.click("Jobs")
    terminal.wait_for("No job has been seen")
    terminal.click("? keys")
    terminal.wait_for("release the driver")
    terminal.click("q back")
    terminal.wait_for("No job has been seen", "s sort")
    terminal.click("q quit")
    assert terminal.exit_status() == 0


@pytest.mark.parametrize("no_color", [False, True])
def test_it_uses_the_terminals_own_16_colours_or_none(machine, driver, no_color):
    machine.env |= {"COLORTERM": "truecolor"} | ({"NO_COLOR": "1"} if no_color else {})
    driver.run(0, (machine.sleeper(), GIB, 50))
    terminal = live(machine, "--ascii")
    driver.set(0, temperature=99)
    terminal.wait_for("99'C")
    codes = re.findall(rb"\x1b\[([\d;]+)m", terminal.received)
    colours = {int(each) for code in codes for each in code.split(b";")} - {39, 49, *range(30)}
    assert colours <= set(range(31, 37))
    assert bool(colours) != no_color
    assert terminal.received.isascii()


def test_it_survives_any_size(machine, driver):
    terminal = live(machine)
    for size in ((1, 1), (10, 3), (300, 100), (2, 50)):
        seen = len(terminal.received)
        terminal.resize(*size)
        wait_for(lambda seen=seen: terminal.pump() or len(terminal.received) > seen)
    terminal.resize(80, 24)
    terminal.wait_until(lambda text: "A100" in text and text.endswith("q quit"))


def test_a_dropped_terminal_ends_everything(machine, driver):
    terminal = live(machine)
    everything = [psutil.Process(terminal.process.pid), *descendants(terminal.process.pid)]
    terminal.hang_up()
    all_end(everything)


def test_ctrl_z_gives_the_shell_its_terminal_and_fg_takes_it_back(machine, driver):
    terminal = Terminal(["bash", "--norc"], machine.env | {"PS1": "ready> "})
    machine.on_exit(terminal.close)
    terminal.send(f"({ACCMON} --interval 0.1; :)\r")
    terminal.wait_for("A100", "q quit")
    terminal.send("\x1a")
    terminal.wait_for("Stopped")
    assert terminal.received.rindex(LEAVE_SCREEN) > terminal.received.rindex(ENTER_SCREEN)
    driver.set(0, temperature=66)
    terminal.screen.reset()
    terminal.send("fg\r")
    terminal.wait_for("66°C", "1 A100", "q quit")
    terminal.send("q")
    wait_for(lambda: terminal.pump() or not descendants(terminal.process.pid))


@pytest.mark.parametrize("stall", ["output", "process"])
def test_it_carries_on_after_a_stall(machine, driver, stall):
    driver.run(0, (machine.sleeper(), GIB, 90))
    driver.set(vary=1)
    driver.start_log()
    terminal = live(machine)

    def ticks():
        return driver.calls().count(("nvmlDeviceGetUtilizationRates", "0"))

    if stall == "output":
        termios.tcflow(terminal.slave, termios.TCOOFF)
    else:
        os.kill(terminal.process.pid, signal.SIGSTOP)
    enough = ticks() + 45
    wait_for(lambda: ticks() > enough)
    if stall == "output":
        termios.tcflow(terminal.slave, termios.TCOON)
    else:
        os.kill(terminal.process.pid, signal.SIGCONT)
        wait_for(lambda: terminal.pump() or terminal.received.count(ENTER_SCREEN) == 2)
    driver.set(1, temperature=None)
    terminal.wait_for("─ –  ")
    terminal.send("q")
    assert terminal.exit_status() == 0
    assert is_restored(terminal)


def stall_until_blocked(terminal, driver):
    """Until Textual's output queue is full. Its main thread then waits without ever waking."""
    driver.set(vary=1)
    driver.start_log()
    termios.tcflow(terminal.slave, termios.TCOOFF)
    wait_for(lambda: driver.calls().count(("nvmlDeviceGetUtilizationRates", "0")) > 45)


SHORT_WAITS = """
from accmon.tui import terminal
terminal._SECONDS_TO_EXIT = terminal._CHECK_SECONDS = 0.2
"""


@pytest.mark.parametrize("thread", [0, 1])
def test_it_can_be_ended_while_its_terminal_is_stalled(machine, driver, thread):
    terminal = altered(machine, SHORT_WAITS)
    terminal.wait_for("A100", "q quit")
    view = psutil.Process(terminal.process.pid)
    everything = [view, *descendants(view.pid)]
    stall_until_blocked(terminal, driver)
    # The kernel chooses which thread gets a signal, and this stands in for its choice.
    assert ctypes.CDLL(None).tgkill(view.pid, view.threads()[thread].id, signal.SIGTERM) == 0
    all_end(everything)


def test_a_stalled_terminal_that_drops_ends_everything_with_no_signal(machine, driver):
    terminal = Terminal(["setsid", "--wait", ACCMON, "--interval", "0.1"], machine.env)
    machine.on_exit(terminal.close)
    terminal.wait_for("A100", "q quit")
    everything = descendants(terminal.process.pid)
    machine.on_exit(lambda: [each.kill() for each in everything if not is_gone(each.pid)])
    stall_until_blocked(terminal, driver)
    terminal.hang_up()
    all_end(everything)


def test_it_draws_on_stdout_and_carries_on_where_no_shell_could_resume_it(machine, driver):
    terminal = Terminal(["sh", "-c", f"exec {ACCMON} --interval 0.1 2>/dev/null"], machine.env)
    machine.on_exit(terminal.close)
    terminal.wait_for("A100")
    terminal.send("\x1a")
    driver.set(0, temperature=66)
    wait_for(lambda: terminal.pump() or terminal.received.count(ENTER_SCREEN) == 2)
    terminal.wait_for("66°C")


def test_a_tick_sends_only_what_changed(machine, driver):
    terminal = live(machine, "--interval", "1", size=(160, 50))
    terminal.wait_for("q quit")
    frame = len(terminal.received)
    driver.set(0, temperature=66)
    terminal.wait_for("66°C")
    assert len(terminal.received) - frame < frame / 4


def test_keys_typed_ahead_of_the_filter_opening_go_into_it(machine, driver):
    driver.run(0, (machine.sleeper("quick"), GIB, 5), (machine.sleeper("slow"), GIB, 5))
    terminal = live(machine, size=(200, 30))
    terminal.wait_for("quick", "slow")
    terminal.send("21/quick\r")
    terminal.wait_until(lambda text: "1 of 2 processes: /quick" in text)


def test_a_byte_that_is_not_utf_8_does_not_end_the_view(machine, driver):
    terminal = live(machine)
    os.write(terminal.master, b"\xff")
    wait_for(lambda: terminal.pump() or terminal.received.count(ENTER_SCREEN) == 2)
    terminal.send("2")
    terminal.wait_for("No job has been seen")


def altered(machine, change, *options):
    """The command, after `change` has run in its process."""
    code = f"{change}\nfrom accmon.cli.main import run\nrun()"
    terminal = Terminal([sys.executable, "-c", code, "--interval", "0.1", *options], machine.env)
    machine.on_exit(terminal.close)
    return terminal


# As if a later Textual had renamed the attributes that accmon reads.
WITHOUT_PRIVATE_ATTRIBUTES = """
from accmon.tui import app, line_view
def renamed(thing, name, default):
    return getattr(thing, name + "_renamed", default)
app.getattr = line_view.getattr = renamed
"""
CRASH_ON_JOBS = """
from accmon.tui.screens.jobs import JobsScreen
def load(self, width, height):
    command = "somebody's " + "secret"
    raise ValueError("a bug")
JobsScreen.load = load
"""


@pytest.mark.parametrize(
    ("change", "words"), [("", b"a bug"), (WITHOUT_PRIVATE_ATTRIBUTES, b"the live view crashed")]
)
def test_it_works_with_or_without_private_attributes_and_a_crash_prints_no_locals(
    machine, driver, change, words
):
    terminal = altered(machine, change + CRASH_ON_JOBS)
    terminal.wait_for("A100", "q quit")
    driver.set(0, temperature=66)
    terminal.wait_for("66°C")
    terminal.send("2")
    assert terminal.exit_status() == 1
    assert is_restored(terminal)
    # A tick may meet the bug before the key does, and then accmon has the exception itself.
    assert re.search(words + b"|a bug", terminal.received.rpartition(LEAVE_SCREEN)[2])
    assert b"secret" not in terminal.received
