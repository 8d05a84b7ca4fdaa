"""Finds the host names in the files that schedulers, MPI launchers and people write."""

import re
from collections.abc import Callable, Iterator
from itertools import dropwhile

from accmon.errors import UsageError
from accmon.sources import host_notes, inventories
from accmon.system.files import encoding_of

MAX_FILE_BYTES = 1 << 20
# Repeats are not counted. A rank file of 256 nodes with 128 ranks each has 32,768.
MAX_LINES = 40_000
# A larger number after a colon is a port.
_MOST_SLOTS = 1024

# Commas and spaces part the words, except inside a range or a setting's value.
_WORD = re.compile(r"""(?:\[[^\[\]]*\]|=(?:"[^"]*"|'[^']*'|[0-9]+(?=,[A-Za-z])|\S*)|[^\s,])+""")
# Slurm's node1*4, LSF's 4*node1 and MPICH's node1:4.
_COUNTED = re.compile(r"(?:[0-9]+\*)?([^:*]+)(?:\*[0-9]+|:([0-9]{1,5}))?")
# What Grid Engine writes after the queue.
_PROCESSORS = re.compile(r"(?i)undefined|<null(ptr)?>|[0-9]+,[0-9][0-9,:]*")
_OTHER_FORMATS = {
    "YAML or JSON": r"""---|- |\{|\[\s*(?:["{]|$)|[^\s:]+:(?:\s|$)""",
    "an ssh config": r"(?:Host|HostName|Match|Include)\s",
    "a slurm.conf": r"(?i:NodeName|PartitionName|ClusterName)\s*=",
    "a table": r"(?:.*[\s,;|])?(?i:nodelist|host_?names?)(?:[\s,;|(]|$)",
}
_OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern in _OTHER_FORMATS.values()))


def hosts_in(path: str, expand: Callable[[str], list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and hosts. `expand` turns a list with ranges into checked names."""
    lines = _read(path)
    # Each once, under its first number.
    distinct = {line: number for number, line in reversed(lines)}
    if len(distinct) > MAX_LINES:
        raise UsageError(f"{path} has over {MAX_LINES:,} different lines, so it is no host file")
    number = 0
    try:
        if any(map(inventories.marks_inventory, distinct)):
            inventory = inventories.Inventory(expand)
            for number, line in dropwhile(lambda each: host_notes.is_title(each[1]), lines):
                if distinct[line] == number and not inventory.lines:
                    _refuse_other_formats(line)
                inventory.add(number, line)
            for name, number in inventory.lines.items():
                if destination := inventory.destination(name):
                    yield number, [destination]
        else:
            listed = host_notes.without_notes(
                path,
                sorted((first, line.partition("#")[0].strip()) for line, first in distinct.items()),
            )
            doubts = host_notes.Doubts([line for _, line in listed])
            for number, line in listed:
                doubts.check(line, names := _names(line))
                yield number, expand(" ".join(names))
    except ValueError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None


def _read(path: str) -> list[tuple[int, str]]:
    """The lines that hold more than a comment, with their numbers."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, so it is no host file")
    text = data.decode(encoding_of(data), errors="replace").replace("\ufeff", "")
    lines = enumerate(map(str.strip, text.removesuffix("\x1a").splitlines()), 1)
    return [(number, line) for number, line in lines if line and line[0] not in "#;"]


def _refuse_other_formats(line: str) -> None:
    if other := _OTHER_FORMAT.match(line):
        what = list(_OTHER_FORMATS)[(other.lastindex or 1) - 1]
        raise ValueError(f"this looks like {what}, which is not read; list the hosts, one a line")


def _names(line: str) -> list[str]:
    _refuse_other_formats(line)
    line = re.sub(r"(?<!\s)\s*=\s*", "=", line)
    if rank := re.match(r"(?i)rank\s+[0-9]+=(\S+)", line):
        return [rank[1]]
    fields = line.split(maxsplit=4)
    if _is_grid_engines(fields) or re.search(r"(?i)\snp=", line):
        # What follows is a queue, or the properties in Torque's list of nodes.
        return _names_among(fields[:1])
    return _names_among(_WORD.findall(line))


def _is_grid_engines(fields: list[str]) -> bool:
    """Host, slots, queue and processors. `a 4 ml@b 4` is two hosts with their counts."""
    if not 3 <= len(fields) <= 4 or not fields[1].isdigit():
        return False
    queue, _, queue_host = fields[2].lower().partition("@")
    is_its_queue = fields[0].lower().partition(".")[0] == queue_host.partition(".")[0]
    return is_its_queue or queue.endswith(".q") or bool(_PROCESSORS.fullmatch(fields[-1]))


def _names_among(words: list[str]) -> list[str]:
    """Counts, and settings such as slots=8, are no hosts."""
    names: list[str] = []
    # What came first after a name: a setting's key, or "" for a count.
    first_detail = None
    for word, following in zip(words, [*words[1:], "none"], strict=False):
        detail = _detail(word)
        if detail is None or (detail and not names):
            if first_detail is not None and _detail(following) != first_detail:
                raise host_notes.may_be_no_host(word)
            counted = _COUNTED.fullmatch(word) if ":" in word or "*" in word else None
            names.append(counted[1] if counted and int(counted[2] or 0) <= _MOST_SLOTS else word)
        elif names:
            first_detail = detail if first_detail is None else first_detail
            value = word.partition("=")[2]
            if detail in ("user", "username") and "@" not in names[-1]:
                names[-1] = f"{value}@{names[-1]}"
            elif detail == "port" and value != "22":
                raise ValueError(f"{word[:80]!r}: a port belongs in ~/.ssh/config")
    if words and not names:
        raise ValueError(f"{words[0][:80]!r} is a number, and not a host name")
    return names


def _detail(word: str) -> str | None:
    """A setting's key, "" for a count, and None for what may be a name."""
    if "=" in word:
        return word.partition("=")[0].lower() or None
    return "" if word.isdigit() else None
