"""Rows that stand for several processes: a desktop's programs, and a parent in the tree."""

from collections.abc import Hashable, Mapping, Sequence

from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.output.process_columns import ProcessRow, short_command_of

# Another host may send a line of parents of any length.
_DEEPEST = 64


class Group(ProcessRow):
    """Its process has the members' sums, and is never signalled. They are."""

    key: Hashable
    members: Sequence[ProcessRow]
    is_desktop: bool


def _sum(members: Sequence[ProcessRow], key: str) -> int | None:
    """Of what is known. A process on several devices has its CPU and its RAM only once."""
    is_per_device = key in ("device_memory_bytes", "utilization_percent")
    rows = (row.process for row in members)
    values = {(p.pid, p.device if is_per_device else ""): getattr(p, key) for p in rows}
    known = [each for each in values.values() if each is not None]
    return sum(known) if known else None


def _group(members: Sequence[ProcessRow], pid: int, command: str, is_desktop: bool) -> Group:
    first, users = members[0], {row.process.user for row in members}
    process = Process(
        pid,
        first.device.id,
        "G",
        user=(", ".join(sorted(filter(None, users))) or None),
        command=command,
        device_memory_bytes=_sum(members, "device_memory_bytes"),
        utilization_percent=_sum(members, "utilization_percent"),
        cpu_percent=_sum(members, "cpu_percent"),
        host_memory_bytes=_sum(members, "host_memory_bytes"),
    )
    group = Group(process, first.device, None, first.snapshot)
    group.key = ("desktop", first.device.id) if is_desktop else ("parent", pid)
    group.members, group.is_desktop = members, is_desktop
    return group


def folded(rows: Sequence[ProcessRow]) -> list[ProcessRow]:
    """A row for each device's desktop programs."""
    by_device: dict[str, list[ProcessRow]] = {}
    for row in rows:
        by_device.setdefault(row.device.id, []).append(row)
    groups: list[ProcessRow] = []
    for members in by_device.values():
        programs = (short_command_of(row.process).partition(" ")[0] for row in members)
        names = ", ".join(dict.fromkeys(each.rpartition("/")[2] for each in programs))
        groups.append(_group(members, 0, names, True) if len(members) > 1 else members[0])
    return groups


class _Node:
    def __init__(self, name: str) -> None:
        self.name = name
        # Its own, one for each device that it is on, and all that are at or below it.
        self.rows: list[ProcessRow] = []
        self.members: list[ProcessRow] = []
        self.children: dict[int, _Node] = {}


def _known_parents(rows: Sequence[ProcessRow]) -> dict[int, tuple[int, str]]:
    """By pid, its parent's pid and name. The first process, which is everybody's, is left out.

    A row names only its nearest parents, so a deep one's line goes on in those of other rows.
    """
    parents: dict[int, tuple[int, str]] = {}
    for row in rows:
        child = row.process.pid
        for pid, _, name in (each.partition(" ") for each in row.process.parents):
            if pid.isdecimal() and len(pid) < 11 and pid != "1":
                parents.setdefault(child, (int(pid), name))
                child = int(pid)
    return parents


def _line_to(pid: int, parents: Mapping[int, tuple[int, str]]) -> list[tuple[int, str]]:
    """Each pid and name, from the eldest."""
    line = {pid: ""}
    while pid in parents and parents[pid][0] not in line and len(line) < _DEEPEST:
        pid, name = parents[pid]
        line[pid] = name
    return list(reversed(line.items()))


def tree(rows: Sequence[ProcessRow]) -> list[tuple[ProcessRow, str]]:
    """Each process under its parents, with the branches to draw before its command."""
    root, parents = _Node(""), _known_parents(rows)
    for row in rows:
        node = root
        for pid, name in _line_to(row.process.pid, parents):
            node = node.children.setdefault(pid, _Node(name))
            node.members.append(row)
        node.rows.append(row)
    listed = []
    waiting = [(pid, node, "", "") for pid, node in reversed(root.children.items())]
    while waiting:
        pid, node, branch, below = waiting.pop()
        first, *others = node.rows or [_group(node.members, pid, clean(node.name), False)]
        listed += [(first, branch), *((row, below) for row in others)]
        for at, (child_pid, child) in enumerate(reversed(node.children.items())):
            glyphs = ("├ ", "│ ") if at else ("└ ", "  ")
            waiting.append((child_pid, child, below + glyphs[0], below + glyphs[1]))
    return listed
