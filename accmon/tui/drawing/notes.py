"""What a screen says where its numbers are missing, old or not to be trusted."""

from collections.abc import Iterable

from accmon.accounts.hosts import HostState
from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.output import phrases
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import BAD, DIM, PLAIN, WARN, Line, span

# A text, and its style.
Note = tuple[str, str]

_MOST_LINES_A_NOTE = 3
_HOW_TO_READ = lines.join(span(" f", lines.TITLE), span(" more", DIM))


def has_failed(device: Device) -> bool:
    """A state that this accmon does not know counts as a failure."""
    return device.state not in ("ok", "asleep")


def of_device(device: Device) -> list[Note]:
    """The gravest first."""
    return [(text, lines.TONES[severity]) for severity, text in phrases.device_notes(device)]


def of_devices(devices: Iterable[Device]) -> list[Note]:
    """Each once, after the devices that it is about."""
    about: dict[Note, list[Device]] = {}
    for device in devices:
        for note in of_device(device):
            about.setdefault(note, []).append(device)
    return [(f"{named(each)}: {text}", style) for (text, style), each in about.items()]


def gravest_first(note: Note) -> tuple[bool, bool]:
    return note[1] != BAD, note[1] == PLAIN


def has_problem(device: Device) -> bool:
    return any(style in (BAD, WARN) for _, style in of_device(device))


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
        _, state_and_cause = phrases.device_notes(device)[0]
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
