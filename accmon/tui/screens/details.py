"""The pages that show one device, one process or one job in full."""

import time
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual.binding import BindingType

from accmon import vendors
from accmon.accounts import verdicts
from accmon.accounts.device import DeviceAccount
from accmon.accounts.hosts import HostState, process_key
from accmon.accounts.job import JobAccount, JobOnDevice
from accmon.accounts.limit.wording import in_brief
from accmon.formatting import units
from accmon.formatting.commands import short_command
from accmon.formatting.text import DASH
from accmon.formatting.words import named, plural
from accmon.model.device import Device, Timing
from accmon.model.metrics import metrics_of
from accmon.model.snapshot import SCHEDULER_KINDS, Process, Snapshot
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output import lines, wording
from accmon.output.columns import JobRow, ProcessRow, process_rows
from accmon.output.lines import BAD, BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.output.table import Column, column, table
from accmon.system import tasks
from accmon.system.inspection import Inspection, inspect
from accmon.tui.drawing import device_text, notes, readings
from accmon.tui.drawing.device_text import MEMORY_CELLS, held_plot
from accmon.tui.drawing.graphs import Graphs, Plot
from accmon.tui.screens.base import DocumentPage, Page, bind
from accmon.tui.screens.signal import SIGNAL_KEY, ask_to_signal, processes_of_job
from accmon.tui.screens.why import WHY_KEY, LimitSection, ask_why
from accmon.tui.state import ViewState

# The label, the mean, the peak, and the memory's figures, in a device's line.
_FIGURES_CELLS = 42
_POLL_SECONDS = 0.1
_AGAIN_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0


class DeviceScreen(DocumentPage):
    HAS_GRAPHS, IS_TAB = True, False
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "next_device(-1)", "←→ device"),
        bind("right", "next_device(1)"),
    ]

    def __init__(self, state: ViewState, device_id: str) -> None:
        super().__init__(state)
        self._device_id = device_id
        self._devices: dict[str, Device] = {}

    def load(self, width: int, height: int) -> None:
        snapshot = self.state.snapshot_of(self.state.host_state)
        self._devices = {device.id: device for device in snapshot.devices} if snapshot else {}

    def hints(self) -> dict[str, str]:
        return super().hints() | {"next_device(-1)": "device" if len(self._devices) > 1 else ""}

    def action_next_device(self, direction: int) -> None:
        ids = list(self._devices)
        if ids in ([], [self._device_id]):
            self.say("There is no other device.")
        else:
            at = ids.index(self._device_id) + direction if self._device_id in ids else 0
            self._device_id = ids[at % len(ids)]
            self.redraw()

    def content(self, width: int, height: int) -> list[Line]:
        host_state, device = self.state.host_state, self._devices.get(self._device_id)
        if host_state is None or host_state.latest is None or device is None:
            outage = notes.troubles(host_state, (), width) if host_state else []
            return [EMPTY, span(" This device is not listed now.", WARN), *outage]
        whole = host_state.latest
        (card,) = device_text.cards_of(whole, [device])
        names = (
            span(clean(f" {device.label}"), device_text.title_style(device)),
            span(clean(device.name), BOLD),
            device_text.availability_and_user(card),
            span(units.text(device.bus_id), DIM),
            span(clean(device.id), DIM),
        )
        utilization, memory = (
            device_text.utilization_plot(device, 0),
            device_text.memory_plot(device, width - 2),
        )
        use = device_text.use(
            device, width - 6 - lines.width(utilization.caption) - lines.width(memory.caption)
        )
        now = lines.apart((utilization.caption, use, memory.caption))
        drawn = [lines.apart(names), *lines.indented([now])]
        for text, style in wording.device_notes(device) + notes.of_findings([card]):
            drawn += lines.paragraph(text, width, style)
        rows = [row for row in process_rows(whole) if row.device.id == device.id]
        if rows:
            drawn += readings.process_table(rows, width, with_job=True)
        else:
            words = (
                "No process is visible on it."
                if device.hidden_processes or not device.is_read
                else "No process is on it."
            )
            given = device_text.owners_text(card, width - len(words) - 4)
            drawn += [EMPTY, lines.apart((span(f" {words}", DIM), given))]
        wanted = [utilization, memory, *device_text.sensor_plots(device)]
        drawn += readings.large_plots(wanted, self.state.graphs_of(host_state), width, height)
        drawn += readings.of_record(device, filter(device.can_report, metrics_of(Device)), width)
        instances = map(span, wording.instance_lines(device))
        drawn += readings.section(vendors.labels_of(device).instances, instances)
        if device.timings:
            timings = map(span, table(_timing_columns(), device.timings))
            drawn += readings.section("Timings", timings)
        xids = (f"{local(epoch(xid.time))}  Xid {xid.code}, {xid.meaning}" for xid in device.xids)
        return drawn + readings.section("Xid errors", (span(clean(text)) for text in xids))


