"""--once for several hosts: a line for each host, a cell for each device, and what is wrong."""

import sys
from collections import Counter
from collections.abc import Sequence

from accmon.formatting.colours import Style
from accmon.formatting.devices import named
from accmon.formatting.text import fit, shorten, width
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import phrases
from accmon.output.once.devices import DeviceRow, device_rows, gibibytes, remarks, short_name
from accmon.output.once.work import work_remarks
from accmon.output.screen import Screen

_INDENT = _GAP = "  "
_MOST_ACROSS = 4
# Room for "busy" and a short name. With tight figures, for "held" and an initial at least.
_LEAST_WORDS, _LEAST_TIGHT_WORDS = 10, 7
# Padding to this lines most hosts up with each other.
_USUAL_WORDS = 14


def host_lines(snapshot: Snapshot, screen: Screen) -> list[str]:
    name = clean(snapshot.host.name)
    if not snapshot.devices:
        states = snapshot.host.state, *(each.state for each in snapshot.backends)
        is_fault = not {"ok", "absent"}.issuperset(states)
        return screen.prose(f"{name}  {_why_empty(snapshot)}", "bad" if is_fault else "dim")
    rows = device_rows(snapshot)
    notes = [*remarks(snapshot.devices, screen, with_modes=False), *work_remarks(snapshot)]
    notes += [("plain", note) for note in phrases.host_notes(snapshot)]
    return [
        *_heading(snapshot, screen),
        *_grid(rows, screen),
        *(line for style, text in notes for line in screen.prose(text, style, _INDENT)),
    ]


def _why_empty(snapshot: Snapshot) -> str:
    if snapshot.host.state != "ok":
        return clean(f"{snapshot.host.state}: {snapshot.host.detail or 'no cause is known'}")
    if snapshot.hidden_devices:
        return "no device matches"
    failed = (each for each in snapshot.backends if each.state != "absent" and each.detail)
    return clean("; ".join(str(each.detail) for each in failed)) or "no accelerator was found"


def _heading(snapshot: Snapshot, screen: Screen) -> list[str]:
    models = Counter((short_name(each), each.memory_total_bytes) for each in snapshot.devices)
    free = [each for each in snapshot.devices if each.availability == "free"]
    facts: list[tuple[str, Style]] = [(clean(snapshot.host.name), "bold")]
    if free:
        facts.append((f"{named(free)} free", "good"))
    for (name, size), count in models.items():
        facts.append((f"{count} x {name}" + (f" ({gibibytes(size)} GiB)" if size else ""), "plain"))
    extras = [*phrases.host_load(snapshot.host)[:2], *phrases.versions(snapshot)]
    for key, value in extras:
        longer: list[tuple[str, Style]] = [*facts, (f"{key} {value}", "dim")]
        if len(screen.facts(longer)) == 1:
            facts = longer
    return screen.facts(facts)


def _figures(rows: Sequence[DeviceRow], is_tight: bool) -> list[str]:
    """The same for every host, as far as the figures allow, so that hosts line up."""
    is_mixed = len({row.device.kind for row in rows}) > 1
    parts = [
        ([clean(f"{row.device.label if is_mixed else row.device.index}:") for row in rows], 1),
        ([row.reading("utilization_percent") for row in rows], 4),
        ([_memory(row, is_tight) for row in rows], 3 if is_tight else 5),
    ]
    if any(row.device.temperature_celsius is not None for row in rows):
        parts.append(([row.reading("temperature_celsius") for row in rows], 4))
    aligned = (
        [fit(text, max(least, *map(width, texts)), right=True) for text in texts]
        for texts, least in parts
    )
    gap = "" if is_tight else " "
    return [name + gap + " ".join(cells) for name, *cells in zip(*aligned, strict=True)]


def _memory(row: DeviceRow, is_tight: bool) -> str:
    used = row.device.memory_used_bytes
    if is_tight and used is not None:
        return "<1G" if 0 < used < 1 << 30 else f"{used / (1 << 30):.0f}G"
    return gibibytes(used) + ("" if used is None else "G")


def _grid(rows: Sequence[DeviceRow], screen: Screen) -> list[str]:
    words = [clean(f"{row.device.availability} {row.owners}".rstrip()) for row in rows]
    # The figures are tightened where there would be fewer than three devices on a line.
    for is_tight in (False, True):
        figures = _figures(rows, is_tight)
        taken = len(_GAP) + width(figures[0]) + 1
        # A tight line starts with one space, which gives three cells of 27 at 80 columns.
        room = screen.width + is_tight if screen.width else sys.maxsize
        across = room // (taken + (_LEAST_TIGHT_WORDS if is_tight else _LEAST_WORDS))
        if across >= min(len(rows), 3):
            break
    across = max(min(across, len(rows), _MOST_ACROSS), 1)
    cells = min(room // across - taken, max(_USUAL_WORDS, *map(width, words)))
    lines = []
    for start in range(0, len(rows), across):
        line = ""
        for position in range(start, min(start + across, len(rows))):
            line += f"{_GAP}{figures[position]} {_words(rows[position], cells, screen)}"
        lines.append(line.rstrip().removeprefix(" " if is_tight else ""))
    return lines


def _words(row: DeviceRow, cells: int, screen: Screen) -> str:
    """Its availability and owners, padded. A name matters more than "busy", which the load says."""
    state = clean(row.device.availability)
    if state == "busy" and row.owners and width(f"{state} {row.owners}") > cells:
        return screen.paint(fit(row.owners, cells), "cool")
    text = shorten(f"{state} {row.owners}".rstrip(), cells)
    state, space, owners = text.partition(" ")
    padding = " " * (cells - width(text))
    return screen.paint(state, row.style) + space + screen.paint(owners, "cool") + padding
