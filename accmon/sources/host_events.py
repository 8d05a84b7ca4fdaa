"""The events of one host that are of the chosen kinds, and pass the filters."""

from collections.abc import Callable

from accmon.accounts.events import EventFinder
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.sources.named_processes import NamedProcesses


class HostEvents:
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
        self.processes = NamedProcesses(filters.pids, is_local)

    def add(self, snapshot: Snapshot, accounts: HostAccounts) -> list[Event]:
        events = self._finder.add(snapshot, accounts)
        if snapshot.host.state != "ok" and events and accounts.until and "state" not in self._kinds:
            # Whoever waits for something else must learn that nobody is looking.
            self._complain(f"{snapshot.host.name} gives no readings: {events[0].text}")
        if self._filters.pids and snapshot.host.state == "ok":
            events = self.processes.add(snapshot, events)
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
        # So many jobs have ended at once that the ledger has let go of some.
        is_placed = self._filters.wants_place(job.devices, wanted)
        return is_placed and self._filters.wants_owner(job.user, [job.pid])
