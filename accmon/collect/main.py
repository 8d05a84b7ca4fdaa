"""The collector's life: it ticks until its parent closes the control pipe, or dies."""

import faulthandler
import gc
import os
import select
import signal
import time
from contextlib import suppress
from itertools import count
from typing import NoReturn

from accmon.collect.collector import Collector
from accmon.collect.relay import Relay, Steps
from accmon.model.settings import Settings
from accmon.model.wire import encode

_SHUTDOWN_SECONDS = 0.3
_EAGER_TICKS, _EAGER_INTERVAL = 10, 0.2


def serve(settings: Settings, control: int, output: int) -> NoReturn:
    # Its report names the lane, and so the device. Reading the stacks of the other threads,
    # which are still running, would sometimes crash before it got that far.
    faulthandler.enable(output, all_threads=False)
    signalled, note_signal = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(note_signal)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    Relay(_live(settings, [control, signalled], output)).run()


def _send(output: int, line: str) -> None:
    """To the parent: a snapshot, or a note that starts with #."""
    data = memoryview(line.encode(errors="replace") + b"\n")
    while data:
        data = data[os.write(output, data) :]


def _live(settings: Settings, stops: list[int], output: int) -> Steps[None]:
    status = 0
    try:
        collector = Collector(settings)
        try:
            yield from _tick(collector, settings, stops, output)
        finally:
            collector.close(time.monotonic() + _SHUTDOWN_SECONDS)
    except BrokenPipeError:
        pass
    except Exception as error:
        status = 1
        with suppress(OSError):
            _send(output, f"#error {error!r}")
    finally:
        # Threads may be stuck in the driver, and a forked child must not run its parent's clean-up.
        os._exit(status)


def _tick(collector: Collector, settings: Settings, stops: list[int], output: int) -> Steps[None]:
    def told_to_stop(until: float) -> bool:
        return bool(select.select(stops, [], [], max(until - time.monotonic(), 0))[0])

    announce_at = time.monotonic() + 1
    while waiting := collector.prepare(time.monotonic() + 0.1):
        if told_to_stop(0):
            return
        if time.monotonic() >= announce_at:
            announce_at += 1
            _send(output, encode(waiting))
    gc.freeze()
    gc.enable()
    due = time.monotonic()
    for tick in count():
        _send(output, encode((yield from collector.tick())))
        # A command that `accmon run` follows may be over within one ordinary interval.
        eager = settings.follow_leader and tick < _EAGER_TICKS
        interval = min(settings.interval, _EAGER_INTERVAL) if eager else settings.interval
        # After a slow tick, carry on from now instead of catching up in a burst.
        due = max(due + interval, time.monotonic() + interval / 10)
        if told_to_stop(due):
            return
