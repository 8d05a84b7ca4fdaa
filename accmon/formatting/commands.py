"""Command lines in few words: without an interpreter's path, or only where several differ."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

# An interpreter, and perhaps a program that was installed beside it, as torchrun is.
_INTERPRETER = re.compile(
    r"\S*/(?P<name>(?:python|pypy|perl|ruby|node|julia|Rscript|java|bash|sh)[0-9.]*t?)(?= |$)"
    r"(?: (?P<options>(?:-[A-Za-z] )*)/\S*/(?:bin|site-packages)/(?=\S))?"
)
_OPTION = re.compile("--?[A-Za-z]")
# Launchers set these, and they say nothing of the work.
_PLUMBING = re.compile(r"(?:^|[-_])(?:port|rank|addr|rdzv)(?:$|[-_])")
_LONG_VALUE = 24
# These bound the work for a month's jobs.
_MOST_WORDS = 400
_MOST_ARGUMENTS = 64

# By an option's name, or by position, the name as it was typed ("--lr " or "lr=") and the value.
_Arguments = dict[str | int, tuple[str, str]]


def short_command(command: str) -> str:
    """/opt/conda/bin/python /opt/conda/bin/torchrun a.py as python torchrun a.py."""
    if not (found := _INTERPRETER.match(command)):
        return command
    between = "" if found["options"] is None else f" {found['options']}"
    return found["name"] + between + command[found.end() :]


def differences(commands: Iterable[str]) -> dict[str, str]:
    """For each command, just enough of its arguments to tell it from the others."""
    return _differences(frozenset(commands))


# The live view asks about the same commands on every tick.
@lru_cache(64)
def _differences(commands: frozenset[str]) -> dict[str, str]:
    parsed = {command: _arguments(command) for command in sorted(commands)}
    words: dict[str, list[str]] = {command: [] for command in parsed}
    ties = [list(parsed)]
    for key in _most_telling(list(parsed.values())):
        splits = [_split(tie, parsed, key) for tie in ties]
        for split in (each for each in splits if len(each) > 1):
            file_names = {value: value.rstrip("/").rpartition("/")[2] for value in split if value}
            is_enough = len(set(file_names.values())) == len(file_names)
            for value, group in split.items():
                for command in group if value is not None else ():
                    shown = file_names.get(value or "") if is_enough else None
                    words[command].append(
                        (parsed[command][key][0] + (shown or value or "")).strip()
                    )
        ties = [group for split in splits for group in split.values() if len(group) > 1]
    return {command: " ".join(each) for command, each in words.items()}


def _split(
    commands: list[str], parsed: dict[str, _Arguments], key: str | int
) -> dict[str | None, list[str]]:
    """The commands by their value for that argument, or under None if they lack it."""
    groups: defaultdict[str | None, list[str]] = defaultdict(list)
    for command in commands:
        groups[parsed[command][key][1] if key in parsed[command] else None].append(command)
    return groups


def _most_telling(commands: list[_Arguments]) -> list[str | int]:
    """The arguments that vary, as they were typed, but with long values and plumbing last."""
    values: defaultdict[str | int, list[str]] = defaultdict(list)
    for arguments in commands:
        for key, (_, value) in arguments.items():
            values[key].append(value)

    def rank(key: str | int) -> tuple[bool, bool]:
        is_plumbing = key == 0 or bool(_PLUMBING.search(str(key)))
        return is_plumbing, any(len(value) > _LONG_VALUE for value in values[key])

    varying = (
        key for key, seen in values.items() if len(seen) < len(commands) or len(set(seen)) > 1
    )
    return sorted(varying, key=rank)[:_MOST_ARGUMENTS]


def _arguments(command: str) -> _Arguments:
    """A command's words were joined with spaces, so an option takes all up to the next."""
    arguments: _Arguments = {}
    option: str | None = None
    position = 0
    for word in command.split()[:_MOST_WORDS]:
        name, equals, value = word.partition("=")
        is_option = bool(_OPTION.match(word))
        if is_option or equals:
            key = name
            while key in arguments:
                key += " again"
            arguments[key] = (name + (equals or " "), value)
            option = key if is_option and not equals else None
        elif option and not word.endswith(".py"):
            typed, earlier = arguments[option]
            arguments[option] = typed, f"{earlier} {word}".lstrip()
        else:
            arguments[position] = "", word
            option, position = None, position + 1
    return arguments
