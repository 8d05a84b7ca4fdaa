"""The commands, and the options that each takes. All of these names are public.

SUBCOMMANDS lists them. An option that several take is declared once, in a shared section. One
that a command lacks is absent from its Namespace, unless it is in SHARED_DEFAULTS.
"""

from argparse import (
    REMAINDER,
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    HelpFormatter,
    Namespace,
)
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from accmon import __version__, system
from accmon.cli import values

TABLES = ("devices", "processes", "jobs")
# What the code that commands share reads, whether or not the command has that option.
SHARED_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(("json", "csv", "gpm", "no_gpm", "demo"), False),
    **dict.fromkeys(("interval", "demo_machine", "remote_command"), None),
    **dict.fromkeys(("device", "vendor", "user", "pid", "tpu_address", "host", "hostfile"), ()),
}

_DEMO_MACHINES = ("server", "workstation", "tpu", "volunteer", "mixed", "mi300", "lab")


class Parser(ArgumentParser):
    """It takes no abbreviations, and its --help fits 80 columns."""

    def __init__(self, **more: Any) -> None:
        formatter = partial(HelpFormatter, max_help_position=28, width=80)
        super().__init__(add_help=False, allow_abbrev=False, formatter_class=formatter, **more)


class Section(Parser):
    """Options that stand under one heading of --help, as a parent for a command's parser."""

    def __init__(self, title: str | None = None) -> None:
        super().__init__()
        self.add = (self.add_argument_group(title) if title else self).add_argument

    def flag(self, name: str, help: str) -> None:
        self.add(name, action="store_true", help=help)

    def value(
        self, name: str, metavar: str, help: str, read: Callable[[str], object] = str
    ) -> None:
        self.add(name, metavar=metavar, help=help, type=read)

    def repeated(self, name: str, metavar: str, help: str, read: Callable[[str], object]) -> None:
        """It may be given again and again, and `read` gives a list to add each time."""
        self.add(name, metavar=metavar, help=help, type=read, action="extend", default=[])

    def choice(self, name: str, help: str, choices: tuple[str, ...]) -> None:
        def read(text: str) -> str:
            if text not in choices:
                raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
            return text

        self.add(name, metavar="NAME", help=help, type=read, choices=choices)


class Subcommand(NamedTuple):
    # The module of this package that has a function of the command's name.
    module: str
    help: str
    sections: Callable[[], list[Section]]
    usage: str = "[OPTIONS]"


# The commands


def monitor_sections() -> list[Section]:
    """Those of `accmon` with no command."""
    output = Section("output")
    output.add("-1", "--once", action="store_true", help="print one snapshot and exit")
    output.flag("--json", "print a snapshot a line, as JSON")
    output.flag("--csv", "print the rows of each snapshot, as CSV")
    output.value(
        "--count", "N", "with --json, --csv or --format, exit after N snapshots", values.positive
    )
    # With --json, it also prints #alive every 2 s, for the accmon at the other end of ssh.
    output.flag("--heartbeat", SUPPRESS)
    rows = Section("rows and columns")
    rows.choice("--table", "devices (the default), processes or jobs", TABLES)
    rows.repeated(
        "--fields", "KEY,...", "only these keys of each row, such as index,name", values.names_in
    )
    rows.flag("--no-header", "leave out the columns' names")
    help = "print a line for each row, such as '{index} {utilization_percent}%%'"
    rows.value("--format", "TEMPLATE", help)
    return [output, rows, *_watching(), _general(is_monitor=True)]


def _run() -> list[Section]:
    own = Section()
    own.add("words", nargs=REMAINDER, metavar="COMMAND", help="what to run")
    choosing = _choosing("choose this many free GPUs, and give the command just those")
    choosing.flag("--share", "reserve only --memory of each, so that other such runs fit beside it")
    output = Section("output")
    output.value("--name", "NAME", "call the job this, for everyone who sees it")
    output.value("--report", "FILE", "also write the job there, as JSON")
    _add_notify(output, "its summary")
    return [own, choosing, output, _device_filters(), _readings(), _tpus(), _general()]


def _why() -> list[Section]:
    own = Section()
    help = "the job to watch, or after --, a command to start (default: each of your jobs)"
    own.add("words", nargs=REMAINDER, metavar="PID | -- COMMAND", help=help)
    help = "watch for this long (default 10s)"
    own.add("--for", dest="seconds", metavar="DURATION", help=help, type=values.duration)
    return [own, _json(), _tpus(), _demo(), _general()]


def _queue() -> list[Section]:
    return [_json(), _since(), _general()]


def _free() -> list[Section]:
    choosing = _choosing("print only this many, or fail if there are fewer")
    return [choosing, _json(), _device_filters(), _tpus(), _hosts("look on"), _demo(), _general()]


