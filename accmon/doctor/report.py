"""The doctor's report on one host: whether a job can start, and an entry for each check.

The answer follows from the effects that the checks report. Fixes are worded for where the user is.
"""

import os
import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.doctor.results import ALARMS, GRAVEST_FIRST, Effect, Fix, Observation, Result, Status
from accmon.formatting.words import named
from accmon.model import secrets
from accmon.model.device import Device
from accmon.model.snapshot import SCHEMA, Snapshot
from accmon.model.text import clean


class Answer(Struct, frozen=True):
    # None where it could not be checked.
    can_start: bool | None
    summary: str
    fix: str | None


class Entry(Struct, frozen=True, omit_defaults=True):
    """What one check found."""

    id: str
    status: Status
    summary: str
    fix: str | None
    # Only in a report on several hosts.
    hosts: tuple[str, ...] = ()

    @property
    def is_alarm(self) -> bool:
        return self.status in ALARMS


class DoctorReport(Struct, frozen=True):
    """The field names here and above are the keys of `doctor --json`."""

    schema: int
    simulated: bool
    answer: Answer
    checks: tuple[Entry, ...]

    @property
    def alarms(self) -> int:
        return len([each for each in self.checks if each.is_alarm])


class Surroundings(Struct, frozen=True):
    """Where the user is. The defaults are for another host, of which none of this is known."""

    in_container: bool = False
    in_slurm_job: bool = False
    on_wsl: bool = False
    on_windows: bool = False
    lacks_root: bool = False

    def word(self, fixes: list[Fix | str]) -> str | None:
        """Each fix once. Those that need root come last, followed by what that means here."""
        plain, privileged = [], []
        for fix in (Fix(each) if isinstance(each, str) else each for each in fixes):
            if (own := self._own_text(fix)) or not fix.needs_root:
                plain.append(own or fix.text)
            else:
                privileged.append(fix.text)
        if privileged and self._how_to_be_root:
            privileged.append(self._how_to_be_root)
        return " ".join(dict.fromkeys(plain + privileged)) or None

    def _own_text(self, fix: Fix) -> str | None:
        texts = (
            (self.in_slurm_job, fix.in_slurm_job),
            (self.in_container, fix.in_container),
            (self.on_wsl, fix.on_wsl),
            (self.on_windows, fix.on_windows),
        )
        return next((text for applies, text in texts if applies and text), None)

    @property
    def _how_to_be_root(self) -> str | None:
        if self.in_slurm_job:
            return (
                "A Slurm job cannot do that: tell the cluster's administrators, and meanwhile "
                "submit with --exclude for this node."
            )
        if self.on_windows:
            return "That may need an administrator."
        if self.on_wsl:
            return "On WSL the GPU and its driver belong to Windows, so do that there."
        if self.in_container:
            return "That is for root on the host, and cannot be done in this container."
        return "That needs root: use sudo, or ask the administrator." if self.lacks_root else None


class _Decision(Struct, frozen=True):
    can_start: bool | None
    summary: str
    # Where a job cannot start, or that is unknown: the results that say why.
    reasons: tuple[Result, ...] = ()


def build(
    snapshot: Snapshot, observations: list[Observation], surroundings: Surroundings
) -> DoctorReport:
    """`snapshot` holds the devices that the answer is to be about."""
    wanted = {device.id for device in snapshot.devices}
    # One by one, since a secret after a quotation mark takes the rest of its text with it.
    observations = [
        replace(each, result=replace(each.result, summary=secrets.hide(each.result.summary)))
        for each in observations
        if not each.result.devices or wanted & {*each.result.devices}
    ]
    untried = "Nothing was tried on its devices."
    if snapshot.simulated:
        untried = "Nothing can be tried on a simulated machine."
    of_machine = [each.result for each in observations if each.pid is None]
    decision = _decide(snapshot.devices, of_machine, untried)
    by_check: dict[tuple[str, int | None], list[Result]] = {}
    for each in observations:
        result = each.result
        if decision.can_start is False and result.effect == "stops" and result in decision.reasons:
            result = replace(result, status="fail")
        elif decision.can_start and not snapshot.devices and each.id == "driver":
            # Jobs run, and only the watching of them does not.
            result = replace(result, status="warn")
        by_check.setdefault((each.id, each.pid), []).append(result)
    entries = [_entry(id, results, surroundings) for (id, _), results in by_check.items()]
    fix = surroundings.word([each.fix for each in decision.reasons if each.fix])
    told = Answer(decision.can_start, safe_to_paste(decision.summary), fix and safe_to_paste(fix))
    return DoctorReport(SCHEMA, snapshot.simulated, told, gravest_first(entries))


