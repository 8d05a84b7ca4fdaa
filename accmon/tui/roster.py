"""Who is on which device. On most ticks only the figures change, and none of this does.

Working it out anew on every tick took a tenth of the view's time, with 320 processes.
"""

from itertools import chain
from operator import attrgetter

from accmon.model.snapshot import Job, Snapshot
from accmon.output.job_columns import job_differences
from accmon.output.process_columns import ProcessRow
from accmon.tui.drawing.cards import Card, cards_of, desktop_programs

_of_device = attrgetter("id", "kind", "index", "display_active")
_of_process = attrgetter("pid", "device", "job", "user", "command", "type", "device_memory_bytes")
_of_job = attrgetter(
    *("id", "name", "user", "pid", "application", "state", "assigned_devices", "findings"),
    *("project", "progress_percent", "remaining_seconds"),
)


class Roster:
    """Of the snapshot that `follow` was last given."""

    def __init__(self) -> None:
        self._facts: object = None
        self._cards: list[Card] = []
        self._differences: dict[str | None, str] = {}
        # These two are positions in a snapshot's processes.
        self._order: list[int] = []
        self._desktop: list[int] = []

    def follow(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        facts = (
            list(map(_of_device, snapshot.devices)),
            list(map(_of_process, snapshot.processes)),
            list(map(_of_job, snapshot.jobs)),
        )
        if facts != self._facts:
            self._facts, self._differences = facts, job_differences(snapshot)
            self._cards = cards_of(snapshot, snapshot.devices, self._differences)
            self._order = _by_device_and_job(snapshot)
            desktop = set(map(id, desktop_programs(snapshot)))
            self._desktop = [at for at, row in enumerate(snapshot.processes) if id(row) in desktop]

    def cards(self) -> list[Card]:
        pairs = zip(self._snapshot.devices, self._cards, strict=True)
        return [Card(device, *card[1:]) for device, card in pairs]

    def desktop_ids(self) -> set[int]:
        """The id() of each process that is one of a desktop's programs."""
        return {id(self._snapshot.processes[at]) for at in self._desktop}

    def rows(self) -> list[ProcessRow]:
        snapshot, told = self._snapshot, self._differences
        devices = {device.id: device for device in snapshot.devices}
        jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
        return [
            ProcessRow(row, devices[row.device], jobs.get(row.job), snapshot, told.get(row.job, ""))
            for row in map(snapshot.processes.__getitem__, self._order)
        ]


def _by_device_and_job(snapshot: Snapshot) -> list[int]:
    """Each job's processes stay together, at the first of its devices."""
    places = {device.id: (device.kind, device.index) for device in snapshot.devices}
    listed = (pair for pair in enumerate(snapshot.processes) if pair[1].device in places)
    jobs: dict[str | int, list[int]] = {}
    for at, row in sorted(listed, key=lambda pair: (places[pair[1].device], pair[1].pid)):
        jobs.setdefault(row.job or row.pid, []).append(at)
    return list(chain.from_iterable(jobs.values()))
