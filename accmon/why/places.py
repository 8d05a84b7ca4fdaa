"""Where in the user's code a job's time goes: its processes in groups, and each group's lines."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from accmon import log
from accmon.formatting.words import ranges
from accmon.model import secrets
from accmon.system.files import read_bytes
from accmon.why.processes import ProcessInfo, path_of
from accmon.why.stacks import Frame, ProcessStacks, RankSplit, rank_split_of, shares_of

_MOST_PLACES = 20
_MOST_ODD_GROUPS = 3
_MOST_SOURCE_BYTES = 4 << 20
_LONGEST_SOURCE_LINE = 1000
# A process's start is known only to about this.
_START_SECONDS = 0.05


class Place(Struct, frozen=True):
    """One of the `places` of `why --json`, so the field names are public."""

    file: str
    line: int | None
    function: str
    # Of the time of its group's processes.
    percent: float
    pids: tuple[int, ...]


class ShownPlace(Struct, frozen=True):
    """A place with its label and source line. Both come from the job: clean them to print."""

    place: Place
    # Such as "train.py:41".
    label: str
    source: str | None


class Group(Struct, frozen=True):
    # Such as "the workers". Empty for the job's main threads.
    name: str
    # The largest first.
    spots: tuple[ShownPlace, ...]


class CodeLocations(Struct, frozen=True):
    groups: tuple[Group, ...] = ()
    # The sentence that names the odd rank, if there is one.
    odd_ranks: str | None = None


def locations_of(
    ranks: Mapping[int, ProcessStacks],
    workers: Sequence[ProcessStacks],
    info: Mapping[int, ProcessInfo],
) -> CodeLocations:
    """Group the processes and find each group's lines. Reading their source may block."""
    # Workers and ranks run the same program, in the same folder.
    shared = info[min(ranks)] if ranks else ProcessInfo()
    members: list[tuple[str, Sequence[ProcessStacks]]] = [("", list(ranks.values()))]
    if split := rank_split_of(ranks):
        odd = list(split.odd.values())[:_MOST_ODD_GROUPS]
        members = [("", [ranks[pid] for pid in split.together])]
        members += [(_named(pids, info), [ranks[pid] for pid in pids]) for pids in odd]
    threads = list(filter(None, (each.working_thread() for each in ranks.values())))
    members += [("another thread", threads), ("the workers", workers)]
    groups = (
        Group(name, _shown_places(each, shared, each is not workers)) for name, each in members
    )
    return CodeLocations(
        tuple(each for each in groups if each.spots),
        _in_words(split, info, shared) if split else None,
    )


def _shown_places(
    group: Sequence[ProcessStacks], info: ProcessInfo, with_source: bool
) -> tuple[ShownPlace, ...]:
    spots = []
    for frame, percent, pids in shares_of(group)[:_MOST_PLACES]:
        place = Place(path_of(frame.file or "", info), frame.line, frame.name, percent, pids)
        source = _source_at(place, info) if with_source else None
        spots.append(ShownPlace(place, _label(frame, info), source))
    return tuple(spots)


def _label(frame: Frame, info: ProcessInfo) -> str:
    """Such as "data/load.py:17", relative to the job's folder or to site-packages."""
    path = path_of(frame.file or "", info)
    _, installed, in_package = path.rpartition(f"-packages{os.sep}")
    if installed:
        name = in_package
    elif info.folder and path.startswith(info.folder + os.sep):
        name = os.path.normpath(path[len(info.folder) + 1 :])
    else:
        name = os.path.basename(path)
    return f"{name}:{frame.line}" if frame.line else name


def _source_at(place: Place, info: ProcessInfo) -> str | None:
    """The line's text. None if the file has changed since the job began."""
    path = info.root + place.file
    if not (place.line and info.started and os.path.isfile(path)):
        return None
    try:
        # rsync and tar give a new file an old mtime.
        if max(os.path.getmtime(path), os.path.getctime(path)) > info.started + _START_SECONDS:
            return None
        line = b"".join(read_bytes(path, _MOST_SOURCE_BYTES).splitlines()[place.line - 1 :][:1])
    except OSError as error:
        log.exception("reading a line of source", error)
        return None
    text = line.decode(errors="replace").strip()[:_LONGEST_SOURCE_LINE]
    # Only a string or a comment can hold a secret, and `token = sample(x)` must stay as it is.
    return (secrets.hide(text) if re.search("['\"#]", text) else text).removesuffix(":")


def _in_words(split: RankSplit, info: Mapping[int, ProcessInfo], shared: ProcessInfo) -> str:
    """Such as "7 ranks wait in all_reduce at train.py:88; rank 3 is at eval.py:12"."""
    count = len(split.together)
    noun = "ranks" if all(info[pid].rank is not None for pid in split.together) else "processes"
    who = f"{count} {noun}" if count > 1 else _named(split.together, info)
    if split.call:
        verb = f"{'wait' if count > 1 else 'waits'} in {split.call}"
    else:
        verb = _is_or_are(split.together)
    parts = [f"{who} {verb} at {_label(split.frame, shared)}"]
    for frame, pids in split.odd.items():
        where = f"at {_label(frame, shared)}" if frame else "outside the program's own code"
        parts.append(f"{_named(pids, info)} {_is_or_are(pids)} {where}")
    return "; ".join(parts)


def _is_or_are(pids: Sequence[int]) -> str:
    return "is" if len(pids) == 1 else "are"


def _named(pids: Sequence[int], info: Mapping[int, ProcessInfo]) -> str:
    """Such as "rank 3" or "pids 71,73"."""
    ranks = [rank for pid in pids if (rank := info[pid].rank) is not None]
    noun, numbers = ("rank", ranks) if len(ranks) == len(pids) else ("pid", list(pids))
    return f"{noun}{'s' if len(pids) > 1 else ''} {ranges(numbers)}"
