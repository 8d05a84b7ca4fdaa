"""The application on a real terminal: signals, job control, and what is left when it ends."""

import asyncio
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from rich.console import RenderableType

from accmon import log, system
from accmon.tui import private
from accmon.tui.app import Monitor

_SECONDS_TO_EXIT = 5
_CHECK_SECONDS = 2
# What a shell reports for a program that SIGHUP has ended.
_HANG_UP_STATUS = 129


class TerminalMonitor(Monitor):
    def run_to_end(self) -> None:
        """Raises what went wrong, once the terminal is back as it was."""
        # Textual's crash screen prints local variables, other people's command lines among them.
        self.error_console.quiet = True
        self.state.reports.is_held = True
        # Textual draws on sys.__stderr__, which the user may have redirected.
        stderr = sys.__stderr__
        sys.__stderr__ = sys.__stdout__  # type: ignore[misc]
        try:
            self.run()
        finally:
            sys.__stderr__ = stderr  # type: ignore[misc]
            self.feed.stop()
        if error := self.failure or private.crash_of(self):
            log.exception("the live view", error)
            raise error
        self.state.raise_if_no_device()

    def on_mount(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        # These are not handled on the event loop, which a stalled terminal blocks.
        signal.signal(signal.SIGTERM, self._exit_on_signal)
        signal.signal(signal.SIGINT, self._exit_on_signal)
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, _exit_at_once)
            signal.signal(signal.SIGURG, lambda *_: None)
        threading.Thread(target=_watch_for_the_end, name="terminal", daemon=True).start()
        self._handle_job_control()

    def on_ready(self) -> None:
        self.call_after_refresh(self._start_doctor)

    def _start_doctor(self) -> None:
        """Only now, since it would put the first frame off by a tenth."""
        self.state.reports.is_held = False
        for host_state in self.state.host_states.values():
            self.state.reports.update(host_state)
        self.show_frame()

    def _exit_on_signal(self, number: int, _frame: object) -> None:
        deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [128 + number])
        deadline.daemon = True
        deadline.start()
        if not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(self.call_later, self.exit)

    def _handle_job_control(self) -> None:
        # Textual's handlers stop this process alone, and even where no shell could resume it.
        # After a SIGSTOP, they would set the terminal up a second time without restoring it.
        if sys.platform != "win32":
            loop = self._event_loop
            loop.add_signal_handler(signal.SIGTSTP, self.call_later, self.action_suspend_process)
            loop.add_signal_handler(signal.SIGCONT, self.call_later, self._restart_terminal)

    def action_suspend_process(self) -> None:
        if sys.platform == "win32":
            self._say("Windows cannot suspend a program.")
        else:
            with self.suspend():
                self._event_loop.remove_signal_handler(signal.SIGTSTP)
                self._event_loop.remove_signal_handler(signal.SIGCONT)
                system.suspend_own_job()
                self._handle_job_control()
            self.action_repaint()

    def _restart_terminal(self) -> None:
        with self.suspend():
            pass
        self.action_repaint()

    def panic(self, *renderables: RenderableType) -> None:
        """Textual calls this when its input thread dies, as it does on a byte that is not UTF-8."""
        # Imported late, since it would add 30 ms to every start.
        from rich.traceback import Traceback

        tracebacks = [each for each in renderables if isinstance(each, Traceback)]
        errors = [stack.exc_type for each in tracebacks for stack in each.trace.stacks]
        if UnicodeDecodeError.__name__ in errors:
            log.note("the keyboard sent a byte that is not UTF-8")
            self._restart_terminal()
        else:
            self.failure = RuntimeError(f"Textual gave up: {', '.join(errors) or 'no cause given'}")
            super().panic(*renderables)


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
