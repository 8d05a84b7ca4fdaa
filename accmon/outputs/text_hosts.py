"""--once for several hosts: a line for each host, a cell for each device, and what is wrong."""

import sys
from collections import Counter
from collections.abc import Sequence

from accmon.formatting.colours import Style
from accmon.formatting.devices import named
from accmon.formatting.text import fit, shorten, width
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.outputs.screen import Screen
from accmon.outputs.text_devices import DeviceRow, device_rows, gibibytes, remarks, short_name
from accmon.outputs.text_work import work_remarks

_INDENT = _GAP = "  "
_MOST_ACROSS = 4
# Room for "busy" and a short name.
_LEAST_WORDS = 10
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


def _figures(rows: Sequence[DeviceRow], with_heat: bool) -> list[str]:
    """The same for every host, as far as the figures allow, so that hosts line up."""
    is_mixed = len({row.device.kind for row in rows}) > 1
    parts = [
        ([clean(f"{row.device.label if is_mixed else row.device.index}:") for row in rows], 1),
        ([row.reading("utilization_percent") for row in rows], 4),
        ([_memory(row) for row in rows], 5),
    ]
    if with_heat and any(row.device.temperature_celsius is not None for row in rows):
        parts.append(([row.reading("temperature_celsius") for row in rows], 4))
    aligned = (
        [fit(text, max(least, *map(width, texts)), right=True) for text in texts]
        for texts, least in parts
    )
    return [" ".join(cells) for cells in zip(*aligned, strict=True)]


def _memory(row: DeviceRow) -> str:
    used = row.device.memory_used_bytes
    return gibibytes(used) + ("" if used is None else "G")


def _grid(rows: Sequence[DeviceRow], screen: Screen) -> list[str]:
    words = [clean(f"{row.device.availability} {row.owners}".rstrip()) for row in rows]
    # Temperatures go where keeping them would leave fewer than three devices on a line.
    for with_heat in (True, False):
        figures = _figures(rows, with_heat)
        taken = len(_GAP) + width(figures[0]) + 1
        across = (screen.width or sys.maxsize) // (taken + _LEAST_WORDS)
        if across >= min(len(rows), 3):
            break
    across = max(min(across, len(rows), _MOST_ACROSS), 1)
    cells = screen.width // across - taken if screen.width else sys.maxsize
    cells = min(cells, max(_USUAL_WORDS, *map(width, words)))
    lines = []
    for start in range(0, len(rows), across):
        line = ""
        for position in range(start, min(start + across, len(rows))):
            text = shorten(words[position], cells)
            state, space, owners = text.partition(" ")
            shown = screen.paint(state, rows[position].style) + space + screen.paint(owners, "cool")
            padding = " " * (cells - width(text))
            line += f"{_GAP}{figures[position]} {shown}{padding}"
        lines.append(line.rstrip())
    return lines
