"""How much of a device's memory its `--share` claims have been promised, and have yet to take."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from accmon import system
from accmon.model.device import Device
from accmon.model.snapshot import Process
from accmon.system.claims import Share


class SharedMemory(NamedTuple):
    # The driver calls it free.
    promised_bytes: int
    # As in `Share`.
    untraced_bytes: int


def shared_memory(device: Device, rows: Sequence[Process], shares: Sequence[Share]) -> SharedMemory:
    """`shares` are the device's."""
    taken: Counter[Share | None] = Counter()
    for row in rows:
        if row.device == device.id and row.started:
            taken[_share_of(row.pid, shares)] += row.device_memory_bytes or 0
    untraced = max((device.memory_used_bytes or 0) - taken.total(), 0)
    # Under hidepid or in a container, a share's processes cannot be told. Memory that has been
    # taken since the shares began, by nobody who can be seen, is then likely theirs.
    grown = max(untraced - max((each.untraced_bytes for each in shares), default=0), 0)
    theirs = min(grown, sum(each.memory_bytes for each in shares if not taken[each]))
    promised = sum(max(each.memory_bytes - taken[each], 0) for each in shares)
    return SharedMemory(promised - theirs, untraced - theirs)


def _share_of(pid: int, shares: Sequence[Share]) -> Share | None:
    stat = system.stat(pid) if shares else None
    while stat:
        if share := next((each for each in shares if each.owner.is_process(stat)), None):
            return share
        stat = system.stat(stat.parent)
    return None
