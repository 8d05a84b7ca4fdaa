"""docs/options.md."""

# The page's own lines are as long as those of the other pages.
# ruff: noqa: E501

from argparse import SUPPRESS
from collections import defaultdict

from accmon import config, hostnames
from accmon.cli.options import SUBCOMMANDS, monitor_sections
from accmon.formatting import units
from accmon.formatting.words import capitalized
from accmon.model import snapshot
from accmon.output import http_server
from accmon.sources import host_lists
from accmon.sources.servers import connection
from accmon.tui.screens import documents
from tests.reference import explained, table

# An option that this many commands take, with one meaning, is listed once.
_SHARED = 4
_KEYS = {
    "Everywhere": (*documents._EVERYWHERE, documents._PAUSE),
    "In a table": (*documents._TABLES, *documents._SIGNALS),
    "On the Devices tab": documents._DEVICES,
    "On the Doctor tab": (documents._TRY, documents._PASSES),
    "In a replay": documents._REPLAY,
}
_LIMITS = {
    "Hosts, over ssh": str(hostnames.MAX_HOSTS),
    "Devices of a host": str(snapshot.MAX_DEVICES),
    "Processes or jobs of a host": f"{snapshot.MAX_ROWS:,}",
    "A snapshot, from a host or a file": units.size(snapshot.MAX_LINE_BYTES),
    "A host file": units.size(host_lists._MAX_FILE_BYTES),
    "The config file": units.size(config.MAX_BYTES),
    "An inference server's metrics": units.size(connection.MOST_BYTES),
    "Connections to `serve`": str(http_server.MOST_CONNECTIONS),
}


def _options(sections):
    for action in (action for section in sections for action in section._actions):
        if action.help != SUPPRESS:
            words = filter(None, (", ".join(action.option_strings), action.metavar))
            yield f"`{' '.join(words) or action.dest.upper()}`", capitalized(action.help % {})


def _commands():
    options = {"accmon": list(_options(monitor_sections()))}
    options |= {name: list(_options(each.sections())) for name, each in SUBCOMMANDS.items()}
    takers = defaultdict(list)
    for name, own in options.items():
        for option in own:
            takers[option].append(f"`{name}`")
    shared = {option: names for option, names in takers.items() if len(names) >= _SHARED}
    for name, own in options.items():
        if command := SUBCOMMANDS.get(name):
            yield f"## accmon {name}\n\n`accmon {name} {command.usage}`: {command.help}."
        else:
            yield "## accmon\n\nThe live view, or with no terminal, one snapshot as text."
        if rows := [option for option in own if option not in shared]:
            yield table(["Option", "Does"], rows)
    rows = (
        [*option, "All" if len(names) >= len(SUBCOMMANDS) else ", ".join(names)]
        for option, names in shared.items()
    )
    yield "## Options of several commands\n\n" + table(["Option", "Does", "Commands"], rows)


def render():
    commands = "\n\n".join(_commands())
    keys = "\n\n".join(
        table([place, "Does"], ([f"`{key}`", capitalized(text)] for key, text in rows))
        for place, rows in _KEYS.items()
    )
    return f"""\
# Options

`make docs` writes this page. `accmon help COMMAND` prints a command's part of it. Options may stand before or after the command.

{commands}

## Exit statuses

Wrong usage is 2, any other failure 1, and Ctrl-C 130.

{explained("statuses", ["Command", "Status"])}

## Keys in the live view

{keys}

## The config file

It is `~/.config/accmon/config.toml`; [here is one](watch.md#colours-and-defaults). A typed option beats it, and it never changes the keys or columns that a script reads.

{explained("config", ["Key", "Gives"])}

## Environment variables

{explained("variables", ["Variable", "Does"])}

accmon also follows `NO_COLOR`, `FORCE_COLOR`, `COLUMNS`, `XDG_CONFIG_HOME`, `XDG_STATE_HOME`, `XDG_CACHE_HOME`, `TPU_RUNTIME_METRICS_PORTS`, and for
`--notify`, `https_proxy` and `no_proxy`.

## Limits

Past these, accmon refuses, and says so.

{table(["Of", "At most"], _LIMITS.items())}
"""
