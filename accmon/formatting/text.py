"""Fits text to terminal cells."""

import re
import unicodedata

DASH = "–"

_ASCII = str.maketrans(
    "╭╮╰╯─━│▁▂▃▄▅▆▇█▼▲–…°·•●○▶⏸↑↓←→┊░╸├└▸",
    "++++-=|_.,-=+*#v^->'-**o>=^v<>::-|`>",
)
# Text made only of these takes one cell a character. Measuring a line of the live view takes
# 1.3 µs this way, and 44 µs by looking up each character.
_NOT_PLAINLY_NARROW = re.compile("[^ -~°·–…•←-↓─-▶▸▼○●]")


def to_ascii(text: str) -> str:
    """The same text, as many cells wide, in ASCII."""
    if text.isascii():
        return text
    return "".join(
        each if each.isascii() else "?" * _cells(each) for each in text.translate(_ASCII)
    )


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def is_narrow(text: str) -> bool:
    return text.isascii() or not _NOT_PLAINLY_NARROW.search(text)


def width(text: str) -> int:
    return len(text) if is_narrow(text) else sum(map(_cells, text))


def _crop(text: str, cells: int) -> str:
    """The longest start of `text` that fits in `cells`."""
    if is_narrow(text):
        return text[: max(cells, 0)]
    for position, character in enumerate(text):
        cells -= _cells(character)
        if cells < 0:
            return text[:position]
    return text


def _end_of(text: str, cells: int) -> str:
    """The longest end of `text` that fits in `cells`."""
    return _crop(text[::-1], cells)[::-1]


def shorten(text: str, cells: int) -> str:
    if width(text) <= cells:
        return text
    return _crop(text, cells - 1) + "…" if cells > 0 else ""


def shorten_middle(text: str, cells: int) -> str:
    """For names that differ only near their ends, as BOINC's tasks do."""
    if width(text) <= cells:
        return text
    end = _end_of(text, cells // 2)
    return shorten(text, cells - width(end)) + end


def scroll(text: str, by: int, cells: int) -> str:
    """Move `text` left by `by` cells, but no further than it takes to show its end in `cells`."""
    if width(text) <= cells:
        return text
    return "…" + _end_of(text, max(width(text) - by, cells) - 1)


def fit(text: str, cells: int, right: bool = False) -> str:
    """Exactly `cells` wide: padded, or cut with an ellipsis."""
    text = shorten(text, cells)
    padding = " " * (cells - width(text))
    return padding + text if right else text + padding


def wrap(text: str, cells: int) -> list[str]:
    """Break at spaces where there are any. Unlike textwrap, this counts cells."""
    lines = []
    # Only the start is measured, so that a long text takes linear time.
    while len(head := _crop(text[: 4 * max(cells, 1)], cells) or text[:1]) < len(text):
        if text[len(head)] != " " and " " in head.strip():
            head = head[: head.rindex(" ")]
        lines.append(head)
        text = text[len(head) :].removeprefix(" ")
    return [*lines, text]
