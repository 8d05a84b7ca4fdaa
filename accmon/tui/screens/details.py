"""One device, one process or one job, in full."""

from typing import ClassVar

from textual.binding import BindingType
from textual.geometry import Size

from accmon import vendors
from accmon.accounts import verdicts
from accmon.accounts.watch import process_key
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.model.metrics import metrics_of
from accmon.model.snapshot import Device, Process, Timing
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.outputs import phrases
from accmon.outputs.columns import (
    Column,
    JobRow,
    ProcessRow,
    column,
    command_of,
    energy_of,
    job_title,
)
from accmon.outputs.tables import table
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.tui.drawing.readings import Plot, pairs, plots, readings, section
from accmon.tui.screens.base import bind
from accmon.tui.screens.documents import DocumentPage
from accmon.tui.screens.signal import SIGNAL_KEY, ask_to_signal
from accmon.tui.state import State


def _milliseconds(seconds: float | None) -> str:
    return DASH if seconds is None else f"{seconds * 1e3:.4g} ms"


_TIMING_COLUMNS: list[Column[Timing]] = [
    column("", lambda timing: timing.name, units.text),
    column("COUNT", lambda timing: timing.count, str),
    column("MEAN", lambda timing: timing.mean_seconds, _milliseconds),
    column("P50", lambda timing: timing.p50_seconds, _milliseconds),
    column("P90", lambda timing: timing.p90_seconds, _milliseconds),
    column("P95", lambda timing: timing.p95_seconds, _milliseconds),
    column("P99.9", lambda timing: timing.p999_seconds, _milliseconds),
]


class DetailsPage(DocumentPage):
    HAS_GRAPHS = True
    IS_TAB = False


class DeviceScreen(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "next_device(-1)", "←→ device"),
        bind("right", "next_device(1)"),
    ]

    def __init__(self, state: State, device_id: str) -> None:
        super().__init__(state)
        self._device_id = device_id
        self._devices: dict[str, Device] = {}

    def load(self, body: Size) -> None:
        snapshot = self.state.snapshot_of(self.state.watch)
        self._devices = {device.id: device for device in snapshot.devices} if snapshot else {}

    def hints(self) -> dict[str, str]:
        return super().hints() | {"next_device(-1)": "device" if len(self._devices) > 1 else ""}

    def action_next_device(self, direction: int) -> None:
        if ids := list(self._devices):
            at = ids.index(self._device_id) + direction if self._device_id in ids else 0
            self._device_id = ids[at % len(ids)]
            self.redraw()

    def content(self, width: int, height: int) -> list[Line]:
        watch, device = self.state.watch, self._devices.get(self._device_id)
        if watch is None or watch.latest is None or device is None:
            outage = notes.troubles(watch, (), width) if watch else []
            return [EMPTY, span(" This device is not listed now.", WARN), *outage]
        names = (
            span(clean(f" {device.label}"), lines.ALERT if notes.has_failed(device) else TITLE),
            span(clean(device.name), BOLD),
            span(units.text(device.bus_id), DIM),
            span(clean(device.id), DIM),
        )
        drawn = [lines.apart(names)]
        for severity, text in phrases.device_notes(device):
            drawn += lines.paragraph(text, width, lines.TONES[severity])
        drawn += plots(_plots_of(device), self.state.graphs_of(watch, watch.latest), width, height)
        drawn += readings(device, filter(device.can_report, metrics_of(Device)), width)
        instances = map(span, phrases.instance_lines(device))
        drawn += section(vendors.labels_of(device).instances, instances)
        if device.timings:
            drawn += section("Timings", map(span, table(_TIMING_COLUMNS, device.timings)))
        xids = (f"{local(epoch(xid.time))}  Xid {xid.code}, {xid.meaning}" for xid in device.xids)
        return drawn + section("Xid errors", (span(clean(text)) for text in xids))


def _plots_of(device: Device) -> list[Plot]:
    labels, id = vendors.labels_of(device), device.id
    wanted = [
        Plot(labels.load, units.percent(device.utilization_percent), ("load", id), lines.LOAD),
        Plot(labels.memory, phrases.device_memory(device), ("memory", id), lines.MEMORY),
    ]
    if device.can_report("power_watts"):
        power = units.power_of(device.power_watts, device.power_limit_watts)
        wanted.append(Plot("Power", power, ("power", id), lines.POWER))
    if device.can_report("temperature_celsius"):
        heat = units.celsius(device.temperature_celsius)
        wanted.append(Plot("Temperature", heat, ("temperature", id), lines.HEAT, "°C"))
    return wanted


