"""The commands, and which options each takes. All of these names are public."""

import argparse
import re
from collections.abc import Collection
from itertools import takewhile

from msgspec.structs import replace

from accmon import __version__, system
from accmon.cli.options import actions, choosing, others, printing, watching
from accmon.cli.options.actions import ACTIONS
from accmon.cli.options.base import Option
from accmon.cli.options.choosing import CHOOSING
from accmon.cli.options.printing import REPORT_TABLE, ROWS
from accmon.cli.options.watching import COLLECTOR, DEVICE_FILTERS, ELSEWHERE, FILTERS
from accmon.formatting.words import capitalized

_OPTIONS = printing.OPTIONS | watching.OPTIONS | choosing.OPTIONS | actions.OPTIONS | others.OPTIONS
_EVERYWHERE = "--ascii --readonly"
_BUILT_IN = ("-h", "--help", "--version")

# Each command's help, and the options that it takes. None is the monitor itself.
_COMMANDS = {
    None: ("", f"--once --json --csv --count --heartbeat {ROWS} {FILTERS} {COLLECTOR} {ELSEWHERE}"),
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
        f"--since --until --json --csv --table --price --html --arguments {FILTERS} "
        "--host --hostfile",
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
    ("doctor", "--pid"): "also inspect this process: its CUDA libraries, devices and shared memory",
    ("doctor", "--host"): f"examine these hosts over ssh{watching.HOST_FORMS}",
    ("doctor", "--hostfile"): "examine the hosts listed in this file",
    ("topo", "--host"): f"map these hosts over ssh{watching.HOST_FORMS}",
    ("topo", "--hostfile"): "map the hosts listed in this file",
    ("free", "--gpus"): "print only this many, or fail if there are fewer",
    ("report", "--host"): "only these hosts",
    ("report", "--hostfile"): "only the hosts listed in this file",
    ("replay", "--host"): "only these hosts",
    ("replay", "--hostfile"): "only the hosts listed in this file",
    (None, "--json"): "print a snapshot a line, as JSON",
    (None, "--csv"): "print the rows of each snapshot, as CSV",
    ("events", "--json"): "print an event a line, as JSON",
    ("events", "--count"): "exit after N events",
}
# The sections of --help, in order. An option that none of them names goes in the first.
_SECTIONS = {
    "options": "",
    "choosing GPUs": CHOOSING,
    "events and actions": ACTIONS,
    "output": "--once --json --csv --count --report --html --arguments --price",
    "rows and columns": ROWS,
    "filters": f"--since --until {FILTERS}",
    "readings": COLLECTOR,
    "other machines": ELSEWHERE,
    "general": _EVERYWHERE,
}
_SECTION_OF = {name: title for title, names in _SECTIONS.items() for name in names.split()}
_SECTION_IN: dict[tuple[str | None, str], str] = {
    ("doctor", "--pid"): "options",
    ("report", "--table"): "output",
    ("report", "--host"): "filters",
    ("report", "--hostfile"): "filters",
    ("replay", "--host"): "filters",
    ("replay", "--hostfile"): "filters",
}


def _options_of(command: str | None) -> list[str]:
    if command == "completion":
        return []
    return f"{_COMMANDS[command][1]} {_EVERYWHERE}".split()


def _option(name: str, command: str | None) -> Option:
    """The option as that command takes it."""
    if (command, name) == ("report", "--table"):
        return REPORT_TABLE
    help = _HELP_IN.get((command, name))
    return replace(_OPTIONS[name], help=help) if help else _OPTIONS[name]


def _add_options(
    parser: argparse.ArgumentParser, command: str | None, choices: bool, typed: Collection[str] = ()
) -> None:
    """They get no defaults here, or a command's would overwrite what stood before its name.

    Any other option among `typed` is taken too, so that a command's own may stand before it.
    """
    sections = {title: parser.add_argument_group(title) for title in _SECTIONS}
    own = _options_of(command)
    for name in own + [name for name in _OPTIONS if name in typed and name not in own]:
        option = _option(name, command)
        section = sections[_SECTION_IN.get((command, name)) or _SECTION_OF.get(name, "options")]
        # An alias can always give --readonly, though only the live view sends signals.
        # --heartbeat is for the accmon at the other end of ssh.
        is_hidden = name not in own or name == "--heartbeat" or (name == "--readonly" and command)
        help = argparse.SUPPRESS if is_hidden else option.help
        # argparse takes a help text for a % template.
        help = help.replace("%", "%%") if "%" in help else help
        if option.metavar is None:
            section.add_argument(name, action="store_true", default=argparse.SUPPRESS, help=help)
            continue
        section.add_argument(
            name,
            action="extend" if option.repeats else "store",
            # A list after the command's name is kept apart, and `parse` joins the two.
            dest=_destination(name) + (" after" if command and option.repeats else ""),
            default=argparse.SUPPRESS,
            type=option.convert,
            choices=option.choices if choices else None,
            metavar=option.metavar,
            help=help,
        )
    general = sections["general"]
    if command is None:
        version = f"accmon {__version__}"
        general.add_argument(
            "--version", action="version", version=version, help="print the version"
        )
    general.add_argument("-h", "--help", action="help", help="print this help")


