"""The commands, and which options each takes. All of these names are public."""

import argparse

from accmon import __version__
from accmon.cli.options import actions, choosing, others, printing, watching
from accmon.cli.options.actions import ACTIONS
from accmon.cli.options.choosing import CHOOSING
from accmon.cli.options.watching import COLLECTOR, DEVICE_FILTERS, ELSEWHERE, FILTERS

_OPTIONS = printing.OPTIONS | watching.OPTIONS | choosing.OPTIONS | actions.OPTIONS | others.OPTIONS
_EVERYWHERE = "--ascii --readonly"

# Each command's help, and the options that it takes. None is the monitor itself.
_COMMANDS = {
    None: ("", f"--once --json --csv --count {FILTERS} {COLLECTOR} {ELSEWHERE}"),
    "run": (
        "run a command, and say how it used the accelerators",
        f"--report {CHOOSING} {DEVICE_FILTERS} {COLLECTOR}",
    ),
    "free": (
        "print the free GPUs, the best first",
        f"--json {CHOOSING} {DEVICE_FILTERS} --tpu-address --demo --demo-machine",
    ),
    "events": (
        "print what happens, or act on it",
        f"--json --count {ACTIONS} {FILTERS} {COLLECTOR} {ELSEWHERE}",
    ),
    "record": ("record to a file, unattended", f"--keep {FILTERS} {COLLECTOR} {ELSEWHERE}"),
    "report": (
        "say what each job and device in recordings did",
        f"--since --until --json --csv --table --price --html {FILTERS} --host --hostfile",
    ),
    "replay": ("show a recording in the live view", f"--since {FILTERS} --host --hostfile"),
    "doctor": (
        "say whether a job can start here, and if not, why",
        f"--json --pid --python {DEVICE_FILTERS} --tpu-address {ELSEWHERE}",
    ),
    "topo": ("show how the devices are connected", f"--json {DEVICE_FILTERS} {ELSEWHERE}"),
    "serve": ("serve Prometheus metrics", f"--listen {FILTERS} {COLLECTOR} {ELSEWHERE}"),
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
    # What was typed, as against what has its default.
    options.given = frozenset(key.removesuffix(" after") for key in given)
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
        (
            options.count and not (options.command or options.json or options.csv),
            "--count needs --json or --csv",
        ),
        (options.demo and remote, "--demo simulates its own hosts; try --demo-machine lab"),
        (options.demo and options.python, "--python needs a real machine, and not --demo"),
        (options.remote_command and not remote, "--remote-command needs --host or --hostfile"),
    ):
        if wrong:
            parser.error(message)
    return options
