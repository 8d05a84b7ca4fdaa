"""`accmon completion`."""

from argparse import ArgumentParser, Namespace

import shtab

from accmon.cli import parser
from accmon.cli.console import emit
from accmon.cli.options.printing import TABLES
from accmon.model.events import KINDS
from accmon.output.rows import Table
from accmon.vendors import VENDORS

# These options take lists, so the parser has no choices for them.
_ITEMS = {
    "--on": (*KINDS, "finding", "all"),
    "--vendor": (*(each.name for each in VENDORS), "all"),
    "--fields": sorted({key for name in TABLES for key in Table(name).keys}),
}
# shtab's script for zsh offers the monitor's choices after a command, and only one of many files.
_ZSH_MENDS = {
    "-s $_shtab_accmon_options": "-s -A '-*' $_shtab_accmon_options",
    '"(*)::': '"*:',
}


def _add_offers(command: ArgumentParser) -> None:
    """Have the shell offer file names and lists' items. argparse lists its actions only here."""
    for action in command._actions:
        if action.metavar in ("FILE", "PATH") or action.dest == "words":
            vars(action)["complete"] = shtab.FILE
        for name in action.option_strings:
            action.choices = _ITEMS.get(name, action.choices)
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                _add_offers(child)


def main(options: Namespace) -> int:
    root = parser.build(for_completion=True)
    _add_offers(root)
    script = shtab.complete(root, options.shell)
    for flaw, mended in _ZSH_MENDS.items() if options.shell == "zsh" else ():
        script = script.replace(flaw, mended)
    emit(script + "\n")
    return 0
