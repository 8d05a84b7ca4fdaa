"""What is printed, and in which form."""

from accmon.cli.options.base import Option, flag, positive

OPTIONS = {
    "--once": flag("print one snapshot and exit"),
    "--json": flag("print JSON"),
    "--csv": flag("print CSV"),
    "--count": Option("with --json or --csv, stop after N snapshots", "N", positive),
    "--table": Option(
        "with --csv: jobs (the default), devices or users",
        "NAME",
        default="jobs",
        choices=("jobs", "devices", "users"),
    ),
    "--ascii": flag("use ASCII characters only"),
}
