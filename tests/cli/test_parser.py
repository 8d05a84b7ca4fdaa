"""Options and commands in any order, wrong usage, --help and completion."""

import re
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

from accmon import __version__
from accmon.cli import parser
from accmon.cli.options import SUBCOMMANDS
from tests.machine import ACCMON
from tests.terminal import Terminal, wait_for


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--interval 0.01", "0.1 to 3600"),
        ("--interval nan", "0.1 to 3600"),
        ("--json --count 0", "above 0"),
        ("--count 2", "--json or --csv"),
        ("--json --csv", "choose one"),
        ("--pid x", "whole number"),
        ("--demo --host a", "--demo"),
        ("--csv doctor", "does not apply"),
        ("doctor --csv", "does not apply"),
        ("--keep=3d", "does not apply"),
        ("--keep 3d", "--keep does not apply to `accmon`"),
        ("--gpus 1 fre", "invalid choice: 'fre'"),
        ("--device --gpus 1 free", "--device: expected one argument"),
        ("--nonsense", "unrecognized"),
        ("--devices 0", "unrecognized arguments: --devices; did you mean --device?"),
        ("-l 1 --once", "unrecognized arguments: -l; see `accmon --help`"),
        ("-i 0", "to choose GPUs, give --device 0"),
        ("-i 2 --once", "choose a GPU with --device"),
        ("help me", "invalid choice: 'me'"),
        ("--gpm --no-gpm", "choose one"),
        ("--gpu 2 free", "did you mean --gpus?"),
        ("free --gpu=2", "did you mean --gpus?"),
        ("free 2", "unrecognized arguments: 2; see `accmon free --help`"),
        ("--tpu-address localhost", "HOST:PORT"),
        ("record -", "needs a file"),
        ("replay -", "keys from stdin"),
        ("run", "name a command"),
        ("record --keep soon", "length of time"),
        ("record --demo", "name a FILE"),
        ("report --since lately", "ISO date"),
        ("report --since 1h --until 2h", "later than"),
        ("serve --listen nowhere", "give a port"),
        ("--host=-oProxyCommand=x", "not a host name"),
        ("--hostfile /no/such/file", "cannot read"),
    ],
)
def test_wrong_usage_names_the_cause(machine, arguments, words):
    done = machine.accmon(*arguments.split(), status=2)
    assert words in done.stderr
    assert done.stdout == ""


def test_options_count_before_and_after_the_command(machine):
    machine.gpus(3)
    devices = machine.json("--device", 0, "topo", "--device", 2)["devices"]
    assert [each["index"] for each in devices] == [0, 2]


def test_a_commands_own_options_may_stand_before_it(machine):
    assert machine.accmon("--gpus", 1, "--wait", "free", "--demo").stdout == "7\n"
    assert machine.json("--on=idle", "events", "--demo", "--count", 1)["kind"] == "idle"
    assert (
        "--gpus does not apply to `accmon topo`"
        in machine.accmon("--gpus", 1, "topo", status=2).stderr
    )


@pytest.mark.parametrize(("typed", "seconds"), [("5", 5), ("0.5s", 0.5), ("2m", 120)])
def test_an_interval_may_have_a_unit_like_any_other_length_of_time(machine, typed, seconds):
    assert machine.json("--demo", "--once", "--interval", typed)["interval_seconds"] == seconds


@pytest.mark.parametrize("command", [[], ["run"]])
def test_help_is_a_command_too(machine, command):
    assert machine.accmon("help", *command).stdout == machine.accmon(*command, "--help").stdout


def test_python_m_gives_the_version(machine):
    command = [sys.executable, "-m", "accmon", "--version"]
    assert subprocess.check_output(command, text=True, cwd="/") == f"accmon {__version__}\n"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--user run", {"command": None, "user": ["run"]}),
        ("--report free run topo", {"command": "run", "report": "free", "words": ["topo"]}),
        ("--gpm run echo --gpus 1", {"gpm": True, "gpus": None, "words": ["echo", "--gpus", "1"]}),
        ("-1", {"command": None, "once": True}),
        ("-i 2", {"command": None, "interval": 2}),
        ("-i2 record", {"command": "record", "interval": 2}),
        ("--count=1 events --count 2", {"command": "events", "count": 2}),
        ("--json report a --price 1 b", {"json": True, "files": ["a", "b"]}),
    ],
)
def test_the_command_is_the_first_word_that_is_no_option_or_value(words, expected):
    assert expected.items() <= vars(parser.parse(words.split())).items()


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_each_command_is_a_function_of_its_module(command):
    module = SUBCOMMANDS[command].module
    assert callable(getattr(import_module(f"accmon.cli.{module}"), command))


@pytest.mark.parametrize("command", [None, *SUBCOMMANDS])
def test_help_fits_80_columns_and_has_every_option_under_a_heading(command, capsys):
    with pytest.raises(SystemExit):
        parser.parse([command, "--help"] if command else ["--help"])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    hidden = {"--heartbeat", "--readonly"} if command else {"--heartbeat"}
    taken = {name for name in parser._options_of(command) if name.startswith("--")}
    listed = re.findall(r"^  (?:-\w(?: [A-Z]+)?, )?(--[\w-]+)", text, re.M)
    assert set(listed) == taken - hidden
    assert max(section.count("\n  -") for section in text.split("\n\n")) <= 8


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash here")
@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("rep", "report replay"),
        ("record --k", "--keep"),
        ("events --on job", "job_started job_ended job_failed"),
        ("--vendor a", "amd all"),
        ("--f", "--fields --format"),
        ("--fields memory_f", "memory_free_bytes"),
        ("--table ''", "devices processes jobs"),
        ("report --table ''", "jobs devices users"),
    ],
)
def test_bash_completes_commands_and_options(machine, typed, expected):
    script = (
        f'eval "$({ACCMON} completion bash)"; COMP_WORDS=(accmon {typed}); '
        f'COMP_CWORD={len(typed.split())}; _shtab_accmon; echo "${{COMPREPLY[@]}}"'
    )
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == expected.split()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [("zsh", "fpath=(~ $fpath); autoload compinit; compinit -uD"), ("tcsh", "source _accmon")],
    ids=["zsh", "tcsh"],
)
def test_other_shells_complete_a_command_and_a_choice(machine, shell, setup):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (machine.directory / "_accmon").write_text(machine.accmon("completion", shell).stdout)
    terminal = Terminal([shell, "-f"], machine.env)
    machine.on_exit(terminal.close)
    terminal.send(f"cd; {setup}; expr 4000 + 321\n")
    wait_for(lambda: re.search(r"4321\s+\S", terminal.text), "a prompt", lambda: terminal.text)
    terminal.send("accmon eve\t--demo-machine work\t")
    whole = "accmon events --demo-machine workstation"
    wait_for(lambda: whole in terminal.text, "the completions", lambda: terminal.text)
    if shell == "zsh":
        terminal.send("\x15accmon --device 0 repo\t--table u\t_acc\t_acc\t")
        whole = "accmon --device 0 report --table users _accmon _accmon"
        wait_for(lambda: whole in terminal.text, "report's own", lambda: terminal.text)
