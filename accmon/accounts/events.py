"""Things that happened, found by comparing each snapshot with those before it."""

from typing import NamedTuple

from accmon.formatting import units
from accmon.model.snapshot import Device, Snapshot
from accmon.model.times import epoch

# A GPU at its power limit leaves and re-enters it many times a minute.
_THROTTLE_QUIET_SECONDS = 300.0


class Event(NamedTuple):
    time: float
    host: str
    device: str | None
    # xid, throttle, state or gap
    kind: str
    text: str


class EventFinder:
    def __init__(self, last_time: float | None = None) -> None:
        """`last_time` is that of the host's last snapshot in an earlier run."""
        self._previous: Snapshot | None = None
        self._last_time = last_time
        self._devices: dict[str, Device] = {}
        self._slowed_at: dict[tuple[str, str], float] = {}

    def add(self, snapshot: Snapshot) -> list[Event]:
        now, host = snapshot.timestamp, snapshot.host.name
        previous, self._previous = self._previous, snapshot
        if snapshot.host.state != "ok":
            changed = previous is None or previous.host.state != snapshot.host.state
            text = snapshot.host.detail or snapshot.host.state
            failed = changed and snapshot.host.state != "starting"
            return [Event(now, host, None, "state", text)] if failed else []
        events = []
        if self._last_time is not None and not snapshot.seconds_since(previous):
            seconds = now - self._last_time
            text = (
                f"not watched for {units.duration(max(seconds, 1))}"
                if seconds >= 0
                else f"the clock went back {units.duration(-seconds)}"
            )
            events.append(Event(now, host, None, "gap", text))
        self._last_time = now
        before, self._devices = self._devices, {each.id: each for each in snapshot.devices}
        for device in snapshot.devices:
            for time, kind, text in self._changes(device, before.get(device.id), now):
                events.append(Event(time, host, device.id, kind, f"{device.label}: {text}"))
        for id in before.keys() - self._devices.keys():
            if before[id].state == "ok":
                events.append(
                    Event(now, host, id, "state", f"{before[id].label}: no longer listed")
                )
        return events

    def _changes(
        self, device: Device, before: Device | None, now: float
    ) -> list[tuple[float, str, str]]:
        changes = [
            (epoch(xid.time), "xid", f"Xid {xid.code}, {xid.meaning}")
            for xid in device.xids
            if before is None or xid not in before.xids
        ]
        was = before.state if before else "ok"
        if device.state != was and {device.state, was} != {"ok", "asleep"}:
            changes.append((now, "state", "back" if device.state == "ok" else device.state))
        for reason in device.slowdowns:
            last = self._slowed_at.get((device.id, reason))
            if last is None or abs(now - last) > _THROTTLE_QUIET_SECONDS:
                changes.append((now, "throttle", f"slowed by its {reason}"))
            self._slowed_at[device.id, reason] = now
        return changes
