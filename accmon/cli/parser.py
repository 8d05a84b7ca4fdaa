"""The commands and their options. All of these names are public."""

import argparse
import math
from typing import Any

from accmon import __version__
from accmon.formatting.text import is_port

DEMO_MACHINES = ("server", "workstation", "tpu", "volunteer", "lab")
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 3600


def _interval(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not _SHORTEST_INTERVAL <= seconds <= _LONGEST_INTERVAL:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")
    return seconds


def _positive(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 19 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("the list is empty")
    return names


def _pids(text: str) -> list[int]:
    return [_positive(name) for name in _names(text)]


def _addresses(text: str) -> list[str]:
    for name in (names := _names(text)):
        port = name.rpartition(":")[2]
        if not (is_port(port) and int(port[:6])) and not name.startswith("unix:"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a port, or HOST:PORT")
    return names


def _flag(help: str) -> dict[str, Any]:
    return {"action": "store_true", "default": False, "help": help}


def _value(metavar: str, help: str, type: Any = str, default: Any = None) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, "type": type, "default": default}


def _list(metavar: str, help: str, type: Any = _names) -> dict[str, Any]:
    return _value(metavar, help, type, []) | {"action": "extend"}


_OPTIONS = {
    "--once": _flag("print one snapshot and exit"),
    "--json": _flag("print JSON"),
    "--csv": _flag("print CSV"),
    "--count": _value("N", "with --json or --csv, stop after N snapshots", _positive),
    "--interval": _value(
        "SECONDS", "time between readings, 0.1 to 3600 (default 1)", _interval, 1.0
    ),
    "--device": _list("0,2", "only these devices, by index, range (0-3), id or bus id"),
    "--user": _list("NAME", "only these users' processes and jobs: one, or a,b"),
    "--pid": _list("PID", "only these processes and their jobs: one, or 1,2", _pids),
    "--host": _list("a,b", "watch these hosts over ssh; gpu[01-04] is a range", lambda t: [t]),
    "--hostfile": _list("FILE", "watch the hosts listed in this file", lambda text: [text]),
    "--remote-command": _value("COMMAND", "what starts accmon on those hosts"),
    "--gpm": _flag("also measure SM and tensor activity (Hopper and later)"),
    "--tpu-address": _list(
        "HOST:PORT", "libtpu metrics servers (default localhost:8431)", _addresses
    ),
    "--demo": _flag("show a simulated machine"),
    "--demo-machine": _value("NAME", f"which one: {', '.join(DEMO_MACHINES)}")
    | {"choices": DEMO_MACHINES},
    "--ascii": _flag("use ASCII characters only"),
    "--readonly": _flag("never send a signal to a process"),
    "--report": _value("FILE", "also write the job there, as JSON"),
    "--keep": _value("AGE", "delete what is older than this (default 30d)", default="30d"),
    "--since": _value("WHEN", "from 90m, 24h or 7d ago, or from an ISO date or time"),
    "--until": _value("WHEN", "up to then"),
    "--table": _value("NAME", "with --csv: jobs (the default) or devices", default="jobs")
    | {"choices": ("jobs", "devices")},
    "--listen": _value(
        "ADDRESS", "where to listen (default 127.0.0.1:9739)", default="127.0.0.1:9739"
    ),
}
_FILTERS = "--device --user --pid"
_COLLECTOR = "--interval --gpm --tpu-address"
_ELSEWHERE = "--host --hostfile --remote-command --demo --demo-machine"
_EVERYWHERE = "--ascii --readonly"

# Each command's help, and the options that it takes. None is the monitor itself.
_COMMANDS = {
    None: ("", f"--once --json --csv --count {_FILTERS} {_COLLECTOR} {_ELSEWHERE}"),
    "run": (
        "run a command, and say how it used the accelerators",
        f"--report --device {_COLLECTOR}",
    ),
    "record": ("record to a file, unattended", f"--keep {_FILTERS} {_COLLECTOR} {_ELSEWHERE}"),
    "report": (
        "say what each job and device in a recording did",
        f"--since --until --json --csv --table {_FILTERS} --host --hostfile",
    ),
    "replay": ("show a recording in the live view", f"--since {_FILTERS} --host --hostfile"),
    "doctor": (
        "say what is wrong on this machine, and the fix",
        "--json --pid --device --tpu-address --demo --demo-machine",
    ),
    "topo": ("show how the devices are connected", f"--json --device {_ELSEWHERE}"),
    "serve": ("serve Prometheus metrics", f"--listen {_FILTERS} {_COLLECTOR} {_ELSEWHERE}"),
    "completion": ("print a shell completion script", ""),
}
_HELP_IN = {
    ("doctor", "--pid"): "also inspect this process: its CUDA libraries, devices and /dev/shm",
    ("report", "--host"): "only these hosts",
    ("report", "--hostfile"): "only the hosts listed in this file",
    ("replay", "--host"): "only these hosts",
    ("replay", "--hostfile"): "only the hosts listed in this file",
    (None, "--json"): "print a snapshot a line, as JSON",
    (None, "--csv"): "print a row for each device and snapshot",
}


def _options_of(command: str | None) -> list[str]:
    return f"{_COMMANDS[command][1]} {_EVERYWHERE * (command != 'completion')}".split()


def _add_options(parser: argparse.ArgumentParser, command: str | None) -> None:
    for name in _options_of(command):
        # With no default here, an option before the command's name survives the subparser.
        settings: dict[str, Any] = _OPTIONS[name] | {"default": argparse.SUPPRESS}
        settings["help"] = _HELP_IN.get((command, name), settings["help"])
        if name == "--readonly" and command:
            # Taken, so that an alias can always give it. Only the live view sends signals.
            settings["help"] = argparse.SUPPRESS
        if command and settings.get("action") == "extend":
            settings["dest"] = f"{_destination(name)} after"
        parser.add_argument(name, **settings)


def _destination(name: str) -> str:
    return name[2:].replace("-", "_")


def _formatter(prog: str) -> argparse.HelpFormatter:
    # Asking for the terminal's width would import shutil, on every run.
    return argparse.HelpFormatter(prog, max_help_position=30, width=80)


def build(words: list[str] | None = None) -> argparse.ArgumentParser:
    """Given the command line's `words`, only a command that is among them gets its options."""
    common: dict[str, Any] = {"allow_abbrev": False, "formatter_class": _formatter}
    parser = argparse.ArgumentParser(
        "accmon",
        usage="%(prog)s [OPTIONS] [COMMAND ...]",
        description="A terminal monitor for NVIDIA GPUs and Google TPUs. "
        "With no command, it shows the live view; press ? there for the keys.",
        **common,
    )
    parser.add_argument("--version", action="version", version=f"accmon {__version__}")
    _add_options(parser, None)
    commands = parser.add_subparsers(
        dest="command", title="commands", metavar="COMMAND", prog="accmon"
    )
    for command, (help, _) in _COMMANDS.items():
        if command is None:
            continue
        description = f"{help[0].upper()}{help[1:]}."
        wanted = words is None or command in words
        child = commands.add_parser(
            command, help=help, description=description, add_help=wanted, **common
        )
        if wanted:
            _add_options(child, command)
            _add_arguments(child, command)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "%(prog)s [OPTIONS]"
    if command == "run":
        parser.usage += " -- COMMAND [ARGUMENT ...]"
        parser.add_argument(
            "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run"
        )
    elif command == "completion":
        parser.usage = "%(prog)s {bash,zsh,tcsh}"
        parser.add_argument(
            "shell", choices=("bash", "zsh", "tcsh"), help="the shell to complete in"
        )
    elif command in ("record", "report", "replay"):
        parser.usage += " [FILE]"
        also = "" if command == "record" else ", or what `accmon --json` wrote"
        help = f"a recording{also} (default: this host's, in ~/.local/state/accmon)"
        parser.add_argument("file", nargs="?", metavar="FILE", help=help)


def parse(words: list[str]) -> argparse.Namespace:
    parser = build(words)
    options, strays = parser.parse_known_args(words)
    given, named = vars(options), {word.partition("=")[0] for word in strays}
    command = f"accmon {options.command or ''}".strip()
    for name, settings in _OPTIONS.items():
        key = _destination(name)
        if (key in given or name in named) and name not in _options_of(options.command):
            parser.error(f"{name} does not apply to `{command}`")
        given.setdefault(key, settings["default"])
        if after := given.pop(f"{key} after", None):
            given[key] = given[key] + after
    options.demo = options.demo or options.demo_machine is not None
    remote = options.host or options.hostfile
    for wrong, message in (
        (strays, f"unrecognized arguments: {' '.join(strays)}"),
        (options.json and options.csv, "choose one of --json and --csv"),
        (options.once and options.count, "choose one of --once and --count"),
        (options.count and not (options.json or options.csv), "--count needs --json or --csv"),
        (options.demo and remote, "--demo simulates its own hosts; try --demo-machine lab"),
        (options.remote_command and not remote, "--remote-command needs --host or --hostfile"),
    ):
        if wrong:
            parser.error(message)
    return options
