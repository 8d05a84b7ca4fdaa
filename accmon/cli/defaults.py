"""Fills in, from the config file, the options that were not typed."""

import os
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TypeVar

from accmon import config, system
from accmon.cli.console import complain
from accmon.cli.options import actions, watching
from accmon.config import Config, listed
from accmon.errors import UsageError

# An @ that starts a name, unlike the one in user@host.
_GROUP = r"(?<![^\s,])@([^\s,]*)"
# They take no --interval, and wait for readings that the default one brings.
_WITHOUT_INTERVAL = ("doctor", "topo", "free")
_Value = TypeVar("_Value")


def apply(options: Namespace) -> None:
    """Also leaves the file's record in `options.config`."""
    try:
        options.config = found = _read()
        values = _values(found)
    except UsageError as error:
        if options.command != "run":
            raise
        # The command may have waited for days in a scheduler's queue.
        complain(f"{error}\nThe file is ignored.")
        options.config, found, values = Config(), Config(), {}
    if options.json or options.csv:
        # What a script reads must not depend on who runs it.
        values.pop("ascii", None)
        values.pop("price", None)
    if options.demo:
        # Nobody else is to hear of a simulated machine, unless that is typed.
        values.pop("notify", None)
        values.pop("exec", None)
    if options.command in _WITHOUT_INTERVAL:
        values.pop("interval", None)
    vars(options).update({key: values[key] for key in values.keys() - options.given})
    options.has_interval = options.has_interval or "interval" in values
    options.host = [_with_groups(found, text) for text in options.host]


def _read() -> Config:
    named = os.environ.get("ACCMON_CONFIG")
    if named and not os.path.exists(named):
        raise UsageError(f"ACCMON_CONFIG names {named}, which does not exist")
    return config.read(named or os.path.join(system.config_folder(), "config.toml"))


def _values(found: Config) -> dict[str, object]:
    """By the name of their option, and checked as what is typed is."""

    def checked(key: str, convert: Callable[[str], _Value], value: object) -> _Value:
        try:
            return convert(str(value))
        except (ArgumentTypeError, UsageError) as error:
            raise found.refusal(key, str(error).removeprefix("--price ")) from None

    values: dict[str, object] = {"ascii": True} if found.ascii else {}
    if found.interval is not None:
        convert = watching.OPTIONS["--interval"].convert
        values["interval"] = checked("interval", convert, found.interval)
    if found.price is not None:
        from accmon.outputs.report.price import parse_price

        # As text, 1.125 could be a thousand and more. As a TOML number, it cannot.
        price = found.price if isinstance(found.price, str) else f"{found.price:f}"
        checked("price", parse_price, price)
        values["price"] = price
    if on := listed(found.events.on):
        values["on"] = [
            kind for each in on for kind in checked("events.on", actions.kinds_in, each)
        ]
    if urls := listed(found.events.notify):
        hooks = (checked("events.notify", actions.webhooks_in, url) for url in urls)
        values["notify"] = [hook for each in hooks for hook in each]
    if found.events.exec is not None:
        values["exec"] = checked("events.exec", actions.command_in, found.events.exec)
    return values


def _with_groups(found: Config, text: str) -> str:
    """The list of hosts, with each @name replaced by that group's."""
    if "@" not in text:
        return text
    from accmon.sources import hostnames

    expanded: dict[str, str | None] = {}

    def hosts_of(match: re.Match[str]) -> str:
        name = match[1]
        if name not in found.groups:
            hint = config.suggestion(name, found.groups) if found.groups else "it has no [groups]"
            raise UsageError(f"there is no group {name!r} in {found.path}; {hint}")
        if name not in expanded:
            expanded[name] = None
            lists = [re.sub(_GROUP, hosts_of, each) for each in listed(found.groups[name])]
            try:
                expanded[name] = ",".join(hostnames.gather(lists, []))
            except UsageError as error:
                problem = str(error).removeprefix("--host").lstrip(": ")
                raise found.refusal(f"groups.{name}", problem) from None
        if (hosts := expanded[name]) is None:
            raise found.refusal(f"groups.{name}", "the group contains itself")
        return hosts

    return re.sub(_GROUP, hosts_of, text)
