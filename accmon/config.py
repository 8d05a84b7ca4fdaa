"""The config file: defaults for the options, the live view's look, and groups of hosts."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from accmon.errors import UsageError

MAX_BYTES = 64 << 10
# The time and memory that TOML's parser takes grow with the square of a key's parts.
_MOST_DOTS = 32
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_LONG_DOTTED_NAME = rf"(?:\.[ \t]*{_KEY_PART}[ \t]*){{{_MOST_DOTS + 1}}}"

# One may be written without the brackets of a list.
Texts = str | tuple[str, ...]


def listed(texts: Texts) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else texts


class View(Struct, frozen=True):
    """The table [view]. Only the live view follows it."""

    layout: Literal["auto", "panels", "compact", "lines"] = "auto"
    # Titles, in the order in which to show them. With none, the view chooses.
    process_columns: tuple[str, ...] = ()
    job_columns: tuple[str, ...] = ()


class Events(Struct, frozen=True):
    """The table [events]: defaults for the options of those names."""

    on: Texts = ()
    notify: Texts = ()
    exec: str | None = None


class Config(Struct, frozen=True):
    interval: float | None = None
    ascii: bool = False
    color: bool = True
    price: float | str | None = None
    view: View = View()
    events: Events = Events()
    groups: dict[str, Texts] = {}
    # Where it was read from, for messages. It is no key of the file.
    path: str = ""

    def refusal(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}: {key}: {problem}")


_TABLES: dict[str, type[Struct]] = {"view": View, "events": Events}
# Each key, and the table that it belongs in.
_PLACES = {key: "" for key in Config.__struct_fields__ if key != "path"} | {
    key: name for name, table in _TABLES.items() for key in table.__struct_fields__
}
_TYPE_WORDS = {
    "Expected": "expected",
    " | null": "",
    " | ": " or ",
    "`": "",
    "float": "a number",
    "int": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "array": "a [list]",
    "object": "a [table]",
}


def read(path: str) -> Config:
    """The defaults, where there is no such file. Raises UsageError for one that is wrong."""
    blank = Config(path=path)
    if not os.path.exists(path):
        return blank
    found = _with_checked_keys(blank, "", _parse(path))
    for name in _TABLES:
        if isinstance(table := found.get(name), dict):
            found[name] = _with_checked_keys(blank, name, table)
    if isinstance(groups := found.get("groups"), dict):
        _check_groups(blank, groups)
    try:
        return msgspec.convert(found | {"path": path}, Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).rpartition(" - at `$.")
        if key == "view.layout`":
            choices = msgspec.structs.fields(View)[0].type.__args__
            problem = f"expected one of {', '.join(choices)}"
        else:
            for term, words in _TYPE_WORDS.items():
                problem = problem.replace(term, words)
        raise blank.refusal(key.rstrip("`"), problem) from None


def _parse(path: str) -> dict[str, object]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES >> 10} KiB, so it is no config file")
        text = data.decode("utf-8-sig")
        if text.count(".") > _MOST_DOTS and (name := re.search(_LONG_DOTTED_NAME, text)):
            line = text.count("\n", 0, name.start()) + 1
            raise UsageError(f"{path}, line {line}: a name has over {_MOST_DOTS} dots")
        found: dict[str, object] = msgspec.toml.decode(text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8; save it with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    return found


def _where(key: str) -> str:
    return f"under [{_PLACES[key]}]" if _PLACES[key] else "at the top, above any [table]"


def _with_checked_keys(config: Config, table: str, found: dict[str, object]) -> dict[str, object]:
    """In lower case, as is a value that is one of a few words."""
    checked: dict[str, object] = {}
    for typed, value in found.items():
        key = typed.lower().replace("-", "_")
        if key in checked:
            problem = "it is there twice"
        elif _PLACES.get(key) == table:
            checked[key] = value.lower() if key == "layout" and isinstance(value, str) else value
            continue
        elif key in _PLACES:
            problem = f"it belongs {_where(key)}"
        else:
            known = [each for each, place in _PLACES.items() if place == table]
            problem = f"no such key; {suggestion(key, known)}"
        raise config.refusal(f"{table}.{typed}" if table else typed, problem)
    return checked


def _check_groups(config: Config, groups: Mapping[str, object]) -> None:
    for name, hosts in groups.items():
        # A line added at the end of the file lands in its last table.
        if name in _PLACES and name not in _TABLES:
            raise config.refusal(f"groups.{name}", f"it belongs {_where(name)}")
        texts = hosts if isinstance(hosts, list) else [hosts]
        if not texts or not all(isinstance(each, str) for each in texts):
            raise config.refusal(f"groups.{name}", 'expected hosts, such as ["gpu[01-04]"]')


def suggestion(typed: str, known: Collection[str]) -> str:
    """What to say after a name that is none of `known`."""
    from difflib import get_close_matches

    nearest = get_close_matches(typed[:80].lower(), known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"
