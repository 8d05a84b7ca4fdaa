"""Fills in, from the config file, the options that were not typed."""

import os
import re
import shlex
import stat
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from typing import TypeVar

from accmon import config, system
from accmon.cli import values
from accmon.cli.console import complain
from accmon.config import Config, listed
from accmon.errors import UsageError
from accmon.model import secrets
from accmon.model.settings import Settings

# An @ that starts a name, unlike the one in user@host.
_GROUP = r"(?<![^\s,])@([^\s,]*)"
_DEEPEST_GROUP = 100
# They take no --interval, and wait for readings that the default one brings.
_WITHOUT_INTERVAL = ("doctor", "topo", "free", "why", "queue")
_Value = TypeVar("_Value")


def apply(options: Namespace) -> None:
    """Also leaves the file's record in `options.config`."""
    try:
        options.config = found = _read()
        defaults = _defaults_in(found)
    except UsageError as error:
        if options.command not in ("run", "why"):
            raise
        # The command may have waited for days in a scheduler's queue.
        complain(f"{error}\nThe file is ignored.")
        options.config, found, defaults = Config(), Config(), {}
    # Over ssh, the last line of stderr is taken for the reason why the JSON stopped.
    if options.command == "events" or not options.json:
        _warn_if_others_can_read(found)
    if options.json or options.csv:
        # What a script reads must not depend on who runs it.
        defaults.pop("ascii", None)
        defaults.pop("price", None)
    if options.demo or options.command != "events":
        # Nobody else is to hear of a simulated machine, or of every run, unless that is typed.
        defaults.pop("notify", None)
        defaults.pop("exec", None)
    if options.command in _WITHOUT_INTERVAL:
        defaults.pop("interval", None)
    if options.command == "run" and isinstance(interval := defaults.get("interval"), float):
        # The file's interval is for watching a machine, and could outlast the command.
        defaults["interval"] = min(interval, Settings().interval)
    for key, value in defaults.items():
        if vars(options).get(key) in (None, False):
            setattr(options, key, value)
    options.host = [_with_groups(found, text) for text in options.host]


def _read() -> Config:
    named = os.environ.get("ACCMON_CONFIG")
    if named and not os.path.exists(named):
        raise UsageError(f"ACCMON_CONFIG names {named}, which does not exist")
    return config.read(named or os.path.join(system.config_folder(), "config.toml"))


def _warn_if_others_can_read(found: Config) -> None:
    command = found.events.exec or ""
    if any(url != "none" for url in listed(found.events.notify)):
        secret = "a webhook's URL, which is a password"
    elif secrets.hide(command) != command:
        secret = "a secret in events.exec"
    else:
        return
    # Windows has access lists, of which the mode says nothing.
    if not system.IS_WINDOWS and os.stat(found.path).st_mode & (stat.S_IRGRP | stat.S_IROTH):
        fix = f"chmod 600 {shlex.quote(found.path)}"
        complain(f"other users can read the config file, and it holds {secret}. Run: {fix}")


def _defaults_in(found: Config) -> dict[str, object]:
    """By the name of their option, and checked as what is typed is."""

    def checked(key: str, convert: Callable[[str], _Value], value: object) -> _Value:
        try:
            return convert(str(value))
        except (ArgumentTypeError, UsageError) as error:
            raise found.refusal(key, str(error).removeprefix("--price ")) from None

    defaults: dict[str, object] = {"ascii": True} if found.ascii else {}
    if found.interval is not None:
        defaults["interval"] = checked("interval", values.interval, found.interval)
    if found.price is not None:
        from accmon.report.price import parse_price

        # As text, 1.125 could be a thousand and more. As a TOML number, it cannot.
        price = found.price if isinstance(found.price, str) else f"{found.price:f}"
        checked("price", parse_price, price)
        defaults["price"] = price
    if on := listed(found.events.on):
        defaults["on"] = [
            kind for each in on for kind in checked("events.on", values.event_kinds, each)
        ]
    if urls := listed(found.events.notify):
        hooks = (checked("events.notify", values.webhooks, url) for url in urls)
        defaults["notify"] = [hook for each in hooks for hook in each]
    if found.events.exec is not None:
        defaults["exec"] = checked("events.exec", values.shell_command, found.events.exec)
    return defaults


def _with_groups(found: Config, text: str) -> str:
    """The list of hosts, with each @name replaced by that group's."""
    if "@" not in text:
        return text
    from accmon.sources import host_lists

    seen: set[str] = set()

    def lists_in(text: str, within: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each with its place. A group that is named again has nothing to add."""
        place = f"{found.path}: groups.{within[-1]}" if within else "--host"
        # Hosts and the names of groups alternate.
        for position, part in enumerate(re.split(_GROUP, text)):
            if position % 2 == 0:
                yield place, part
            elif part not in found.groups:
                groups = found.groups
                hint = config.suggestion(part, groups) if groups else "it has no [groups]"
                raise UsageError(f"there is no group {part!r} in {found.path}; {hint}")
            elif part in within:
                raise found.refusal(f"groups.{part}", "the group contains itself")
            elif len(within) == _DEEPEST_GROUP:
                raise UsageError(f"{place}: groups are nested over {_DEEPEST_GROUP} deep")
            elif part not in seen:
                seen.add(part)
                yield from lists_in(",".join(listed(found.groups[part])), (*within, part))

    return ",".join(host_lists.gather_placed(lists_in(text, ()), []))