class ProcessScreen(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [SIGNAL_KEY]

    def __init__(self, state: State, row: ProcessRow) -> None:
        super().__init__(state)
        # As it was last seen.
        self._row = row
        self._listed: Process | None = row.process

    def load(self, body: Size) -> None:
        watch, key = self.state.watch, process_key("share", self._row.process)
        processes = watch.latest.processes if watch and watch.latest else ()
        self._listed = next((each for each in processes if process_key("share", each) == key), None)
        if self._listed:
            self._row = self._row._replace(process=self._listed)

    def hints(self) -> dict[str, str]:
        return super().hints() | {"signal": "signal" if self.state.may_signal else ""}

    async def action_signal(self) -> None:
        await ask_to_signal(self, self._listed)

    def content(self, width: int, height: int) -> list[Line]:
        watch, listed = self.state.watch, self._listed
        if watch is None or (latest := watch.latest) is None:
            return []
        process, device, job = self._row.process, self._row.device, self._row.job
        place = span(clean(f"on {device.label}, type {process.type}"))
        drawn = [lines.apart((span(f" PID {process.pid}", TITLE), place))]
        drawn += notes.troubles(watch, (d for d in latest.devices if d.id == device.id), width)
        if listed is None and latest.host.state == "ok":
            drawn.append(span(" It is no longer listed on this device.", WARN))
        share = units.percent(listed.utilization_percent if listed else None)
        held = listed.device_memory_bytes if listed else None
        memory = units.used_of(held, device.memory_total_bytes)
        wanted = [
            Plot("Device share", share, process_key("share", process), lines.LOAD),
            Plot("Device memory", memory, process_key("held", process), lines.MEMORY),
        ]
        drawn += plots(wanted, self.state.graphs_of(watch, latest), width, height)
        facts = {"Job": f"{job_title(job)} ({clean(job.kind)})" if job else DASH}
        if process.started:
            facts["Started"] = local(epoch(process.started))
        if listed:
            facts["Running for"] = units.duration(latest.age_of(listed))
        drawn += pairs(facts, width)
        if listed:
            keys = (key for key in metrics_of(Process) if key not in ("command", "started"))
            drawn += readings(listed, keys, width)
        drawn += section("Command", lines.wrapped(command_of(process), width - 2))
        return drawn + section("Parents", (span(clean(each)) for each in process.parents))


class JobScreen(DetailsPage):
    def __init__(self, state: State, row: JobRow) -> None:
        super().__init__(state)
        self._host, self._job_id = row.host, row.account.job.id

    def content(self, width: int, height: int) -> list[Line]:
        watch = self.state.watches[self._host]
        account, latest = watch.ledger.jobs.get(self._job_id), watch.latest
        if account is None or latest is None:
            return [EMPTY, span(" This job is not known at this time.", WARN)]
        row = JobRow(account, watch.is_current(account), self._host, watch.ledger)
        verdict = span(row.verdict, lines.TONES[row.tone])
        drawn = [lines.apart((span(f" {job_title(account.job)}", TITLE), verdict))]
        drawn += notes.troubles(
            watch, (d for d in latest.devices if d.id in account.devices), width
        )
        for text in (account.job.detail, verdicts.why_unknown(account)):
            if text:
                drawn += lines.paragraph(clean(text), width, WARN)
        for finding in account.findings:
            stands = finding in row.standing_findings
            since = local(epoch(finding.since), "%b %d %H:%M")
            when = f"since {since}" if stands else f"earlier, from {since}"
            text = clean(f"{finding.kind}, {when}. {finding.summary}")
            drawn += lines.paragraph(text, width, WARN if stands else DIM)
        usage = watch.ledger.usages.get(self._job_id) if row.current else None
        load = units.percent(usage.known_percent if usage else None)
        plot = Plot("Utilisation", load, ("job", self._job_id), lines.LOAD)
        drawn += plots([plot], self.state.graphs_of(watch, latest), width, height)
        return drawn + pairs(_facts_of(row), width)


def _facts_of(row: JobRow) -> dict[str, str]:
    """Leaves out what this kind of job does not have."""
    account, job = row.account, row.account.job
    labels = {id: device.label for id, device in row.ledger.devices.items()}
    progress, remaining = job.progress_percent, job.remaining_seconds
    facts = {
        "Kind": job.kind,
        "Host": row.host,
        "User": job.user,
        "Project": job.project,
        "Application": job.application,
        "Given": ", ".join(labels.get(id, id) for id in job.assigned_devices or ()),
        "Ran on": row.places if account.devices else None,
        "Progress": None if progress is None else units.percent(progress),
        "Remaining": None if remaining is None else units.duration(remaining),
        "Running for": units.duration(account.duration_seconds),
        "Watched for": units.duration(account.watched_seconds),
        "First seen working": local(account.first_used) if account.first_used else DASH,
        "Mean utilisation": units.percent(account.mean_percent),
        "Peak utilisation": units.percent(account.known_peak_percent),
        "Share of time active": units.percent(account.active_percent),
        "Peak memory": units.size(account.peak_memory_bytes),
        "Energy": energy_of(account.joules, account.joules_estimated),
        "Throttled for": units.duration(account.throttled_seconds),
        "Pids": " ".join(map(str, account.pids)),
        "Id": job.id,
    }
    return {name: clean(value) for name, value in facts.items() if value}
