"""Reads the command line of somebody's `accmon run`.

That is all that one user can see of another's process, so it is how `--name` reaches everybody.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from accmon.formatting.text import shorten_middle

# Every other option of `run` takes a value. A test compares this with the parser.
FLAGS = frozenset(
    {"--wait", "--share", "--gpm", "--no-gpm", "--ascii", "--readonly", "--help", "-h"}
)
_PROGRAMS = ("accmon", "accmon.exe")
# As in `python -X utf8 -m accmon`.
_MOST_WORDS_BEFORE = 6
_LONGEST_COMMAND = 2000


class RunArguments(NamedTuple):
    # The last value of each, by a name such as "--gpus". A flag has "".
    options: dict[str, str]
    command: list[str]

    @property
    def name(self) -> str | None:
        return self.options.get("--name") or None


def command_text(words: Sequence[str]) -> str:
    """A job's `command`, from words whose secrets are hidden."""
    return shorten_middle(" ".join(words), _LONGEST_COMMAND)


def run_arguments(arguments: Sequence[str]) -> RunArguments | None:
    """None unless these are the arguments of a process that is `accmon run`."""
    names = [os.path.basename(word) for word in arguments[:_MOST_WORDS_BEFORE]]
    at = next((at for at, name in enumerate(names) if name in _PROGRAMS), None)
    # `timeout 1h accmon run` and `uv run accmon run` only start one.
    if at is None or (at and not names[0].lower().startswith(("python", "pypy"))):
        return None
    options: dict[str, str] = {}
    words, has_run = iter(arguments[at + 1 :]), False
    for word in words:
        if word == "run" and not has_run:
            has_run = True
        elif word == "--" or not word.startswith("-"):
            command = [*words] if word == "--" else [word, *words]
            return RunArguments(options, command) if has_run else None
        else:
            option, equals, value = word.partition("=")
            options[option] = value if equals or option in FLAGS else next(words, "")
    return None
