"""Runs calls that may never return, without waiting for them past a deadline."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

# A result that missed its own tick still counts on the next one if it is this fresh.
_FRESH_SECONDS = 2.0
# Work that is steadily slow, up to this, slows the ticks down instead of leaving holes in them.
_SLOWEST_AWAITED = 2.0


def _call(work: Callable[[], Result]) -> Result:
    return work()


def _signed(name: str, work: Callable[[], Result]) -> Callable[[], Result]:
    """The work under a stack frame with that name, by which a crash report names its lane."""
    code = _call.__code__.replace(co_filename="<lane>", co_name=name)
    return partial(FunctionType(code, {}), work)


class Lane(Generic[Result]):
    """A thread that runs one piece of work on request. A call still out is not made again."""

    def __init__(self, name: str, work: Callable[[], Result]) -> None:
        self.name = name
        self.out = False
        self.started_at = 0.0
        self.last_duration = 0.0
        self._work = _signed(name, work)
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._replies: SimpleQueue[tuple[Any, Exception | None, float]] = SimpleQueue()
        self._reply: tuple[Any, Exception | None, float] | None = None
        self._thread: threading.Thread | None = None
        self._missed = False

    def start(self) -> None:
        if self.book():
            self.dispatch()

    def book(self) -> bool:
        """Mark the call as out, unless it already is. It must then be dispatched, or run."""
        if not self.wait(0):
            return False
        self.out, self.started_at, self._missed = True, time.monotonic(), False
        return True

    def dispatch(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
            self._thread.start()
        self._requests.put(True)

    def run(self) -> None:
        try:
            self._replies.put((self._work(), None, time.monotonic()))
        except Exception as error:
            self._replies.put((None, error, time.monotonic()))

    def wait(self, deadline: float) -> bool:
        """Whether the call is back by `deadline`, a time.monotonic() reading."""
        if self.out:
            try:
                self._reply = self._replies.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                return False
            self.last_duration, self.out = self._reply[2] - self.started_at, False
        return True

    def take(self) -> Result | None:
        """The newest result, once. Raises what the work raised."""
        self.wait(0)
        reply, self._reply = self._reply, None
        if reply is None:
            return None
        if reply[1] is not None:
            raise reply[1]
        result: Result = reply[0]
        return result

    def result(self, deadline: float) -> Result | None:
        """A fresh result, or None. A call that has missed one tick holds up no other."""
        if self.last_duration < _SLOWEST_AWAITED:
            deadline = max(
                deadline, self.started_at + min(2 * self.last_duration, _SLOWEST_AWAITED)
            )
        self._missed = not self.wait(0 if self._missed else deadline)
        if self._missed and self._reply and time.monotonic() - self._reply[2] > _FRESH_SECONDS:
            self._reply = None
        return self.take()

    @property
    def seconds_out(self) -> float:
        return time.monotonic() - self.started_at if self.out else 0.0

    def retire(self) -> None:
        """End the thread, once its call is back."""
        self._requests.put(False)

    def _serve(self) -> None:
        while self._requests.get():
            self.run()


class Guard:
    """For many small calls of which any one may block. A stuck call costs only its own answer."""

    PATIENCE = 0.3
    MAX_STUCK = 32

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: Callable[[], Any] = lambda: None
        self._lane = self._new_lane()
        self._stuck: dict[Hashable, Lane[Any]] = {}

    def _new_lane(self) -> Lane[Any]:
        return Lane(self._name, lambda: self._work())

    def call(self, key: Hashable, work: Callable[[], Result]) -> Result | None:
        if self._stuck:
            self._stuck = {each: lane for each, lane in self._stuck.items() if not lane.wait(0)}
            if key in self._stuck or len(self._stuck) >= self.MAX_STUCK:
                return None
        self._work = work
        lane: Lane[Result] = self._lane
        lane.start()
        if lane.wait(time.monotonic() + self.PATIENCE):
            return lane.take()
        lane.retire()
        self._stuck[key], self._lane = lane, self._new_lane()
        return None
