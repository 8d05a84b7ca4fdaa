"""What the BOINC client is running: from its GUI RPC or, where that is silent, from its files."""

import errno
import math
import os
import re
import socket
import time
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from accmon import system
from accmon.collector import boinc_xml as xml
from accmon.collector.processes import ProcessTracker, TrackedProcess
from accmon.model.text import is_port
from accmon.system.files import read_system, read_text, system_path

# Between two looks for a client that does not answer.
RETRY_SECONDS = 3.0
_DEFAULT_PORT = 31416
_DEADLINE_SECONDS = 1.5
# A whole queue may wait for a missing GPU, and a few rows say so as well as hundreds.
_MOST_STRANDED = 8
_STRANDED_STATE_SECONDS = 60.0
_INIT_DATA_BYTES = 1 << 20
_SETUP_KEY = r"SOFTWARE\Space Sciences Laboratory, U.C. Berkeley\BOINC Setup"

_AS_SERVICE = (
    "BOINC cannot find a GPU, because it runs as a Windows service and so looks for none. "
    "Run BOINC's installer again, and turn Service Install off under Advanced."
)
_END_REMOTE_DESKTOP = (
    "Sign in at the machine itself, or set no_rdp_check to 1 in BOINC's cc_config.xml and "
    "restart it."
)
_IN_REMOTE_DESKTOP = (
    "BOINC cannot find a GPU, because it stops using them in a Remote Desktop session such as "
    f"this one. {_END_REMOTE_DESKTOP}"
)
_LIKE_REMOTE_DESKTOP = (
    "BOINC cannot find the GPU that it had, as happens during and after a Remote Desktop session, "
    f"or a switch to another user. {_END_REMOTE_DESKTOP}"
)


class Poll(Struct, frozen=True):
    # None where the client did not answer.
    state: xml.ClientState | None = None
    tasks: list[xml.BoincResult] = []
    suspension: str | None = None
    exit_statuses: dict[tuple[str, str], int | None] = {}
    # Completes "The BOINC client ...". None where there simply is none.
    problem: str | None = None
    # What keeps it off every GPU, and the fix.
    obstacle: str | None = None


class _RpcRequest(Enum):
    """All that is ever sent. They only read, and none needs a password."""

    ACTIVE_RESULTS = "<get_results>\n<active_only>1</active_only>\n</get_results>"
    STATUS = "<get_cc_status/>"
    STATE = "<get_state/>"
    OLD_RESULTS = "<get_old_results/>"


class _RpcConnection:
    """Every failure is an OSError whose text holds nothing that the client sent."""

    def __init__(self, port: int) -> None:
        self._socket = socket.socket()
        try:
            self._socket.settimeout(_DEADLINE_SECONDS)
            self._socket.connect(("127.0.0.1", port))
        except OSError:
            self.close()
            raise

    def ask(self, request: _RpcRequest, deadline: float) -> str:
        message = f"<boinc_gui_rpc_request>\n{request.value}\n</boinc_gui_rpc_request>\n\x03"
        self._socket.sendall(message.encode())
        reply = bytearray()
        while True:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._socket.settimeout(left)
            part = self._socket.recv(1 << 16)
            if not part:
                raise OSError("it closed the connection")
            reply += part
            if len(reply) > xml.MAX_BYTES:
                raise OSError(f"its reply is over {xml.MAX_BYTES >> 20} MiB")
            if b"\x03" in part:
                break
        if b"<boinc_gui_rpc_reply>" not in reply[:256]:
            raise OSError("the reply is not BOINC's")
        if b"<unauthorized" in reply[:256]:
            raise OSError("it wants a password")
        return reply.decode(errors="replace")

    def close(self) -> None:
        self._socket.close()


