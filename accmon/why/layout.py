"""An answer as lines, for `accmon why` and for the live view."""

from collections.abc import Iterator

from accmon.formatting import units
from accmon.formatting.text import shorten, width
from accmon.formatting.words import capitalized
from accmon.model.text import clean
from accmon.output import lines
from accmon.output.lines import ACCENT, BOLD, DIM, GOOD, PLAIN, WARN, Line, join, span
from accmon.why.answer import Answer
from accmon.why.places import Group

_LABEL_CELLS = 7
_UNLIMITED_CELLS = 1 << 12
_LONGEST_SOURCE_CELLS = 80
# A line is shown from this share of the time on. The main threads' largest always is.
_NOTABLE_PERCENT = 10
_LINES_OF_MAIN_THREADS, _LINES_OF_OTHERS = 3, 2


def as_lines(answer: Answer, cells: int | None, with_title: bool = True) -> list[Line]:
    """The answer, wrapped to `cells` columns unless that is None."""
    cells = cells or _UNLIMITED_CELLS
    room = cells - _LABEL_CELLS - 2
    diagnosis, gathered = answer.diagnosis, answer.gathered
    facts = dict(diagnosis.facts)
    if gathered.server_text:
        facts["Server"] = gathered.server_text
    rows = [(label, lines.wrapped(clean(text), room)) for label, text in facts.items()]
    rows.append(("Where", list(_where(answer, room))))
    for label, text, style in ("Try", diagnosis.advice, BOLD), ("Note", gathered.note, PLAIN):
        rows.append((label, lines.wrapped(clean(text), room, style) if text else []))
    found = _headline(answer, cells, with_title)
    for label, body in rows:
        if body:
            found += lines.hanging(span(f"  {label:{_LABEL_CELLS}}", DIM), body)
    return found


def _headline(answer: Answer, cells: int, with_title: bool) -> list[Line]:
    diagnosis = answer.diagnosis
    summary = f"{clean(diagnosis.summary)}."
    if diagnosis.is_healthy:
        summary += " Nothing is wrong."
    style = GOOD if diagnosis.is_healthy else PLAIN if diagnosis.limit == "unknown" else WARN
    if not with_title:
        return lines.wrapped(capitalized(summary), cells, style)
    title = f"{answer.title}:"
    if width(f"{title} {summary}") <= cells:
        return [join(span(title, BOLD), lines.SPACE, span(summary, style))]
    below = lines.indented(lines.wrapped(summary, cells - 2, style), 2)
    return [*lines.wrapped(title, cells, BOLD), *below]


def _where(answer: Answer, cells: int) -> Iterator[Line]:
    locations, no_stacks = answer.gathered.locations, answer.gathered.no_stacks
    if locations.odd_ranks:
        yield from lines.wrapped(clean(locations.odd_ranks), cells)
    for group in locations.groups:
        yield from _lines_of(group, cells)
    if no_stacks:
        lead = "some stacks are missing" if locations.groups else "no stacks"
        yield from lines.wrapped(clean(f"{lead}: {no_stacks.text}"), cells)


def _lines_of(group: Group, cells: int) -> Iterator[Line]:
    spots = [each for each in group.spots if each.place.percent >= _NOTABLE_PERCENT]
    if group.name:
        lead, spots = f"in {group.name}, ", spots[:_LINES_OF_OTHERS]
    else:
        lead, spots = "", spots[:_LINES_OF_MAIN_THREADS] or [group.spots[0]]
    percents = [units.percent(each.place.percent) for each in spots]
    for spot, percent in zip(spots, percents, strict=True):
        start = f"{lead}{percent:>{len(percents[0])}}  "
        code = shorten(clean(spot.source or spot.place.function), _LONGEST_SOURCE_CELLS)
        line = join(span(start), span(clean(spot.label), ACCENT), lines.GAP, span(code))
        yield lines.fit(line, cells) if lines.width(line) > cells else line
        lead = " " * len(lead)
