"""What turns one frame into the next, on a terminal that shows the first.

Textual resends a changed line from its left edge. This sends only the changed cells, and has the
terminal itself scroll a graph, which takes a tenth of the bytes.
"""

import re
from functools import cache

from accmon.formatting.text import is_narrow
from accmon.output.lines import GRAPH_STYLES, PLAIN, STYLES, Line, ansi_codes

# From and to which cell to write, and a sequence to send there first.
_Edit = tuple[int, int, str]

# Matches in a string that has a 0 for each unchanged cell. A single one
# is written again, since moving the cursor over it costs more.
_CHANGED_CELLS = re.compile(r"[^\0]+(?:\0[^\0]+)*")
# Scrolling a graph takes about as many bytes as this many of its cells.
_CELLS_A_SCROLL = 6
_GRAPH = re.compile("|".join(f"{style}{{{2 * _CELLS_A_SCROLL},}}" for style in GRAPH_STYLES))
_LONGEST_SCROLL = 12


def patch(before: list[Line], after: list[Line], color: bool) -> str:
    """The two frames have one size."""
    output, current = [], PLAIN
    for y, (old, new) in enumerate(zip(before, after, strict=True)):
        if old == new:
            continue
        text, styles = new
        edits = _edits(old, new)
        cursor = edits[0][0]
        output.append(f"\x1b[{y + 1};{cursor + 1}H")
        for start, end, sequence in edits:
            output.append(f"\x1b[{start - cursor}C{sequence}" if start > cursor else sequence)
            cursor = start
            while cursor < end:
                start, style = cursor, styles[cursor]
                cursor = end - len(styles[start:end].lstrip(style))
                if style != current:
                    output.append(_switch(current, current := style, color))
                output.append(text[start:cursor])
    if current != PLAIN:
        output.append(_switch(current, PLAIN, color))
    return "".join(output)


def _edits(old: Line, new: Line) -> list[_Edit]:
    """From left to right."""
    if not (is_narrow(old[0]) and is_narrow(new[0])):
        # Where characters and cells do not go one to one, only the whole line is safe.
        return [(0, len(new[0]), "")]
    changes, edits, done = _changes(old, new), [], 0
    if len(changes) - changes.count("\0") > _CELLS_A_SCROLL:
        for graph in _GRAPH.finditer(new[1]):
            start, end = graph.span()
            is_worth_it = end - start - changes.count("\0", start, end) > _CELLS_A_SCROLL
            if is_worth_it and (scroll := _scroll(old, new, start, end)):
                edits += _rewrites(changes, done, start) + scroll
                done = end
    return edits + _rewrites(changes, done, len(changes))


def _changes(old: Line, new: Line) -> str:
    """A character for each cell, which is 0 where it has not changed."""
    # Whole numbers compare 4 times as fast as cells.
    bits = 0
    for one, other in zip(old, new, strict=True):
        if one != other:
            before = int.from_bytes(one.encode("utf-16"), "little")
            bits |= before ^ int.from_bytes(other.encode("utf-16"), "little")
    # The byte order marks have cancelled out to a first character.
    return bits.to_bytes(2 * len(new[0]) + 2, "little").decode("utf-16")[1:]


def _rewrites(changes: str, start: int, end: int) -> list[_Edit]:
    return [(each.start(), each.end(), "") for each in _CHANGED_CELLS.finditer(changes, start, end)]


def _scroll(old: Line, new: Line, start: int, end: int) -> list[_Edit]:
    """For a graph that has moved left: delete its first cells, and insert as many at its end."""
    if old[1][start:end] == new[1][start:end]:
        for by in range(1, min(_LONGEST_SCROLL, (end - start) // 2)):
            # What was its newest column may have taken in more readings.
            if old[0].startswith(new[0][start : end - by - 1], start + by):
                kept = end - by - int(old[0][end - 1] != new[0][end - by - 1])
                count = by if by > 1 else ""
                return [(start, start, f"\x1b[{count}P"), (kept, end, f"\x1b[{count}@")]
    return []


@cache
def _switch(old: str, new: str, color: bool) -> str:
    codes, (attributes, old_color) = ansi_codes(new, color), STYLES[old]
    # Attributes add up, while a colour takes the last one's place.
    needs_reset = attributes or (old_color and not STYLES[new][1])
    return f"\x1b[{';'.join(['0', *codes] if needs_reset and codes else codes)}m"
