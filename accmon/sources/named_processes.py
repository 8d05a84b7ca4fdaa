"""For `events --pid`: `job_ended` comes when a process that was named ends, and not before."""

from collections.abc import Iterator, Sequence

from accmon import system
from accmon.accounts.events import job_event
from accmon.model.events import Event
from accmon.model.snapshot import Job, Snapshot

# A process's job, and its devices.
_Place = tuple[Job | None, tuple[str, ...]]


class NamedProcesses:
    """Those of one host. On another host, only the snapshots tell whether they live."""

    def __init__(self, pids: Sequence[int], is_local: bool) -> None:
        self._pids = set(pids)
        # Those that were listed on the last tick.
        self._listed: dict[int, _Place] = {}
        # The start of each that runs here. It may be a script above a job.
        found = (system.stat(pid) for pid in pids) if is_local else ()
        self._starts = {each.pid: each.start_ticks for each in found if each}
        # For each that has left its devices and lives on, what to tell when it ends.
        self._postponed: dict[int, Event] = {}

    @property
    def seen(self) -> set[int]:
        return self._listed.keys() | self._starts.keys()

    def add(self, snapshot: Snapshot, events: Sequence[Event]) -> list[Event]:
        """The snapshot's events, with the ends of the named processes where they belong."""
        departures = dict(self._departures(snapshot, events))
        self._postponed |= departures
        ends = []
        for pid in sorted((self._postponed.keys() | self._starts.keys()) - self._listed.keys()):
            if pid in self._starts and not self._has_ended(pid):
                continue
            self._starts.pop(pid, None)
            unseen = _ended(snapshot, f"process {pid} ended; it was not itself seen on a device")
            end = self._postponed.pop(pid, unseen)
            # The end of a job is told once, with the last of its named processes.
            if end not in self._postponed.values():
                ends.append(end._replace(time=snapshot.timestamp))
        return [each for each in events if each not in departures.values()] + ends

    def _has_ended(self, pid: int) -> bool:
        stat = system.stat(pid)
        return stat.start_ticks != self._starts[pid] if stat else not system.is_hidden(pid)

    def _departures(
        self, snapshot: Snapshot, events: Sequence[Event]
    ) -> Iterator[tuple[int, Event]]:
        """Each that is no longer listed, with the event that tells of its end."""
        jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
        before = self._listed
        self._listed = {
            job.pid: (job, job.devices) for job in snapshot.jobs if job.pid in self._pids
        }
        for row in snapshot.processes:
            if row.pid in self._pids:
                self._listed[row.pid] = jobs.get(row.job), (row.device,)
        ended = {each.job.id: each for each in events if each.job and each.kind == "job_ended"}
        read = {each.id for each in snapshot.devices if each.is_read}
        for pid, (job, devices) in before.items():
            if pid in self._listed:
                continue
            if job and job.id in ended:
                yield pid, ended[job.id]
            elif not read.issuperset(devices):
                self._listed[pid] = job, devices
            elif job is None:
                yield pid, _ended(snapshot, f"process {pid} ended")
            else:
                rest = ", and the job goes on" if job.id in jobs else ""
                what = f"had process {pid}, which ended{rest}"
                yield pid, job_event(snapshot, "job_ended", job, devices, what)


def _ended(snapshot: Snapshot, text: str) -> Event:
    return Event(snapshot.timestamp, snapshot.host.name, None, "job_ended", text)
