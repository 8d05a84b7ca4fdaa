"""Which hosts of which files are one machine: those with a device in common."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

from accmon.accounts.host_accounts import HostAccounts
from accmon.model.device import id_while_asleep
from accmon.model.events import Event
from accmon.recording.query import Recording

# Any other id, such as a TPU's, is made from a bus address, which other machines have too.
_UUID = re.compile("GPU-[0-9a-fA-F-]{16,}")


class Excerpt(Struct, frozen=True, eq=False):
    """All that one file holds of a host, in the time that was asked for."""

    recording: Recording
    host: str
    first: float
    last: float
    accounts: HostAccounts
    events: list[Event]


def by_machine(excerpts: Sequence[Excerpt]) -> list[list[Excerpt]]:
    """The machines, and the excerpts of each, in the order given."""
    leaders = list(range(len(excerpts)))

    def leader_of(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for one, other in (*_pairs_by_name(excerpts), *_pairs_by_uuid(excerpts)):
        leaders[leader_of(one)] = leader_of(other)
    machines: defaultdict[int, list[Excerpt]] = defaultdict(list)
    for at, excerpt in enumerate(excerpts):
        machines[leader_of(at)].append(excerpt)
    return list(machines.values())


def _short_names(names: set[str]) -> dict[str, str]:
    """gpu01.lab.example is gpu01, unless there is a gpu01.elsewhere too."""
    shorts = {name: name.partition(".")[0] for name in names if "." in name}
    counts = Counter(shorts.values())
    return {name: each for name, each in shorts.items() if each in names and counts[each] == 1}


def _pairs_by_name(excerpts: Sequence[Excerpt]) -> Iterator[tuple[int, int]]:
    """Pairs with the same name and a common device or process, as a name alone can repeat."""
    shorts = _short_names({each.host for each in excerpts})
    names = [shorts.get(each.host, each.host) for each in excerpts]
    first_with: dict[Hashable, int] = {}
    for at, (name, excerpt) in enumerate(zip(names, excerpts, strict=True)):
        jobs = (each.job for each in excerpt.accounts.jobs.values())
        for key in (*excerpt.accounts.devices, *((job.id, job.pid) for job in jobs if job.pid)):
            yield at, first_with.setdefault((name, key), at)
        if excerpt.accounts.devices:
            first_with.setdefault(name, at)
    for at, (name, excerpt) in enumerate(zip(names, excerpts, strict=True)):
        if not excerpt.accounts.devices:
            yield at, first_with.setdefault(name, at)
        # A GPU that has not woken yet goes by its bus address.
        for device in excerpt.accounts.devices.values():
            yield at, first_with.get((name, id_while_asleep(device.bus_id)), at)


def _pairs_by_uuid(excerpts: Sequence[Excerpt]) -> Iterator[tuple[int, int]]:
    """Pairs that saw one GPU at the same time. At other times the card may have been moved."""
    spans: defaultdict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for at, excerpt in enumerate(excerpts):
        for id in filter(_UUID.fullmatch, excerpt.accounts.devices):
            # Without utilisation, as under MIG, it has no points.
            points = excerpt.accounts.devices[id].profile.points
            first = min((each.start for each in points), default=excerpt.first)
            spans[id].append((first, max((each.end for each in points), default=excerpt.last), at))
    for of_device in spans.values():
        end, holder = 0.0, 0
        for first, last, at in sorted(of_device):
            if first < end:
                yield at, holder
            end, holder = max((end, holder), (last, at))
