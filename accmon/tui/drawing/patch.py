"""The escape sequences that turn one frame into the next, on a terminal that shows the first.

Textual resends a changed line from its left edge. On 8 busy GPUs that is 11.8 kB a second, and
the limit is 4. Sending only the changed cells takes 2.2.
"""

import re
from functools import cache

from accmon.formatting.text import is_narrow
from accmon.tui.drawing.lines import PLAIN, STYLES, Line

_ATTRIBUTE_CODES = {"": "", "bold": ";1", "dim": ";2", "reverse": ";7"}
_ATTRIBUTE_CODES |= {"underline": ";4", "bold underline": ";1;4"}
_COLOR_CODES = {
    "": "",
    "red": ";31",
    "green": ";32",
    "yellow": ";33",
    "blue": ";34",
    "magenta": ";35",
    "cyan": ";36",
}
# Matches in a string that has a 0 for each unchanged cell. Up to four
# unchanged cells are written again, since moving the cursor over them costs as much.
_CHANGED_CELLS = re.compile(r"[^\0]+(?:\0{1,4}[^\0]+)*")


@cache
def _style_sequences(color: bool) -> dict[str, str]:
    return {
        style: f"\x1b[0{_ATTRIBUTE_CODES[attribute]}{_COLOR_CODES[name] if color else ''}m"
        for style, (attribute, name) in STYLES.items()
    }


def _differences(old: Line, new: Line) -> str:
    """A character for each cell of narrow lines. Whole numbers compare 4 times as fast as cells."""
    bits = 0
    for one, other in zip(old, new, strict=True):
        if one != other:
            before = int.from_bytes(one.encode("utf-16"), "little")
            bits |= before ^ int.from_bytes(other.encode("utf-16"), "little")
    # The byte order marks have cancelled out to a first character.
    return bits.to_bytes(2 * len(new[0]) + 2, "little").decode("utf-16")[1:]


def patch(before: list[Line], after: list[Line], left: int, top: int, color: bool) -> str:
    """For frames of one size, whose top left corner is at `left` and `top`, counted from 0."""
    sequences, output, current = _style_sequences(color), [], PLAIN
    for y, (old, new) in enumerate(zip(before, after, strict=True)):
        if old == new:
            continue
        text, styles = new
        # Where characters and cells do not go one to one, only the whole line is safe.
        spans = [(0, len(text))]
        if is_narrow(old[0]) and is_narrow(text):
            spans = [each.span() for each in _CHANGED_CELLS.finditer(_differences(old, new))]
        cursor = spans[0][0]
        output.append(f"\x1b[{top + y + 1};{left + cursor + 1}H")
        for start, end in spans:
            if start > cursor:
                output.append(f"\x1b[{start - cursor}C")
            while start < end:
                style = styles[start]
                cursor = end - len(styles[start:end].lstrip(style))
                if style != current:
                    output.append(sequences[current := style])
                output.append(text[start:cursor])
                start = cursor
    if current != PLAIN:
        output.append(sequences[PLAIN])
    return "".join(output)
