"""Every reading of `accmon --once --json` against nvidia-smi's, just before and just after."""

from collections.abc import Iterator
from typing import NamedTuple

from tests.hardware import accmon_cli
from tests.hardware.commands import Record
from tests.hardware.findings import Finding, judged, skipped
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.checks import fields
from tests.hardware.nvidia.rig import Rig

# A reading can leave the bracket by chance, and a wrong one does so every time.
_ATTEMPTS = 3
_HOST_MEMORY_KEYS = ("memory_total_bytes", "memory_used_bytes", "memory_free_bytes")


class Comparison(NamedTuple):
    field: fields.Field
    agrees: bool | None
    text: str


def idle(rig: Rig) -> Iterator[Finding]:
    yield from _compare(rig, every_gpu=True)


def under_load(rig: Rig) -> Iterator[Finding]:
    with rig.load("spin"):
        rig.sleep(4)
        yield from _compare(rig, every_gpu=False)


def _compare(rig: Rig, every_gpu: bool) -> Iterator[Finding]:
    results: dict[tuple[str, str], Comparison] = {}
    after = fields.query()
    for _ in range(_ATTEMPTS):
        before, snapshot, after = after, accmon_cli.ask("--once"), fields.query()
        devices = {each["id"]: each for each in snapshot["devices"]}
        for gpu in after.keys() & devices.keys():
            if gpu == rig.gpu or every_gpu:
                rows = [before.get(gpu, {}), after[gpu]]
                for each in compare_device(devices[gpu], rows, with_moving=gpu == rig.gpu):
                    earlier = results.get((gpu, each.field.key))
                    if earlier is None or not earlier.agrees:
                        results[gpu, each.field.key] = each
        if all(each.agrees is not False for each in results.values()):
            break
    device = accmon_cli.device_in(snapshot, rig.gpu)
    rig.report.record("nvidia-smi", after[rig.gpu])
    rig.report.record("accmon", {key: value for key, value in device.items() if value is not None})
    if every_gpu:
        yield _same_gpus(snapshot, after)
        yield from _not_compared(device, results)
    yield from _findings(list(results.values()))


def compare_device(device: Record, rows: list[smi.Row], with_moving: bool) -> Iterator[Comparison]:
    for field in fields.FIELDS:
        if field.key not in device or (field.moves and not with_moving):
            continue
        value, texts = device[field.key], [row[field.name] for row in rows if field.name in row]
        agrees = fields.agrees(field, value, texts)
        if field.key in _HOST_MEMORY_KEYS and device["memory_shared"] and agrees is False:
            # accmon gives the host's memory, which is right only where the GPU reports none.
            agrees = False if any(smi.number(text) for text in texts) else None
        ours = f"unknown ({device['missing'].get(field.key)})" if value is None else value
        theirs = " then ".join(dict.fromkeys(texts))
        text = f"GPU {device['index']}: accmon {ours}, nvidia-smi's {field.name} {theirs}"
        yield Comparison(field, agrees, text)


def _findings(comparisons: list[Comparison]) -> Iterator[Finding]:
    for each in comparisons:
        if each.agrees is False:
            yield Finding(each.field.key, "fail", each.text, each.field.moves)
    for name, moves in (("fixed", False), ("moving", True)):
        group = [c for c in comparisons if c.field.moves == moves and c.agrees is not None]
        if agreeing := [each for each in group if each.agrees]:
            text = f"{len(agreeing)} of {len(group)} readings agree with nvidia-smi"
            yield Finding(name, "pass", text, needs_gpu_alone=moves)


def _same_gpus(snapshot: Record, rows: dict[str, smi.Row]) -> Finding:
    ours = {
        each["id"]: each["state"]
        for each in snapshot["devices"]
        if each["kind"] == "gpu" and each.get("vendor") in (None, "nvidia")
    }
    version = next(each for each in snapshot["backends"] if each["name"] == "nvidia")
    their_version = next(iter(rows.values()))["driver_version"]
    working = {gpu for gpu, state in ours.items() if state == "ok"}
    text = (
        f"accmon has {len(working)} of {len(ours)} ok on driver {version['driver_version']}, "
        f"nvidia-smi {len(rows)} on {their_version}"
    )
    return judged("gpus", working == set(rows) and version["driver_version"] == their_version, text)


def _not_compared(device: Record, results: dict[tuple[str, str], Comparison]) -> Iterator[Finding]:
    compared = {key for (_, key), each in results.items() if each.agrees is not None}
    given = {key for key, value in device.items() if value not in (None, [])}
    if rest := sorted(given - compared - fields.JUDGED_ELSEWHERE):
        yield skipped("other", f"nvidia-smi has no figure to compare with {', '.join(rest)}")
