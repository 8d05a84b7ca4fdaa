"""Prometheus metrics, derived from the model's declarations. An unknown value has no series."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from accmon.accounts.job import JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.usage import Usage
from accmon.model.filters import Filters
from accmon.model.metrics import Metric, metrics_of
from accmon.model.snapshot import SLOWDOWNS, Device, Host, Instance, Snapshot
from accmon.model.text import clean

Labels = dict[str, Any]

_DEVICE_STATES = ("ok", "lost", "unresponsive", "denied", "asleep")
_VERDICTS = ("used", "idle", "never_opened", "unknown")
_QUANTILES = {"50": "p50_seconds", "90": "p90_seconds", "95": "p95_seconds", "99.9": "p999_seconds"}

# Series that no field of the model declares. A name that ends in _total is a counter.
OWN_SERIES = {
    "up": "Whether the host's latest snapshot is fresh and holds readings",
    "simulated": "Whether the host is a simulation",
    "snapshot_age_seconds": "Time since the last snapshot that held readings",
    "collector_restarts_total": "Times that the stream of snapshots was broken and began again",
    "backend_state": "1 for the state that the backend is in",
    "device_info": "The device's identity",
    "device_state": "1 for the state that the device is in, and 0 for the others",
    "device_throttled": "1 for each reason that holds the device's clocks down",
    "device_timing_seconds": "Percentiles of a TPU runtime's timings",
    "job_utilization_ratio": "The job's share of the devices that it has open",
    "job_memory_bytes": "The job's device memory",
    "job_devices": "How many devices the job has open",
    "job_idle_seconds": "How long the job has been holding memory without working",
    "job_progress_ratio": "The job's progress, as BOINC estimates it",
    "job_energy_joules_total": "Energy that the job has used; an estimate on a shared device",
    "job_verdict": "1 for the job's verdict, and 0 for the others",
}


def series_name(prefix: str, metric: Metric) -> str | None:
    """Without `accmon_`. None for a list, which has no place in a sample."""
    kind = str(metric.type)
    if "tuple" in kind:
        return None
    name = f"{prefix}_{metric.key}".replace("_percent", "_ratio")
    return name + ("_total" if metric.counter else "_info" if "str" in kind else "")


class _Page:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self._written: set[tuple[str, ...]] = set()

    def add(self, name: str, labels: Labels, value: float | None, help: str = "") -> None:
        texts = {key: clean(str(each)) for key, each in labels.items() if each is not None}
        # Prometheus rejects a series that stands twice, and a remote host could send one.
        if value is None or (name, *texts.values()) in self._written:
            return
        self._written.add((name, *texts.values()))
        if name not in self.families:
            kind = "counter" if name.endswith("_total") else "gauge"
            base = "accmon_" + name.removesuffix("_total")
            self.families[name] = Family(base, help or OWN_SERIES[name], kind)
        self.families[name].add_sample(f"accmon_{name}", texts, float(value))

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


class _HostState:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.latest: Snapshot | None = None
        self.good_at: float | None = None
        self.stream: str | None = None
        self.restarts = 0


class Exporter(Collector):
    """A scrape is answered from what `add` has stored, and so never waits on a driver."""

    def __init__(self, filters: Filters, hosts: Iterable[str]) -> None:
        self._filters = filters
        self._lock = threading.Lock()
        self._hosts = {name: _HostState() for name in hosts}

    def add(self, snapshot: Snapshot) -> None:
        with self._lock:
            host = self._hosts.setdefault(snapshot.host.name, _HostState())
            host.latest = snapshot
            host.ledger.add(snapshot)
            host.ledger.forget_old_jobs()
            if snapshot.host.state == "ok":
                host.restarts += host.stream not in (None, snapshot.stream)
                host.good_at, host.stream = time.monotonic(), snapshot.stream

    def collect(self) -> Iterable[Family]:
        page = _Page()
        for name in list(self._hosts):
            with self._lock:
                self._add_host(page, name, self._hosts[name])
        return page.families.values()

    def _add_host(self, page: _Page, name: str, host: _HostState) -> None:
        labels: Labels = {"host": name}
        age = None if host.good_at is None else time.monotonic() - host.good_at
        snapshot = host.latest
        if snapshot and (snapshot.host.state != "ok" or (age or 0) > snapshot.overdue_after):
            snapshot = None
        page.add("up", labels, snapshot is not None)
        page.add("snapshot_age_seconds", labels, age)
        page.add("collector_restarts_total", labels, host.restarts)
        if snapshot is None:
            return
        snapshot = self._filters.apply(snapshot)
        page.add("simulated", labels, snapshot.simulated)
        page.add_readings("host", snapshot.host, labels)
        for backend in (*snapshot.backends, *snapshot.job_sources):
            state = {"backend": backend.name, "state": backend.state}
            page.add("backend_state", labels | state | {"driver": backend.driver_version}, 1)
        for device in snapshot.devices:
            _add_device(page, device, labels)
        for job in snapshot.jobs:
            if job.state != "finished":
                _add_job(page, host.ledger.jobs[job.id], host.ledger.usages[job.id], labels)


def _add_device(page: _Page, device: Device, labels: Labels) -> None:
    labels = labels | {"device": device.id, "kind": device.kind, "index": device.index}
    page.add("device_info", labels | {"name": device.name, "bus_id": device.bus_id}, 1)
    for state in _DEVICE_STATES:
        page.add("device_state", labels | {"state": state}, device.state == state)
    page.add_readings("device", device, labels)
    if device.throttle_reasons is not None:
        for reason in sorted(SLOWDOWNS | set(device.throttle_reasons)):
            page.add(
                "device_throttled", labels | {"reason": reason}, reason in device.throttle_reasons
            )
    for instance in device.instances:
        page.add_readings("instance", instance, labels | {"instance_id": instance.id})
    for timing in device.timings:
        for percentile, key in _QUANTILES.items():
            which = {"timing": timing.name, "percentile": percentile}
            page.add("device_timing_seconds", labels | which, getattr(timing, key))


def _add_job(page: _Page, account: JobAccount, usage: Usage, labels: Labels) -> None:
    job = account.job
    # `job` and `instance` are Prometheus's own labels.
    labels = labels | {
        "job_id": job.id,
        "job_kind": job.kind,
        "job_name": job.name,
        "user": job.user,
    }
    percent = usage.known_percent
    page.add("job_utilization_ratio", labels, None if percent is None else percent / 100)
    page.add("job_memory_bytes", labels, usage.memory_bytes)
    page.add("job_devices", labels, len(job.devices) if usage.seen or usage.opened else None)
    page.add("job_idle_seconds", labels, account.holding_seconds if usage.seen else None)
    progress = job.progress_percent
    page.add("job_progress_ratio", labels, None if progress is None else progress / 100)
    page.add("job_energy_joules_total", labels, account.joules)
    for verdict in _VERDICTS:
        page.add("job_verdict", labels | {"verdict": verdict}, account.verdict == verdict)
