"""Prometheus metrics, derived from the model's declarations. An unknown value has no series."""

import re
import threading
import time
from collections.abc import Iterable
from typing import get_args, get_origin

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from accmon import log, system
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import Fleet, HostState
from accmon.accounts.job import JobAccount
from accmon.model.device import AVAILABILITIES, DEVICE_STATES, SLOWDOWNS, Device, Instance
from accmon.model.filters import Filters
from accmon.model.metrics import Metric, metrics_of
from accmon.model.snapshot import VERDICTS, Host, Job, Snapshot
from accmon.model.text import clean
from accmon.sources.base import Source
from accmon.system.files import read_bytes, system_path

# A label that is None is left out.
Labels = dict[str, str | None]

_QUANTILES = {"50": "p50_seconds", "90": "p90_seconds", "95": "p95_seconds", "99.9": "p999_seconds"}
_MOST_MOUNTS_BYTES = 16 << 20

# Series that no field of the model declares. A name that ends in _total is a counter.
OWN_SERIES = {
    "up": "Whether the host's latest snapshot is fresh and holds readings",
    "simulated": "Whether the host is a simulation",
    "snapshot_age_seconds": "Time since the last snapshot that held readings",
    "collector_restarts_total": "Times that the stream of snapshots was broken and began again",
    "backend_state": "1 for the state that the backend is in",
    "device_info": "The device's identity",
    "device_vendor_info": "The device's vendor",
    "device_estimated": "1 for each reading that is only an estimate",
    "device_state": "1 for the state that the device is in, and 0 for the others",
    "device_availability": "1 for the device's availability, and 0 for the others",
    "device_job_info": "1 for each job that has the device open",
    "device_throttled": "1 for each reason that holds the device's clocks down",
    "device_timing_seconds": "Percentiles of a TPU runtime's timings",
    "job_utilization_ratio": "The job's share of the devices that it has open",
    "job_memory_bytes": "The job's device memory",
    "job_devices": "How many devices the job has open",
    "job_idle_seconds": "How long the job has been holding memory without working",
    "job_progress_ratio": "The job's progress, as BOINC estimates it",
    "job_queue_position": "A waiting job's place in the queue, from 1",
    "job_energy_joules_total": "Energy that the job has used; an estimate on a shared device",
    "job_verdict": "1 for the job's verdict, and 0 for the others",
    "job_finding": "1 for each kind of finding that the job has now",
}


def series_name(prefix: str, metric: Metric) -> str | None:
    """Without `accmon_`. None for a list, which has no place in a sample."""
    types = get_args(metric.type)
    if any(get_origin(each) is tuple for each in types):
        return None
    name = f"{prefix}_{metric.key}".replace("_percent", "_ratio")
    if name.endswith("_count"):
        # Prometheus keeps that ending for histograms.
        return name.removesuffix("_count") + "s"
    if metric.counter:
        return f"{name}_total"
    return f"{name}_info" if str in types else name


class _Page:
    """The series of one scrape."""

    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self._written: set[tuple[str, ...]] = set()

    def add(self, name: str, labels: Labels, value: float | None, help: str = "") -> None:
        texts = {key: clean(each) for key, each in labels.items() if each is not None}
        # Prometheus rejects a series that stands twice, and a remote host could send one.
        if value is None or (name, *texts.values()) in self._written:
            return
        self._written.add((name, *texts.values()))
        if name not in self.families:
            kind = "counter" if name.endswith("_total") else "gauge"
            base = "accmon_" + name.removesuffix("_total")
            self.families[name] = Family(base, help or OWN_SERIES[name], kind)
        self.families[name].add_sample(f"accmon_{name}", texts, float(value))

    def add_choice(
        self, name: str, labels: Labels, label: str, usual: Iterable[str], chosen: Iterable[str]
    ) -> None:
        """1 for each chosen value of the label, even a newer host's, and 0 for the other usual."""
        values = dict.fromkeys(usual, 0) | dict.fromkeys(chosen, 1)
        for text, value in values.items():
            self.add(name, labels | {label: text}, value)

    def add_readings(self, prefix: str, record: Host | Device | Instance, labels: Labels) -> None:
        for metric in metrics_of(type(record)).values():
            value = getattr(record, metric.key)
            if value is None or (name := series_name(prefix, metric)) is None:
                continue
            if isinstance(value, str):
                self.add(name, labels | {"value": value}, 1, metric.help)
            else:
                self.add(
                    name, labels, value / 100 if metric.unit == "percent" else value, metric.help
                )


class _Contact(Struct):
    """When a host last gave readings, by time.monotonic(), and how often its stream has broken."""

    at: float
    stream: str
    restarts: int = 0


