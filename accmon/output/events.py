"""What `accmon events` gives out: the events asked for, as lines and as objects for scripts."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from accmon import system
from accmon.accounts.events import EventFinder, job_event
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.events import KINDS, Event
from accmon.model.filters import Filters
from accmon.model.snapshot import SCHEMA, Job, Snapshot
from accmon.model.text import clean
from accmon.model.times import Instant, instant, local

# It keeps a message within what every service takes, whatever a job or a host is called.
_LONGEST_TEXT = 800
_FAULT_KINDS = frozenset({"xid", "state", "hot"})
_KIND_WIDTH = max(map(len, KINDS))

# A process's job, and its devices.
_Whereabouts = tuple[Job | None, tuple[str, ...]]


class Notice(Struct, frozen=True):
    """An event as `accmon events` gives it out. The keys are public."""

    schema: int
    time: Instant
    simulated: bool
    host: str
    kind: str
    device: str | None
    job: str | None
    job_name: str | None
    user: str | None
    pid: int | None
    text: str
    exit_status: int | None

    @property
    def is_urgent(self) -> bool:
        return self.kind in _FAULT_KINDS or bool(self.exit_status)

    @property
    def message(self) -> str:
        """For a person who has no other context."""
        return _cut(clean(f"{'SIMULATED ' if self.simulated else ''}{self.host}: {self.text}"))


def notice_of(event: Event, simulated: bool) -> Notice:
    job = event.job
    return Notice(
        schema=SCHEMA,
        time=instant(event.time),
        simulated=simulated,
        host=event.host,
        kind=event.kind,
        device=event.device,
        job=job.id if job else None,
        job_name=_cut(job.name) if job else None,
        user=job.user if job else None,
        pid=job.pid if job else None,
        text=_cut(event.text),
        exit_status=job.exit_status if job and event.kind == "job_ended" else None,
    )


def line_of(event: Event, simulated: bool) -> str:
    return (
        f"{local(event.time)}  {event.kind:<{_KIND_WIDTH}}  {notice_of(event, simulated).message}"
    )


class HostEvents:
    """The events of one host that are of the chosen kinds, and pass the filters."""

    def __init__(
        self,
        kinds: frozenset[str],
        filters: Filters,
        is_local: bool,
        with_already_free: bool,
        complain: Callable[[str], None],
    ) -> None:
        self._kinds, self._filters, self._complain = kinds, filters, complain
        self._finder = EventFinder(kinds=kinds, with_already_free=with_already_free)
        self._processes = _NamedProcesses(filters.pids, is_local)

    @property
    def seen_pids(self) -> set[int]:
        """Those of --pid that are there."""
        return self._processes.seen

    def add(self, snapshot: Snapshot, accounts: HostAccounts) -> list[Event]:
        events = self._finder.add(snapshot, accounts)
        if snapshot.host.state != "ok" and events and accounts.until and "state" not in self._kinds:
            # Whoever waits for something else must learn that nobody is looking.
            self._complain(f"{snapshot.host.name} gives no readings: {events[0].text}")
        if self._filters.pids and snapshot.host.state == "ok":
            events = self._processes.add(snapshot, events)
        if events and any(self._filters):
            wanted = set(accounts.wanted_devices(self._filters))
            events = [each for each in events if self._passes(each, accounts, wanted)]
        return [each for each in events if each.kind in self._kinds and not each.is_routine]

    def _passes(self, event: Event, accounts: HostAccounts, wanted: set[str]) -> bool:
        if event.device is not None and event.device not in wanted:
            return False
        if (job := event.job) is None:
            return True
        if account := accounts.jobs.get(job.id):
            return account.passes(self._filters, wanted)
        # So many jobs have ended at once that the accounts have let go of some.
        is_placed = self._filters.wants_place(job.devices, wanted)
        return is_placed and self._filters.wants_owner(job.user, [job.pid])


class _NamedProcesses:
    """For --pid: `job_ended` comes when a process that was named ends, and not before.

    On another host, only the snapshots tell whether they live.
    """

    def __init__(self, pids: Sequence[int], is_local: bool) -> None:
        self._pids = set(pids)
        # Those that were listed on the last tick.
        self._listed: dict[int, _Whereabouts] = {}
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


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
