"""The doctor's report on one host: the answer, and an entry for each check."""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from accmon.doctor import answer
from accmon.doctor.checks import Observation
from accmon.doctor.places import Place
from accmon.model import secrets
from accmon.model.checks import GRAVEST_FIRST, Result, Status, in_words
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
        return self.status in ("fail", "warn")


class Report(Struct, frozen=True):
    """The field names here and above are the keys of `doctor --json`."""

    schema: int
    simulated: bool
    answer: Answer
    checks: tuple[Entry, ...]

    @property
    def alarms(self) -> int:
        return len([each for each in self.checks if each.is_alarm])


def build(snapshot: Snapshot, observations: list[Observation], place: Place) -> Report:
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
    decision = answer.decide(snapshot.devices, of_machine, untried)
    by_check: dict[tuple[str, int | None], list[Result]] = {}
    for each in observations:
        result = each.result
        if decision.can_start is False and result.effect == "stops" and result in decision.reasons:
            result = replace(result, status="fail")
        elif decision.can_start and not snapshot.devices and each.id == "driver":
            # Jobs run, and only the watching of them does not.
            result = replace(result, status="warn")
        by_check.setdefault((each.id, each.pid), []).append(result)
    entries = [_entry(id, results, place) for (id, _), results in by_check.items()]
    fix = place.word([each.fix for each in decision.reasons if each.fix])
    told = Answer(decision.can_start, safe_to_paste(decision.summary), fix and safe_to_paste(fix))
    return Report(SCHEMA, snapshot.simulated, told, gravest_first(entries))


def _entry(id: str, results: list[Result], place: Place) -> Entry:
    """Beside trouble, passes are left out."""
    ordered = sorted(results, key=lambda each: GRAVEST_FIRST.index(each.status))
    status = ordered[0].status
    told = [each for each in ordered if each.status != "pass" or status not in ("fail", "warn")]
    fix = place.word([each.fix for each in told if each.fix and each.status != "pass"])
    return Entry(id, status, safe_to_paste(in_words(told)), fix and safe_to_paste(fix))


def gravest_first(entries: list[Entry]) -> tuple[Entry, ...]:
    return tuple(sorted(entries, key=lambda entry: GRAVEST_FIRST.index(entry.status)))


def safe_to_paste(text: str) -> str:
    """Home directories carry user names."""
    home = os.path.expanduser("~")
    text = re.sub(r"/proc/[0-9]+/root(?=/)", "", text)
    text = text.replace(home + os.sep, "~" + os.sep) if len(home) > 1 else text
    return "\n".join(map(clean, re.sub(r"(?<![\w/])/home/[^/\s]+", "/home/USER", text).split("\n")))
