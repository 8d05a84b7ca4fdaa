"""Finds where a process's limits on CPU time and memory are kept."""

from accmon import system

_MOUNT = "/sys/fs/cgroup"
_MOST_BYTES = 16 << 10


def cgroup_folders(pid: int | None, controller: str) -> list[str]:
    """Of a process's cgroup, or our own, and then of each above it, since any may set a limit.

    They may be of either version. Some may not exist: a container has its own in the root's place.
    """
    found = []
    for line in (system.cgroups_of(pid, _MOST_BYTES) or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        names = [name for name in path.split("/") if name]
        # A cgroup outside our namespace begins with "..".
        if (not controllers or controller in controllers.split(",")) and ".." not in names:
            top = f"{_MOUNT}/{controller}" if controllers else _MOUNT
            found += ["/".join([top, *names[:depth]]) for depth in range(len(names), -1, -1)]
    return found
