"""For `events --pid`: the end of a process that was named, where that is not its job's end."""

from collections.abc import Iterator, Sequence

from accmon import system
from accmon.accounts.job_events import job_event
from accmon.model.events import Event
from accmon.model.snapshot import Job, Snapshot


class NamedProcesses:
    """Those of one host."""

    def __init__(self, pids: Sequence[int], is_local: bool) -> None:
        self._pids = set(pids)
        # Those that were listed on the last tick, with their job and their devices.
        self._listed: dict[int, tuple[Job | None, tuple[str, ...]]] = {}
        # The start of each that runs here, until it is listed. It may be a script above a job.
        found = (system.stat(pid) for pid in pids) if is_local else ()
        self._unlisted = {each.pid: each.start_ticks for each in found if each}

    @property
    def seen(self) -> set[int]:
        return self._listed.keys() | self._unlisted.keys()

    def add(self, snapshot: Snapshot, told: Sequence[Event]) -> Iterator[Event]:
        """`told` are the snapshot's other events."""
        jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
        listed = {job.pid: (job, job.devices) for job in snapshot.jobs if job.pid in self._pids}
        now: dict[int, tuple[Job | None, tuple[str, ...]]] = {
            pid: place for pid, place in listed.items() if pid
        }
        for row in snapshot.processes:
            if row.pid in self._pids:
                now[row.pid] = jobs.get(row.job), (row.device,)
        ended = {each.job.id for each in told if each.job and each.kind == "job_ended"}
        read = {each.id for each in snapshot.devices if each.is_read}
        for pid, (job, devices) in self._listed.items():
            if pid in now or (job and job.id in ended):
                continue
            if not read.issuperset(devices):
                now[pid] = job, devices
            elif job is None:
                yield _ended(snapshot, f"process {pid} ended")
            else:
                rest = ", and the job goes on" if job.id in jobs else ""
                what = f"had process {pid}, which ended{rest}"
                yield job_event(snapshot, "job_ended", job, devices, what)
        self._listed = now
        for pid, started in list(self._unlisted.items()):
            if pid in now:
                del self._unlisted[pid]
            elif (stat := system.stat(pid)) is None or stat.start_ticks != started:
                del self._unlisted[pid]
                yield _ended(snapshot, f"process {pid} ended; it was not itself seen on a device")


def _ended(snapshot: Snapshot, text: str) -> Event:
    return Event(snapshot.timestamp, snapshot.host.name, None, "job_ended", text)