def here() -> Surroundings:
    return Surroundings(
        in_container=system.in_container(),
        in_slurm_job="SLURM_JOB_ID" in os.environ,
        on_wsl=system.on_wsl(),
        on_windows=system.IS_WINDOWS,
        lacks_root=system.own_user_id() != 0,
    )


def gravest_first(entries: list[Entry]) -> tuple[Entry, ...]:
    return tuple(sorted(entries, key=lambda entry: GRAVEST_FIRST.index(entry.status)))


def safe_to_paste(text: str) -> str:
    """Home directories carry user names."""
    home = os.path.expanduser("~")
    text = re.sub(r"/proc/[0-9]+/root(?=/)", "", text)
    text = text.replace(home + os.sep, "~" + os.sep) if len(home) > 1 else text
    return "\n".join(map(clean, re.sub(r"(?<![\w/])/home/[^/\s]+", "/home/USER", text).split("\n")))


def _entry(id: str, results: list[Result], surroundings: Surroundings) -> Entry:
    """Beside trouble, passes are left out."""
    ordered = sorted(results, key=lambda each: GRAVEST_FIRST.index(each.status))
    status = ordered[0].status
    told = [each for each in ordered if each.status != "pass" or status not in ALARMS]
    fix = surroundings.word([each.fix for each in told if each.fix and each.status != "pass"])
    return Entry(id, status, safe_to_paste(_in_words(told)), fix and safe_to_paste(fix))


def _decide(devices: tuple[Device, ...], results: list[Result], untried: str) -> _Decision:
    """`results` come with the root causes first. `untried` says why nothing may have been tried."""

    def having(*effects: Effect) -> list[Result]:
        return [each for each in results if each.effect in effects]

    def ids(*effects: Effect) -> set[str]:
        return {id for each in having(*effects) for id in each.devices}

    if not devices:
        if having("starts"):
            return _Decision(True, "A job can start here, on devices that accmon cannot read.")
        failures = [each for each in results if each.status == "fail" and each.effect is None]
        if reasons := having("stops") or failures:
            return _cannot(reasons[:1])
        return _unknown(having("unknown")[:1] or [Result("skip", "No device is listed.")])
    stopped = ids("stops", "in_use")
    ready = ids("ran") | (ids("starts") - stopped - ids("unknown"))
    if usable := [device for device in devices if device.id in ready]:
        return _Decision(True, f"A job can start here, on {named(usable)}.")
    wanted = {device.id for device in devices}
    if wanted <= stopped:
        reasons = _covering(wanted, having("stops") + having("in_use"))
        has_alarm = any(each.status in ALARMS for each in results)
        if has_alarm or any(each.effect == "stops" for each in reasons):
            return _cannot(reasons)
        if wanted <= ids("starts") - ids("unknown"):
            return _cannot(reasons, "This machine is well, and in use.")
        return _cannot(reasons, "No fault was found here, and the machine is in use.")
    doubts = [each for each in having("unknown") if (wanted - stopped) & set(each.devices)]
    return _unknown(doubts[:1] or [Result("skip", untried)])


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


def _cannot(reasons: list[Result], opening: str = "A job cannot start here.") -> _Decision:
    return _Decision(False, f"{opening} {_told(reasons)}", tuple(reasons))


def _unknown(reasons: list[Result]) -> _Decision:
    summary = f"Whether a job can start here could not be checked. {_told(reasons)}"
    return _Decision(None, summary, tuple(reasons))


def _told(reasons: list[Result]) -> str:
    """The first sentence of each."""
    return _in_words(replace(r, summary=re.split(r"(?<=\.) ", r.summary)[0]) for r in reasons)


def _in_words(results: Iterable[Result]) -> str:
    parts, lead = [], ""
    for result_lead, summary in dict.fromkeys((each.lead, each.summary) for each in results):
        parts.append(summary if result_lead == lead else result_lead + summary)
        lead = result_lead
    return " ".join(parts)
