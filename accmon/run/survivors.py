"""Waits, on Linux, for what a command has left running, and keeps its claim until then.

An example is the `python train.py &` that ends a script.
"""

import os
import signal
import sys
import time
from contextlib import suppress

from accmon import log
from accmon.run import signal_observer
from accmon.system import linux, posix
from accmon.system.linux import range_locks

assert sys.platform == "linux"

# A helper such as multiprocessing's resource tracker ends just after the command.
_LINGERING_SECONDS, _LINGERING_POLL_SECONDS = 1.0, 0.02
_HOLDER_POLL_SECONDS = 0.2
# Each look lists every process.
_SURVIVORS_POLL_SECONDS = 0.5
_HOLDER_ANSWER_SECONDS = 3.0


class Survivors:
    """A command's descendants that are still in its session. A daemon has left that."""

    def __init__(
        self,
        sessions: tuple[int, ...],
        start_ticks: int,
        adopter: int,
        inherited: tuple[str, str] | None = None,
    ) -> None:
        """`adopter` gets the command's orphans while it lives.

        After that, they are known by `inherited`: a variable, and a word that its value holds.
        """
        self._sessions, self._start_ticks = sessions, start_ticks
        self._adopter, self._inherited = adopter, inherited
        self._found: set[int] = set()
        self._others: set[int] = set()

    def any_stay(self) -> bool:
        """Just after the command's end: whether some are there, and do not end in a moment."""
        deadline = time.monotonic() + _LINGERING_SECONDS
        while (are_left := self.any_left()) and time.monotonic() < deadline:
            time.sleep(_LINGERING_POLL_SECONDS)
        return are_left

    def any_left(self) -> bool:
        # Between the listing and the look at one, it may have started another and ended.
        return self._look() or self._look()

    def _look(self) -> bool:
        pids = set(linux.all_pids())
        self._others &= pids
        stats = filter(None, map(linux.stat, filter(self._is_in_session, pids - self._others)))
        earlier, self._found = self._found, set()
        for stat in sorted(stats, key=lambda each: (each.start_ticks, each.pid)):
            if stat.pid in earlier or self._descends(stat):
                self._found.add(stat.pid)
            elif stat.start_ticks < self._start_ticks:
                self._others.add(stat.pid)
        return bool(self._found)

    def _is_in_session(self, pid: int) -> bool:
        try:
            return os.getsid(pid) in self._sessions
        except (ProcessLookupError, PermissionError):
            return False

    def _descends(self, stat: linux.Stat) -> bool:
        if stat.start_ticks < self._start_ticks or stat.name == signal_observer.PROCESS_NAME:
            return False
        if stat.parent == self._adopter or stat.parent in self._found:
            return True
        if self._inherited is None:
            return False
        name, word = self._inherited
        return word in (linux.environment(stat.pid, [name]) or {}).get(name, "").split()


class ClaimHolder:
    """A process that keeps a claim's locks. A command might close them, or pass them on."""

    def __init__(self) -> None:
        self.locks = range_locks.RangeLocks()

    def start(self) -> None:
        """Raises OSError."""
        (orders, self._orders), (self._replies, reply) = os.pipe(), os.pipe()
        session, parent = os.getsid(0), os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                posix.block_signals()
                os.setsid()
                linux.rename_process(b"gpu-claim")
                linux.close_descriptors_except((orders, reply, *self.locks.descriptors))
                os.chdir("/")
                if order := os.read(orders, 256).decode().split():
                    _outlast(order, session, parent, reply)
                self.locks.remove()
            except Exception as error:
                # accmon itself keeps the locks for as long as it lives.
                log.reopen()
                log.exception("holding a claim", error)
            finally:
                os._exit(0)
        os.close(orders)
        os.close(reply)

    def last_as_long_as(self, pid: int, start_ticks: int, inherited: tuple[str, str]) -> None:
        """That process, and what it leaves running. `inherited` is as for Survivors."""
        # Where the holder has been killed, accmon itself still keeps the locks.
        with suppress(BrokenPipeError):
            os.write(self._orders, " ".join(map(str, (pid, start_ticks, *inherited))).encode())

    def let_go(self) -> None:
        """Once that process has ended, so that the next need not wait for the holder to notice.

        The holder also has to see the orphans while they are still ours.
        """
        with suppress(ChildProcessError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGCONT)
                has_answered = posix.wait_for_input([self._replies], _HOLDER_ANSWER_SECONDS)
                if has_answered and not os.read(self._replies, 1):
                    os.waitpid(self._pid, 0)


def _outlast(order: list[str], session: int, parent: int, reply: int) -> None:
    """Wait for the command that `last_as_long_as` has named, and for what it leaves running."""
    pid, start_ticks = int(order[0]), int(order[1])
    _wait_for_end(pid, start_ticks)
    survivors = Survivors((session, pid), start_ticks, parent, (order[2], order[3]))
    if survivors.any_stay():
        # accmon may have been killed.
        with suppress(BrokenPipeError):
            os.write(reply, b"kept")
        while survivors.any_left():
            time.sleep(_SURVIVORS_POLL_SECONDS)


def _wait_for_end(pid: int, start_ticks: int) -> None:
    while stat.start_ticks == start_ticks if (stat := linux.stat(pid)) else linux.is_hidden(pid):
        signal.sigtimedwait([signal.SIGCONT], _HOLDER_POLL_SECONDS)