def _events() -> list[Section]:
    actions = Section("events and actions")
    help = (
        "only these: job_started, job_ended, job_failed, device_free, hot, throttle, xid, state, "
        "gap, finding, or one finding, such as idle"
    )
    actions.repeated("--on", "KIND,...", help, values.event_kinds)
    help = (
        "run this shell command for each, with the event as JSON on stdin and in "
        "ACCMON_KIND, ACCMON_TEXT and more"
    )
    actions.value("--exec", "COMMAND", help, values.shell_command)
    _add_notify(actions, "each")
    actions.set_defaults(on=None)
    output = Section("output")
    output.flag("--json", "print an event a line, as JSON")
    output.value("--count", "N", "exit after N events", values.positive)
    return [actions, output, *_watching(), _general()]


def _record() -> list[Section]:
    own = _file("a recording")
    own.value(
        "--keep", "DURATION", "keep this much, from now on (30d for a new file)", values.duration
    )
    return [own, *_watching(), _general()]


def _report() -> list[Section]:
    own = Section()
    help = "recordings, or what `accmon --json` wrote (default: this host's recording)"
    own.add("files", nargs="*", metavar="FILE", help=help)
    output = _json()
    output.flag("--csv", "print CSV")
    tables = ("jobs", "devices", "users")
    output.choice("--table", "with --csv: jobs (the default), devices or users", tables)
    output.value("--price", "PER_KWH", "add the energy's cost, at this price for a kWh")
    output.value("--html", "FILE", "write a page with graphs to this file")
    output.flag("--arguments", "let the page tell jobs apart by their arguments")
    times = _since()
    times.value("--until", "WHEN", "up to then", values.moment)
    return [own, output, times, *_recorded_filters(), _demo_week(), _general()]


def _replay() -> list[Section]:
    own = _file("a recording, or what `accmon --json` wrote")
    return [own, _since(), *_recorded_filters(), _demo_week(), _general()]


def _doctor() -> list[Section]:
    own = Section()
    help = "also inspect this process: its CUDA libraries, devices and shared memory"
    own.repeated("--pid", "PID", help, values.pids)
    own.value("--python", "PATH", "have this interpreter's frameworks compute on each device")
    return [own, _json(), _device_filters(), _tpus(), _hosts("examine"), _demo(), _general()]


def _topo() -> list[Section]:
    return [_json(), _device_filters(), _hosts("map"), _demo(), _general()]


def _serve() -> list[Section]:
    own, usual = Section(), f"{values.LOOPBACK}:9739"
    own.value("--listen", "ADDRESS", f"where to listen (default {usual})", values.listening_address)
    own.set_defaults(listen=usual)
    return [own, *_watching(), _general()]


def _completion() -> list[Section]:
    own = Section()
    own.add("shell", choices=("bash", "zsh", "tcsh"), help="the shell to complete in")
    general = Section("general")
    general.add("-h", "--help", action="help", help="print this help")
    return [own, general]


# In the order of --help.
SUBCOMMANDS = {
    "run": Subcommand(
        "run",
        "run a command, and say how it used the accelerators",
        _run,
        "[OPTIONS] -- COMMAND [ARGUMENT ...]",
    ),
    "queue": Subcommand("queue", "list the waiting and running runs, and how yours ended", _queue),
    "why": Subcommand(
        "why",
        "say what limits a job, at which line, and what to try",
        _why,
        "[OPTIONS] [PID | -- COMMAND [ARGUMENT ...]]",
    ),
    "free": Subcommand("queue", "print the free GPUs, the best first", _free),
    "events": Subcommand("events", "print what happens, or act on it", _events),
    "record": Subcommand("recordings", "record to a file, unattended", _record, "[OPTIONS] [FILE]"),
    "report": Subcommand(
        "recordings",
        "say what each job and device in recordings did",
        _report,
        "[OPTIONS] [FILE ...]",
    ),
    "replay": Subcommand(
        "recordings", "show a recording in the live view", _replay, "[OPTIONS] [FILE]"
    ),
    "doctor": Subcommand("doctor", "say whether a job can start here, and if not, why", _doctor),
    "topo": Subcommand("doctor", "show how the devices are connected", _topo),
    "serve": Subcommand("serve", "serve Prometheus metrics", _serve),
    "completion": Subcommand(
        "parser", "print a shell completion script", _completion, "{bash,zsh,tcsh}"
    ),
}


# The sections that they share. Those with the same title stand together in --help.


def _watching() -> list[Section]:
    return [_device_filters(), _owner_filters(), _readings(), _tpus(), _hosts("watch"), _demo()]


def _choosing(gpus_help: str) -> Section:
    section = Section("choosing GPUs")
    section.value("--gpus", "N", gpus_help, values.positive)
    section.value(
        "--memory", "SIZE", "take any GPU with this much to spare, such as 40G", values.size
    )
    section.flag("--wait", "wait until there are enough")
    section.value(
        "--timeout", "DURATION", "give up waiting after 90s, 15m, 2h or 7d", values.duration
    )
    return section


def _add_notify(section: Section, what: str) -> None:
    help = f"post {what} to ntfy, Slack, Discord or a JSON webhook"
    section.repeated("--notify", "URL", help, values.webhooks)
    # `--notify none` gives an empty list, which the config file must leave alone.
    section.set_defaults(notify=None)


def _file(what: str) -> Section:
    section = Section()
    folder = "~/.local/state/accmon" if system.IS_LINUX else "accmon's own folder"
    help = f"{what} (default: this host's, in {folder})"
    section.add("file", nargs="?", metavar="FILE", help=help)
    return section