def _destination(name: str) -> str:
    return name[2:].replace("-", "_")


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.HelpFormatter(prog, max_help_position=28, width=80)


def build(for_completion: bool = False, typed: Collection[str] = ()) -> argparse.ArgumentParser:
    """Only completion is given the choices: `parse` checks them, once it knows the command."""
    parser = argparse.ArgumentParser(
        "accmon",
        usage="%(prog)s [OPTIONS] [COMMAND ...]",
        description="A terminal monitor for GPUs and TPUs. "
        "With no command, it shows the live view; press ? there for the keys.",
        epilog="`accmon COMMAND --help` has a command's options.",
        add_help=False,
        allow_abbrev=False,
        formatter_class=_formatter,
    )
    commands = parser.add_subparsers(
        dest="command", title="commands", metavar="COMMAND", prog="accmon"
    )
    _add_options(parser, None, for_completion, typed)
    for command, (help, _) in _COMMANDS.items():
        if command is None:
            continue
        description = f"{capitalized(help)}."
        child = commands.add_parser(
            command,
            help=help,
            description=description,
            add_help=False,
            allow_abbrev=False,
            formatter_class=_formatter,
        )
        _add_options(child, command, for_completion)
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
        folder = "~/.local/state/accmon" if system.IS_LINUX else "accmon's own folder"
        help = f"a recording{also} (default: this host's, in {folder})"
        parser.add_argument("file", nargs="?", metavar="FILE", help=help)


def _unrecognized(strays: list[str], command: str | None) -> str:
    """The accmon at the other end of ssh knows its first two words."""
    from difflib import get_close_matches

    from accmon.model import secrets

    options = [word.partition("=")[0] for word in strays if word.startswith("--")]
    known = [*_options_of(command), "--help"]
    near = get_close_matches(options[0][:80], known, 1, 0.75) if options else []
    help = " ".join(filter(None, ("accmon", command, "--help")))
    advice = f"did you mean {near[0]}?" if near else f"see `{help}`"
    return f"unrecognized arguments: {' '.join(secrets.hide_in_arguments(strays))}; {advice}"


def parse(words: list[str]) -> argparse.Namespace:
    parser = build(typed={word.partition("=")[0] for word in words})
    # argparse would take the value of an unknown option for a command, and blame that.
    for word in takewhile(lambda word: word not in _COMMANDS, words):
        if re.fullmatch(r"--?[A-Za-z][\w-]*", word) and word not in (*_OPTIONS, *_BUILT_IN):
            parser.error(_unrecognized([word], next(filter(_COMMANDS.get, words), None)))
    options, strays = parser.parse_known_args(words)
    if options.command == "report" and not any(word.startswith("-") for word in strays):
        # argparse takes only the files that stand together, with no option between them.
        options.files, strays = options.files + strays, []
    given, named = vars(options), {word.partition("=")[0] for word in strays}
    command = f"accmon {options.command or ''}".strip()
    options.has_interval = "interval" in given
    # What was typed, as against what has its default.
    options.given = frozenset(key.removesuffix(" after") for key in given)
    for name in _OPTIONS:
        key, option = _destination(name), _option(name, options.command)
        if (key in given or name in named) and name not in _options_of(options.command):
            parser.error(f"{name} does not apply to `{command}`")
        if (
            key in given
            and option.choices
            and not option.repeats
            and given[key] not in option.choices
        ):
            parser.error(f"{name} takes one of {', '.join(option.choices)}; not {given[key]!r}")
        if option.repeats:
            given[key] = given.get(key, []) + given.pop(f"{key} after", [])
        else:
            given.setdefault(key, option.default)
    if strays:
        parser.error(_unrecognized(strays, options.command))
    options.demo = options.demo or options.demo_machine is not None
    remote = options.host or options.hostfile
    for wrong, message in (
        *printing.conflicts(options),
        (options.demo and remote, "--demo simulates its own hosts; try --demo-machine lab"),
        (options.demo and options.python, "--python needs a real machine, and not --demo"),
        (options.remote_command and not remote, "--remote-command needs --host or --hostfile"),
    ):
        if wrong:
            parser.error(message)
    return options
