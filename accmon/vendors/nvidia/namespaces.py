"""Whether a pid from the driver means the local process with that number.

In a container, older drivers give the host's pids, and one of those can equal an innocent
local process's.
"""

from accmon import system
from accmon.system.files import system_path
from accmon.vendors.nvidia import machine

# From here on the open kernel module translates pids into the caller's namespace.
_FIRST_TRANSLATING = (535, 113, 1)


class PidCheck:
    def __init__(self) -> None:
        self._proven: set[tuple[int, int]] = set()
        self._translates = False
        if not system.sees_host_pids() and (module := machine.kernel_module()):
            version, is_open = module.version, module.is_open
            self._translates = is_open and machine.version_tuple(version) >= _FIRST_TRANSLATING

    def confirmed(self, pids: set[int]) -> set[int]:
        if system.sees_host_pids() or self._translates:
            return pids
        nodes = system_path("/dev/nvidia"), system_path("/dev/dxg")
        proven, unreadable = set(), set()
        for stat in filter(None, map(system.stat, pids)):
            identity = stat.pid, stat.start_ticks
            if identity in self._proven:
                proven.add(identity)
            elif (files := system.open_files(stat.pid)) is None:
                unreadable.add(stat.pid)
            elif any(target.startswith(nodes) for target in files.values()):
                proven.add(identity)
        self._proven = proven
        holders = {pid for pid, _ in proven}
        # Another user's process is believed only if all the evidence says that the pids are ours.
        return pids if holders and holders | unreadable == pids else holders


def process_of_thread(thread: int) -> int | None:
    return system.process_of_thread(thread)