def _json() -> Section:
    section = Section("output")
    section.flag("--json", "print JSON")
    return section


def _since() -> Section:
    section = Section("filters")
    help = "from 90m, 24h or 7d ago, yesterday, monday, 22:00, or an ISO date or time"
    section.value("--since", "WHEN", help, values.moment)
    return section


def _device_filters() -> Section:
    section = Section("filters")
    help = "only these devices, by index, range (0-3), id or bus id"
    section.repeated("--device", "0,2", help, values.names_in)
    help = "only these vendors' devices, integrated GPUs too; or all"
    section.repeated("--vendor", "amd,intel", help, values.vendors)
    return section


def _owner_filters() -> Section:
    section = Section("filters")
    section.repeated(
        "--user", "NAME", "only these users' processes and jobs: one, or a,b", values.names_in
    )
    section.repeated(
        "--pid", "PID", "only these processes and their jobs: one, or 1,2", values.pids
    )
    return section


def _recorded_filters() -> list[Section]:
    hosts = Section("filters")
    hosts.repeated("--host", "a,b", "only these hosts", values.whole)
    hosts.repeated("--hostfile", "FILE", "only the hosts listed in this file", values.whole)
    return [_device_filters(), _owner_filters(), hosts]


def _readings() -> Section:
    section = Section("readings")
    help = "time between readings, 0.1 to 3600 (default 1); 5s and 2m work too"
    section.add("-i", "--interval", metavar="SECONDS", help=help, type=_interval)
    help = "measure compute and memory-bandwidth use (Hopper and later; TPUs) in one snapshot too"
    section.flag("--gpm", help)
    section.flag("--no-gpm", "do not measure them")
    return section


def _interval(text: str) -> float:
    try:
        return values.interval(text)
    except ArgumentTypeError as error:
        # To nvidia-smi, -i 0 and -i 0,1 are devices.
        hint = f"; to choose GPUs, give --device {text}" if text[:2] in ("0", "0,") else ""
        raise ArgumentTypeError(f"{error}{hint}") from None


def _tpus() -> Section:
    section = Section("readings")
    help = "libtpu metrics servers (default localhost:8431)"
    section.repeated("--tpu-address", "HOST:PORT", help, values.tpu_addresses)
    return section


def _hosts(verb: str) -> Section:
    section = Section("other machines")
    forms = "gpu[01-04] is a range, and @lab a group from the config file"
    section.repeated("--host", "a,b", f"{verb} these hosts over ssh; {forms}", values.whole)
    section.repeated("--hostfile", "FILE", f"{verb} the hosts listed in this file", values.whole)
    section.value("--remote-command", "COMMAND", "what starts accmon on those hosts")
    return section


def _demo() -> Section:
    section = Section("other machines")
    section.flag("--demo", "show a simulated machine")
    section.choice("--demo-machine", f"which one: {', '.join(_DEMO_MACHINES)}", _DEMO_MACHINES)
    return section


def _demo_week() -> Section:
    section = Section("other machines")
    section.flag("--demo", "show a simulated week")
    return section


def _general(is_monitor: bool = False) -> Section:
    section = Section("general")
    section.flag("--ascii", "use ASCII characters only")
    # An alias can always give it, though only the live view sends signals.
    section.flag("--readonly", "never send a signal to a process" if is_monitor else SUPPRESS)
    if is_monitor:
        version = f"accmon {__version__}"
        section.add("--version", action="version", version=version, help="print the version")
    section.add("-h", "--help", action="help", help="print this help")
    return section


# Options together


def wants_one_table(options: Namespace) -> bool:
    return bool(options.table or options.fields or options.no_header)


def conflict_in(options: Namespace) -> str | None:
    """What to say of options that make no sense together."""
    is_remote = options.host or options.hostfile
    conflicts: list[tuple[object, str]] = [
        (options.json and options.csv, "choose one of --json and --csv"),
        *(_monitor_conflicts(options) if options.command is None else ()),
        (options.gpm and options.no_gpm, "choose one of --gpm and --no-gpm"),
        (options.demo and is_remote, "--demo simulates its own hosts; try --demo-machine lab"),
        (
            options.command == "doctor" and options.demo and options.python,
            "--python needs a real machine, and not --demo",
        ),
        (options.remote_command and not is_remote, "--remote-command needs --host or --hostfile"),
    ]
    return next((message for is_given, message in conflicts if is_given), None)


def _monitor_conflicts(options: Namespace) -> list[tuple[object, str]]:
    has_template, is_data = options.format is not None, options.json or options.csv
    return [
        (has_template and is_data, "choose one of --format, --json and --csv"),
        (has_template and options.fields, "choose one of --format and --fields"),
        (options.heartbeat and not options.json, "--heartbeat needs --json"),
        (options.once and options.count, "choose one of --once and --count"),
        (
            options.count and not (is_data or has_template),
            "--count needs --json or --csv, or --format",
        ),
        (options.json and options.no_header, "JSON has no header; leave out --no-header"),
    ]
