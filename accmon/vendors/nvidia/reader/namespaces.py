"""Whether a pid from the driver means the local process with that number.

In a container, older drivers give the host's pids, and one of those can equal an innocent
local process's.
"""

from collections.abc import Collection

from accmon import system
from accmon.system.open_devices import nodes_open_in
from accmon.vendors.nvidia import machine

# From here on the open kernel module translates pids into the caller's namespace.
_FIRST_TRANSLATING = (535, 113, 1)
_NODES = "/dev/nvidia", "/dev/dxg"


class PidCheck:
    def __init__(self) -> None:
        # The pid and start time of each process that was seen to have a GPU open.
        self._proven: set[tuple[int, int]] = set()
        self._trusts_all = system.sees_host_pids() or _module_translates()

    def confirmed(self, pids: Collection[int]) -> Collection[int]:
        if self._trusts_all:
            return pids
        proven, unreadable = set(), set()
        for stat in filter(None, map(system.stat, pids)):
            identity = stat.pid, stat.start_ticks
            if identity in self._proven:
                proven.add(identity)
            elif (nodes := nodes_open_in(stat.pid, _NODES)) is None:
                unreadable.add(stat.pid)
            elif nodes:
                proven.add(identity)
        self._proven = proven
        holders = {pid for pid, _ in proven}
        # Another user's process is believed only if all the evidence says that the pids are ours.
        return pids if holders and holders | unreadable == set(pids) else holders


def _module_translates() -> bool:
    module = machine.kernel_module()
    if module is None or not module.is_open:
        return False
    return machine.version_tuple(module.version) >= _FIRST_TRANSLATING