class ProcessScreen(DocumentPage):
    HAS_GRAPHS, IS_TAB = True, False
    BINDINGS: ClassVar[list[BindingType]] = [WHY_KEY, SIGNAL_KEY, bind("J", "open_job", "J job")]

    def __init__(self, state: ViewState, row: ProcessRow) -> None:
        super().__init__(state)
        # As it was last seen.
        self._row = row
        self._listed: Process | None = row.process
        self._inspector = _Inspector(self)

    def on_mount(self) -> None:
        self._inspector.start_polling()

    def load(self, width: int, height: int) -> None:
        host_state, key = self.state.host_state, process_key("share", self._row.process)
        processes = host_state.latest.processes if host_state and host_state.latest else ()
        self._listed = next((each for each in processes if process_key("share", each) == key), None)
        if self._listed:
            self._row = replace(self._row, process=self._listed)
        self._inspector.follow(self._listed, "it is no longer listed")

    async def action_signal(self) -> None:
        listed = [self._listed] if self._listed else []
        await ask_to_signal(self, listed, "It is no longer listed on this device.")

    async def action_why(self) -> None:
        if (host_state := self.state.host_state) and (job := self._row.job):
            await ask_why(self, host_state.host, job.id)
        else:
            self.say("Its job is not known.")

    async def action_open_job(self) -> None:
        host_state, job = self.state.host_state, self._row.job
        if host_state and job and job.id in host_state.accounts.jobs:
            page = JobScreen(self.state, host_state.host, job.id, self._row.difference)
            await self.app.push_screen(page)
        else:
            self.say("Its job is not known.")

    def content(self, width: int, height: int) -> list[Line]:
        host_state, listed = self.state.host_state, self._listed
        if host_state is None or (latest := host_state.latest) is None:
            return []
        process, device, job = self._row.process, self._row.device, self._row.job
        place = span(clean(f"on {device.label}, type {process.type}"))
        drawn = [lines.apart((span(f" PID {process.pid}", TITLE), place))]
        drawn += notes.troubles(host_state, (d for d in latest.devices if d.id == device.id), width)
        if listed is None and latest.host.state == "ok":
            drawn.append(span(" It is no longer listed on this device.", WARN))
        standing = [
            each for other in latest.jobs if other.id == process.job for each in other.findings
        ]
        drawn += readings.findings_of(standing, standing, width)
        # The title of a scheduler's job begins with its kind.
        kind = f" ({clean(job.kind)})" if job and job.kind not in SCHEDULER_KINDS else ""
        facts = {
            "Command": wording.command_of(process),
            "Folder": self._inspector.folder(),
            "Job": self._row.job_title + kind if job else DASH,
        }
        if process.started:
            age = f", {units.duration(latest.age_of(listed))} ago" if listed else ""
            facts["Started"] = local(epoch(process.started)) + age
        drawn += readings.long_pairs(facts, width)
        share = units.percent(listed.utilization_percent if listed else None)
        held = listed.device_memory_bytes if listed else None
        wanted = [
            Plot("Device share", share, process_key("share", process), lines.UTIL),
            held_plot(
                "Device memory", held, device.memory_total_bytes, process_key("held", process)
            ),
        ]
        graphs = self.state.graphs_of(host_state)
        drawn += readings.large_plots(wanted, graphs, width, height * 2 // 3)
        if listed:
            keys = (key for key in metrics_of(Process) if key not in ("command", "started"))
            drawn += readings.of_record(listed, keys, width)
        drawn += readings.section("Environment", self._inspector.environment(width - 2))
        drawn += readings.section("Children", self._inspector.children())
        return drawn + readings.section("Parents", (span(clean(each)) for each in process.parents))


class JobScreen(DocumentPage):
    HAS_GRAPHS, IS_TAB = True, False
    BINDINGS: ClassVar[list[BindingType]] = [WHY_KEY, SIGNAL_KEY]

    def __init__(self, state: ViewState, host: str, job_id: str, difference: str) -> None:
        """`difference` tells it from other jobs of its name."""
        super().__init__(state)
        self._host, self._job_id, self._difference = host, job_id, difference
        self._inspector, self._limit = _Inspector(self), LimitSection(self, host, job_id)

    def on_mount(self) -> None:
        self._inspector.start_polling()

    def on_screen_suspend(self) -> None:
        self._limit.stop()

    def on_unmount(self) -> None:
        self._limit.stop()

    @property
    def _host_state(self) -> HostState:
        return self.state.host_states[self._host]

    def load(self, width: int, height: int) -> None:
        processes = processes_of_job(self._host_state.latest, self._job_id)
        self._inspector.follow(next(iter(processes), None), "it has no process on a device now")
        self._limit.follow()

    async def action_why(self) -> None:
        await ask_why(self, self._host, self._job_id)

    async def action_signal(self) -> None:
        processes = processes_of_job(self._host_state.latest, self._job_id)
        await ask_to_signal(self, processes, "It has no process on a device now.")

    def content(self, width: int, height: int) -> list[Line]:
        host_state = self._host_state
        account, latest = host_state.accounts.jobs.get(self._job_id), host_state.latest
        if account is None or latest is None:
            return [EMPTY, span(" This job is not listed now.", WARN)]
        current = host_state.is_current(account)
        row = JobRow(account, current, self._host, host_state.accounts, self._difference)
        user, verdict = span(clean(account.job.user or ""), BOLD), lines.TONES[row.tone]
        drawn = [lines.apart((span(f" {row.title}", TITLE), user, span(row.verdict, verdict)))]
        devices = (each for each in latest.devices if each.id in account.devices)
        drawn += notes.troubles(host_state, devices, width)
        if account.job.state == "waiting":
            return [*drawn, EMPTY, *readings.pairs(_facts_of_waiter(row, latest), width)]
        for text in filter(None, (account.job.detail, verdicts.why_unknown(account))):
            style = BAD if row.has_failed and text == account.job.detail else WARN
            drawn += lines.paragraph(clean(text), width, style)
        drawn += readings.findings_of(account.findings, row.standing_findings, width)
        facts = {
            "Command": clean(account.command or account.job.command or DASH),
            "Folder": self._inspector.folder(),
        }
        drawn += readings.long_pairs(facts | _use_of(account), width) + self._limit.draw(width)
        graphs = self.state.graphs_of_job(row)
        drawn += lines.indented(_device_lines(row, graphs, width - 2))
        own = [each for each in process_rows(latest) if each.process.job == self._job_id]
        if own:
            drawn += readings.process_table(own, width, with_job=False)
        drawn += readings.large_plots(self._plots(row, own), graphs, width, height * 2 // 3)
        return drawn + readings.pairs(_facts_of(row), width)

    def _plots(self, row: JobRow, own: list[ProcessRow]) -> list[Plot]:
        usage = self._host_state.accounts.usages.get(self._job_id) if row.current else None
        utilization = units.percent(usage.known_percent if usage else None)
        wanted = [Plot("Utilisation", utilization, ("job", self._job_id), lines.UTIL)]
        # The memory that would run out first.
        if held := [each for each in own if each.process.device_memory_bytes is not None]:
            largest = max(held, key=lambda each: each.process.device_memory_bytes or 0)
            title = clean(f"Memory on {largest.device.label}")
            used, total = largest.process.device_memory_bytes, largest.device.memory_total_bytes
            wanted.append(held_plot(title, used, total, process_key("held", largest.process)))
        elif opened := [pair for pair in _places(row) if pair[1].opened]:
            # A process's graph ends with it, and some drivers give it none. The device's remains.
            device, place = max(opened, key=lambda pair: pair[1].peak_memory_bytes or 0)
            used = next((e.device.memory_used_bytes for e in own if e.device.id == device.id), None)
            title = clean(f"All memory on {device.label}")
            wanted.append(held_plot(title, used, place.capacity_bytes, ("memory", device.id)))
        return wanted


class _Inspector:
    """Looks at one of this machine's processes, for what no snapshot holds."""

    def __init__(self, page: Page) -> None:
        self._page = page
        # A text says why there is none.
        self._found: Inspection | str = "not read yet"
        # Reading a stuck process blocks, so it is a task.
        self._look: tasks.Task[Inspection | str] | None = None
        self._looked_at: tuple[int, str | None] | None = None

    def start_polling(self) -> None:
        self._page.set_interval(_POLL_SECONDS, self._take_outcome)

    def follow(self, process: Process | None, why_none: str) -> None:
        if self._page.state.playback:
            self._give_up("a recording does not hold it")
        elif not self._page.state.is_local:
            self._give_up("it is not running on this machine")
        elif process is None:
            self._give_up(why_none)
        elif self._look is None or self._looked_at != (process.pid, process.started):
            self._looked_at = process.pid, process.started
            self._look = tasks.Task("inspection", partial(inspect, process))
            self._look.start()
        elif time.monotonic() - self._look.started_at > _AGAIN_SECONDS:
            self._look.start()

    def folder(self) -> str:
        found = self._found
        if isinstance(found, str) or not found.folder:
            return self._why_unknown()
        return clean(found.folder)

    def environment(self, width: int) -> list[Line]:
        found = self._found
        if isinstance(found, str) or found.variables is None:
            return lines.wrapped(self._why_unknown(), width, DIM)
        drawn = []
        for name, value in found.variables.items():
            drawn += lines.wrapped(clean(f"{name}={value}"), width)
        left_out = (
            f"As it was at the start. {plural(found.other_variables, 'other variable')} not shown."
        )
        return [*drawn, span(left_out, DIM)]

    def children(self) -> list[Line]:
        found = self._found
        if isinstance(found, str):
            return [span(self._why_unknown(), DIM)]
        drawn = [
            lines.labelled(f"{pid:>7}", short_command(clean(command)))
            for pid, command in found.children
        ]
        if more := found.child_count - len(drawn):
            drawn.append(span(f"and {more} more", DIM))
        return drawn or [span("None.", DIM)]

    def _why_unknown(self) -> str:
        reason = self._found if isinstance(self._found, str) else "this user may not read it"
        return clean(f"Unknown: {reason}.")

    def _give_up(self, reason: str) -> None:
        self._found, self._look = reason, None

    def _take_outcome(self) -> None:
        look = self._look
        if look is None or (look.in_flight and look.stalled_seconds < _PATIENCE_SECONDS):
            return
        outcome = look.outcome
        found = (
            f"reading it {outcome.what_happened}" if isinstance(outcome, tasks.Failed) else outcome
        )
        if found != self._found:
            self._found = found
            self._page.redraw()


def _timing_columns() -> list[Column[Timing]]:
    def milliseconds(seconds: float | None) -> str:
        return DASH if seconds is None else f"{seconds * 1e3:.4g} ms"

    return [
        column("", lambda timing: timing.name, units.text),
        column("COUNT", lambda timing: timing.count, str),
        column("MEAN", lambda timing: timing.mean_seconds, milliseconds),
        column("P50", lambda timing: timing.p50_seconds, milliseconds),
        column("P90", lambda timing: timing.p90_seconds, milliseconds),
        column("P95", lambda timing: timing.p95_seconds, milliseconds),
        column("P99.9", lambda timing: timing.p999_seconds, milliseconds),
    ]


def _places(row: JobRow) -> list[tuple[DeviceAccount, JobOnDevice]]:
    known, on_devices = row.accounts.devices, row.account.on_devices or {}
    places = [(known[id], each) for id, each in on_devices.items() if id in known]
    return sorted(places, key=lambda pair: (pair[0].kind, pair[0].index))


def _device_lines(row: JobRow, graphs: Graphs, width: int) -> list[Line]:
    """The job's own figures on each device, and the whole device's utilisation and memory."""
    if not (places := _places(row)):
        return []
    account, cells = row.account, max(width - _FIGURES_CELLS - 2, 0) // 2
    titles = f"{'ON':<7}{'MEAN':>5}{'PEAK':>6}{'PEAK MEM':>17}".ljust(_FIGURES_CELLS)
    titles += "DEVICE'S UTIL".ljust(cells) + "  DEVICE'S MEMORY"
    drawn = [EMPTY, span(titles, BOLD)]
    for device, place in places:
        label = span(f"{clean(device.label):<7}", TITLE)
        if not place.opened:
            drawn.append(lines.join(label, span(" assigned to it, but not seen in use", WARN)))
            continue
        mean, peak = map(units.percent, account.utilization_on(device.id) or (None, None))
        used, total = place.peak_memory_bytes, place.capacity_bytes
        percent = 100 * used / total if used is not None and total else None
        memory = "/".join(units.gibibytes(each, MEMORY_CELLS) for each in (used, total)) + " GiB"
        drawn.append(
            lines.join(
                label,
                span(f"{mean:>5}{peak:>6}{memory:>17}"),
                span(f"{units.percent(percent):>5}  ", DIM),
                graphs.sparkline(("utilization", device.id), cells, lines.UTIL),
                lines.GAP,
                graphs.sparkline(("memory", device.id), cells, lines.MEMORY),
            )
        )
    return drawn


def _use_of(account: JobAccount) -> dict[str, str]:
    """Nothing, on devices that do not measure it."""
    means = {"compute": account.compute_mean_percent, "bandwidth": account.bandwidth_mean_percent}
    known = [f"{name} {units.percent(each)}" for name, each in means.items() if each is not None]
    utilization = f"utilisation {units.percent(account.mean_percent)}"
    return {"Mean": ", ".join([utilization, *known])} if known else {}


def _facts_of_waiter(row: JobRow, latest: Snapshot) -> dict[str, str]:
    job = row.account.job
    kept = named(each for each in latest.devices if each.id in wording.claimed_devices(job))
    command = {"Command": clean(job.command)} if job.command else {}
    return command | {
        "Waiting for": units.duration(latest.age_of(job)),
        "Reserved for it": kept or "nothing yet",
        "To cancel it": f"kill {job.pid}" if job.pid else "end its `accmon run`",
    }


def _facts_of(row: JobRow) -> dict[str, str]:
    """Leaves out what this kind of job does not have."""
    account, job = row.account, row.account.job
    labels = {id: device.label for id, device in row.accounts.devices.items()}
    progress, remaining = job.progress_percent, job.remaining_seconds
    slowed = "At the power limit for" if account.was_only_capped else "Throttled for"
    limit = account.main_limit
    facts = {
        "Kind": job.kind,
        "Host": row.host,
        "User": job.user,
        "Project": job.project,
        "Application": job.application,
        "Assigned": ", ".join(labels.get(id, id) for id in job.assigned_devices or ()),
        "Ran on": row.places if account.devices else None,
        "Progress": None if progress is None else units.percent(progress),
        "Remaining": None if remaining is None else units.duration(remaining),
        "Running for" if row.current else "Ran for": units.duration(account.duration_seconds),
        "Watched for": units.duration(account.watched_seconds),
        "First seen working": local(account.first_used) if account.first_used else DASH,
        "Mean utilisation": units.percent(account.mean_percent),
        "Peak utilisation": units.percent(account.known_peak_percent),
        "Time active": units.percent(account.active_percent),
        "Main limit": limit and f"{in_brief(limit[0])}, {units.percent(limit[1])} of the time",
        "Peak memory, total": units.size(account.peak_memory_bytes),
        "Energy": wording.energy_of(account.joules, account.joules_estimated),
        slowed: units.duration(account.throttled_seconds),
        "Pids": " ".join(map(str, account.pids)),
        "Id": job.id,
    }
    return {name: clean(value) for name, value in facts.items() if value}
