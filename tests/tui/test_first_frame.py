"""The screen that is shown before Textual is imported, and the handover, in a real pty."""

import re
import select
import signal
import termios

import pyte
import pytest

from tests.machine import ACCMON, descendants
from tests.standins.nvml import GIB
from tests.terminal import Terminal, wait_for
from tests.tui.test_terminal import ENTER_SCREEN, LEAVE_SCREEN, all_end, altered, is_restored

# Textual's import waits for a file, as for a slow disk, and fails if that holds any text.
SLOW_IMPORT = """
import os, sys, time
class Gate:
    def find_spec(self, name, path, target=None):
        while name == "textual" and not os.path.exists({path!r}):
            time.sleep(0.01)
        if name == "textual" and (error := open({path!r}).read()):
            raise ImportError(error)
sys.meta_path.insert(0, Gate())
"""


@pytest.fixture
def gate(machine):
    return machine.directory / "gate"


def before_textual(machine, gate, *options, words="A100"):
    terminal = altered(machine, SLOW_IMPORT.format(path=str(gate)), *options)
    assert "q quit" not in terminal.wait_for(words)
    return terminal


def is_back_as_it_was(terminal):
    switches = dict(re.findall(rb"\x1b\[\?(\d+)([hl])", terminal.received))
    has_its_modes = termios.tcgetattr(terminal.slave) == terminal.modes_before
    return switches == {b"1049": b"l", b"25": b"h"} and has_its_modes


@pytest.mark.parametrize("options", [(), ("--ascii",)])
def test_no_cell_changes_at_any_moment_of_the_handover_but_for_the_footer(machine, gate, options):
    steady = "--demo", "--interval", "3600"
    terminal = before_textual(machine, gate, *steady, *options, words="H100")
    gate.touch()
    terminal.wait_for("q quit")
    # Textual begins by asking for the mouse.
    seen = terminal.received.index(b"\x1b[?1000h")
    screen = pyte.Screen(terminal.screen.columns, terminal.screen.lines)
    # pyte knows neither the kitty keyboard protocol, nor that the alternate screen starts blank.
    stream, handover = pyte.ByteStream(screen), terminal.received[seen:].replace(b"\x1b[>25u", b"")
    assert ENTER_SCREEN not in handover and b"H100" in handover

    def cells():
        rows = (screen.buffer[y] for y in range(screen.lines - 1))
        return [[row[x] for x in range(screen.columns)] for row in rows]

    stream.feed(bytes(terminal.received[:seen]))
    first = cells()
    assert "H100" in "".join(screen.display)
    for piece in re.split(rb"(?=\x1b\[\d+;\d+H)|(?<=\n)", bytes(handover)):
        stream.feed(piece)
        assert cells() == first


def test_it_follows_the_readings_and_the_size_until_textual_is_there(machine, driver, gate):
    terminal = before_textual(machine, gate)
    driver.set(0, temperature=66)
    terminal.wait_for("66°C")
    terminal.resize(70, 12)
    text = terminal.wait_until(lambda text: text.split("\n")[1].endswith("graphs 1m"))
    assert "A100" in text and text.endswith("\n")
    gate.touch()
    terminal.wait_until(lambda text: "A100" in text and text.endswith("q quit"))
    assert terminal.text.split("\n")[1].endswith("graphs 1m")


def test_keys_typed_meanwhile_are_neither_echoed_nor_lost(machine, driver, gate):
    driver.run(0, (machine.sleeper("quick"), GIB, 5), (machine.sleeper("slow"), GIB, 5))
    terminal = before_textual(machine, gate)
    terminal.send("w/quick\r\x1b[B\r")
    driver.set(0, temperature=66)
    terminal.wait_for("66°C")
    assert b"/quick" not in terminal.received
    gate.touch()
    terminal.wait_for("Device share", "quick", "graphs 10m", "q back")
    terminal.send("qq")
    assert terminal.exit_status() == 0
    assert is_restored(terminal)
    assert terminal.received.count(ENTER_SCREEN) == 1


def test_ctrl_z_waits_for_textual_which_gives_the_terminal_back_first(machine, driver, gate):
    terminal = before_textual(machine, gate)
    terminal.send("\x1a")
    gate.touch()
    # No shell could resume it, so it carries on.
    wait_for(lambda: terminal.pump() or terminal.received.count(ENTER_SCREEN) == 2)
    assert terminal.received.count(LEAVE_SCREEN) == 1


@pytest.mark.parametrize("way", ["\x03", signal.SIGTERM])
def test_it_can_be_ended_while_the_import_hangs(machine, driver, gate, way):
    terminal = before_textual(machine, gate)
    family = descendants(terminal.process.pid)
    terminal.send(way) if isinstance(way, str) else terminal.process.send_signal(way)
    assert terminal.exit_status() == 0
    assert is_back_as_it_was(terminal)
    all_end(family)


def test_a_failed_import_is_told_on_a_terminal_that_is_as_it_was(machine, driver, gate):
    terminal = before_textual(machine, gate)
    terminal.send("not for the shell\r")
    gate.with_name("new").write_text("half installed")
    gate.with_name("new").rename(gate)
    assert terminal.exit_status() == 1
    assert is_back_as_it_was(terminal)
    assert terminal.received.rpartition(LEAVE_SCREEN)[2].count(b"half installed") == 1
    assert not select.select([terminal.slave], [], [], 0)[0]


def test_a_slow_driver_holds_up_neither_the_frame_nor_the_keys(machine, driver, gate):
    driver.fault(None, "nvmlInitWithFlags", "hang")
    terminal = before_textual(machine, gate, words="Waiting for the NVIDIA driver")
    gate.touch()
    terminal.send("?")
    terminal.wait_for("Everywhere")
    driver.fault(None, "nvmlInitWithFlags", None)
    terminal.send("q")
    terminal.wait_for("A100")


def test_many_hosts_have_their_header_first(machine, gate):
    terminal = before_textual(machine, gate, "--demo-machine", "lab", words="6 hosts")
    gate.touch()
    terminal.wait_for("6 of 6 hosts up")


def test_a_start_in_the_background_does_not_keep_the_modes_of_the_shells_prompt(machine, driver):
    terminal = Terminal(["bash", "--norc", "-b"], machine.env | {"PS1": "ready> "})
    machine.on_exit(terminal.close)
    terminal.send(f"({ACCMON}; stty -a | grep -o ' -*echo ' | sed s/o/o=/) &\r")
    terminal.wait_for("Stopped")
    assert ENTER_SCREEN not in terminal.received
    terminal.send("fg\r")
    terminal.wait_for("A100", "q quit")
    terminal.send("q")
    assert "-echo=" not in terminal.wait_for("echo=")
