"""`accmon completion`."""

from argparse import ArgumentParser, Namespace

import shtab

from accmon.cli import parser
from accmon.cli.console import emit


def _complete_files(command: ArgumentParser) -> None:
    for action in command._actions:
        if action.metavar == "FILE" or action.dest == "words":
            action.complete = shtab.FILE  # type: ignore[attr-defined]
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                _complete_files(child)


def main(options: Namespace) -> int:
    root = parser.build()
    _complete_files(root)
    emit(shtab.complete(root, options.shell) + "\n")
    return 0
