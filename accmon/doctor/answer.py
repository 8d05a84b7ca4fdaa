"""Will a job start here? The answer follows from the effects that the checks report."""

import re

from msgspec import Struct
from msgspec.structs import replace

from accmon.formatting.words import named
from accmon.model.checks import Effect, Result, in_words
from accmon.model.snapshot import Device


class Decision(Struct, frozen=True):
    can_start: bool | None
    summary: str
    # Where a job cannot start, or that is unknown: the results that say why.
    reasons: tuple[Result, ...] = ()


def decide(devices: tuple[Device, ...], results: list[Result], untried: str) -> Decision:
    """`results` come with the root causes first. `untried` says why nothing may have been tried."""

    def having(*effects: Effect) -> list[Result]:
        return [each for each in results if each.effect in effects]

    def ids(*effects: Effect) -> set[str]:
        return {id for each in having(*effects) for id in each.devices}

    if not devices:
        return _without_devices(results, having("starts"), having("stops"), having("unknown"))
    stopped = ids("stops", "in_use")
    ready = ids("ran") | (ids("starts") - stopped - ids("unknown"))
    if usable := [device for device in devices if device.id in ready]:
        return Decision(True, f"A job can start here, on {named(usable)}.")
    wanted = {device.id for device in devices}
    if wanted <= stopped:
        reasons = _covering(wanted, having("stops") + having("in_use"))
        has_alarm = any(each.status in ("fail", "warn") for each in results)
        if has_alarm or any(each.effect == "stops" for each in reasons):
            return _cannot(reasons)
        if wanted <= ids("starts") - ids("unknown"):
            return _cannot(reasons, "This machine is well, and in use.")
        return _cannot(reasons, "No fault was found here, and the machine is in use.")
    doubts = [each for each in having("unknown") if (wanted - stopped) & set(each.devices)]
    return _unknown(doubts[:1] or [Result("skip", untried)])


def _without_devices(
    results: list[Result], starts: list[Result], stops: list[Result], doubts: list[Result]
) -> Decision:
    if starts:
        return Decision(True, "A job can start here, on devices that accmon cannot read.")
    failures = [each for each in results if each.status == "fail" and each.effect is None]
    if reasons := stops or failures:
        return _cannot(reasons[:1])
    return _unknown(doubts[:1] or [Result("skip", "No device is listed.")])


def _covering(wanted: set[str], stops: list[Result]) -> list[Result]:
    """As few as explain every device. One that only hides a device comes last."""
    chosen, left = [], set(wanted)
    for result in sorted(
        stops, key=lambda each: (each.status == "pass", -len(wanted & set(each.devices)))
    ):
        if left & set(result.devices):
            chosen.append(result)
            left -= set(result.devices)
    return chosen


def _cannot(reasons: list[Result], opening: str = "A job cannot start here.") -> Decision:
    return Decision(False, f"{opening} {_told(reasons)}", tuple(reasons))


def _unknown(reasons: list[Result]) -> Decision:
    summary = f"Whether a job can start here could not be checked. {_told(reasons)}"
    return Decision(None, summary, tuple(reasons))


def _told(reasons: list[Result]) -> str:
    return in_words(replace(each, summary=_first_sentence(each.summary)) for each in reasons)


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) ", text)[0]
