"""The options that one or two commands take."""

from accmon.cli.options.base import Option, flag

OPTIONS = {
    "--readonly": flag("never send a signal to a process"),
    "--python": Option("have this interpreter's frameworks compute on each device", "PATH"),
    "--report": Option("also write the job there, as JSON", "FILE"),
    "--keep": Option("keep this much, from now on (30d for a new file)", "DURATION"),
    "--since": Option("from 90m, 24h or 7d ago, or from an ISO date or time", "WHEN"),
    "--until": Option("up to then", "WHEN"),
    "--price": Option("add the energy's cost, at this price for a kWh", "PER_KWH"),
    "--html": Option("write a page with graphs to this file", "FILE"),
    "--arguments": flag("let the page tell jobs apart by their arguments"),
    "--listen": Option(
        "where to listen (default 127.0.0.1:9739)", "ADDRESS", default="127.0.0.1:9739"
    ),
}
