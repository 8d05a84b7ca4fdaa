"""accmon as a user meets it: its command line and its public JSON."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime

from tests.hardware.commands import Command, CommandError, Record, describe, python_module, run


def words(*arguments: str) -> list[str]:
    return python_module("accmon", *arguments)


def ask(*arguments: str, prefix: Sequence[str] = (), uid: int | None = None) -> Record:
    """The one JSON object that accmon prints for these arguments."""
    reply = run("accmon", [*prefix, *words(*arguments, "--json")], uid=uid)
    if not reply.output:
        raise CommandError(f"accmon printed nothing: {describe(reply)}")
    answer: Record = json.loads(reply.output)
    return answer


def watch(count: int, interval: float, *options: str) -> list[Record]:
    """So many snapshots in a row."""
    arguments = "--json", "--count", str(count), "--interval", str(max(interval, 0.1)), *options
    with Command("accmon", words(*arguments)) as command:
        reply = command.wait()
        if reply.status != 0:
            raise CommandError(f"accmon failed: {describe(reply)}")
        return command.records()


def device_in(snapshot: Record, device_id: str) -> Record:
    devices: list[Record] = snapshot["devices"]
    for device in devices:
        if device["id"] == device_id:
            return device
    raise CommandError(f"accmon does not list {device_id}")


def processes_on(snapshot: Record, device_id: str) -> dict[int, Record]:
    return {each["pid"]: each for each in snapshot["processes"] if each["device"] == device_id}


def series(snapshots: Iterable[Record], device_id: str, key: str) -> list[float | None]:
    return [device_in(snapshot, device_id)[key] for snapshot in snapshots]


def why_unknown(record: Record, key: str) -> str:
    return f"accmon gives no {key} ({record.get('missing', {}).get(key, 'no reason')})"


def seconds_of(snapshot: Record) -> float:
    # Before Python 3.11, fromisoformat does not take "Z".
    return datetime.fromisoformat(snapshot["time"].replace("Z", "+00:00")).timestamp()
