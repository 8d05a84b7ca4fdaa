"""The commands and their options. All of these names are public."""

import argparse
import math
from collections.abc import Callable

from msgspec import Struct

from accmon import __version__
from accmon.formatting.text import is_port
from accmon.model.snapshot import LONGEST_INTERVAL, SHORTEST_INTERVAL

DEMO_MACHINES = ("server", "workstation", "tpu", "volunteer", "lab")


def _interval(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not SHORTEST_INTERVAL <= seconds <= LONGEST_INTERVAL:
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
        if not (is_port(port) and int(port) > 0) and not name.startswith("unix:"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a port, or HOST:PORT")
    return names


def _whole(text: str) -> list[str]:
    return [text]


class _Option(Struct, frozen=True):
    help: str
    # None for a flag, which takes no value.
    metavar: str | None = None
    convert: Callable[[str], object] = str
    default: object = None
    choices: tuple[str, ...] | None = None
    # It may be given again and again, and `convert` gives a list to add each time.
    repeats: bool = False


def _flag(help: str) -> _Option:
    return _Option(help, default=False)


def _list(help: str, metavar: str, convert: Callable[[str], object] = _names) -> _Option:
    return _Option(help, metavar, convert, repeats=True)


_OPTIONS = {
    "--once": _flag("print one snapshot and exit"),
    "--json": _flag("print JSON"),
    "--csv": _flag("print CSV"),
    "--count": _Option("with --json or --csv, stop after N snapshots", "N", _positive),
    "--interval": _Option(
        "time between readings, 0.1 to 3600 (default 1)", "SECONDS", _interval, 1.0
    ),
    "--device": _list("only these devices, by index, range (0-3), id or bus id", "0,2"),
    "--user": _list("only these users' processes and jobs: one, or a,b", "NAME"),
    "--pid": _list("only these processes and their jobs: one, or 1,2", "PID", _pids),
    "--host": _list("watch these hosts over ssh; gpu[01-04] is a range", "a,b", _whole),
    "--hostfile": _list("watch the hosts listed in this file", "FILE", _whole),
    "--remote-command": _Option("what starts accmon on those hosts", "COMMAND"),
    "--gpm": _flag("also measure SM and tensor activity (Hopper and later)"),
    "--tpu-address": _list(
        "libtpu metrics servers (default localhost:8431)", "HOST:PORT", _addresses
    ),
    "--demo": _flag("show a simulated machine"),
    "--demo-machine": _Option(
        f"which one: {', '.join(DEMO_MACHINES)}", "NAME", choices=DEMO_MACHINES
    ),
    "--ascii": _flag("use ASCII characters only"),
    "--readonly": _flag("never send a signal to a process"),
    "--python": _Option("have this interpreter's frameworks compute on each device", "PATH"),
    "--report": _Option("also write the job there, as JSON", "FILE"),
    "--keep": _Option("delete what is older than this (default 30d)", "AGE", default="30d"),
    "--since": _Option("from 90m, 24h or 7d ago, or from an ISO date or time", "WHEN"),
    "--until": _Option("up to then", "WHEN"),
    "--table": _Option(
        "with --csv: jobs (the default), devices or users",
        "NAME",
        default="jobs",
        choices=("jobs", "devices", "users"),
    ),
    "--price": _Option("add the energy's cost, at this price for a kWh", "PER_KWH"),
    "--html": _Option("write a page with graphs to this file", "FILE"),
    "--listen": _Option(
        "where to listen (default 127.0.0.1:9739)", "ADDRESS", default="127.0.0.1:9739"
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
        "say what each job and device in recordings did",
        f"--since --until --json --csv --table --price --html {_FILTERS} --host --hostfile",
    ),
    "replay": ("show a recording in the live view", f"--since {_FILTERS} --host --hostfile"),
    "doctor": (
        "say whether a job can start here, and if not, why",
        f"--json --pid --python --device --tpu-address {_ELSEWHERE}",
    ),
    "topo": ("show how the devices are connected", f"--json --device {_ELSEWHERE}"),
    "serve": ("serve Prometheus metrics", f"--listen {_FILTERS} {_COLLECTOR} {_ELSEWHERE}"),
    "completion": ("print a shell completion script", ""),
}
_HELP_IN = {
    ("doctor", "--pid"): "also inspect this process: its CUDA libraries, devices and /dev/shm",
    ("doctor", "--host"): "examine these hosts over ssh; gpu[01-04] is a range",
    ("doctor", "--hostfile"): "examine the hosts listed in this file",
    ("report", "--host"): "only these hosts",
    ("report", "--hostfile"): "only the hosts listed in this file",
    ("replay", "--host"): "only these hosts",
    ("replay", "--hostfile"): "only the hosts listed in this file",
    (None, "--json"): "print a snapshot a line, as JSON",
    (None, "--csv"): "print a row for each device and snapshot",
}


def _options_of(command: str | None) -> list[str]:
    if command == "completion":
        return []
    return f"{_COMMANDS[command][1]} {_EVERYWHERE}".split()


def _add_options(parser: argparse.ArgumentParser, command: str | None) -> None:
    """They get no defaults here, or a command's would overwrite what stood before its name."""
    for name in _options_of(command):
        option = _OPTIONS[name]
        help = _HELP_IN.get((command, name), option.help)
        if name == "--readonly" and command:
            # Accepted, so that an alias can always give it. Only the live view sends signals.
            help = argparse.SUPPRESS
        if option.metavar is None:
            parser.add_argument(name, action="store_true", default=argparse.SUPPRESS, help=help)
            continue
        parser.add_argument(
            name,
            action="extend" if option.repeats else "store",
            # A list after the command's name is kept apart, and `parse` joins the two.
            dest=_destination(name) + (" after" if command and option.repeats else ""),
            default=argparse.SUPPRESS,
            type=option.convert,
            choices=option.choices,
            metavar=option.metavar,
            help=help,
        )


def _destination(name: str) -> str:
    return name[2:].replace("-", "_")


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.HelpFormatter(prog, max_help_position=30, width=80)


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "accmon",
        usage="%(prog)s [OPTIONS] [COMMAND ...]",
        description="A terminal monitor for NVIDIA GPUs and Google TPUs. "
        "With no command, it shows the live view; press ? there for the keys.",
        allow_abbrev=False,
        formatter_class=_formatter,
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
        child = commands.add_parser(
            command,
            help=help,
            description=description,
            allow_abbrev=False,
            formatter_class=_formatter,
        )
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
    elif command == "report":
        parser.usage += " [FILE ...]"
        help = "recordings, or what `accmon --json` wrote (default: this host's recording)"
        parser.add_argument("files", nargs="*", metavar="FILE", help=help)
    elif command in ("record", "replay"):
        parser.usage += " [FILE]"
        also = "" if command == "record" else ", or what `accmon --json` wrote"
        help = f"a recording{also} (default: this host's, in ~/.local/state/accmon)"
        parser.add_argument("file", nargs="?", metavar="FILE", help=help)


def parse(words: list[str]) -> argparse.Namespace:
    parser = build()
    options, strays = parser.parse_known_args(words)
    if options.command == "report" and not any(word.startswith("-") for word in strays):
        # argparse takes only the files that stand together, with no option between them.
        options.files, strays = options.files + strays, []
    given, named = vars(options), {word.partition("=")[0] for word in strays}
    command = f"accmon {options.command or ''}".strip()
    options.has_interval = "interval" in given
    for name, option in _OPTIONS.items():
        key = _destination(name)
        if (key in given or name in named) and name not in _options_of(options.command):
            parser.error(f"{name} does not apply to `{command}`")
        if option.repeats:
            given[key] = given.get(key, []) + given.pop(f"{key} after", [])
        else:
            given.setdefault(key, option.default)
    options.demo = options.demo or options.demo_machine is not None
    remote = options.host or options.hostfile
    for wrong, message in (
        (strays, f"unrecognized arguments: {' '.join(strays)}"),
        (options.json and options.csv, "choose one of --json and --csv"),
        (options.once and options.count, "choose one of --once and --count"),
        (options.count and not (options.json or options.csv), "--count needs --json or --csv"),
        (options.demo and remote, "--demo simulates its own hosts; try --demo-machine lab"),
        (options.demo and options.python, "--python needs a real machine, and not --demo"),
        (options.remote_command and not remote, "--remote-command needs --host or --hostfile"),
    ):
        if wrong:
            parser.error(message)
    return options
