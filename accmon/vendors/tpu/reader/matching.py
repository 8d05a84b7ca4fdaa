"""Decides which of the runtimes' rows belong to which chip, or that this cannot be told.

Ids may be slice-wide or may restart at 0 in each job, so they are paired with chips by rank,
and only when the counts agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from accmon.model.device import Instance, Timing
from accmon.model.metrics import Missing, with_readings, with_reason
from accmon.vendors.tpu.reader import Chip
from accmon.vendors.tpu.reader.runtime import Reply

_BY_CORE = ("memory_total_bytes", "memory_used_bytes")
_SUMMED = (*_BY_CORE, "hlo_queue_size")


class ServedReply(NamedTuple):
    reply: Reply
    # The chips of the process that is known to serve it.
    chips: frozenset[int] | None
    # That process's device nodes, where they are known.
    nodes: frozenset[str] = frozenset()


class Match(NamedTuple):
    reply: Reply
    ids: list[int]
    # Where those ids stand among all of the reply's.
    ranks: list[int]
    # The runtimes' own ids, where `ids` are not those.
    runtime_ids: list[int] | None = None


def _core_ids(reply: Reply, chip: Chip) -> list[int] | None:
    """The reply's device ids in order. None where one stands twice, as when jobs are merged."""
    ids: set[int] = set()
    for key in (*_BY_CORE, "utilization_percent"):
        rows = reply.gauges.get(key)
        found = [id for id, _ in rows] if isinstance(rows, list) else []
        if len(set(found)) < len(found):
            return None
        if key in _BY_CORE or not chip.generation.duty_by_chip:
            ids.update(found)
        elif not ids:
            ids.update(2 * id + core for id in found for core in (0, 1))
    return sorted(ids)


def _pair(reply: Reply, chips: Sequence[Chip]) -> dict[int, Match]:
    ids = _core_ids(reply, chips[0]) or []
    cores = [chip.generation.cores or len(chip.functions) for chip in chips]
    if sum(cores) != len(ids):
        return {}
    matches, start = {}, 0
    for chip, count in zip(chips, cores, strict=True):
        matches[chip.index] = Match(
            reply, ids[start : start + count], [*range(start, start + count)]
        )
        start += count
    return matches


def match(chips: list[Chip], answers: list[ServedReply]) -> dict[int, Match]:
    # A reply is by default gathered from all of the host's workers: one of them is enough.
    for answer in answers:
        if whole := _pair(answer.reply, chips):
            return whole
    matches: dict[int, Match] = {}
    for answer in answers:
        own = [chip for chip in chips if chip.index in (answer.chips or ())]
        if own and not _holds_part_of_a_chip(answer, own):
            matches = _pair(answer.reply, own) | matches
    matches = _pair_by_node(chips, answers) | matches
    if matches or len(answers) < 2:
        return matches
    # Workers with ids in common cannot be told apart, and _core_ids refuses those.
    return _pair(_merged([answer.reply for answer in answers]), chips)


def _holds_part_of_a_chip(answer: ServedReply, own: list[Chip]) -> bool:
    """And reports just that part."""
    nodes = {node for chip in own for node in chip.nodes}
    return answer.nodes < nodes and len(answer.nodes) == len(_core_ids(answer.reply, own[0]) or [0])


def _pair_by_node(chips: list[Chip], answers: list[ServedReply]) -> dict[int, Match]:
    """For jobs that share a chip. Each core gets its position on the host for an id."""
    positions = {node: n for n, node in enumerate(node for chip in chips for node in chip.nodes)}
    replies = []
    runtime_ids: dict[int, int] = {}
    for answer in answers:
        own = [chip for chip in chips if chip.index in (answer.chips or ())]
        if own and _holds_part_of_a_chip(answer, own):
            cores = sorted(positions[node] for node in answer.nodes)
            new = dict(zip(_core_ids(answer.reply, own[0]) or (), cores, strict=False))
            runtime_ids |= {core: id for id, core in new.items()}
            gauges = dict(answer.reply.gauges)
            for key, rows in gauges.items():
                if isinstance(rows, list):
                    gauges[key] = [(new[id], value) for id, value in rows if id in new]
            replies.append(Reply("answering", gauges, [], answer.reply.is_hung))
    matches = {}
    for chip in chips if replies else ():
        cores = [positions[node] for node in chip.nodes]
        if served := [runtime_ids[core] for core in cores if core in runtime_ids]:
            matches[chip.index] = Match(_merged(replies), cores, cores, served)
    return matches


