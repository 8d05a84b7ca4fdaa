"""What a screen says where its numbers are missing, old, hidden or not to be trusted."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from accmon.accounts.hosts import HostState
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.outcome import outcome_of
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import BAD, BADGE, DIM, WARN, Line, span
from accmon.output.wording import Note
from accmon.tui.drawing.device_text import DeviceCard, has_failed

_MOST_LINES_A_NOTE = 3
_MOST_FAILURES, _FAILURE_SECONDS = 2, 600
_HOW_TO_READ = lines.join(span(" f", lines.TITLE), span(" more", DIM))


def under_devices(cards: Sequence[DeviceCard], form: str) -> list[Note]:
    """What the form has no room to say, each once, the gravest first."""
    devices = [card.device for card in cards]
    # A panel says its own notes, but a failure's cause and fix may not fit beside its graphs.
    about = filter(has_failed, devices) if form == "panels" else devices
    return wording.gravest_first(wording.notes_of_all(about) + of_findings(cards))


def of_findings(cards: Sequence[DeviceCard]) -> list[Note]:
    found = []
    for finding in dict.fromkeys(each for card in cards for each in card.findings):
        places = [card for card in cards if finding in card.findings]
        owners = (o for o in places[0].owners if o.job and finding in o.job.findings)
        whose = next((f", {each.user} {each.name}" for each in owners), "")
        found.append((clean(f"{named(c.device for c in places)}{whose}: {finding.summary}"), WARN))
    return found


def is_failure(event: Event) -> bool:
    return event.kind == "job_ended" and event.job is not None and outcome_of(event.job).is_failure


def of_failed_jobs(host_state: HostState, now: float) -> list[Note]:
    """The latest few, for a while, since their processes have left the table without a word."""
    recent = takewhile(lambda end: now - end.time < _FAILURE_SECONDS, reversed(host_state.job_ends))
    return [(clean(end.text), BAD) for end in islice(filter(is_failure, recent), _MOST_FAILURES)]


def fitted(notes: list[Note], width: int, room: int) -> list[Line]:
    """In at most `room` lines. Each note gets one line before any gets a second.

    If anything is cut or left out, the last line ends with the key that shows it all.
    """
    if room <= 0:
        return []
    spare, drawn = room - len(notes), []
    for text, style in notes[:room]:
        most = min(spare + 1, _MOST_LINES_A_NOTE)
        wrapped = lines.wrapped(text, width - 2, style, most) if spare > 0 else [span(text, style)]
        spare -= len(wrapped) - 1
        drawn += wrapped
    if len(notes) > room or any(lines.width(each) >= width for each in drawn):
        left_out = span(f" (+{len(notes) - room})" if len(notes) > room else "", DIM)
        hint = lines.join(_HOW_TO_READ, left_out)
        drawn[-1] = lines.join(lines.fit(drawn[-1], width - 2 - lines.width(hint)), hint)
    return lines.indented(drawn)


def failures(devices: Iterable[Device]) -> list[str]:
    texts = []
    for device in filter(has_failed, devices):
        state_and_cause, _ = wording.device_notes(device)[0]
        texts.append(f"{clean(device.label)} is {state_and_cause}")
    return texts


def age_of_readings(host_state: HostState) -> str | None:
    """How old the last readings are, for a host that gave some and gives none now."""
    if host_state.latest and host_state.last_good and host_state.latest.host.state != "ok":
        return units.duration(max(host_state.latest.timestamp - host_state.last_good.timestamp, 1))
    return None


def outage(host_state: HostState) -> str | None:
    """Why the host gives no readings, if it gives none."""
    if host_state.latest is None or (host := host_state.latest.host).state == "ok":
        return None
    return clean(f"{host_state.host}: {host.detail or host.state}")


def troubles(host_state: HostState, devices: Iterable[Device], width: int) -> list[Line]:
    """The host's outage, or else the failures among these devices."""
    texts = [reason] if (reason := outage(host_state)) else failures(devices)
    return [line for text in texts for line in lines.paragraph(text, width, BAD)]


def filter_line(
    filters: Filters, search: str, only_user: str | None, **counts: tuple[int, int]
) -> list[Line]:
    """Says which filters are on. For each noun, `counts` has how many are shown and exist."""
    names = [f"/{search}"] if search else []
    for key, values in filters._asdict().items():
        if values:
            names.append(f"--{key[:-1]} {','.join(map(str, values))}")
    if only_user:
        names.append(f"only {only_user}'s (u)")
    if not names:
        return []
    hidden = [f"{n - shown} of {n} {noun}" for noun, (shown, n) in counts.items() if shown < n]
    return [span(clean(f" Hiding {' and '.join(hidden) or 'nothing'}: {', '.join(names)} "), BADGE)]
