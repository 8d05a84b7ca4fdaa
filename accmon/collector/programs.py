"""The name of the program that a command line runs."""

import os
import re
from itertools import pairwise

from accmon import system

_INTERPRETERS = (
    "python",
    "pythonw",
    "pypy",
    "perl",
    "ruby",
    "node",
    "julia",
    "Rscript",
    "bash",
    "sh",
)
_OPTIONS_WITH_VALUE = ("-X", "-W")


def program_of(arguments: list[str]) -> str:
    """The script or module that an interpreter runs; otherwise the executable."""
    if not arguments:
        return ""
    # A process that retitles itself has spaces where its arguments were apart.
    is_title = len(arguments) == 1 and not system.IS_WINDOWS
    words = arguments[0].split() or [""] if is_title else arguments
    executable = _file_name(words[0])
    if executable.rstrip("0123456789.") in _INTERPRETERS:
        for before, word in pairwise(words):
            if re.fullmatch("-[a-zA-Z]*c|-e", word):
                break
            if not word.startswith("-") and before not in _OPTIONS_WITH_VALUE:
                return _file_name(word)
    return executable


def _file_name(path: str) -> str:
    name = os.path.basename(path)
    return name[:-4] if system.IS_WINDOWS and name.lower().endswith(".exe") else name
