"""Which files each moment of a machine comes from.

Its time is cut into slices wherever a file begins, stops or ends. A slice comes from one file, and
the others add the devices and jobs that it lacks.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import attrgetter

from msgspec import Struct

from accmon.accounts.host_accounts import HostAccounts
from accmon.report.machines import Excerpt

# Times are whole milliseconds, so a bound moved by this much passes one snapshot at most.
MARGIN = 0.0004


class Stretch(Struct, frozen=True, eq=False):
    """A period that one file covers. Both ends are included, and are in whole milliseconds."""

    excerpt: Excerpt
    first: int
    last: int
    accounts: HostAccounts


class Slice(Struct):
    """A period with the same files throughout. The first is used whole."""

    first: int
    last: int
    stretches: list[Stretch]
    # What each of the others added.
    added: list[HostAccounts] = []

    @property
    def bounds(self) -> tuple[float, float]:
        return self.first / 1000 - MARGIN, self.last / 1000 + MARGIN


def slices_of(excerpts: list[Excerpt], awake: dict[str, str]) -> list[Slice]:
    """In order of time. `awake` has the true id of each GPU that went by its bus address."""
    stretches = _stretches(excerpts)
    waiting = deque(sorted(stretches, key=lambda each: (each.first, -each.last)))
    cuts = {cut for each in stretches for cut in (each.first, each.first + 1, each.last + 1)}
    slices: list[Slice] = []
    # Of those with the same devices and jobs, only the first that has not ended can be needed.
    alike: defaultdict[object, deque[Stretch]] = defaultdict(deque)
    for first, end in pairwise(sorted(cuts)):
        while waiting and waiting[0].first == first:
            accounts = waiting[0].accounts
            alike[frozenset(accounts.devices), frozenset(accounts.jobs)].append(waiting.popleft())
        for key, group in list(alike.items()):
            while group and group[0].last < first:
                group.popleft()
            if not group:
                del alike[key]
        present = [group[0] for group in alike.values()]
        if not (needed := _needed(present, first, end - 1, awake)):
            continue
        if slices and slices[-1].stretches == needed:
            slices[-1].last = end - 1
        else:
            slices.append(Slice(first, end - 1, needed))
    return slices


def _needed(present: list[Stretch], first: int, last: int, awake: dict[str, str]) -> list[Stretch]:
    """The best stretch for that time, and then those that add a device or a job."""

    def rank(each: Stretch) -> tuple[bool, int, int, int]:
        # A first snapshot covers no time, and a file that was narrowed to some devices gives way.
        # Otherwise the one that began first is kept, so that a job's account has few seams.
        return each.first == first, -len(each.accounts.devices), each.first, -each.last

    needed: list[Stretch] = []
    devices, jobs = set[str](), set[str]()
    for each in sorted(present, key=rank):
        own_devices = {awake.get(id, id) for id in each.accounts.devices}
        other_jobs = (each.accounts.jobs[id] for id in each.accounts.jobs.keys() - jobs)
        if (
            not needed
            or not own_devices <= devices
            or any(j.first_seen <= last / 1000 and first / 1000 <= j.last_seen for j in other_jobs)
        ):
            needed.append(each)
            devices |= own_devices
            jobs |= each.accounts.jobs.keys()
    return needed


def _stretches(excerpts: list[Excerpt]) -> list[Stretch]:
    """One for each excerpt, split at its gaps if another excerpt might fill them."""
    excerpts = sorted((each for each in excerpts if each.accounts.until), key=attrgetter("first"))
    ends_before = accumulate((each.last for each in excerpts), max, initial=-math.inf)
    starts_after = [*(each.first for each in excerpts[1:]), math.inf]
    stretches: list[Stretch] = []
    for excerpt, end_before, start_after in zip(excerpts, ends_before, starts_after, strict=False):
        if end_before < excerpt.first and excerpt.last < start_after:
            stretches.append(_stretch(excerpt, excerpt.first, excerpt.last, excerpt.accounts))
        else:
            stretches += _between_gaps(excerpt)
    return stretches


def _stretch(excerpt: Excerpt, first: float, last: float, accounts: HostAccounts) -> Stretch:
    # --since and --until may lie between two milliseconds.
    ends = math.ceil(round(1000 * first, 2)), math.floor(round(1000 * last, 2))
    return Stretch(excerpt, *ends, accounts)


def _between_gaps(excerpt: Excerpt) -> Iterator[Stretch]:
    first = _first_reading(excerpt)
    gaps = sorted(
        {each.time for each in excerpt.events if each.kind == "gap" and each.time > first}
    )
    for start, end in zip([first, *gaps], [*gaps, excerpt.last + 2 * MARGIN], strict=True):
        accounts = (
            excerpt.recording.accounts(excerpt.host, start, end - MARGIN)
            if gaps
            else excerpt.accounts
        )
        if accounts.until:
            yield _stretch(excerpt, start, accounts.until, accounts)


def _first_reading(excerpt: Excerpt) -> float:
    """When its readings begin. No event marks that for a host that was unreachable at first."""
    profiles = (each.profile for each in excerpt.accounts.devices.values())
    first = min((point.start for each in profiles for point in each.points), default=excerpt.first)
    failures = (each for each in excerpt.events if each.kind == "state" and each.device is None)
    return first if any(each.time < first for each in failures) else excerpt.first
