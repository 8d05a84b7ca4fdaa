"""How an option is declared."""

import argparse
from collections.abc import Callable

from msgspec import Struct


def positive(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 19 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def names_in(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("the list is empty")
    return names


class Option(Struct, frozen=True):
    help: str
    # None for a flag, which takes no value.
    metavar: str | None = None
    convert: Callable[[str], object] = str
    default: object = None
    choices: tuple[str, ...] | None = None
    # It may be given again and again, and `convert` gives a list to add each time.
    repeats: bool = False


def flag(help: str) -> Option:
    return Option(help, default=False)


def list_of(help: str, metavar: str, convert: Callable[[str], object] = names_in) -> Option:
    return Option(help, metavar, convert, repeats=True)
