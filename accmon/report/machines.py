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


class Share(Struct, frozen=True, eq=False):
    """All that one file holds of a host, in the time that was asked for."""

    recording: Recording
    host: str
    first: float
    last: float
    accounts: HostAccounts
    events: list[Event]


def by_machine(shares: Sequence[Share]) -> list[list[Share]]:
    """The machines, and the shares of each, in the order given."""
    leaders = list(range(len(shares)))

    def leader_of(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for one, other in (*_pairs_by_name(shares), *_pairs_by_uuid(shares)):
        leaders[leader_of(one)] = leader_of(other)
    machines: defaultdict[int, list[Share]] = defaultdict(list)
    for at, share in enumerate(shares):
        machines[leader_of(at)].append(share)
    return list(machines.values())


def _short_names(names: set[str]) -> dict[str, str]:
    """gpu01.lab.example is gpu01, unless there is a gpu01.elsewhere too."""
    shorts = {name: name.partition(".")[0] for name in names if "." in name}
    counts = Counter(shorts.values())
    return {name: each for name, each in shorts.items() if each in names and counts[each] == 1}


def _pairs_by_name(shares: Sequence[Share]) -> Iterator[tuple[int, int]]:
    """Those with one name, and a device or a process in common. Two machines may share a name."""
    shorts = _short_names({each.host for each in shares})
    names = [shorts.get(each.host, each.host) for each in shares]
    first_with: dict[Hashable, int] = {}
    for at, (name, share) in enumerate(zip(names, shares, strict=True)):
        jobs = (each.job for each in share.accounts.jobs.values())
        for key in (*share.accounts.devices, *((job.id, job.pid) for job in jobs if job.pid)):
            yield at, first_with.setdefault((name, key), at)
        if share.accounts.devices:
            first_with.setdefault(name, at)
    for at, (name, share) in enumerate(zip(names, shares, strict=True)):
        if not share.accounts.devices:
            yield at, first_with.setdefault(name, at)
        # A GPU that has not woken yet goes by its bus address.
        for device in share.accounts.devices.values():
            yield at, first_with.get((name, id_while_asleep(device.bus_id)), at)


def _pairs_by_uuid(shares: Sequence[Share]) -> Iterator[tuple[int, int]]:
    """Those that had a GPU at the same time. At another, it may have been in another machine."""
    spans: defaultdict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for at, share in enumerate(shares):
        for id in filter(_UUID.fullmatch, share.accounts.devices):
            # Without a load, as under MIG, it has no points.
            points = share.accounts.devices[id].profile.points
            first = min((each.start for each in points), default=share.first)
            spans[id].append((first, max((each.end for each in points), default=share.last), at))
    for of_device in spans.values():
        end, holder = 0.0, 0
        for first, last, at in sorted(of_device):
            if first < end:
                yield at, holder
            end, holder = max((end, holder), (last, at))
