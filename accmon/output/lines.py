"""Styled text, for what is printed and for the live view: a `Line`, and its escape sequences.

A line is its text, and beside it one style letter for each character. Two parallel strings are
cheap to join, cut and compare, which is most of what a tick of the view does.
"""

import re
from collections.abc import Iterable, Iterator

from accmon.formatting import text as cells

Line = tuple[str, str]

PLAIN, BOLD, DIM = " ", "b", "d"
GOOD, WARN, BAD, ACCENT = "g", "y", "r", "c"
TITLE, ALERT, SELECTED, BADGE = "C", "R", "s", "Y"
FREE, HELD, TAGGED = "G", "m", "t"
# A table's titles, which are also the rule above its rows, and the title that it is sorted by.
HEADING, SORTED = "h", "H"
# Graphs have letters of their own, so that a selected row can leave them as they are.
UTIL, MEMORY, HEAT, POWER, FADED, HOST = GRAPH_STYLES = "1", "2", "3", "4", "5", "6"

# The terminal's own 16 colours and default background, so that any light or dark theme fits.
# Each is (attributes, colour).
STYLES = {
    PLAIN: ("", ""),
    BOLD: ("bold", ""),
    DIM: ("dim", ""),
    GOOD: ("", "green"),
    WARN: ("", "yellow"),
    BAD: ("", "red"),
    ACCENT: ("", "cyan"),
    TITLE: ("bold", "cyan"),
    ALERT: ("bold", "red"),
    SELECTED: ("reverse", "cyan"),
    BADGE: ("reverse", "yellow"),
    HEADING: ("underline", ""),
    SORTED: ("bold underline", "cyan"),
    FREE: ("bold", "green"),
    HELD: ("", "magenta"),
    TAGGED: ("bold", "yellow"),
    UTIL: ("", "green"),
    MEMORY: ("", "blue"),
    HEAT: ("", "yellow"),
    POWER: ("", "magenta"),
    FADED: ("dim", ""),
    HOST: ("", "cyan"),
}
# By a verdict's tone.
TONES = {"good": GOOD, "warn": WARN, "plain": PLAIN, "bad": BAD}

EMPTY: Line = ("", "")
SPACE: Line = (" ", PLAIN)
GAP: Line = ("  ", PLAIN * 2)

_ANSI_CODES = {"bold": "1", "dim": "2", "underline": "4", "reverse": "7"}
_ANSI_CODES |= {"red": "31", "green": "32", "yellow": "33", "blue": "34"}
_ANSI_CODES |= {"magenta": "35", "cyan": "36"}
_SAME_LETTERS = re.compile(r"(.)\1*")


def span(text: str, style: str = PLAIN) -> Line:
    return text, style * len(text)


def labelled(label: str, value: str, style: str = PLAIN) -> Line:
    return f"{label} {value}", DIM * (len(label) + 1) + style * len(value)


def join(*parts: Line) -> Line:
    text = styles = ""
    for part in parts:
        text += part[0]
        styles += part[1]
    return text, styles


def apart(parts: Iterable[Line], gap: Line = GAP) -> Line:
    """The parts that are not empty, with a gap between each two."""
    texts, styles = [], []
    for text, style in parts:
        if text:
            texts.append(text)
            styles.append(style)
    return gap[0].join(texts), gap[1].join(styles)


def runs(line: Line) -> Iterator[tuple[str, str]]:
    """Each stretch of text that has one style, with that style's letter."""
    text, styles = line
    return ((text[run.start() : run.end()], run[1]) for run in _SAME_LETTERS.finditer(styles))


def in_ascii(line: Line) -> Line:
    text = cells.to_ascii(line[0])
    if len(text) == len(line[0]):
        return text, line[1]
    return join(*(span(cells.to_ascii(part), style) for part, style in runs(line)))


# Fitting


def width(line: Line) -> int:
    return cells.width(line[0])


