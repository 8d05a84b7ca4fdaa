"""`accmon completion`."""

from argparse import ArgumentParser, Namespace

import shtab

from accmon.cli import parser
from accmon.cli.console import emit


def _complete_files(command: ArgumentParser) -> None:
    """Have the shell offer file names where one is wanted. argparse lists its actions only here."""
    for action in command._actions:
        if action.metavar == "FILE" or action.dest == "words":
            vars(action)["complete"] = shtab.FILE
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                _complete_files(child)


def main(options: Namespace) -> int:
    root = parser.build(for_completion=True)
    _complete_files(root)
    emit(shtab.complete(root, options.shell) + "\n")
    return 0
