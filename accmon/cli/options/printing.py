"""What is printed, and in which form."""

from argparse import Namespace

from accmon.cli.options.base import Option, flag, list_of, positive

TABLES = ("devices", "processes", "jobs")
OPTIONS = {
    "--once": flag("print one snapshot and exit"),
    "--json": flag("print JSON"),
    "--csv": flag("print CSV"),
    "--count": Option("with --json, --csv or --format, exit after N snapshots", "N", positive),
    "--table": Option("devices (the default), processes or jobs", "NAME", choices=TABLES),
    "--fields": list_of("only these keys of the JSON, such as index,name", "KEY,..."),
    "--no-header": flag("leave out the columns' names"),
    "--format": Option(
        "print a line for each row, such as '{index} {utilization_percent}%'", "TEMPLATE"
    ),
    "--heartbeat": flag("with --json, also print #alive every 2 s, as --host asks"),
    "--ascii": flag("use ASCII characters only"),
}
ROWS = "--table --fields --no-header --format"
REPORT_TABLE = Option(
    "with --csv: jobs (the default), devices or users",
    "NAME",
    default="jobs",
    choices=("jobs", "devices", "users"),
)


def wants_one_table(options: Namespace) -> bool:
    return bool(options.table or options.fields or options.no_header)


def conflicts(options: Namespace) -> list[tuple[object, str]]:
    """Each combination that makes no sense: whether it was given, and what to say."""
    has_template, is_monitor = options.format is not None, options.command is None
    return [
        (options.json and options.csv, "choose one of --json and --csv"),
        (
            has_template and (options.json or options.csv),
            "choose one of --format, --json and --csv",
        ),
        (has_template and options.fields, "choose one of --format and --fields"),
        (options.heartbeat and not options.json, "--heartbeat needs --json"),
        (options.once and options.count, "choose one of --once and --count"),
        (
            is_monitor and options.count and not (options.json or options.csv or has_template),
            "--count needs --json or --csv, or --format",
        ),
        (
            is_monitor and options.json and wants_one_table(options),
            "--json prints whole snapshots; choose rows and columns with --csv or --once",
        ),
    ]