class RpcClient:
    """Asks on loopback, as cheaply as the answer can be kept current."""

    def __init__(self) -> None:
        self._connection: _RpcConnection | None = None
        self._last = Poll()
        self._state_at = 0.0

    def poll(self) -> Poll:
        port = os.environ.get("ACCMON_BOINC_PORT") or str(_DEFAULT_PORT)
        if not is_port(port):
            return Poll(problem="was not asked: ACCMON_BOINC_PORT is not a port number")
        if not int(port):
            return Poll()
        try:
            if self._connection is None and not system.may_connect(int(port)):
                raise ConnectionRefusedError
            self._connection = self._connection or _RpcConnection(int(port))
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

    def _ask(self, connection: _RpcConnection) -> Poll:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        tasks = xml.results(connection.ask(_RpcRequest.ACTIVE_RESULTS, deadline))
        tasks = [task for task in tasks if task.task_state is not None]
        suspension = xml.suspension(connection.ask(_RpcRequest.STATUS, deadline))
        state, statuses = self._last.state, self._last.exit_statuses
        before = {task.key for task in self._last.tasks if task.task_state is not None}
        now = {task.key for task in tasks}
        is_old = time.monotonic() - self._state_at >= _STRANDED_STATE_SECONDS
        # The whole state can be megabytes, and it matters only when a task comes or goes.
        if state is None or before != now or (is_old and len(before) < len(self._last.tasks)):
            state = xml.state(connection.ask(_RpcRequest.STATE, deadline))
            self._state_at = time.monotonic()
        if before - now:
            statuses = xml.old_exit_statuses(connection.ask(_RpcRequest.OLD_RESULTS, deadline))
        # A task that could never start is not among the active ones.
        stranded = [each for each in state.results.values() if each.lacks_gpu]
        stranded = [each._replace(task_state=None) for each in stranded if each.key not in now]
        tasks += stranded[:_MOST_STRANDED]
        found = obstacle(state, tasks) if system.IS_WINDOWS else None
        return Poll(state, tasks, suspension, statuses, obstacle=found)


def obstacle(state: xml.ClientState, tasks: list[xml.BoincResult]) -> str | None:
    """What keeps BOINC off a GPU on Windows, and the fix: service mode, or Remote Desktop.

    None where a GPU task runs, or neither cause is seen.
    """
    if any(task.gpu and task.task_state == xml.EXECUTING for task in tasks):
        return None
    if system.service_runs("BOINC"):
        return _AS_SERVICE
    has_lost_one = bool(state.cuda_addresses) and any(
        task.lacks_gpu and task.is_cuda for task in tasks
    )
    is_remote = system.session_is_remote()
    if not (has_lost_one or is_remote) or _ignores_remote_desktop():
        return None
    return _IN_REMOTE_DESKTOP if is_remote else _LIKE_REMOTE_DESKTOP


def _ignores_remote_desktop() -> bool:
    directory = data_directory()
    config = read_file(directory, "cc_config.xml") if directory else ""
    return "<no_rdp_check/>" in config or bool(xml.integer(config, "no_rdp_check"))


class ClientFiles:
    """Reads the data directory. Other users cannot list its slots, but can open a file by name."""

    def __init__(self, processes: ProcessTracker) -> None:
        self._processes = processes
        self._read_at = -math.inf
        self._last: Poll | None = None
        # That of client_state.xml, after the time of its last change.
        self._state: tuple[float, xml.ClientState] | None = None

    def poll(self, on_devices: Iterable[TrackedProcess]) -> Poll | None:
        """None where no task of a live client is found."""
        if time.monotonic() - self._read_at >= RETRY_SECONDS:
            self._read_at, self._last = time.monotonic(), None
            if directory := data_directory(on_devices):
                state = self._state_in(directory)
                tasks = _started_tasks(directory, state, self._processes)
                self._last = Poll(state, tasks) if tasks else None
        return self._last

    def _state_in(self, directory: str) -> xml.ClientState:
        try:
            changed = os.stat(f"{directory}/client_state.xml").st_mtime
        except OSError:
            changed = 0.0
        if self._state is None or self._state[0] != changed:
            self._state = changed, xml.state(read_file(directory, "client_state.xml"))
        return self._state[1]


