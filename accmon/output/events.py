"""What `accmon events` gives out: the events asked for, as lines and as objects for scripts."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from accmon import system
from accmon.accounts.events import EventFinder, end_event, job_event
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.events import KINDS, Event
from accmon.model.filters import Filters
from accmon.model.job_report import JobReport
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import SCHEMA, Job, Snapshot
from accmon.model.text import clean
from accmon.model.times import Instant, instant, local
from accmon.output.lines import BAD, PLAIN, as_text, span
from accmon.system import remembered, tasks
from accmon.system.tasks import Failed

# It keeps a message within what every service takes, whatever a job or a host is called.
_LONGEST_TEXT = 800
_FAULT_KINDS = frozenset({"xid", "state", "hot"})
# A remembered run that ended longer ago may have had the same pid by chance.
_JUST_ENDED_SECONDS = 60.0
_STATUS_SECONDS = 5.0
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
    def subject(self) -> str:
        """Its kind in words, for a title."""
        return "job failed" if self.exit_status else self.kind.replace("_", " ")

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


def line_of(event: Event, simulated: bool, colour: bool = False) -> str:
    lead = f"{local(event.time)}  {event.kind:<{_KIND_WIDTH}}  "
    has_failed = event.kind == "job_ended" and event.job and outcome_of(event.job).is_failure
    message = span(notice_of(event, simulated).message, BAD if has_failed else PLAIN)
    return lead + as_text([message], colour).rstrip("\n")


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
        sought = kinds | {"job_ended"} if "job_failed" in kinds else kinds
        self._finder = EventFinder(kinds=sought, with_already_free=with_already_free)
        self._processes = _NamedProcesses(filters.pids, is_local)

    @property
    def seen_pids(self) -> set[int]:
        """Those of --pid that are there."""
        return self._processes.seen

    @property
    def is_over(self) -> bool:
        """Whether it waits only for the failure of processes that have all ended."""
        return self._kinds == {"job_failed"} and self._processes.have_all_ended

    def add(self, snapshot: Snapshot, accounts: HostAccounts) -> list[Event]:
        events = self._finder.add(snapshot, accounts)
        if snapshot.host.state != "ok" and events and accounts.until and "state" not in self._kinds:
            # Whoever waits for something else must learn that nobody is looking.
            self._complain(f"{snapshot.host.name} gives no readings: {events[0].text}")
        filters, ends = self._filters, list[Event]()
        if filters.pids and snapshot.host.state == "ok":
            events, ends = self._processes.add(snapshot, events)
            filters = filters._replace(pids=(*filters.pids, *self._processes.commands))
        events = _passing(events, accounts, filters)
        events += _passing(ends, accounts, filters._replace(pids=()))
        return list(filter(self._is_chosen, events))

    def _is_chosen(self, event: Event) -> bool:
        has_failed = event.kind == "job_ended" and event.job and event.job.exit_status
        is_named = event.kind in self._kinds or (has_failed and "job_failed" in self._kinds)
        return bool(is_named) and not event.is_routine


def _passing(events: list[Event], accounts: HostAccounts, filters: Filters) -> list[Event]:
    if not (events and any(filters)):
        return events
    wanted = set(accounts.wanted_devices(filters))

    def passes(event: Event) -> bool:
        if event.device is not None and event.device not in wanted:
            return False
        if (job := event.job) is None:
            return True
        if account := accounts.jobs.get(job.id):
            return account.passes(filters, wanted)
        # So many jobs have ended at once that the accounts have let go of some.
        return filters.wants_place(job.devices, wanted) and filters.wants_owner(job.user, [job.pid])

    return list(filter(passes, events))


class _NamedProcesses:
    """For --pid: `job_ended` comes when a process that was named ends, and not before.

    On another host, only the snapshots tell whether they live. An `accmon run` stands for its job.
    """

    def __init__(self, pids: Sequence[int], is_local: bool) -> None:
        self._pids, self._is_local = set(pids), is_local
        self._runs_since = time.time() - _JUST_ENDED_SECONDS
        # Those that were listed on the last tick.
        self._listed: dict[int, _Whereabouts] = {}
        # The start of each that runs here. It may be a script above a job.
        found = (system.stat(pid) for pid in pids) if is_local else ()
        self._starts = {each.pid: each.start_ticks for each in found if each}
        # A command that fails at once is gone before `accmon events --pid $!` has started.
        self._starts |= {pid: 0 for pid in self._pids - self._starts.keys() if self._run_of(pid)}
        # For each that has left its devices and lives on, what to tell when it ends.
        self._postponed: dict[int, Event] = {}
        # Those that have ended, and that a driver lists until it has freed their memory.
        self._lingering: set[int] = set()
        # For each that is an `accmon run`, the id of its job.
        self._runs: dict[int, str] = {}
        # For each that works under an `accmon run`, when it was last on a device.
        self._in_run_at: dict[int, float] = {}
        # The pids of the named runs' commands.
        self.commands: set[int] = set()
        self.seen = set(self._starts)

    @property
    def have_all_ended(self) -> bool:
        return self._is_local and bool(self.seen) and not (self._starts or self._listed)

    def add(self, snapshot: Snapshot, events: Sequence[Event]) -> tuple[list[Event], list[Event]]:
        """The snapshot's other events, and the ends of the named processes."""
        departures = dict(self._departures(snapshot, events))
        self._postponed |= departures
        self.seen |= self._listed.keys()
        ends = []
        for pid in sorted((self._postponed.keys() | self._starts.keys()) - self._listed.keys()):
            if pid in self._starts and not self._has_ended(pid):
                continue
            self._starts.pop(pid, None)
            unseen = _ended(snapshot, f"process {pid} ended; it was not itself seen on a device")
            end = self._postponed.pop(pid, unseen)
            # The end of a job is told once, with the last of its named processes.
            if end not in self._postponed.values():
                if run := self._run_of(pid):
                    end = end_event(snapshot, run)
                ends.append(end._replace(time=snapshot.timestamp))
        return [each for each in events if each not in departures.values()], ends

    def _run_of(self, pid: int) -> JobReport | None:
        """That of our own user's `accmon run` with this pid, if it has ended with a status."""
        runs = tasks.run("remembered runs", remembered.runs) if self._is_local else []
        for run in reversed([] if isinstance(runs, Failed) else runs):
            if run.runner_pid == pid and run.ended >= self._runs_since:
                return None if outcome_of(run.job).kind == "unknown" else run.job
        return None

    def _has_ended(self, pid: int) -> bool:
        stat = system.stat(pid)
        return stat.start_ticks != self._starts[pid] if stat else not system.is_hidden(pid)

    def _departures(
        self, snapshot: Snapshot, events: Sequence[Event]
    ) -> Iterator[tuple[int, Event]]:
        """Each that is no longer listed, with the event that tells of its end."""
        jobs: dict[str | None, Job] = {
            job.id: job for job in snapshot.jobs if job.state not in ("waiting", "finished")
        }
        before, self._listed = self._listed, self._whereabouts(snapshot, jobs)
        ended = {each.job.id: each for each in events if each.job and each.kind == "job_ended"}
        read = {each.id for each in snapshot.devices if each.is_read}
        for pid, (job, devices) in before.items():
            if pid in self._listed:
                continue
            if job and job.id in ended:
                yield pid, ended[job.id]
            elif not read.issuperset(devices) or self._awaits_run(pid, job, jobs, snapshot):
                self._listed[pid] = job, devices
            elif job is None:
                yield pid, _ended(snapshot, f"process {pid} ended")
            else:
                rest = ", and the job goes on" if job.id in jobs else ""
                what = f"had process {pid}, which ended{rest}"
                yield pid, job_event(snapshot, "job_ended", job, devices, what)

    def _whereabouts(
        self, snapshot: Snapshot, jobs: Mapping[str | None, Job]
    ) -> dict[int, _Whereabouts]:
        found: dict[int, _Whereabouts] = {
            job.pid: (job, job.devices) for job in jobs.values() if job.pid in self._pids
        }
        # "gone" is also said of a hidden process, but that never had a job.
        had_job = self._lingering | {pid for pid, (job, _) in self._listed.items() if job}
        self._lingering = had_job & {
            row.pid
            for row in snapshot.processes
            if row.job is None and row.missing.get("command") == "gone"
        }
        for row in snapshot.processes:
            job = jobs.get(row.job)
            runner = next((each for each in row.parents if each.endswith(" accmon")), None)
            if row.pid in self._pids and row.pid not in self._lingering:
                found[row.pid] = job, (row.device,)
                if runner:
                    self._in_run_at[row.pid] = snapshot.timestamp
            # A batch job or a container outlives a run within it.
            if runner and job and job.kind == "process":
                self._runs |= {pid: job.id for pid in self._pids if runner == f"{pid} accmon"}
        for pid, id in self._runs.items():
            if job := jobs.get(id):
                found[pid] = job, job.devices
                self.commands.add(job.pid or pid)
        return found

    def _awaits_run(
        self, pid: int, job: Job | None, jobs: Mapping[str | None, Job], snapshot: Snapshot
    ) -> bool:
        """A run's status comes a moment after its last process has left the devices."""
        has_left = job is not None and job.id in jobs and not jobs[job.id].devices
        return has_left and snapshot.timestamp - self._in_run_at.get(pid, 0) < _STATUS_SECONDS


def _ended(snapshot: Snapshot, text: str) -> Event:
    return Event(snapshot.timestamp, snapshot.host.name, None, "job_ended", text)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
