"""Asks the BOINC client what it is running, as cheaply as that can be kept current."""

import errno
import os
import time

from msgspec import Struct

from accmon import system
from accmon.collector.jobs import boinc_xml as xml
from accmon.collector.jobs.boinc_rpc import DEADLINE_SECONDS, Connection, Request
from accmon.model.text import is_port

DEFAULT_PORT = 31416
# A whole queue may wait for a missing GPU, and a few rows say so as well as hundreds.
_MOST_STRANDED = 8
_STRANDED_STATE_SECONDS = 60.0


class Poll(Struct, frozen=True):
    # None where the client did not answer.
    state: xml.State | None = None
    tasks: list[xml.Result] = []
    suspension: str | None = None
    exit_statuses: dict[tuple[str, str], int | None] = {}
    # Completes "The BOINC client ...". None where there simply is none.
    problem: str | None = None
    # What keeps it off every GPU, and the fix.
    obstacle: str | None = None


class Poller:
    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._last = Poll()
        self._state_at = 0.0

    def poll(self) -> Poll:
        port = os.environ.get("ACCMON_BOINC_PORT") or str(DEFAULT_PORT)
        if not is_port(port):
            return Poll(problem="was not asked: ACCMON_BOINC_PORT is not a port number")
        if not int(port):
            return Poll()
        try:
            if self._connection is None and not system.may_connect(int(port)):
                raise ConnectionRefusedError
            self._connection = self._connection or Connection(int(port))
            self._last = self._ask(self._connection)
        except OSError as error:
            if self._connection:
                self._connection.close()
            self._connection = None
            # With the loopback down, as in a sandbox, no client can be listening either.
            refused = isinstance(error, ConnectionRefusedError) or error.errno == errno.ENETUNREACH
            why = f"is not answering on port {port} ({error.strerror or error})"
            self._last = Poll(problem=None if refused else why)
        return self._last

    def _ask(self, connection: Connection) -> Poll:
        deadline = time.monotonic() + DEADLINE_SECONDS
        tasks = xml.results(connection.ask(Request.ACTIVE_RESULTS, deadline))
        tasks = [task for task in tasks if task.task_state is not None]
        suspension = xml.suspension(connection.ask(Request.STATUS, deadline))
        state, statuses = self._last.state, self._last.exit_statuses
        before = {task.key for task in self._last.tasks if task.task_state is not None}
        now = {task.key for task in tasks}
        is_old = time.monotonic() - self._state_at >= _STRANDED_STATE_SECONDS
        # The whole state can be megabytes, and it matters only when a task comes or goes.
        if state is None or before != now or (is_old and len(before) < len(self._last.tasks)):
            state = xml.state(connection.ask(Request.STATE, deadline))
            self._state_at = time.monotonic()
        if before - now:
            statuses = xml.old_exit_statuses(connection.ask(Request.OLD_RESULTS, deadline))
        # A task that could never start is not among the active ones.
        stranded = [each for each in state.results.values() if each.lacks_gpu]
        stranded = [each._replace(task_state=None) for each in stranded if each.key not in now]
        tasks += stranded[:_MOST_STRANDED]
        return Poll(state, tasks, suspension, statuses, obstacle=_obstacle(state, tasks))


def _obstacle(state: xml.State, tasks: list[xml.Result]) -> str | None:
    if not system.IS_WINDOWS:
        return None
    from accmon.collector.jobs.boinc_windows import obstacle

    return obstacle(state, tasks)
