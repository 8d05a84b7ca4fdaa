"""Runs the live view on the terminal, from its first frame until a key or a signal ends it."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from typing import NoReturn

from accmon import system
from accmon.sources.base import Source
from accmon.tui.feed import Feed, PastLoader
from accmon.tui.state import Preferences, ViewState

if sys.platform != "win32":
    from accmon.tui.first_frame import FirstFrame

# Importing Textual would slow the first snapshot down, so it waits this long for one.
_HEAD_START_SECONDS = 0.15
_POLL_SECONDS = 0.01
_SECONDS_TO_EXIT = 5
_CHECK_SECONDS = 2
# What a shell reports for a program that SIGHUP has ended.
_HANG_UP_STATUS = 129


def run_view(source: Source, preferences: Preferences, load_past: PastLoader | None) -> None:
    """Raises what went wrong, once the terminal is back as it was."""
    state = ViewState(source, preferences)
    state.doctor.is_held = True
    with closing(Feed(source, load_past)) as feed:
        if sys.platform == "win32":
            _handle_signals(feed)
            _run_textual(state, feed, lambda: None)
        else:
            with FirstFrame(state) as first_frame:
                _handle_signals(feed)
                _show_while_importing(state, feed, first_frame.draw)
                if not feed.has_ended:
                    _run_textual(state, feed, first_frame.hand_over)
    state.raise_if_no_device()


def _show_while_importing(state: ViewState, feed: Feed, draw: Callable[[bool], None]) -> None:
    """Textual's import takes twice as long as all that comes before, and seconds over NFS."""

    def take_update() -> bool:
        if update := feed.take(_POLL_SECONDS):
            state.apply(update)
        return update is not None

    deadline = time.monotonic() + _HEAD_START_SECONDS
    while not state.has_snapshot and time.monotonic() < deadline:
        take_update()
    draw(True)
    importer = threading.Thread(target=_import_textual, name="import", daemon=True)
    importer.start()
    while importer.is_alive() and not feed.has_ended:
        draw(take_update())


def _import_textual() -> None:
    # `_run_textual` meets the same error, on the thread that can tell the user.
    with suppress(Exception):
        import_module("accmon.tui.app")


def _run_textual(state: ViewState, feed: Feed, on_start: Callable[[], None]) -> None:
    from accmon.tui.app import TerminalMonitor

    TerminalMonitor(state, feed, on_start).run_to_end()


def _handle_signals(feed: Feed) -> None:
    """These are not handled on the event loop, which a stalled terminal blocks."""

    def end(number: int, _frame: object) -> None:
        deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [128 + number])
        deadline.daemon = True
        deadline.start()
        feed.end()

    signal.signal(signal.SIGTERM, end)
    signal.signal(signal.SIGINT, end)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, _exit_at_once)
        signal.signal(signal.SIGURG, lambda *_: None)
    threading.Thread(target=_watch_for_the_end, name="terminal", daemon=True).start()


def _watch_for_the_end() -> NoReturn:
    """Runs on a thread, since a stalled terminal blocks the main one in Textual's output queue."""
    # A process that is not in the terminal's session gets no SIGHUP when the terminal goes.
    while not system.reader_has_left():
        time.sleep(_CHECK_SECONDS)
        if sys.platform != "win32":
            # The kernel may give a signal to any thread, but its handler waits for the main one.
            # Any handled signal wakes that, and SIGURG means nothing to us.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
    _exit_at_once()


def _exit_at_once(*_: object) -> NoReturn:
    """The terminal is gone, so there is nothing to restore. Children end when we do."""
    os._exit(_HANG_UP_STATUS)
