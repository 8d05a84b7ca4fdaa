"""Acts on events in order, off the thread that watches: --exec, and the base of --notify."""

import os
import re
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from accmon import log, system
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.output.events import Notice

# Urgent events have the more room, which routine ones cannot take.
_MOST_WAITING, _MOST_WAITING_WITH_URGENT = 1000, 10_000
# A command has this long before the next starts beside it. None is killed: it may be a training.
_HEAD_START_SECONDS = 5.0
_MOST_AT_ONCE = 16


class Clock:
    """The passing of time, which a test replaces."""

    def now(self) -> float:
        return time.monotonic()

    def unix_time(self) -> float:
        return time.time()

    def wait(self, condition: threading.Condition, seconds: float | None) -> None:
        condition.wait(seconds)


@dataclass(eq=False, slots=True)
class Waiting:
    notice: Notice
    # By Clock.now.
    since: float
    # How often a webhook has answered it with 500.
    crashes: int = 0


class Action(ABC):
    """A queue of events, and the thread that acts on them."""

    def __init__(self, name: str, complain: Callable[[str], None], clock: Clock) -> None:
        self._name, self._complain, self._clock = name, complain, clock
        self.has_failed = False
        # Only the thread takes any out.
        self._waiting: deque[Waiting] = deque()
        self._unfinished = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    @abstractmethod
    def _act(self) -> None:
        """Wait, or take some out of `_waiting` and call `_note_finished`, now or later."""

    def submit(self, notices: Sequence[Notice]) -> None:
        """Never waits."""
        now, full_at = self._clock.now(), 0
        with self._changed:
            for notice in notices:
                room = _MOST_WAITING_WITH_URGENT if notice.is_urgent else _MOST_WAITING
                if self._unfinished < room:
                    self._waiting.append(Waiting(notice, now))
                    self._unfinished += 1
                    self._changed.notify_all()
                else:
                    full_at = full_at if self._dropped else room
                    self._dropped += 1
        if full_at:
            self._fail(f"{full_at} events are waiting, so further ones are skipped")

    def wait(self, seconds: float | None = None) -> None:
        """Until all that was submitted has finished. Says what had not by then."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, seconds)
            left = self._unfinished + self._dropped
        if left:
            self._fail(f"not finished for {plural(left, 'event')}")

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._waiting:
                    self._clock.wait(self._changed, None)
            try:
                self._act()
            except Exception as error:
                log.exception("acting on an event", error)
                # The exception's own text could hold a secret.
                self._fail(f"unexpected {type(error).__name__}; please report it")
                self._waiting.popleft()
                self._note_finished(1)

    def _note_finished(self, count: int) -> None:
        with self._changed:
            if self._dropped and self._unfinished - count <= _MOST_WAITING // 2:
                self._fail(f"skipped {plural(self._dropped, 'event')}")
                self._dropped = 0
            self._unfinished -= count
            self._changed.notify_all()

    def _fail(self, problem: str) -> None:
        self.has_failed = True
        self._warn(problem)

    def _warn(self, problem: str) -> None:
        self._complain(f"{self._name}: {problem}")


class ShellAction(Action):
    """--exec: runs a shell command for each event."""

    def __init__(self, command: str, complain: Callable[[str], None]) -> None:
        self._command = command
        self._places = threading.Semaphore(_MOST_AT_ONCE)
        super().__init__("--exec", complain, Clock())

    def _act(self) -> None:
        self._places.acquire()
        runner = threading.Thread(target=self._run, args=(self._waiting[0].notice,), daemon=True)
        try:
            runner.start()
        except RuntimeError:
            self._places.release()
            raise
        self._waiting.popleft()
        runner.join(_HEAD_START_SECONDS)

    def _run(self, notice: Notice) -> None:
        try:
            status = subprocess.run(
                self._command,
                shell=True,
                input=f"{encode(notice)}\n".encode(),
                # stdout has the events, and nothing else.
                stdout=sys.stderr or subprocess.DEVNULL,
                env=os.environ | _variables(notice),
            ).returncode
            if status:
                how = f"exited with {status}" if status > 0 else f"died of signal {-status}"
                self._fail(f"the command {how}, for {notice.kind} on {notice.host}")
        except (OSError, ValueError) as error:
            self._fail(f"the command could not be started: {error}")
        finally:
            self._places.release()
            self._note_finished(1)


def _variables(notice: Notice) -> dict[str, str]:
    encoding = sys.getfilesystemencoding()
    texts = {
        key: "" if value is None else clean(value) if isinstance(value, str) else encode(value)
        for key, value in asdict(notice).items()
    }
    if system.IS_WINDOWS:
        # cmd.exe puts a variable's value into the command before it reads the command.
        texts = {key: re.sub(r'[&|<>^"%!()]', "_", text) for key, text in texts.items()}
    return {
        f"ACCMON_{key.upper()}": text.encode(encoding, "replace").decode(encoding)
        for key, text in texts.items()
    }
