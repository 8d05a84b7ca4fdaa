"""The collector's process: it ticks until its parent closes the control pipe, or dies.

A byte on that pipe asks for a tick at once.
It writes a line for each snapshot. A blank line says that it is alive, one that starts with
`#error` why it is ending, and `#chooser` which batch job `Settings.chooser` is in.
After a crash, the last lines are faulthandler's report.
"""

import faulthandler
import math
import os
import threading
import time
from itertools import count
from typing import Literal

from accmon import __version__, log, system
from accmon.collector.collector import Collector
from accmon.model.settings import Settings
from accmon.model.snapshot import status_snapshot
from accmon.model.wire import encode

_HEARTBEAT_SECONDS = 1.2
# A command that `accmon run` follows may be over within one ordinary interval.
_EAGER_TICKS, _EAGER_INTERVAL = 10, 0.2
# Drivers keep 12 s of samples or more, so within a longer interval they are read this often.
_BETWEEN_TICKS_SECONDS = 4.0


class _Output:
    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "wb")  # noqa: SIM115
        self._lock = threading.Lock()
        self._sent_at = time.monotonic()

    def send(self, line: str) -> None:
        with self._lock:
            self._file.write(f"{line}\n".encode("ascii", "backslashreplace"))
            self._file.flush()
            self._sent_at = time.monotonic()

    def send_heartbeats(self) -> None:
        """So that the parent can tell a slow tick, or a long interval, from a stopped process."""
        while True:
            time.sleep(max(self._sent_at + _HEARTBEAT_SECONDS - time.monotonic(), 0))
            if time.monotonic() - self._sent_at >= _HEARTBEAT_SECONDS:
                try:
                    self.send("")
                except ConnectionError:
                    return


class _Orders:
    """What the parent asks through the control pipe, and anyone through a signal."""

    def __init__(self, control: int) -> None:
        self._control = control
        self._signals = system.descriptor_for_stop_signals()

    def wait(self, seconds: float) -> Literal["tick", "stop"] | None:
        ready = system.wait_for_input([self._control, self._signals], seconds)
        if not ready:
            return None
        return "tick" if ready == [self._control] and os.read(self._control, 1) else "stop"


def serve(settings: Settings, control: int, output: int) -> int:
    """Returns the exit status."""
    # Its report names the task, and so the device. Reading the stacks of the other threads,
    # which are still running, would sometimes crash before it got that far.
    faulthandler.enable(output, all_threads=False)
    if settings.followed:
        # A scheduler signals every process of a job, which is then still to be watched.
        system.block_signals()
    orders = _Orders(control)
    lines = _Output(output)
    log.note(f"collector {__version__} starts, at an interval of {settings.interval:g} s")
    try:
        threading.Thread(target=lines.send_heartbeats, daemon=True).start()
        collector = Collector(settings)
        try:
            if _start(collector, settings, orders, lines):
                _tick_until_stopped(collector, settings, orders, lines)
        finally:
            collector.close()
    except ConnectionError:
        log.note("the parent has gone")
    except Exception as error:
        log.exception("collecting", error)
        lines.send(f"#error {error!r}")
        return 1
    return 0


def _start(collector: Collector, settings: Settings, orders: _Orders, lines: _Output) -> bool:
    """Whether it got ready before it was told to stop."""
    announce_at = time.monotonic() + 1
    while waiting := collector.waiting_for():
        if orders.wait(0) == "stop":
            return False
        if time.monotonic() >= announce_at:
            announce_at += 1
            status = status_snapshot(system.host_name(), "starting", waiting, settings.interval)
            lines.send(encode(status))
    return True


def _tick_until_stopped(
    collector: Collector, settings: Settings, orders: _Orders, lines: _Output
) -> None:
    due = time.monotonic()
    for tick in count():
        snapshot = collector.tick()
        if job := collector.choosers_job:
            lines.send(f"#chooser {job}")
        lines.send(encode(snapshot))
        if settings.once:
            return
        interval = settings.interval
        if settings.followed and tick < _EAGER_TICKS:
            interval = min(interval, _EAGER_INTERVAL)
        # After a slow tick, carry on from now instead of catching up in a burst.
        due = max(due + interval, time.monotonic() + interval / 10)
        for steps_left in range(math.ceil(interval / _BETWEEN_TICKS_SECONDS), 0, -1):
            order = orders.wait((due - time.monotonic()) / steps_left)
            if order == "stop":
                return
            if order == "tick":
                due = time.monotonic()
                break
            if steps_left > 1:
                collector.between_ticks()
