"""Many hosts, a line each: where can I run?"""

from collections import Counter
from typing import NamedTuple

from accmon.accounts.watch import Watch
from accmon.formatting import units
from accmon.formatting.text import DASH, fit, plural
from accmon.model.snapshot import Device, Snapshot
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui import lines
from accmon.tui.lines import BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, SELECTED, WARN, Line, span
from accmon.tui.page import Key, Navigator, Page, movement
from accmon.tui.panels import short_name

_FIGURES_CELLS = 11


class _Host(NamedTuple):
    watch: Watch
    snapshot: Snapshot | None
    free: set[str]
    # How many devices each user is on.
    users: Counter[str]


def free_devices(whole: Snapshot) -> set[str]:
    """Known to have no work and no holder. A desktop's own drawing does not take a GPU."""
    held = {process.device for process in whole.processes if process.type != "G"}
    return {device.id for device in whole.devices if device.id not in held and _is_quiet(device)}


def _is_quiet(device: Device) -> bool:
    if device.state == "asleep" or device.runtime_state == "no_job":
        return True
    if device.state != "ok" or device.hidden_processes or device.memory_percent is None:
        return False
    return (device.utilization_percent or 0) < 10 and (
        device.memory_percent < 10 or bool(device.memory_shared)
    )


def _pair(device: Device, free: bool, figures: bool) -> Line:
    """A device's load and memory."""
    if device.state not in ("ok", "asleep"):
        return span(fit(clean(device.state), _FIGURES_CELLS - 1) if figures else "!!", BAD)
    if free:
        return span("free".ljust(_FIGURES_CELLS - 1) if figures else "··", GOOD if figures else DIM)
    values = device.utilization_percent, device.memory_percent
    blocks = "".join(DASH if value is None else units.block(value) for value in values)
    numbers = "/".join(map(units.number, values))
    return lines.join(
        (blocks, GOOD + lines.MEMORY), span(fit(f" {numbers}", _FIGURES_CELLS - 3) * figures)
    )