def fit(line: Line, count: int) -> Line:
    """Exactly `count` cells: padded, or cut with an ellipsis."""
    text, styles = line
    if (spare := count - cells.width(text)) >= 0:
        return (text + " " * spare, styles + PLAIN * spare) if spare else line
    text = cells.fit(text, max(count, 0))
    return text, styles[: len(text)].ljust(len(text))


def padded(lines: list[Line], height: int) -> list[Line]:
    """Exactly `height` lines."""
    return lines[:height] + [EMPTY] * (height - len(lines))


def block(lines: list[Line], count: int, height: int) -> list[Line]:
    """Exactly `height` lines of `count` cells."""
    return [fit(line, count) for line in padded(lines, height)]


def spread(left: Line, right: Line, count: int, filler: Line = SPACE) -> Line:
    """The two at the ends of `count` cells. `right` gives way if both do not fit."""
    spare = count - width(left) - width(right)
    if spare < 1:
        right, spare = EMPTY, count - width(left)
    if spare < 0:
        return fit(left, count)
    return left[0] + filler[0] * spare + right[0], left[1] + filler[1] * spare + right[1]


def as_many_as_fit(parts: Iterable[Line], count: int) -> Line:
    kept, used = [], -width(GAP)
    for part in parts:
        if (used := used + width(GAP) + width(part)) > count:
            break
        kept.append(part)
    return apart(kept)


def flowed(parts: Iterable[Line], count: int | None) -> list[Line]:
    """Parts of one style each, side by side on as many lines as they need. None is no limit."""
    if count is None:
        return [apart(parts)]
    lines: list[Line] = []
    for text, styles in parts:
        if lines and width(longer := apart((lines[-1], (text, styles)))) <= count:
            lines[-1] = longer
        else:
            lines += wrapped(text, count, styles[:1])
    return lines


def wrapped(text: str, count: int, style: str = PLAIN, most: int | None = None) -> list[Line]:
    """The last of `most` lines holds all the rest, for `fit` to cut."""
    texts = cells.wrap(text, max(count, 1))
    if most and len(texts) > most:
        texts[most - 1 :] = [" ".join(texts[most - 1 :])]
    return [span(each, style) for each in texts]


def paragraph(text: str, count: int, style: str = PLAIN) -> list[Line]:
    """Wrapped, with a margin of one cell on each side."""
    return indented(wrapped(text, count - 2, style))


def hanging(lead: Line, lines: list[Line]) -> list[Line]:
    """The first line after `lead`, and the others under the first."""
    return [join(lead, lines[0]), *indented(lines[1:], width(lead))]


def indented(lines: Iterable[Line], by: int = 1) -> list[Line]:
    return [(" " * by + text, PLAIN * by + styles) for text, styles in lines]


def side_by_side(blocks: list[list[Line]], gap: Line = EMPTY) -> list[Line]:
    """The blocks' lines must already have their widths, and be equally many."""
    return [apart(parts, gap) for parts in zip(*blocks, strict=True)]


def shares(total: int, count: int) -> list[int]:
    """`count` sizes that add up to `total`, as equal as can be."""
    return [max(total + at, 0) // count for at in range(count)]


# Writing


def as_text(lines: Iterable[Line], styled: bool = False) -> str:
    """To be printed. Unless `styled`, it has no escape sequence."""
    texts = (_with_sequences(line) if styled else line[0] for line in lines)
    return "".join(f"{text.rstrip()}\n" for text in texts)


def _with_sequences(line: Line) -> str:
    return "".join(
        f"\x1b[{';'.join(ansi_codes(style, True))}m{text}\x1b[0m"
        if style != PLAIN and text.strip()
        else text
        for text, style in runs(line)
    )


def ansi_codes(style: str, color: bool) -> list[str]:
    attributes, name = STYLES[style]
    return [_ANSI_CODES[word] for word in f"{attributes} {name if color else ''}".split()]
