"""Everything that is remembered about a host: its accounts, graphs and events."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from accmon.accounts.events import EventFinder
from accmon.accounts.history import BURSTS, History, Key
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.usage import Usage
from accmon.accounts.utilization import device_utilization
from accmon.model.device import Device
from accmon.model.events import RECORDED_KINDS, Event
from accmon.model.snapshot import Process, Snapshot

if TYPE_CHECKING:
    from accmon.sources.base import Update

EVENTS_KEPT = 200
_EVENT_KINDS = RECORDED_KINDS | {"job_ended"}
# In a graph's key, in place of a device's id.
HOST = "host"
_TIDY_EVERY_TICKS = 60


def process_key(what: str, process: Process) -> Key:
    return what, f"{process.pid} {process.started} {process.device}"


class Totals(NamedTuple):
    """Over those of a host's devices that have the reading."""

    utilization_percent: float | None
    used_bytes: int | None
    total_bytes: int | None
    watts: float | None

    @property
    def memory_percent(self) -> float | None:
        return percent_of(self.used_bytes, self.total_bytes)


def device_totals(devices: Sequence[Device]) -> Totals:
    percents = [
        each.utilization_percent for each in devices if each.utilization_percent is not None
    ]
    watts = [each.power_watts for each in devices if each.power_watts is not None]
    sizes = [
        (each.memory_used_bytes, each.memory_total_bytes)
        for each in devices
        if each.memory_used_bytes is not None and each.memory_total_bytes
    ]
    used, total = map(sum, zip(*sizes, strict=True)) if sizes else (None, None)
    return Totals(
        sum(percents) / len(percents) if percents else None,
        used,
        total,
        sum(watts) if watts else None,
    )


def percent_of(part: float | None, whole: float | None) -> int | None:
    """At most 100. Rounded, since a graph would lift even a few MiB of a card above its floor."""
    return round(min(100 * part / whole, 100)) if part is not None and whole else None


def percentages(snapshot: Snapshot, usages: dict[str, Usage]) -> Iterator[tuple[Key, float | None]]:
    """The graphs of the host, its devices and its jobs."""
    host, totals = snapshot.host, device_totals(snapshot.devices)
    yield ("cpu", HOST), host.cpu_percent
    yield ("ram", HOST), percent_of(host.memory_used_bytes, host.memory_total_bytes)
    yield ("utilization", HOST), totals.utilization_percent
    yield ("memory", HOST), totals.memory_percent
    for device in snapshot.devices:
        id = device.id
        if device.utilization_percent is not None:
            # A burst between two ticks shows only in the driver's samples.
            mean, peak = device_utilization(device, fresh=True)
            yield ("utilization", id), mean
            if peak != mean:
                yield (BURSTS + "utilization", id), peak
        yield ("memory", id), percent_of(device.memory_used_bytes, device.memory_total_bytes)
        yield ("temperature", id), device.temperature_celsius
        yield ("power", id), percent_of(device.power_watts, device.power_limit_watts)
        yield ("fan", id), device.fan_percent
    for job in snapshot.jobs:
        if job.state == "running":
            yield ("job", job.id), usages[job.id].known_percent


def _process_percentages(snapshot: Snapshot) -> Iterator[tuple[Key, float | None]]:
    totals = {device.id: device.memory_total_bytes for device in snapshot.devices}
    for process in snapshot.processes:
        key = process_key("share", process)
        yield key, process.utilization_percent
        if (total := totals.get(process.device)) and process.device_memory_bytes is not None:
            yield ("held", key[1]), (100 * process.device_memory_bytes + total // 2) // total


class HostState:
    def __init__(self, host: str) -> None:
        self.host = host
        # Only reports draw the devices' profiles, and those of 256 hosts would take 100 MiB.
        self.accounts = HostAccounts(with_profiles=False)
        self.history = History()
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        # Apart from the others, which a sweep of short runs would push out.
        self.job_ends: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.latest: Snapshot | None = None
        # The last snapshot with readings in it.
        self.last_good: Snapshot | None = None
        self.process_graphs = True
        self._finder = EventFinder(kinds=_EVENT_KINDS)
        self._ticks = 0

    def add(self, snapshot: Snapshot, keep_history: bool = True) -> Snapshot:
        """Return the snapshot with each job's verdict and findings filled in."""
        seconds = snapshot.seconds_since(self.latest)
        self.latest = snapshot = self.accounts.add(snapshot)
        if keep_history:
            for event in self._finder.add(snapshot, self.accounts):
                if event.kind == "job_ended":
                    self.job_ends.append(event)
                elif event.kind in RECORDED_KINDS and not event.is_routine:
                    self.events.append(event)
        if snapshot.host.state != "ok":
            return snapshot
        self.last_good = snapshot
        if keep_history:
            self.history.add(
                snapshot.timestamp, seconds, percentages(snapshot, self.accounts.usages)
            )
            if self.process_graphs:
                self.history.add(snapshot.timestamp, seconds, _process_percentages(snapshot))
        self._ticks += 1
        if self._ticks % _TIDY_EVERY_TICKS == 0:
            self._tidy(snapshot)
        return snapshot

    def is_current(self, account: JobAccount) -> bool | None:
        """None for a job that was running when the readings stopped."""
        heard = self.latest is not None and self.latest.host.state == "ok"
        return self.accounts.is_current(account) and (heard or None)

    def follow(self, previous: Snapshot) -> None:
        """Carry on from a snapshot that is already in the accounts."""
        self.latest = self.accounts.previous = previous
        self._finder.add(previous)

    def as_background(self) -> None:
        """Keep the accounts and graphs, but pass no old snapshot off as the present."""
        self.latest = self.last_good = self.accounts.previous = None
        self._finder = EventFinder(kinds=_EVENT_KINDS)

    def _tidy(self, snapshot: Snapshot) -> None:
        self.accounts.forget_old_jobs()
        alive = {process_key("", process)[1] for process in snapshot.processes}
        owners = {"share": alive, "held": alive, "job": self.accounts.jobs.keys()}
        self.history.keep_only(lambda key: key[0] not in owners or key[1] in owners[key[0]])


class Fleet:
    """What is remembered of each host of one source."""

    def __init__(self, hosts: Sequence[str] = (), keeps_history: bool = False) -> None:
        """`hosts` are the source's. Graphs and events cost memory and time, hence the choice."""
        self.host_states = {host: HostState(host) for host in hosts}
        self._are_named, self._keeps_history = bool(hosts), keeps_history

    def restore(self, host_states: Iterable[HostState]) -> None:
        self.host_states.update({each.host: each for each in host_states})

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Return it with its verdicts, findings and availability."""
        return self.state_of(snapshot).add(snapshot, self._keeps_history)

    def take(self, update: "Update") -> list[Snapshot]:
        """`restore` and `add`, for all of an update."""
        self.restore(update.restored)
        return [self.add(each) for each in update.snapshots]

    def state_of(self, snapshot: Snapshot) -> HostState:
        name = snapshot.host.name
        if not self._are_named and self.host_states:
            # A lone host may be renamed while it is watched.
            name = next(iter(self.host_states))
        if name not in self.host_states:
            self.host_states[name] = HostState(name)
        return self.host_states[name]
