"""Where in the user's code a job's time goes: its processes in groups, and each group's lines."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from accmon import log
from accmon.formatting.words import ranges
from accmon.model import secrets
from accmon.system.files import read_bytes
from accmon.why.processes import Traits, path_of
from accmon.why.stacks import Frame, Parting, ProcessStacks, parting_of, shares_of

_MOST_PLACES = 20
_MOST_ODD_GROUPS = 3
_MOST_SOURCE_BYTES = 4 << 20
_LONGEST_SOURCE_LINE = 1000
# A process's start is known only to about this.
_START_SECONDS = 0.05


class Place(Struct, frozen=True):
    """The field names are public."""

    file: str
    line: int | None
    function: str
    # Of the time of its group's processes.
    percent: float
    pids: tuple[int, ...]


class Spot(Struct, frozen=True):
    """A place, with what the text says of it. Both texts are the job's, and not yet safe."""

    place: Place
    # Such as "train.py:41".
    label: str
    source: str | None


class Group(Struct, frozen=True):
    # Such as "the workers". Empty for the job's main threads.
    name: str
    # The largest first.
    spots: tuple[Spot, ...]


class Whereabouts(Struct, frozen=True):
    groups: tuple[Group, ...] = ()
    # The sentence that names the odd rank, if there is one.
    parting: str | None = None


def whereabouts_of(
    ranks: Mapping[int, ProcessStacks],
    workers: Sequence[ProcessStacks],
    traits: Mapping[int, Traits],
) -> Whereabouts:
    """`traits` has each of `ranks`. It blocks while their files' storage does."""
    # Workers and ranks run the same program, in the same folder.
    shared = traits[min(ranks)] if ranks else Traits()
    members: list[tuple[str, Sequence[ProcessStacks]]] = [("", list(ranks.values()))]
    if parting := parting_of(ranks):
        odd = list(parting.odd.values())[:_MOST_ODD_GROUPS]
        members = [("", [ranks[pid] for pid in parting.together])]
        members += [(_named(pids, traits), [ranks[pid] for pid in pids]) for pids in odd]
    threads = list(filter(None, (each.working_thread() for each in ranks.values())))
    members += [("another thread", threads), ("the workers", workers)]
    groups = (Group(name, _spots(each, shared, each is not workers)) for name, each in members)
    return Whereabouts(
        tuple(each for each in groups if each.spots),
        _in_words(parting, traits, shared) if parting else None,
    )


def _spots(group: Sequence[ProcessStacks], traits: Traits, with_source: bool) -> tuple[Spot, ...]:
    spots = []
    for frame, percent, pids in shares_of(group)[:_MOST_PLACES]:
        place = Place(path_of(frame.file or "", traits), frame.line, frame.name, percent, pids)
        source = _source_at(place, traits) if with_source else None
        spots.append(Spot(place, _label(frame, traits), source))
    return tuple(spots)


def _label(frame: Frame, traits: Traits) -> str:
    """With as much of the path as one would type in the job's folder, or in an import."""
    path = path_of(frame.file or "", traits)
    _, installed, in_package = path.rpartition(f"-packages{os.sep}")
    if installed:
        name = in_package
    elif traits.folder and path.startswith(traits.folder + os.sep):
        name = os.path.normpath(path[len(traits.folder) + 1 :])
    else:
        name = os.path.basename(path)
    return f"{name}:{frame.line}" if frame.line else name


def _source_at(place: Place, traits: Traits) -> str | None:
    """None where the file has changed since the job began, and may hold another line there."""
    path = traits.root + place.file
    if not (place.line and traits.started and os.path.isfile(path)):
        return None
    try:
        # rsync and tar give a new file an old mtime.
        if max(os.path.getmtime(path), os.path.getctime(path)) > traits.started + _START_SECONDS:
            return None
        line = b"".join(read_bytes(path, _MOST_SOURCE_BYTES).splitlines()[place.line - 1 :][:1])
    except OSError as error:
        log.exception("reading a line of source", error)
        return None
    text = line.decode(errors="replace").strip()[:_LONGEST_SOURCE_LINE]
    # Only a string or a comment can hold a secret, and `token = sample(x)` must stay as it is.
    return (secrets.hide(text) if re.search("['\"#]", text) else text).removesuffix(":")


def _in_words(parting: Parting, traits: Mapping[int, Traits], shared: Traits) -> str:
    """Such as "7 ranks wait in all_reduce at train.py:88; rank 3 is at eval.py:12"."""
    count = len(parting.together)
    noun = "ranks" if all(traits[pid].rank is not None for pid in parting.together) else "processes"
    who = f"{count} {noun}" if count > 1 else _named(parting.together, traits)
    if parting.call:
        verb = f"{'wait' if count > 1 else 'waits'} in {parting.call}"
    else:
        verb = _is_or_are(parting.together)
    parts = [f"{who} {verb} at {_label(parting.frame, shared)}"]
    for frame, pids in parting.odd.items():
        where = f"at {_label(frame, shared)}" if frame else "outside the program's own code"
        parts.append(f"{_named(pids, traits)} {_is_or_are(pids)} {where}")
    return "; ".join(parts)


def _is_or_are(pids: Sequence[int]) -> str:
    return "is" if len(pids) == 1 else "are"


def _named(pids: Sequence[int], traits: Mapping[int, Traits]) -> str:
    """Such as "rank 3" or "pids 71,73"."""
    ranks = [rank for pid in pids if (rank := traits[pid].rank) is not None]
    noun, numbers = ("rank", ranks) if len(ranks) == len(pids) else ("pid", list(pids))
    return f"{noun}{'s' if len(pids) > 1 else ''} {ranges(numbers)}"
