"""Things that happened, found by comparing each snapshot with those before it."""

import math
from collections.abc import Iterator

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job_events import FindingEvents, JobEvents
from accmon.formatting import units
from accmon.model.device import Device
from accmon.model.events import RECORDED_KINDS, Event
from accmon.model.snapshot import Snapshot
from accmon.model.times import epoch

HOT_CELSIUS, _COOLED_CELSIUS = 85, 80
# A GPU leaves and re-enters a limit many times a minute. Within this time, it is the same event.
_QUIET_SECONDS = 300.0
# How long a device must stay free, and how long if it came free not long ago, as in a sweep.
_SETTLE_SECONDS, _SETTLE_AGAIN_SECONDS = 5.0, 30.0


class EventFinder:
    """Finds the events of one host. It looks only for `kinds`, and may give others on its way."""

    def __init__(
        self,
        last_time: float | None = None,
        kinds: frozenset[str] = RECORDED_KINDS,
        with_already_free: bool = False,
    ) -> None:
        """`last_time` is that of the host's last snapshot in an earlier run."""
        self._previous: Snapshot | None = None
        self._last_time = last_time
        self._failure: str | None = None
        self._devices: dict[str, Device] = {}
        # By device and limit: when it was last seen there.
        self._limited_at: dict[tuple[str, str], float] = {}
        self._quiet = _QUIET_SECONDS
        self._free = _FreeDevices(with_already_free) if "device_free" in kinds else None
        self._jobs = JobEvents() if kinds & JobEvents.KINDS else None
        self._findings = FindingEvents() if kinds & FindingEvents.KINDS else None

    def add(self, snapshot: Snapshot, accounts: HostAccounts | None = None) -> list[Event]:
        """Jobs' starts and ends need the `ledger` that has just judged the snapshot."""
        now, host = snapshot.timestamp, snapshot.host.name
        previous, self._previous = self._previous, snapshot
        if (state := snapshot.host.state) != "ok":
            if state in ("starting", self._failure):
                return []
            self._failure = state
            return [Event(now, host, None, "state", snapshot.host.detail or state)]
        self._failure = None
        self._quiet = max(_QUIET_SECONDS, snapshot.overdue_after)
        is_unbroken = bool(snapshot.seconds_since(previous))
        events = []
        if self._last_time is not None and not is_unbroken:
            events.append(Event(now, host, None, "gap", gap_text(now - self._last_time)))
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
        if self._jobs and accounts:
            events += self._jobs.add(snapshot, accounts, before, is_unbroken)
        if self._findings:
            events += self._findings.add(snapshot)
        if self._free:
            events += self._free.add(snapshot, is_unbroken)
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
            if not self._was_lately_at(device, reason, now):
                changes.append((now, "throttle", f"slowed by its {reason}"))
            self._limited_at[device.id, reason] = now
        if (celsius := device.temperature_celsius or 0) >= _COOLED_CELSIUS:
            was_hot = self._was_lately_at(device, "hot", now)
            if was_hot or celsius >= HOT_CELSIUS:
                self._limited_at[device.id, "hot"] = now
                if not was_hot:
                    changes.append((now, "hot", f"hot, at {celsius:.0f}°C"))
        return changes

    def _was_lately_at(self, device: Device, limit: str, now: float) -> bool:
        return abs(now - self._limited_at.get((device.id, limit), -math.inf)) <= self._quiet


def gap_text(seconds: float) -> str:
    if seconds < 0:
        return f"the clock went back {units.duration(-seconds)}"
    return f"not watched for {units.duration(max(seconds, 1))}"


class _FreeDevices:
    """Tells once of a device that was seen taken, and has then been seen free for a while."""

    def __init__(self, with_already_free: bool) -> None:
        self._with_already_free = with_already_free
        self._was_taken: dict[str, bool] = {}
        self._free_since: dict[str, float] = {}
        self._told_at: dict[str, float] = {}

    def add(self, snapshot: Snapshot, is_unbroken: bool) -> Iterator[Event]:
        now = snapshot.timestamp
        since, self._free_since = self._free_since if is_unbroken else {}, {}
        for device in snapshot.devices:
            id = device.id
            if device.availability not in ("free", "unknown"):
                self._was_taken[id] = True
            elif device.availability == "free" and self._was_taken.get(id, self._with_already_free):
                began = self._free_since[id] = since.get(id, now)
                is_again = abs(now - self._told_at.get(id, -math.inf)) <= _QUIET_SECONDS
                if now - began >= (_SETTLE_AGAIN_SECONDS if is_again else _SETTLE_SECONDS):
                    self._was_taken[id], self._told_at[id] = False, now
                    yield Event(now, snapshot.host.name, id, "device_free", _free_text(device))


def _free_text(device: Device) -> str:
    size = device.memory_free_bytes
    spare = "" if size is None else f", {units.size(size)}"
    return f"{device.label}: free ({device.name}{spare})"
