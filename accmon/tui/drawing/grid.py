"""A host's devices, in whichever form the layout has."""

from collections.abc import Sequence

from accmon.formatting.devices import named
from accmon.model.text import clean
from accmon.tui.drawing import lines, notes, panels, rows
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.layout import Layout
from accmon.tui.drawing.lines import WARN, Line
from accmon.tui.drawing.notes import Note


def draw(
    cards: Sequence[Card],
    graphs: Graphs,
    layout: Layout,
    width: int,
    first_row: int = 0,
    selected: int | None = None,
) -> list[Line]:
    form, columns, rows_in_view, height, *_ = layout
    cells, first = width // columns, first_row * columns
    in_view = list(enumerate(cards))[first : first + rows_in_view * columns]
    if form == "panels":
        blocks = [panels.panel(card, graphs, cells, height, at == selected) for at, card in in_view]
    else:
        devices = [card.device for card in cards]
        widths = rows.widths_of(devices, cells)
        if form == "compact":
            axis = rows.compact_axis(widths, graphs.window, cells)
            blocks = [[axis]] * columns * layout.title_height
            blocks += [
                rows.compact(card, graphs, widths, cells, height, at == selected)
                for at, card in in_view
            ]
        else:
            drawn = [rows.titles(devices, widths, graphs.window)] * columns
            drawn += [rows.line(card, graphs, widths, at == selected) for at, card in in_view]
            blocks = [[lines.fit(each, cells)] for each in drawn]
    groups = (blocks[at : at + columns] for at in range(0, len(blocks), columns))
    return [line for group in groups for line in lines.side_by_side(group)]


def notes_under(cards: Sequence[Card], layout: Layout) -> list[Note]:
    """What the form has no room to say, each once, the gravest first."""
    devices = [card.device for card in cards]
    # A panel says its own notes, but a failure's cause and fix may not fit beside its graphs.
    about = filter(notes.has_failed, devices) if layout.form == "panels" else devices
    return sorted(notes.of_devices(about) + finding_notes(cards), key=notes.gravest_first)


def finding_notes(cards: Sequence[Card]) -> list[Note]:
    found = []
    for finding in dict.fromkeys(each for card in cards for each in card.findings):
        places = [card for card in cards if finding in card.findings]
        owners = (o for o in places[0].owners if o.job and finding in o.job.findings)
        whose = next((f", {each.user} {each.name}" for each in owners), "")
        found.append((clean(f"{named(c.device for c in places)}{whose}: {finding.summary}"), WARN))
    return found
