"""Everything that the live view remembers about one host."""

from collections import deque
from collections.abc import Iterator

from accmon.accounts.events import Event, EventFinder
from accmon.accounts.history import History, Key
from accmon.accounts.job import JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.usage import Usage
from accmon.model.snapshot import Process, Snapshot

EVENTS_KEPT = 200
_TIDY_EVERY_TICKS = 60


def process_key(what: str, process: Process) -> Key:
    return what, f"{process.pid} {process.started} {process.device}"


def percentages(snapshot: Snapshot, usages: dict[str, Usage]) -> Iterator[tuple[Key, float | None]]:
    """The graphs of devices and jobs."""
    for device in snapshot.devices:
        id, load = device.id, device.utilization_percent
        # A burst between two ticks shows only in the driver's samples.
        yield (
            ("load", id),
            None if load is None else max(load, device.utilization_peak_percent or 0),
        )
        yield ("memory", id), device.memory_percent
        yield ("temperature", id), device.temperature_celsius
        if device.power_watts is not None and device.power_limit_watts:
            yield ("power", id), 100 * device.power_watts / device.power_limit_watts
    for job in snapshot.jobs:
        if job.state == "running":
            yield ("job", job.id), usages[job.id].known_percent


def _process_percentages(snapshot: Snapshot) -> Iterator[tuple[Key, float | None]]:
    totals = {device.id: device.memory_total_bytes for device in snapshot.devices}
    for process in snapshot.processes:
        key, total = process_key("share", process), totals.get(process.device)
        yield key, process.utilization_percent
        if total and process.device_memory_bytes is not None:
            yield ("held", key[1]), 100 * process.device_memory_bytes / total


class Watch:
    def __init__(self, host: str) -> None:
        self.host = host
        self.ledger = Ledger()
        self.history = History()
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.latest: Snapshot | None = None
        # The last snapshot with readings in it.
        self.last_good: Snapshot | None = None
        self.process_graphs = True
        self._finder = EventFinder()
        self._ticks = 0

    def add(self, snapshot: Snapshot, keep_history: bool = True) -> Snapshot:
        """Return the snapshot with each job's verdict and findings filled in."""
        seconds = snapshot.seconds_since(self.latest)
        self.latest = snapshot = self.ledger.add(snapshot)
        if keep_history:
            self.events.extend(each for each in self._finder.add(snapshot) if not each.is_routine)
        if snapshot.host.state != "ok":
            return snapshot
        self.last_good = snapshot
        if keep_history:
            self.history.add(snapshot.timestamp, seconds, percentages(snapshot, self.ledger.usages))
            if self.process_graphs:
                self.history.add(snapshot.timestamp, seconds, _process_percentages(snapshot))
        self._ticks += 1
        if self._ticks % _TIDY_EVERY_TICKS == 0:
            self._tidy(snapshot)
        return snapshot

    def is_current(self, account: JobAccount) -> bool | None:
        """None for a job that was running when the readings stopped."""
        heard = self.latest is not None and self.latest.host.state == "ok"
        return self.ledger.is_current(account) and (heard or None)

    def follow(self, previous: Snapshot) -> None:
        """Carry on from a snapshot that is already in the accounts."""
        self.latest = self.ledger.previous = previous
        self._finder.add(previous)

    def as_background(self) -> None:
        """Keep the accounts and graphs, but pass no old snapshot off as the present."""
        self.latest = self.last_good = self.ledger.previous = None
        self._finder = EventFinder()

    def _tidy(self, snapshot: Snapshot) -> None:
        self.ledger.forget_old_jobs()
        alive = {process_key("", process)[1] for process in snapshot.processes}
        owners = {"share": alive, "held": alive, "job": self.ledger.jobs.keys()}
        self.history.keep_only(lambda key: key[0] not in owners or key[1] in owners[key[0]])