def is_client(process: system.Stat) -> bool:
    return process.name in ("boinc", "boinc_client")


def data_directory(processes: Iterable[TrackedProcess] = ()) -> str | None:
    """`processes` may descend from a client that runs somewhere unusual."""
    candidates = [os.environ.get("ACCMON_BOINC_DIR")]
    for client in (each for one in processes for each in one.ancestors if is_client(each.stat)):
        words = client.arguments
        candidates.append(system.working_folder(client.stat.pid))
        candidates.append(words[words.index("--dir") + 1] if "--dir" in words[:-1] else None)
    for line in (read_system("/etc/boinc-client/config.properties") or "").splitlines():
        if line.startswith("data_dir="):
            candidates.append(line.partition("=")[2].strip())
    candidates += [system_path("/var/lib/boinc"), system_path("/var/lib/boinc-client")]
    if system.IS_WINDOWS:
        candidates.append(system.registry_text(_SETUP_KEY, "DATADIR"))
        candidates.append(os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "BOINC"))
    return next((c for c in candidates if c and os.path.isfile(f"{c}/client_state.xml")), None)


def read_file(directory: str, name: str) -> str:
    return read_text(f"{directory}/{name}", xml.MAX_BYTES) or ""


def slot_facts(directory: str, task: xml.BoincResult) -> tuple[int | None, str, int | None]:
    """The CUDA ordinal that a task was given, the GPU's type, and the client's pid."""
    text = read_text(f"{directory}/slots/{task.slot}/init_data.xml", _INIT_DATA_BYTES) or ""
    if xml.value(text, "result_name") != task.name:
        return None, "", None
    ordinal = xml.integer(text, "gpu_device_num")
    ordinal = ordinal if ordinal is not None and ordinal >= 0 else None
    return ordinal, xml.value(text, "gpu_type"), xml.integer(text, "client_pid")


def _started_tasks(
    directory: str, state: xml.ClientState, processes: ProcessTracker
) -> list[xml.BoincResult]:
    """The files name no pid, so each task is looked for among its client's children."""
    started = [each for each in state.results.values() if each.task_state is not None]
    facts = [slot_facts(directory, task) for task in started]
    # The files outlive the client, and its pid may have been reused.
    clients = {pid for *_, pid in facts if pid and (c := system.stat(pid)) and "boinc" in c.name}
    stats = filter(None, map(system.stat, system.all_pids() if clients else ()))
    children = [k for stat in stats if stat.parent in clients and (k := processes.get(stat.pid))]
    return [
        task._replace(
            pid=_pid_of(directory, task, started, children),
            gpu=None if ordinal is None else f"{kind or xml.CUDA_TYPE} GPU",
            ordinals=() if ordinal is None else (ordinal,),
        )
        for task, (ordinal, kind, client) in zip(started, facts, strict=True)
        if client in clients
    ]


def _pid_of(
    directory: str,
    task: xml.BoincResult,
    tasks: list[xml.BoincResult],
    children: list[TrackedProcess],
) -> int | None:
    slot = os.path.realpath(f"{directory}/slots/{task.slot}")
    pids = [child.stat.pid for child in children]
    for pid in pids:
        if os.path.normcase(system.working_folder(pid) or "") == os.path.normcase(slot):
            return pid
    # Every BOINC application locks a file in its slot.
    if (locker := system.holder_of_lock(f"{slot}/boinc_lockfile")) in pids:
        return locker
    folder = f"projects/{project_folder(task.url)}/"
    runners = [child.stat.pid for child in children if folder in (child.command or "")]
    peers = [each for each in tasks if each.url == task.url and each.task_state == xml.EXECUTING]
    return runners[0] if len(runners) == 1 and peers == [task] else None


def project_folder(url: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", url.partition("://")[2] or url).rstrip("_")
