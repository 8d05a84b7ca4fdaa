"""The jobs and devices of a report, after its filters."""

from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec import field
from msgspec.structs import replace

from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.namesakes import differences_of
from accmon.accounts.periods import Period
from accmon.formatting.words import plural
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.outcome import Outcome, outcome_of
from accmon.model.times import epoch
from accmon.output.columns import JobRow
from accmon.report.holdings import Holding, Holdings, corrected, holdings_of
from accmon.report.merge import HostRecord
from accmon.report.names import Owner, owner_of
from accmon.report.price import Price

_NOTABLE_SECONDS, _NOTABLE_SHARE = 300, 0.05


class ReportedDevice(NamedTuple):
    account: DeviceAccount
    host: str
    events: int
    accounts: HostAccounts


class ReportedMachine(NamedTuple):
    record: HostRecord
    # The devices that the filters want, and their events and holders.
    devices: list[ReportedDevice]
    events: list[Event]
    holdings: Holdings


class ReportedJob(JobRow, frozen=True, kw_only=True):
    holding: Holding = field(default_factory=Holding)

    @property
    def owner(self) -> Owner:
        return owner_of(self.account.job)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.account.job)

    @property
    def main_limit(self) -> str | None:
        limit, _ = self.account.main_limit or ("unknown", 0)
        return None if limit == "unknown" else limit

    @property
    def start(self) -> float:
        account = self.account
        if account.job.started:
            return epoch(account.job.started)
        return min(account.first_seen, account.last_seen - account.duration_seconds)

    @property
    def device_names(self) -> str:
        """Such as "GPU 0-3", or "4 devices" from a file of `run --report`, which has no indices."""
        count = len(self.account.devices)
        return plural(count, "device") if count and not self.accounts.devices else self.places


class UsageReport:
    def __init__(
        self,
        records: Iterable[HostRecord],
        covered: Period,
        filters: Filters,
        price: Price | None = None,
        asked: Period | None = None,
    ) -> None:
        """`asked` is from --since to --until, and `covered` is the part that the files hold."""
        (self.since, self.until), self.filters, self.price = covered, filters, price
        # Where the files fall well short of what was asked for.
        since, until = asked or covered
        leeway = max(_NOTABLE_SECONDS, _NOTABLE_SHARE * (until - since))
        self.begins_late, self.ends_early = self.since - since > leeway, until - self.until > leeway
        # A shorter gap is only a late start or a restart, and is not reported.
        self.notable_seconds = min(
            _NOTABLE_SECONDS, max(_NOTABLE_SHARE * (self.until - self.since), 10)
        )
        self.machines = list(map(self._machine, records))
        self.simulated = any(each.record.accounts.simulated for each in self.machines)
        self.devices = [device for each in self.machines for device in each.devices]
        jobs = [job for each in self.machines for job in self._jobs(each)]
        told = differences_of([(each.account.job, each.account.command) for each in jobs])
        self.jobs = [replace(job, difference=each) for job, each in zip(jobs, told, strict=True)]

    def _machine(self, record: HostRecord) -> ReportedMachine:
        wanted = record.accounts.wanted_devices(self.filters)
        event_counts = Counter(event.device for event in record.events)
        devices = [
            ReportedDevice(each, record.host, event_counts[id], record.accounts)
            for id, each in sorted(wanted.items(), key=lambda item: (item[1].kind, item[1].index))
        ]
        events = [each for each in record.events if each.device is None or each.device in wanted]
        return ReportedMachine(record, devices, events, holdings_of(record, wanted))

    def _jobs(self, machine: ReportedMachine) -> Iterator[ReportedJob]:
        accounts, holdings = machine.record.accounts, machine.holdings
        is_silent = self.ends_early or self.until - accounts.until > self.notable_seconds
        with_desktop = {
            each.job.user
            for id, each in accounts.jobs.items()
            if id in holdings.jobs and holdings.jobs[id].was_desktop
        }
        for account in sorted(accounts.jobs.values(), key=attrgetter("first_seen")):
            if account.passes(self.filters, holdings.watched):
                job, holding = account.job, holdings.jobs.get(account.job.id) or Holding()
                # Stored times are rounded to the millisecond.
                was_running = account.last_seen >= accounts.until - 0.01 and job.state != "finished"
                yield ReportedJob(
                    corrected(account, holding, job.user in with_desktop),
                    None if was_running and is_silent else was_running,
                    machine.record.host,
                    accounts,
                    holding=holding,
                )

    @property
    def narrowed_to(self) -> str:
        """Such as "user ml01, device 0-3". Empty where no filter is set."""
        named = zip(("device", "user", "pid", "vendor"), self.filters, strict=False)
        return ", ".join(f"{name} {','.join(map(str, each))}" for name, each in named if each)
