"""The totals of one host's jobs and devices, to which each of its snapshots is added."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from accmon.accounts.availability import with_availability
from accmon.accounts.device import DeviceAccount, EnergyMeter
from accmon.accounts.findings.job_window import RECENT_SECONDS, JobWindow, is_whole
from accmon.accounts.job import JobAccount, reasons_for
from accmon.accounts.limit import facts
from accmon.accounts.limit.readings import Diagnosis, HostReadings, ServerReadings
from accmon.accounts.totals import HoldingJob, add_device_seconds
from accmon.accounts.usage import Usage, usage_by_job
from accmon.model.device import id_while_asleep
from accmon.model.filters import Filters
from accmon.model.snapshot import Finding, Job, Snapshot

FINISHED_JOBS_KEPT = 200


class HostAccounts:
    def __init__(
        self,
        previous: Snapshot | None = None,
        windows: dict[str, JobWindow] | None = None,
        with_profiles: bool = True,
    ) -> None:
        """To carry on from stored accounts, give their last snapshot and their windows."""
        self.previous, self._with_profiles = previous, with_profiles
        # By job id, for the jobs that run now. Unlike accounts, they are carried on, not merged.
        self.windows = windows or {}
        self.jobs: dict[str, JobAccount] = {}
        self.devices: dict[str, DeviceAccount] = {}
        self.usages: dict[str, Usage] = {}
        self._findings: dict[str, tuple[Finding, ...]] = {}
        # The jobs that have not yet been watched for as long as findings take.
        self._briefly_watched: set[str] = set()
        # The jobs that a merge may still have to end, so that it need not visit all. None is all.
        self._unended: set[str] | None = None
        self._meter = EnergyMeter()
        self.simulated = False
        # The time of the last snapshot that held readings.
        self.until = 0.0
        # How long was watched between the last two snapshots.
        self.last_seconds = 0.0

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Adds it to the totals, and returns it with verdicts, findings and availability."""
        snapshot = self.account_for(snapshot)
        if snapshot.host.state != "ok":
            return replace(snapshot, jobs=())
        devices = self._meter.without_wrong_counters(with_availability(snapshot, self.jobs))
        jobs = tuple(self._judged(snapshot, job) for job in snapshot.jobs)
        return replace(snapshot, devices=devices, jobs=jobs)

    def _judged(self, snapshot: Snapshot, job: Job) -> Job:
        verdict, usage = self.jobs[job.id].verdict, self.usages[job.id]
        missing = reasons_for(job, verdict, job.id in self._briefly_watched)
        findings = self._findings.get(job.id, ())
        if not is_whole(snapshot, job, usage):
            # Its figures stand as they were worked out before the filter.
            for key in ("limit", "device_memory_bytes", "utilization_percent"):
                if getattr(job, key) is None:
                    missing[key] = job.missing.get(key, "unreported")
            return replace(job, verdict=verdict, findings=findings, missing=missing)
        # Another host's accmon may have watched it for longer.
        window = self.windows.get(job.id)
        if (limit := (window.limit or job.limit) if window else None) is None:
            missing["limit"] = "pending" if window and usage.computing else "no_device"
        if (memory := usage.held_bytes) is None:
            missing["device_memory_bytes"] = usage.why_unknown("device_memory_bytes")
        if not usage.seen:
            missing["utilization_percent"] = usage.why_unknown("utilization_percent")
        return replace(
            job,
            verdict=verdict,
            findings=findings,
            missing=missing,
            limit=limit,
            device_memory_bytes=memory,
            utilization_percent=round(usage.known_percent or 0, 1) if usage.seen else None,
        )

    def account_for(self, snapshot: Snapshot) -> Snapshot:
        """The first half of `add`. Returns the snapshot as it was counted."""
        previous, self.previous = self.previous, snapshot
        now, seconds = snapshot.timestamp, snapshot.seconds_since(previous)
        self.last_seconds = seconds
        self.simulated = self.simulated or snapshot.simulated
        if snapshot.host.state != "ok":
            # Nothing is known of the jobs, so their accounts stand as they are.
            return snapshot
        self.until, self._unended = now, None
        listed = self.usages or self.jobs
        earlier = {device.id: device for device in previous.devices} if previous else {}
        snapshot = replace(snapshot, devices=self._meter.add(snapshot.devices, earlier, seconds))
        self.usages = usage_by_job(snapshot, previous if seconds else None, self._meter.joules)
        holders: dict[str, list[HoldingJob]] = {device.id: [] for device in snapshot.devices}
        carried, self.windows, self._findings = self.windows, {}, {}
        self._briefly_watched = set()
        for job in snapshot.jobs:
            usage = self.usages[job.id]
            age = snapshot.age_of(job) if job.elapsed_seconds is None else job.elapsed_seconds
            last_seen = self.jobs[job.id].last_seen if job.id in self.jobs else now
            account = self._add_job(job, usage, age, holders)
            if findings := self._find(snapshot, job, usage, carried.get(job.id)):
                self._findings[job.id] = findings
            if findings or account.findings:
                account.clear_findings(findings, last_seen)
                account.note_findings(findings)
        self._end(listed.keys() - self.usages.keys())
        for device in snapshot.devices:
            if device.id not in self.devices:
                self.devices[device.id] = DeviceAccount()
            joules = self._meter.joules.get(device.id)
            self.devices[device.id].add(device, joules, now, seconds, self._with_profiles)
            if device.is_read:
                add_device_seconds(device, holders[device.id])
        return snapshot

    def _end(self, job_ids: Iterable[str]) -> None:
        for account in filter(None, map(self.jobs.get, job_ids)):
            if account.job.state == "waiting":
                # It has given up, or now runs under another id.
                del self.jobs[account.job.id]
            elif account.findings:
                account.clear_findings((), account.last_seen)

    def _add_job(
        self, job: Job, usage: Usage, age: float | None, holders: dict[str, list[HoldingJob]]
    ) -> JobAccount:
        now, seconds = self.until, self.last_seconds
        if (account := self.jobs.get(job.id)) is None:
            account = JobAccount(replace(job, verdict="unknown"), now, now, job.devices)
            self.jobs[job.id] = account
        # A job cannot have been watched for longer than it has lived.
        watched = seconds if age is None or age > seconds or account.ticks else age
        account.add(job, usage, now, watched, age)
        for place in usage.places:
            percent = place.utilization[0] if place.utilization else None
            holder = HoldingJob(account.job, account.device_time, watched, percent)
            holders[place.device.id].append(holder)
        return account

    def _find(
        self, snapshot: Snapshot, job: Job, usage: Usage, window: JobWindow | None
    ) -> tuple[Finding, ...]:
        now, seconds = self.until, self.last_seconds
        if not is_whole(snapshot, job, usage):
            # Only what was found before the filter takes all of the job into account.
            if "findings" in job.missing:
                self._briefly_watched.add(job.id)
            self.jobs[job.id].add_use(job.limit, usage, seconds)
            return job.findings
        if job.state != "running" or not usage.opened:
            return ()
        if window is None or not window.reaches(now, seconds):
            # The job may not have been there for the tick that brings it.
            window, seconds = JobWindow(now, now), 0.0
        self.windows[job.id] = window
        window.add(snapshot, job, usage, now, seconds)
        self.jobs[job.id].add_use(window.limit, usage, seconds)
        if window.is_long_enough:
            return window.findings
        # Another host's accmon may have carried on from its recorder.
        if not job.findings or "findings" in job.missing:
            self._briefly_watched.add(job.id)
        return window.findings or job.findings

    def diagnose(
        self,
        job_id: str,
        host: HostReadings | None = None,
        server: ServerReadings | None = None,
        seconds: float = RECENT_SECONDS,
    ) -> Diagnosis | None:
        """What limited the job in its last `seconds`, and up to a minute before them.

        None unless it computes on a device, and has been watched for three ticks.
        """
        window, usage, snapshot = self.windows.get(job_id), self.usages.get(job_id), self.previous
        if not (window and usage and snapshot and snapshot.host.state == "ok"):
            return None
        use = window.recent_use(self.jobs[job_id].job, usage, seconds)
        return facts.diagnose(use, snapshot, host, server) if use else None

    def standing_findings(self, account: JobAccount) -> tuple[Finding, ...]:
        """Those of the last snapshot that held readings."""
        return self._findings.get(account.job.id, ())

    def merge(self, later: "HostAccounts") -> None:
        self.simulated = self.simulated or later.simulated
        if later.until > self.until:
            unended = self.jobs.keys() if self._unended is None else self._unended
            self._end(unended - later.jobs.keys())
            self._unended = set()
        if self._unended is not None:
            self._unended.update(later.jobs)
        self.until = later.until or self.until
        for id, job in later.jobs.items():
            if id in self.jobs:
                self.jobs[id].merge(job)
            else:
                self.jobs[id] = replace(job)
        for id, device in later.devices.items():
            self.devices.setdefault(id, DeviceAccount()).merge(device)

    def only(self, devices: Collection[str], jobs: Collection[str]) -> "HostAccounts":
        """With those of its accounts, which are not copied."""
        part = HostAccounts()
        part.until = self.until
        part.devices = {id: each for id, each in self.devices.items() if id in devices}
        part.jobs = {id: each for id, each in self.jobs.items() if id in jobs}
        return part

    def is_current(self, account: JobAccount) -> bool:
        return account.job.id in self.usages and account.job.state != "finished"

    def wanted_devices(self, filters: Filters) -> dict[str, DeviceAccount]:
        return {id: each for id, each in self.devices.items() if filters.wants_device(each)}

    def join_sleepers(self) -> None:
        """A GPU that is asleep from the start goes by its bus address until it first wakes."""
        for each in list(self.devices.values()):
            if (sleeper := self.devices.get(id_while_asleep(each.bus_id))) and sleeper is not each:
                sleeper.merge(each)
                self.devices[each.id] = self.devices.pop(id_while_asleep(each.bus_id))

    def forget_old_jobs(self) -> None:
        """Keeps memory flat. It trims in batches, so that most ticks sort nothing."""
        if len(self.jobs) - len(self.usages) > FINISHED_JOBS_KEPT * 1.25:
            ended = [account for id, account in self.jobs.items() if id not in self.usages]
            ended.sort(key=lambda account: account.last_seen)
            for account in ended[:-FINISHED_JOBS_KEPT]:
                del self.jobs[account.job.id]