class HostsPage(Page):
    search = ""
    has_graphs = False

    def __init__(self, navigator: Navigator) -> None:
        super().__init__(navigator)
        self._names: list[str] = []
        self._position = self._top = 0
        self._room = 1

    def _host(self, watch: Watch) -> _Host:
        snapshot = self.state.snapshot_of(watch)
        if snapshot is None or watch.latest is None:
            return _Host(watch, None, set(), Counter())
        free = free_devices(watch.latest) & {device.id for device in snapshot.devices}
        places = {(p.user or "?", p.device) for p in snapshot.processes if p.type != "G"}
        return _Host(watch, snapshot, free, Counter(sorted(user for user, _ in places)))

    def draw(self, width: int, height: int) -> list[Line]:
        hosts = list(map(self._host, self.state.watches.values()))
        words = (self.search or "").lower().split()
        shown = [each for each in hosts if all(word in _words(each) for word in words)]
        self._names, self._room = [each.watch.host for each in shown], max(height - 4, 1)
        self._position = max(min(self._position, len(shown) - 1), 0)
        self._top = max(
            min(self._top, self._position, len(shown) - self._room),
            self._position - self._room + 1,
            0,
        )
        name_cells = (
            min(max((len(each.watch.host) for each in hosts), default=0), width // 5, 28) + 1
        )
        name_cells = max(name_cells, 5)
        most = max((len(each.snapshot.devices) for each in hosts if each.snapshot), default=0)
        model_cells = 20 if width >= 100 else 13
        figures = width - name_cells - model_cells - 28 >= most * _FIGURES_CELLS
        device_cells = max(
            min(most * (_FIGURES_CELLS if figures else 3), width - name_cells - model_cells - 16),
            14,
        )
        widths = name_cells, model_cells, device_cells
        titles = (
            fit("HOST", name_cells),
            " FREE ",
            fit("DEVICES", model_cells),
            fit("LOAD/MEMORY %" if figures else "LOAD, MEMORY", device_cells),
        )
        drawn = [span(f" {' '.join(titles)} USERS", BOLD)]
        for position, host in enumerate(shown[self._top : self._top + self._room], self._top):
            name = span(
                f" {fit(clean(host.watch.host), name_cells)}",
                SELECTED if position == self._position else lines.TITLE,
            )
            drawn.append(lines.join(name, self._line(host, widths, figures)))
        drawn += [EMPTY, *_totals(hosts)]
        if shown and (chosen := shown[self._position]).snapshot and not chosen.snapshot.devices:
            # Its line has no room for the whole cause and the fix.
            text = clean(f"{chosen.watch.host}: ") + self._trouble(chosen.watch)[0]
            drawn += [EMPTY, *lines.indented(lines.wrapped(text, width - 2, WARN))]
        return drawn

    def _line(self, host: _Host, widths: tuple[int, int, int], figures: bool) -> Line:
        snapshot, (_, model_cells, device_cells) = host.snapshot, widths
        if snapshot is None or not snapshot.devices:
            return lines.join(span(f"{DASH:>6}  ", DIM), self._trouble(host.watch))
        devices = snapshot.devices
        models = {short_name(device) for device in devices}
        model = f"{len(devices)}x {models.pop() if len(models) == 1 else 'mixed'}"
        pairs = (_pair(device, device.id in host.free, figures) for device in devices)
        return lines.join(
            span(f"{len(host.free)}/{len(devices)}".rjust(6), GOOD if host.free else DIM),
            span(f"  {fit(model, model_cells)} "),
            lines.fit(lines.apart(pairs, lines.SPACE), device_cells),
            span(" " + _users(host.users)),
        )

    def _trouble(self, watch: Watch) -> Line:
        whole = watch.latest
        if whole is None or whole.host.state == "starting":
            return span("connecting…" if whole else "no data", DIM)
        if whole.devices:
            return span("no device matches --device", DIM)
        if whole.host.state == "ok":
            return span(" ".join(phrases.host_notes(whole)) or "no accelerator", WARN)
        age = watch.last_good and units.duration(
            max(whole.timestamp - watch.last_good.timestamp, 1)
        )
        seen = f"last data {age} ago" if age else "no data yet"
        return lines.apart(
            (span(seen, PLAIN), span(clean(whole.host.detail or whole.host.state), BAD))
        )

    def position_text(self) -> str:
        more = len(self._names) > self._room
        return f"{self._top + 1}-{self._top + self._room} of {len(self._names)}" * more

    def keys(self) -> list[Key]:
        return [*movement(self._move, self._room), Key(("enter",), self._open, "Enter open")]

    def _move(self, by: int) -> None:
        self._position = max(min(self._position + by, len(self._names) - 1), 0)

    def _open(self) -> None:
        if self._names:
            self.navigator.show_host(self._names[self._position])

    def click(self, x: int, y: int, double: bool) -> None:
        if 0 < y <= min(self._room, len(self._names)):
            self._position = self._top + y - 1
            if double:
                self._open()


def _words(host: _Host) -> str:
    devices = host.snapshot.devices if host.snapshot else ()
    names = " ".join({device.name for device in devices})
    return f"{host.watch.host} {names} {' '.join(host.users)} {'free' * bool(host.free)}".lower()


def _users(users: Counter[str]) -> str:
    return clean("  ".join(f"{user} ({count})" for user, count in users.most_common(12)))


def _totals(hosts: list[_Host]) -> list[Line]:
    up = [each.snapshot for each in hosts if each.snapshot and each.snapshot.host.state == "ok"]
    free, devices = sum(len(each.free) for each in hosts), sum(len(each.devices) for each in up)
    jobs = sum(job.state != "finished" for each in up for job in each.jobs)
    users = sum((each.users for each in hosts), Counter[str]())
    parts = (
        span(f" {free} of {plural(devices, 'device')} free", GOOD if free else PLAIN),
        span(
            f"{len(up)} of {plural(len(hosts), 'host')} up",
            PLAIN if len(up) == len(hosts) else WARN,
        ),
        span(plural(jobs, "job")),
    )
    return [lines.apart(parts), lines.labelled(" devices by user:", _users(users) or "none")]
