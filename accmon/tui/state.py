"""What the screens share. Only the UI thread touches it."""

from typing import NamedTuple

from accmon import system
from accmon.accounts.watch import Fleet, Watch
from accmon.config import View
from accmon.errors import Failure
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.outputs import phrases
from accmon.sources.base import Source, Update
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.reports import Reports

WINDOW_SECONDS = (60, 600, 3600, 6 * 3600, 24 * 3600)
HOST_TABS = ("Devices", "Jobs", "Doctor", "Events", "Topology")
OVERVIEW_TABS = ("Hosts", "Jobs", "Doctor", "Events")


class Preferences(NamedTuple):
    filters: Filters = Filters()
    readonly: bool = False
    ascii: bool = False
    color: bool = True
    view: View = View()


class State:
    def __init__(self, source: Source, preferences: Preferences) -> None:
        source.ask_for_past()
        self._fleet = Fleet(source.hosts, keeps_history=True)
        self.preferences = preferences
        self.playback = source.playback
        self.is_local = source.is_local
        self.may_signal = source.is_local and not preferences.readonly
        self.has_many_hosts = bool(source.hosts)
        self.reports = Reports(preferences.filters, source.is_local)
        self.tab = 0
        self.window = WINDOW_SECONDS[0]
        self.paused = False
        self.form: str = preferences.view.layout
        # The user whose work alone is listed, while "only mine" is on.
        self.only_user: str | None = None
        self._has_listed_a_device = False
        self.choose_host(None)

    @property
    def watches(self) -> dict[str, Watch]:
        return self._fleet.watches

    def apply(self, update: Update) -> None:
        for watch in update.restored:
            self._limit_process_graphs(watch)
            self.reports.forget(watch)
        snapshots = self._fleet.take(update)
        for watch in (*update.restored, *map(self._fleet.watch_of, snapshots)):
            self.reports.update(watch)
            if watch.last_good and watch.last_good.devices:
                self._has_listed_a_device = True

    def choose_host(self, host: str | None) -> None:
        """Open one of many hosts. None is the overview of them all."""
        self.open_host = host
        for watch in self.watches.values():
            self._limit_process_graphs(watch)

    def _limit_process_graphs(self, watch: Watch) -> None:
        # Graphs of every process of a cluster would take most of the memory.
        watch.process_graphs = not self.has_many_hosts or watch.host == self.open_host

    @property
    def tabs(self) -> tuple[str, ...]:
        return OVERVIEW_TABS if self.has_many_hosts and self.open_host is None else HOST_TABS

    @property
    def watch(self) -> Watch | None:
        """The host that is being looked at, if it is a single one."""
        if self.has_many_hosts:
            return None if self.open_host is None else self.watches[self.open_host]
        return next(iter(self.watches.values()), None)

    @property
    def is_live_cluster(self) -> bool:
        return self.watch is None and not self.paused and self.playback is None

    @property
    def shown_watches(self) -> list[Watch]:
        return [self.watch] if self.watch else list(self.watches.values())

    def snapshot_of(self, watch: Watch | None) -> Snapshot | None:
        """The latest one, through the filters."""
        return self.preferences.filters.apply(watch.latest) if watch and watch.latest else None

    def graphs_of(self, watch: Watch, snapshot: Snapshot) -> Graphs:
        return Graphs(watch.history, snapshot.timestamp, self.window)

    @property
    def now(self) -> float | None:
        """From the snapshots, never from this machine's clock."""
        if self.playback:
            return self.playback.position
        times = [watch.latest.timestamp for watch in self.shown_watches if watch.latest]
        return max(times, default=None)

    def change_window(self, direction: int) -> None:
        position = WINDOW_SECONDS.index(self.window) + direction
        self.window = WINDOW_SECONDS[position % len(WINDOW_SECONDS)]

    def toggle_only_mine(self) -> None:
        self.only_user = None if self.only_user else system.user_name(system.own_user_id())

    def raise_if_no_device(self) -> None:
        """Where no device was ever listed, the reason must outlive the screen."""
        if self._has_listed_a_device or not any(watch.latest for watch in self.watches.values()):
            return
        if self.watch and self.watch.latest:
            raise Failure("\n".join(phrases.why_no_device(self.watch.latest)))
        raise Failure("no host listed a device")
