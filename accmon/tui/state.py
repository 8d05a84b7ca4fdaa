"""What the pages of the live view share."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from accmon.accounts.watch import Watch
from accmon.doctor import checks
from accmon.doctor.findings import Finding
from accmon.errors import Failure
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.outputs import phrases, topology
from accmon.sources.base import Source

WINDOWS = (60, 600, 3600, 6 * 3600, 24 * 3600)
_RECHECK_SECONDS = 5.0
_RECHECK_MACHINE_SECONDS = 300.0


class Preferences(NamedTuple):
    filters: Filters = Filters()
    readonly: bool = False
    ascii: bool = False
    color: bool = True


class State:
    def __init__(
        self, source: Source, preferences: Preferences, set_paused: Callable[[bool], None]
    ) -> None:
        self.preferences = preferences
        self.playback = source.playback
        self.is_local = source.is_local
        self.may_signal = source.is_local and not preferences.readonly
        self.has_many_hosts = bool(source.hosts)
        self.watches = {host: self._new_watch(host) for host in source.hosts}
        # The host that is open. None is the overview of them all.
        self._host: str | None = None
        self.window = WINDOWS[0]
        self.paused = False
        self._set_paused = set_paused
        self._listed_a_device = False
        self._findings: dict[str, tuple[float, tuple[object, ...], list[Finding]]] = {}
        self._machine_findings: list[Finding] = []
        self._machine_checked: tuple[float, tuple[object, ...]] = (0.0, ())

    def _new_watch(self, host: str) -> Watch:
        watch = Watch(host)
        watch.process_graphs = not self.has_many_hosts
        return watch

    def absorb(self, watches: list[Watch], snapshots: list[Snapshot]) -> None:
        for watch in watches:
            watch.process_graphs = not self.has_many_hosts or watch.host == self._host
            self.watches[watch.host] = watch
            self._findings.pop(watch.host, None)
            self._listed_a_device |= bool(watch.last_good and watch.last_good.devices)
        for snapshot in snapshots:
            # A lone host may be renamed while it is watched.
            only = None if self.has_many_hosts else next(iter(self.watches), None)
            host = only or snapshot.host.name
            if host not in self.watches:
                self.watches[host] = self._new_watch(host)
            self.watches[host].add(snapshot)
            self._listed_a_device |= bool(snapshot.devices)

    @property
    def watch(self) -> Watch | None:
        """The host that is being looked at, if it is a single one."""
        if self.has_many_hosts:
            return self.watches.get(self._host or "")
        return next(iter(self.watches.values()), None)

    @property
    def shown_watches(self) -> list[Watch]:
        return [self.watch] if self.watch else list(self.watches.values())

    def open_host(self, host: str | None) -> None:
        self._host = host
        for watch in self.watches.values():
            watch.process_graphs = watch.host == host

    def snapshot_of(self, watch: Watch | None) -> Snapshot | None:
        """The latest one, through the filters."""
        return self.preferences.filters.apply(watch.latest) if watch and watch.latest else None

    @property
    def now(self) -> float | None:
        """From the snapshots, never from this machine's clock."""
        if self.playback:
            return self.playback.position
        times = [watch.latest.timestamp for watch in self.shown_watches if watch.latest]
        return max(times, default=None)

    def toggle_pause(self) -> None:
        self.paused = not self.paused
        self._set_paused(self.paused)

    def widen_window(self, direction: int) -> None:
        self.window = WINDOWS[(WINDOWS.index(self.window) + direction) % len(WINDOWS)]

    def findings(self, watch: Watch) -> list[Finding]:
        snapshot = watch.latest
        if snapshot is None or snapshot.host.state == "starting":
            return []
        states: list[object] = [each.state for each in snapshot.backends]
        shape = (snapshot.host.state, *states, *(each.state for each in snapshot.devices))
        checked_at, checked_shape, findings = self._findings.get(watch.host, (0.0, (), []))
        if abs(snapshot.timestamp - checked_at) >= _RECHECK_SECONDS or shape != checked_shape:
            findings = checks.of_snapshot(self.preferences.filters.apply(snapshot))
            self._findings[watch.host] = snapshot.timestamp, shape, findings
        if self.is_local and topology.is_mapped(snapshot):
            self._check_machine(snapshot, shape)
        return findings + self._machine_findings

    def _check_machine(self, snapshot: Snapshot, shape: tuple[object, ...]) -> None:
        checked_at, checked_shape = self._machine_checked
        waited = time.monotonic() - checked_at
        if waited >= (_RECHECK_MACHINE_SECONDS if shape == checked_shape else _RECHECK_SECONDS):
            self._machine_checked = time.monotonic(), shape

            def check() -> None:
                self._machine_findings = checks.of_this_machine(snapshot)

            threading.Thread(target=check, daemon=True).start()

    def conclude(self) -> int:
        """The exit status. Where no device was ever listed, the reason outlives the screen."""
        latest = self.watch and self.watch.latest
        if self._listed_a_device or not any(watch.latest for watch in self.watches.values()):
            return 0
        raise Failure(
            "\n".join(phrases.why_no_device(latest)) if latest else "no host listed a device"
        )