class Exporter(Collector):
    """Answers a scrape from its accounts, and so never waits on a driver."""

    def __init__(self, source: Source, filters: Filters) -> None:
        self._source, self._filters = source, filters
        self.fleet = Fleet(source.hosts)
        # Scrapes come on the HTTP server's threads.
        self._lock = threading.Lock()
        self._contacts: dict[str, _Contact] = {}

    def update(self, timeout: float) -> None:
        """Take in whatever the source receives within `timeout`."""
        update = self._source.receive(timeout)
        with self._lock:
            for snapshot in self.fleet.take(update):
                if snapshot.host.state == "ok":
                    self._note_contact(self.fleet.state_of(snapshot).host, snapshot)

    def _note_contact(self, host: str, snapshot: Snapshot) -> None:
        contact = self._contacts.setdefault(host, _Contact(0, snapshot.stream))
        if contact.stream != snapshot.stream:
            contact.restarts += 1
        # Another host's snapshot may have been long on its way. Its time is by our clock.
        delay = max(time.time() - snapshot.timestamp, 0) if self._source.hosts else 0
        contact.at, contact.stream = time.monotonic() - delay, snapshot.stream

    def withholds_jobs(self) -> bool:
        """Any local user can scrape, and must not learn what /proc keeps from them."""
        return not self._filters.by_owner and _hides_processes()

    def collect(self) -> Iterable[Family]:
        page, withholds_jobs = _Page(), self.withholds_jobs()
        with self._lock:
            host_states = list(self.fleet.host_states.values())
        if not host_states and self._source.is_local:
            # Before the first snapshot, this host is there to say that it is not up.
            host_states = [HostState(system.host_name())]
        for host_state in host_states:
            # A host at a time, so that a scrape of many does not hold up the next update.
            with self._lock:
                self._add_host(page, host_state, withholds_jobs)
        return page.families.values()

    def _add_host(self, page: _Page, host_state: HostState, withholds_jobs: bool) -> None:
        snapshot, contact = host_state.latest, self._contacts.get(host_state.host)
        labels: Labels = {"host": snapshot.host.name if snapshot else host_state.host}
        age = time.monotonic() - contact.at if contact else None
        if snapshot and (
            snapshot.host.state != "ok" or age is None or age > snapshot.overdue_after
        ):
            snapshot = None
        page.add("up", labels, snapshot is not None)
        page.add("snapshot_age_seconds", labels, age)
        page.add("collector_restarts_total", labels, contact.restarts if contact else 0)
        if snapshot is None:
            return
        snapshot = self._filters.apply(snapshot)
        if withholds_jobs and not snapshot.simulated:
            snapshot = replace(snapshot, jobs=())
        page.add("simulated", labels, snapshot.simulated)
        page.add_readings("host", snapshot.host, labels)
        for backend in (*snapshot.backends, *snapshot.job_sources):
            state = {
                "backend": backend.name,
                "state": backend.state,
                "driver": backend.driver_version,
            }
            page.add("backend_state", labels | state, 1)
        for device in snapshot.devices:
            _add_device(page, device, snapshot.jobs, labels)
        for job in snapshot.jobs:
            if job.state != "finished":
                _add_job(page, host_state.accounts, host_state.accounts.jobs[job.id], labels)


def _add_device(page: _Page, device: Device, jobs: Iterable[Job], labels: Labels) -> None:
    labels = labels | {"device": device.id, "kind": device.kind, "index": str(device.index)}
    page.add("device_info", labels | {"name": device.name, "bus_id": device.bus_id}, 1)
    page.add("device_vendor_info", labels | {"value": device.vendor}, 1)
    for key in dict.fromkeys(device.estimated):
        page.add("device_estimated", labels | {"reading": key}, 1)
    page.add_choice("device_state", labels, "state", DEVICE_STATES, [device.state])
    availability = [device.availability]
    page.add_choice("device_availability", labels, "availability", AVAILABILITIES, availability)
    for job in jobs:
        if device.id in job.devices and job.state != "finished":
            page.add("device_job_info", labels | _job_labels(job), 1)
    page.add_readings("device", device, labels)
    if device.throttle_reasons is not None:
        reasons = sorted(SLOWDOWNS | set(device.throttle_reasons))
        page.add_choice("device_throttled", labels, "reason", reasons, device.throttle_reasons)
    for instance in device.instances:
        page.add_readings("instance", instance, labels | {"instance_id": instance.id})
    for timing in device.timings:
        for percentile, key in _QUANTILES.items():
            which = {"timing": timing.name, "percentile": percentile}
            page.add("device_timing_seconds", labels | which, getattr(timing, key))


def _job_labels(job: Job) -> Labels:
    # `job` and `instance` are Prometheus's own labels.
    return {"job_id": job.id, "job_kind": job.kind, "job_name": job.name, "user": job.user}


def _add_job(page: _Page, accounts: HostAccounts, account: JobAccount, labels: Labels) -> None:
    job, usage = account.job, accounts.usages[account.job.id]
    labels = labels | _job_labels(job)
    if job.state == "waiting":
        page.add("job_queue_position", labels, job.queue_position)
        return
    percent = usage.known_percent
    page.add("job_utilization_ratio", labels, None if percent is None else percent / 100)
    page.add("job_memory_bytes", labels, usage.memory_bytes)
    page.add("job_devices", labels, len(job.devices) if usage.seen or usage.opened else None)
    page.add("job_idle_seconds", labels, account.holding_seconds if usage.seen else None)
    progress = job.progress_percent
    page.add("job_progress_ratio", labels, None if progress is None else progress / 100)
    page.add("job_energy_joules_total", labels, account.joules)
    page.add_choice("job_verdict", labels, "verdict", VERDICTS, [account.verdict])
    # No series of 0: a rule that lacks its readings has not found the job healthy.
    for finding in accounts.standing_findings(account):
        page.add("job_finding", labels | {"finding": finding.kind}, 1)


def _hides_processes() -> bool:
    """Whether /proc is mounted with hidepid. True also where the look fails."""
    # A container that shares the host's pids has a /proc of its own, and pid 1 has the host's.
    return any(map(_has_hidepid, ("self", "1")))


def _has_hidepid(process: str) -> bool:
    try:
        mounts = read_bytes(system_path(f"/proc/{process}/mounts"), _MOST_MOUNTS_BYTES)
    except (FileNotFoundError, PermissionError):
        # There is no /proc, or pid 1 is hidden, which our own mounts then show.
        return False
    except OSError as error:
        log.exception("reading the mounts", error)
        return True
    # The last lies on top. The kernel lists the option only where it is on.
    return any(b"hidepid=" in each for each in re.findall(rb" /proc proc (\S+)", mounts)[-1:])
