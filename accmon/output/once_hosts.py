"""--once for several hosts: a line for each host, a cell for each device, and what is wrong."""

import sys
from collections import Counter
from collections.abc import Sequence

from accmon.formatting import text as cells
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import ACCENT, BAD, BOLD, DIM, FREE, PLAIN, SPACE, Line, span
from accmon.output.once import OwnedDevice, device_notes, owned_devices, prose, work_notes

_INDENT = _GAP = 2
_MOST_ACROSS = 4
# Room for "busy" and a short name. With tight figures, for "held" and an initial at least.
_LEAST_WORDS, _LEAST_TIGHT_WORDS = 10, 7
# Padding to this lines most hosts up with each other.
_USUAL_WORDS = 14


def host_lines(snapshot: Snapshot, width: int | None) -> list[Line]:
    if not snapshot.devices:
        states = snapshot.host.state, *(each.state for each in snapshot.backends)
        style = DIM if {"ok", "absent"}.issuperset(states) else BAD
        return prose([(f"{clean(snapshot.host.name)}  {_why_empty(snapshot)}", style)], width)
    notes = wording.gravest_first(wording.notes_of_all(snapshot.devices, device_notes))
    notes += work_notes(snapshot)
    notes += [(text, PLAIN) for text in wording.host_notes(snapshot)]
    grid = _grid(owned_devices(snapshot), width)
    return _heading(snapshot, width) + grid + prose(notes, width, _INDENT)


def _why_empty(snapshot: Snapshot) -> str:
    if snapshot.host.state != "ok":
        return clean(f"{snapshot.host.state}: {snapshot.host.detail or 'no cause is known'}")
    if snapshot.hidden_devices:
        return "no device matches"
    failed = (each for each in snapshot.backends if each.state != "absent" and each.detail)
    return clean("; ".join(str(each.detail) for each in failed)) or "no accelerator was found"


def _heading(snapshot: Snapshot, width: int | None) -> list[Line]:
    facts = [span(clean(snapshot.host.name), BOLD)]
    if free := [each for each in snapshot.devices if each.availability == "free"]:
        facts.append(span(f"{named(free)} free", FREE))
    if waiting := wording.waiting_words([snapshot]):
        facts.append(span(waiting, ACCENT))
    models = Counter((wording.short_name(d), d.memory_total_bytes) for d in snapshot.devices)
    for (name, size), count in models.items():
        facts.append(span(f"{count} x {name}" + (f" ({units.in_gibibytes(size)})" if size else "")))
    for extra in [*wording.host_load(snapshot.host)[:2], *wording.versions(snapshot)]:
        if len(lines.flowed(longer := [*facts, span(extra, DIM)], width)) == 1:
            facts = longer
    return lines.flowed(facts, width)


def _grid(rows: Sequence[OwnedDevice], width: int | None) -> list[Line]:
    # The figures are tightened where there would be fewer than three devices on a line.
    for is_tight in (False, True):
        figures = _figures([row.device for row in rows], is_tight)
        taken = _GAP + cells.width(figures[0]) + 1
        # A tight line starts with one space, which gives three cells of 27 at 80 columns.
        indent = 1 if is_tight else _INDENT
        room = width + _GAP - indent if width else sys.maxsize
        across = room // (taken + (_LEAST_TIGHT_WORDS if is_tight else _LEAST_WORDS))
        if across >= min(len(rows), 3):
            break
    across = max(min(across, len(rows), _MOST_ACROSS), 1)
    longest = max(cells.width(_words(row)) for row in rows)
    count = min(room // across - taken, max(_USUAL_WORDS, longest))
    parts = [
        lines.join(span(figure), SPACE, _styled_words(row, count))
        for figure, row in zip(figures, rows, strict=True)
    ]
    grid = (lines.apart(parts[at : at + across]) for at in range(0, len(parts), across))
    return lines.indented(grid, indent)


def _figures(devices: Sequence[Device], is_tight: bool) -> list[str]:
    """The same for every host, as far as the figures allow, so that hosts line up."""
    is_mixed = len({each.kind for each in devices}) > 1
    parts = [
        ([clean(f"{each.label if is_mixed else each.index}:") for each in devices], 1),
        ([wording.reading(each, "utilization_percent") for each in devices], 4),
        ([_memory(each.memory_used_bytes, is_tight) for each in devices], 3 if is_tight else 5),
    ]
    if any(each.temperature_celsius is not None for each in devices):
        parts.append(([wording.reading(each, "temperature_celsius") for each in devices], 4))
    aligned = (
        [cells.fit(text, max(least, *map(cells.width, texts)), right=True) for text in texts]
        for texts, least in parts
    )
    gap = "" if is_tight else " "
    return [name + gap + " ".join(others) for name, *others in zip(*aligned, strict=True)]


def _memory(used: int | None, is_tight: bool) -> str:
    if is_tight and used is not None:
        return "<1G" if 0 < used < 1 << 30 else f"{used / (1 << 30):.0f}G"
    return units.gibibytes(used) + ("" if used is None else "G")


def _words(row: OwnedDevice) -> str:
    return clean(f"{wording.availability(row.device.availability)} {row.owners}".rstrip())


def _styled_words(row: OwnedDevice, count: int) -> Line:
    """In `count` cells. A name matters more than "busy", which the figures say."""
    if row.device.availability == "busy" and row.owners and cells.width(_words(row)) > count:
        return span(cells.fit(row.owners, count), ACCENT)
    state, _, owners = cells.shorten(_words(row), count).partition(" ")
    return lines.fit(lines.apart((span(state, row.style), span(owners, ACCENT)), SPACE), count)
