"""What each rule is given, and what the rules share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from accmon.accounts.findings.minutes import Minute, Past, Use
from accmon.accounts.usage import Place
from accmon.formatting.words import named
from accmon.model.snapshot import Finding, FindingKind, Job, Snapshot
from accmon.model.times import epoch, instant

# Longer than a compilation, a checkpoint or an evaluation usually takes, and short enough that
# a pattern is found within 15 minutes.
LASTING_SECONDS = 12 * 60
# A finding stands while one of this many last minutes shows it, so that it does not flap.
_GRACE_MINUTES = 3

Item = TypeVar("Item")


class Part(NamedTuple):
    """The job on one device. `uses` go with the case's minutes, and are None where unknown."""

    place: Place
    past: Past
    uses: list[Use | None]

    @property
    def known(self) -> list[Use]:
        return [use for use in self.uses if use]

    @property
    def percent(self) -> float:
        return mean(use.percent for use in self.known)


class Case(Struct):
    snapshot: Snapshot
    job: Job
    now: float
    # The oldest first.
    minutes: Sequence[Minute]
    parts: list[Part]
    last_worked: float
    # The findings of a minute ago, by kind.
    standing: dict[FindingKind, Finding]

    @property
    def is_long_enough(self) -> bool:
        return minutes_in(self.minutes, LASTING_SECONDS) is not None

    def lasts(self, kind: FindingKind, shows: Sequence[bool]) -> bool:
        """Whether a pattern that these minutes show, or do not, is a finding."""
        if kind in self.standing:
            return any(shows[-_GRACE_MINUTES:])
        return shows[0] and shows[-1] and shows.count(True) >= 0.8 * len(shows)

    def since(self, kind: FindingKind, began: float | None = None) -> float:
        if kind in self.standing:
            return epoch(self.standing[kind].since)
        return self.minutes[0].start if began is None else began

    def finding(
        self, kind: FindingKind, parts: Iterable[Part], summary: str, began: float | None = None
    ) -> Finding:
        devices = tuple(part.place.device.id for part in parts)
        return Finding(kind, instant(self.since(kind, began)), devices, summary)


def minutes_in(minutes: Sequence[Minute], seconds: float) -> int | None:
    """How many of the last minutes cover that time, and three at least. None if there are fewer."""
    # Ticks come a little early or late.
    wanted, covered = 990 * seconds, 0
    for count, minute in enumerate(reversed(minutes), 1):
        covered += minute.milliseconds
        if covered >= wanted and count >= 3:
            return count
    return None


def split(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    return [items[n * len(items) // count : (n + 1) * len(items) // count] for n in range(count)]


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed)


def names(parts: Sequence[Part]) -> str:
    return named(part.place.device for part in parts)