def _merged(replies: list[Reply]) -> Reply:
    gauges = dict(replies[0].gauges)
    for key in (*_BY_CORE, "utilization_percent", "memory_bandwidth_percent", "idle_seconds"):
        lists = [rows for each in replies if isinstance(rows := each.gauges.get(key), list)]
        gauges[key] = [row for rows in lists for row in rows] if lists else gauges[key]
    # Ordinals count from 0 in each worker.
    gauges["hlo_queue_size"] = "unmatched"
    return Reply("answering", gauges, [], all(each.is_hung for each in replies))


def _ordinals(found: Match, seen: set[int], chip: Chip) -> list[int]:
    """HLO rows are named by the same ids as the rest, or else by their rank."""
    return found.ids if seen <= set(_core_ids(found.reply, chip) or ()) else found.ranks


def _cells(found: Match, chip: Chip, key: str) -> list[float | None]:
    """The metric's value for each of the chip's cores."""
    rows = found.reply.gauges.get(key)
    if not isinstance(rows, list):
        return [None] * len(found.ids)
    if key == "hlo_queue_size":
        # A device has a row for each type of core.
        ids = _ordinals(found, {id for id, _ in rows}, chip)
        queues = [[size for id, size in rows if id == wanted] for wanted in ids]
        return [sum(sizes) if sizes else None for sizes in queues]
    values = dict(rows)
    every_id = _core_ids(found.reply, chip) or []
    if chip.generation.duty_by_chip and key not in _BY_CORE and 2 * len(rows) <= len(every_id):
        return [values.get(id // 2) for id in found.ids]
    return [values.get(id) for id in found.ids]


def readings(found: Match, chip: Chip) -> dict[str, object]:
    """A matched chip's fields of Device, each a value or Missing."""
    values: dict[str, object] = {"runtime_ids": ",".join(map(str, found.runtime_ids or found.ids))}
    by_core: list[dict[str, object]] = [{} for _ in found.ids]
    for key, rows in found.reply.gauges.items():
        cells = _cells(found, chip, key)
        known = [cell for cell in cells if cell is not None]
        missing = Missing(rows if isinstance(rows, str) else "no_samples")
        values[key] = _combined(key, known) if len(known) == len(cells) else missing
        for core, cell in zip(by_core, cells, strict=True):
            if key in _BY_CORE:
                core[key] = missing if cell is None else int(cell)
            elif key == "utilization_percent" and chip.generation.duty_by_chip:
                core[key] = Missing("unsupported")
            elif key == "utilization_percent":
                core[key] = missing if cell is None else cell
    if len(by_core) > 1:
        values["instances"] = tuple(
            with_reason(with_readings(core_of(chip, n), core), "unsupported")
            for n, core in enumerate(by_core)
        )
    return values | {"timings": _timings(found, chip)}


def _combined(key: str, cores: list[float]) -> float:
    if key in _SUMMED:
        return int(sum(cores))
    return round(min(cores) if key == "idle_seconds" else sum(cores) / len(cores), 2)


def core_of(chip: Chip, number: int) -> Instance:
    return Instance(f"{chip.id}/{number}", f"core {number}")


def _timings(found: Match, chip: Chip) -> tuple[Timing, ...]:
    rows = found.reply.timings
    own = _ordinals(found, {id for id, _ in rows if id is not None}, chip)
    return tuple(
        replace(timing, name=f"{timing.name}, core {own.index(id)}")
        if id is not None and len(own) > 1
        else timing
        for id, timing in rows
        if id is None or id in own
    )
