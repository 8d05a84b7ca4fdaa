"""What a screen says where its numbers are missing, old or not to be trusted."""

from collections.abc import Iterable

from accmon.accounts.watch import Watch
from accmon.formatting import units
from accmon.model.snapshot import Device
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import BAD, Line


def has_failed(device: Device) -> bool:
    """A state that this accmon does not know counts as a failure."""
    return device.state not in ("ok", "asleep")


def failures(devices: Iterable[Device]) -> list[str]:
    texts = []
    for device in filter(has_failed, devices):
        _, state_and_cause = phrases.device_notes(device)[0]
        texts.append(f"{clean(device.label)} is {state_and_cause}")
    return texts


def age_of_readings(watch: Watch) -> str | None:
    """How old the last readings are, for a host that gave some and gives none now."""
    if watch.latest and watch.last_good and watch.latest.host.state != "ok":
        return units.duration(max(watch.latest.timestamp - watch.last_good.timestamp, 1))
    return None


def outage(watch: Watch) -> str | None:
    """Why the host gives no readings, if it gives none."""
    if watch.latest is None or (host := watch.latest.host).state == "ok":
        return None
    return clean(f"{watch.host}: {host.detail or host.state}")


def troubles(watch: Watch, devices: Iterable[Device], width: int) -> list[Line]:
    """The host's outage, or else the failures among these devices."""
    texts = [reason] if (reason := outage(watch)) else failures(devices)
    return [line for text in texts for line in lines.paragraph(text, width, BAD)]
