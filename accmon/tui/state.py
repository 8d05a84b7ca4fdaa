"""What the screens share. Only the UI thread touches it."""

from typing import NamedTuple

from accmon import system
from accmon.accounts.hosts import Fleet, HostState
from accmon.config import View
from accmon.errors import Failure
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.output import wording
from accmon.output.columns import JobRow
from accmon.sources.base import Source, Update
from accmon.tui.doctor_cache import DoctorCache
from accmon.tui.drawing.graphs import Graphs

_WINDOW_SECONDS = (60, 600, 3600, 6 * 3600, 24 * 3600)
HOST_TABS = ("Devices", "Jobs", "Doctor", "Events", "Topology")
_OVERVIEW_TABS = ("Hosts", "Jobs", "Doctor", "Events")


class Preferences(NamedTuple):
    filters: Filters = Filters()
    readonly: bool = False
    ascii: bool = False
    color: bool = True
    view: View = View()


class ViewState:
    def __init__(self, source: Source, preferences: Preferences) -> None:
        self._fleet = Fleet(source.hosts, keeps_history=True)
        self.preferences = preferences
        self.playback = source.playback
        self.is_local = source.is_local
        self.may_signal = source.is_local and not preferences.readonly
        self.has_many_hosts = bool(source.hosts)
        self.doctor = DoctorCache(preferences.filters, source.is_local)
        self.tab = 0
        self.window = _WINDOW_SECONDS[0]
        self.paused = False
        self.form: str = preferences.view.layout
        # The user whose work alone is listed, while "only mine" is on.
        self.only_user: str | None = None
        self._has_listed_a_device = False
        self.choose_host(None)

    @property
    def host_states(self) -> dict[str, HostState]:
        return self._fleet.host_states

    def apply(self, update: Update) -> None:
        for host_state in update.restored:
            self._limit_process_graphs(host_state)
            self.doctor.forget(host_state)
        snapshots = self._fleet.take(update)
        for host_state in (*update.restored, *map(self._fleet.state_of, snapshots)):
            self.doctor.update(host_state)
            if host_state.last_good and host_state.last_good.devices:
                self._has_listed_a_device = True

    def choose_host(self, host: str | None) -> None:
        """Open one of many hosts. None is the overview of them all."""
        self.open_host = host
        for host_state in self.host_states.values():
            self._limit_process_graphs(host_state)

    def _limit_process_graphs(self, host_state: HostState) -> None:
        # Graphs of every process of a cluster would take most of the memory.
        host_state.process_graphs = not self.has_many_hosts or host_state.host == self.open_host

    @property
    def tabs(self) -> tuple[str, ...]:
        return _OVERVIEW_TABS if self.has_many_hosts and self.open_host is None else HOST_TABS

    @property
    def host_state(self) -> HostState | None:
        """The host that is being looked at, if it is a single one."""
        if self.has_many_hosts:
            return None if self.open_host is None else self.host_states[self.open_host]
        return next(iter(self.host_states.values()), None)

    @property
    def has_snapshot(self) -> bool:
        return any(each.latest for each in self.host_states.values())

    @property
    def shown_hosts(self) -> list[HostState]:
        return [self.host_state] if self.host_state else list(self.host_states.values())

    def snapshot_of(self, host_state: HostState | None) -> Snapshot | None:
        """The latest one, through the filters."""
        if host_state is None or host_state.latest is None:
            return None
        return self.preferences.filters.apply(host_state.latest)

    def graphs_of(self, host_state: HostState) -> Graphs:
        now = host_state.latest.timestamp if host_state.latest else 0.0
        return Graphs(host_state.history, now, self.window)

    def graphs_of_job(self, row: JobRow) -> Graphs:
        """A finished job's graphs stop where the job did, instead of scrolling away."""
        graphs = self.graphs_of(self.host_states[row.host])
        return graphs if row.current else graphs._replace(now=row.account.last_seen)

    @property
    def now(self) -> float | None:
        """From the snapshots, never from this machine's clock."""
        if self.playback:
            return self.playback.position
        return max(
            (each.latest.timestamp for each in self.shown_hosts if each.latest), default=None
        )

    def change_window(self, direction: int) -> None:
        position = _WINDOW_SECONDS.index(self.window) + direction
        self.window = _WINDOW_SECONDS[position % len(_WINDOW_SECONDS)]

    def toggle_only_mine(self) -> None:
        self.only_user = None if self.only_user else system.user_name(system.own_user_id())

    def raise_if_no_device(self) -> None:
        """Where no device was ever listed, the reason must outlive the screen."""
        if self._has_listed_a_device or not self.has_snapshot:
            return
        if self.host_state and self.host_state.latest:
            raise Failure("\n".join(wording.why_no_device(self.host_state.latest)))
        raise Failure("no host listed a device")
