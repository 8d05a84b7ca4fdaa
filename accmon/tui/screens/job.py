"""One job in full: its findings, its command, each of its devices, its processes and graphs."""

from typing import ClassVar

from textual.binding import BindingType
from textual.geometry import Size

from accmon.accounts import verdicts
from accmon.accounts.device import DeviceAccount
from accmon.accounts.hosts import HostState, process_key
from accmon.accounts.job import JobOnDevice
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output.job_columns import JobRow, energy_of
from accmon.output.process_columns import ProcessRow, process_rows
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.figures import gibibytes
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.tui.drawing.plots import Plot, held_plot
from accmon.tui.drawing.readings import findings_of, headed, large_plots, pairs, process_lines
from accmon.tui.screens.inspecting import InspectingPage
from accmon.tui.signals import SIGNAL_KEY, ask_to_signal, processes_of_job
from accmon.tui.state import State

# The label, the mean, the peak, and the memory's figures, in a device's line.
_FIGURES_CELLS = 42


class JobScreen(InspectingPage):
    BINDINGS: ClassVar[list[BindingType]] = [SIGNAL_KEY]

    def __init__(self, state: State, row: JobRow) -> None:
        super().__init__(state)
        self._host, self._job_id, self._difference = row.host, row.account.job.id, row.difference

    @property
    def _host_state(self) -> HostState:
        return self.state.host_states[self._host]

    def load(self, body: Size) -> None:
        processes = processes_of_job(self._host_state.latest, self._job_id)
        self.inspect(next(iter(processes), None), "it has no process on a device now")

    def hints(self) -> dict[str, str]:
        return super().hints() | {"signal": "signal" if self.state.may_signal else ""}

    async def action_signal(self) -> None:
        processes = processes_of_job(self._host_state.latest, self._job_id)
        await ask_to_signal(self, processes, "It has no process on a device now.")

    def content(self, width: int, height: int) -> list[Line]:
        host_state = self._host_state
        account, latest = host_state.accounts.jobs.get(self._job_id), host_state.latest
        if account is None or latest is None:
            return [EMPTY, span(" This job is not known at this time.", WARN)]
        row = JobRow(
            account,
            host_state.is_current(account),
            self._host,
            host_state.accounts,
            self._difference,
        )
        user, verdict = span(clean(account.job.user or ""), BOLD), lines.TONES[row.tone]
        drawn = [lines.apart((span(f" {row.title}", TITLE), user, span(row.verdict, verdict)))]
        drawn += notes.troubles(
            host_state, (d for d in latest.devices if d.id in account.devices), width
        )
        for text in (account.job.detail, verdicts.why_unknown(account)):
            if text:
                drawn += lines.paragraph(clean(text), width, WARN)
        drawn += findings_of(account.findings, row.standing_findings, width)
        command = clean(account.command or DASH)
        drawn += headed({"Command": command, "Folder": self.folder_text()}, width)
        # A finished job's graphs stop where the job did, instead of scrolling away.
        end = latest.timestamp if row.current else account.last_seen
        graphs = Graphs(host_state.history, end, self.state.window)
        drawn += lines.indented(_device_lines(row, graphs, width - 2))
        own = [each for each in process_rows(latest) if each.process.job == self._job_id]
        if own:
            drawn += [EMPTY, *lines.indented(process_lines(own, width - 2, without="JOB"))]
        drawn += large_plots(self._plots(row, own), graphs, width, height * 2 // 3)
        return drawn + pairs(_facts_of(row), width)

    def _plots(self, row: JobRow, own: list[ProcessRow]) -> list[Plot]:
        usage = self._host_state.accounts.usages.get(self._job_id) if row.current else None
        load = units.percent(usage.known_percent if usage else None)
        wanted = [Plot("Utilisation", load, ("job", self._job_id), lines.LOAD)]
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


def _places(row: JobRow) -> list[tuple[DeviceAccount, JobOnDevice]]:
    known, on_devices = row.accounts.devices, row.account.on_devices or {}
    places = [(known[id], each) for id, each in on_devices.items() if id in known]
    return sorted(places, key=lambda pair: (pair[0].kind, pair[0].index))


def _device_lines(row: JobRow, graphs: Graphs, width: int) -> list[Line]:
    """The job's own figures on each device, and the whole device's load and memory."""
    if not (places := _places(row)):
        return []
    account, cells = row.account, max(width - _FIGURES_CELLS - 2, 0) // 2
    titles = f"{'ON':<7}{'MEAN':>5}{'PEAK':>6}{'PEAK MEM':>17}".ljust(_FIGURES_CELLS)
    titles += "DEVICE'S LOAD".ljust(cells) + "  DEVICE'S MEMORY"
    drawn = [EMPTY, span(titles, BOLD)]
    for device, place in places:
        label = span(f"{clean(device.label):<7}", TITLE)
        if not place.opened:
            drawn.append(lines.join(label, span(" given, and not seen on it", WARN)))
            continue
        mean, peak = map(units.percent, account.load_on(device.id) or (None, None))
        used, total = place.peak_memory_bytes, place.capacity_bytes
        percent = 100 * used / total if used is not None and total else None
        memory = f"{gibibytes(used)}/{gibibytes(total)} GiB"
        drawn.append(
            lines.join(
                label,
                span(f"{mean:>5}{peak:>6}{memory:>17}"),
                span(f"{units.percent(percent):>5}  ", DIM),
                graphs.sparkline(("load", device.id), cells, lines.LOAD),
                lines.GAP,
                graphs.sparkline(("memory", device.id), cells, lines.MEMORY),
            )
        )
    return drawn


def _facts_of(row: JobRow) -> dict[str, str]:
    """Leaves out what this kind of job does not have."""
    account, job = row.account, row.account.job
    labels = {id: device.label for id, device in row.accounts.devices.items()}
    progress, remaining = job.progress_percent, job.remaining_seconds
    slowed = "At the power limit for" if account.was_only_capped else "Throttled for"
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
        "Peak memory, in all": units.size(account.peak_memory_bytes),
        "Energy": energy_of(account.joules, account.joules_estimated),
        slowed: units.duration(account.throttled_seconds),
        "Pids": " ".join(map(str, account.pids)),
        "Id": job.id,
    }
    return {name: clean(value) for name, value in facts.items() if value}
