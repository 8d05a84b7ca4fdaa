"""The processes that KFD lists. ROCm's work bypasses the scheduler whose times fdinfo gives."""

import time

from accmon import system
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.system.files import system_path
from accmon.vendors.amd import kfd
from accmon.vendors.drm.files import Files
from accmon.vendors.drm.holders import Holders

# By gpu_id, the memory on each node that a process uses.
Footprint = dict[str, int | Missing]

_WHOLE_LOOK_SECONDS = 4.9


class RocmProcesses:
    def __init__(self, files: Files[object], holders: Holders) -> None:
        self._files, self._holders = files, holders
        self._folder = system_path(f"{kfd.FOLDER}/proc")
        self.has_list = False
        # By pid: when to look at all of its nodes again, those in use, and those with a queue.
        self._known: dict[int, tuple[float, tuple[str, ...], set[str]]] = {}

    def read(self, gpu_ids: tuple[str, ...], thorough: bool) -> dict[int, Footprint]:
        """By the host's pid. Raises OSError where KFD is there and its list cannot be read."""
        names = self._files.names(self._folder)
        self.has_list = not isinstance(names, Missing)
        if isinstance(names, Missing):
            if names == UNSUPPORTED:
                return {}
            raise OSError(f"KFD's list of processes cannot be read ({names.reason})")
        now, known, found = time.monotonic(), {}, {}
        for pid in (int(name) for name in names if name.isdecimal()):
            due_at, in_use, queued = self._known.get(pid, (0.0, (), set()))
            if pid not in self._known:
                self._holders.inspect(pid)
            # It has a file for each GPU that it can see, and most often uses one.
            if thorough or now >= due_at or not in_use:
                due_at, in_use, queued = now + _WHOLE_LOOK_SECONDS, gpu_ids, self._queued(pid)
            sizes = {id: self._files.number(f"{self._folder}/{pid}/vram_{id}") for id in in_use}
            found[pid] = {
                id: size
                for id, size in sizes.items()
                if size not in (0, UNSUPPORTED) or id in queued
            }
            known[pid] = due_at, tuple(found[pid]), queued
        self._known = known
        return found

    def _queued(self, pid: int) -> set[str]:
        folder = f"{self._folder}/{pid}/queues"
        names = self._files.names(folder)
        ids = (
            ()
            if isinstance(names, Missing)
            else (self._files.text(f"{folder}/{n}/gpuid") for n in names)
        )
        return {each for each in ids if isinstance(each, str)}

    def lists(self, pid: int) -> bool:
        return pid in self._known

    def why_unconfirmed(self, pid: int) -> Missing | None:
        """KFD gives the host's pids. In a container, one may name an innocent process."""
        if (holder := self._holders.by_pid.get(pid)) and holder.has_kfd:
            return None
        if not system.sees_host_pids():
            return Missing("other_namespace")
        # KFD lets go of a process some time after its end, when the pid may have been reused.
        return None if pid in self._holders.unreadable else Missing("gone")
