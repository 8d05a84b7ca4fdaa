"""One process in full."""

from typing import ClassVar

from textual.binding import BindingType
from textual.geometry import Size

from accmon.accounts.hosts import process_key
from accmon.formatting import units
from accmon.formatting.commands import short_command
from accmon.formatting.text import DASH
from accmon.formatting.words import plural
from accmon.model.metrics import metrics_of
from accmon.model.snapshot import SCHEDULER_KINDS, Process
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output.job_columns import JobRow
from accmon.output.process_columns import ProcessRow, command_of
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import DIM, TITLE, WARN, Line, span
from accmon.tui.drawing.plots import Plot, held_plot
from accmon.tui.drawing.readings import findings_of, headed, large_plots, readings, section
from accmon.tui.screens.base import bind
from accmon.tui.screens.inspecting import InspectingPage
from accmon.tui.screens.job import JobScreen
from accmon.tui.signals import SIGNAL_KEY, ask_to_signal
from accmon.tui.state import State


class ProcessScreen(InspectingPage):
    BINDINGS: ClassVar[list[BindingType]] = [SIGNAL_KEY, bind("J", "open_job", "J job")]

    def __init__(self, state: State, row: ProcessRow) -> None:
        super().__init__(state)
        # As it was last seen.
        self._row = row
        self._listed: Process | None = row.process

    def load(self, body: Size) -> None:
        host_state, key = self.state.host_state, process_key("share", self._row.process)
        processes = host_state.latest.processes if host_state and host_state.latest else ()
        self._listed = next((each for each in processes if process_key("share", each) == key), None)
        if self._listed:
            self._row = self._row._replace(process=self._listed)
        self.inspect(self._listed, "it is no longer listed")

    def hints(self) -> dict[str, str]:
        return super().hints() | {"signal": "signal" if self.state.may_signal else ""}

    async def action_signal(self) -> None:
        listed = [self._listed] if self._listed else []
        await ask_to_signal(self, listed, "It is no longer listed on this device.")

    async def action_open_job(self) -> None:
        host_state, job = self.state.host_state, self._row.job
        if host_state and job and (account := host_state.accounts.jobs.get(job.id)):
            row = JobRow(account, True, host_state.host, host_state.accounts, self._row.difference)
            await self.app.push_screen(JobScreen(self.state, row))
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
        drawn += findings_of(standing, standing, width)
        # The title of a scheduler's job begins with its kind.
        kind = f" ({clean(job.kind)})" if job and job.kind not in SCHEDULER_KINDS else ""
        facts = {
            "Command": command_of(process),
            "Folder": self.folder_text(),
            "Job": self._row.job_title + kind if job else DASH,
        }
        if process.started:
            age = f", {units.duration(latest.age_of(listed))} ago" if listed else ""
            facts["Started"] = local(epoch(process.started)) + age
        drawn += headed(facts, width)
        share = units.percent(listed.utilization_percent if listed else None)
        held = listed.device_memory_bytes if listed else None
        wanted = [
            Plot("Device share", share, process_key("share", process), lines.LOAD),
            held_plot(
                "Device memory", held, device.memory_total_bytes, process_key("held", process)
            ),
        ]
        drawn += large_plots(
            wanted, self.state.graphs_of(host_state, latest), width, height * 2 // 3
        )
        if listed:
            keys = (key for key in metrics_of(Process) if key not in ("command", "started"))
            drawn += readings(listed, keys, width)
        drawn += section("Environment", self._environment(width - 2))
        drawn += section("Children", self._children())
        return drawn + section("Parents", (span(clean(each)) for each in process.parents))

    def _environment(self, width: int) -> list[Line]:
        found = self.inspection
        if isinstance(found, str) or found.variables is None:
            return lines.wrapped(self.why_unknown(), width, DIM)
        drawn = []
        for name, value in found.variables.items():
            drawn += lines.wrapped(clean(f"{name}={value}"), width)
        left_out = f"As it started. {plural(found.other_variables, 'other variable')} not shown."
        return [*drawn, span(left_out, DIM)]

    def _children(self) -> list[Line]:
        found = self.inspection
        if isinstance(found, str):
            return [span(self.why_unknown(), DIM)]
        drawn = [
            lines.labelled(f"{pid:>7}", short_command(clean(command)))
            for pid, command in found.children
        ]
        if more := found.child_count - len(drawn):
            drawn.append(span(f"and {more} more", DIM))
        return drawn or [span("None.", DIM)]
