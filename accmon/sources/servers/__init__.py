"""Reads what the caller's own inference server says of itself, for `why` and a job's page."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote

import psutil
from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.accounts.limit.readings import ServerReadings
from accmon.accounts.limit.server_line import server_line
from accmon.model.snapshot import Job, Process
from accmon.model.text import clean, is_port
from accmon.sources.servers import connection, pages
from accmon.sources.servers.connection import Unreadable
from accmon.sources.servers.pages import Figures
from accmon.system import ollama, portable, tasks
from accmon.system.command_lines import arguments_of, value_of
from accmon.system.job_names import model_of, server_of

DEADLINE_SECONDS = 1.0
_LATE = f"it did not answer within {DEADLINE_SECONDS:.0f} s"
_ENDED = "it has ended"
_TLS_OPTIONS = ("--ssl-keyfile", "--ssl-certfile", "--ssl-key-file")
_SPECULATION_OPTIONS = r"--spec-|--model-draft|--hf-repo-draft|-md$|-hfr?d$"


class _Engine(NamedTuple):
    path: str
    # None for one that listens on a single port. The others also listen for their own ranks.
    default_port: int | None
    # Follows "not read: ", where its page is missing or holds no figures.
    if_absent: str


_ENGINES = {
    "vllm": _Engine("/metrics", 8000, "its metrics are off; start it without --disable-log-stats"),
    "sglang": _Engine(
        "/metrics", 30000, "it gives no metrics, which take --enable-metrics and a first request"
    ),
    "llama-server": _Engine("/metrics", None, "its metrics are off; start it with --metrics"),
    "ollama": _Engine("/api/ps", None, "it does not list this model as loaded; see `ollama ps`"),
}
_PARSERS = {"vllm": pages.of_vllm, "sglang": pages.of_sglang, "llama-server": pages.of_llama_server}


class ServerReading(Struct, frozen=True):
    # None where they cannot be had.
    figures: ServerReadings | None
    # One line: the figures, or else why not and what would work.
    text: str


class _Server(NamedTuple):
    engine: str
    # The one that listens, and its arguments.
    process: psutil.Process
    arguments: tuple[str, ...]
    # Of the model that Ollama runs for this job.
    model_names: tuple[str, ...] = ()


class ServerReader:
    """Reads the servers of one job on this machine, and adds up their figures."""

    def __init__(self, job: Job, rows: Sequence[Process]) -> None:
        self._job, self._rows = job, [row for row in rows if row.type != "G" and row.started]
        self._servers: list[_Server] = []
        # Each server's last figures, with their time.
        self._earlier: dict[_Server, tuple[Figures, float]] = {}
        # Reading another process's command line can block.
        self._task = tasks.Task("reading an inference server", self._read_or_explain)

    def read(self) -> ServerReading:
        """Read, within DEADLINE_SECONDS. Rates are since the last call, so the first has none."""
        self._task.start()
        if not self._task.wait(DEADLINE_SECONDS + 0.05):
            return _not_read(_LATE)
        outcome = self._task.outcome
        if isinstance(outcome, tasks.Failed):
            return _not_read(f"asking it {outcome.what_happened}")
        return outcome

    def _read_or_explain(self) -> ServerReading:
        until = time.monotonic() + DEADLINE_SECONDS
        try:
            self._servers = self._servers or _servers_of(self._job, self._rows)
            figures = _added([self._readings_of(server, until) for server in self._servers])
        except Unreadable as why:
            return _not_read(str(why))
        except psutil.NoSuchProcess:
            return _not_read(_ENDED)
        except psutil.AccessDenied:
            return _not_read("this user may not see which port it listens on")
        except TimeoutError:
            return _not_read(_LATE)
        except OSError as error:
            return _not_read(f"asking it failed: {error.strerror}")
        count = f"{len(self._servers)} servers: " if len(self._servers) > 1 else ""
        return ServerReading(figures, count + server_line(figures))

    def _readings_of(self, server: _Server, until: float) -> ServerReadings:
        now, at = _figures_of(server, until), time.monotonic()
        before, then = self._earlier.get(server, (Figures(), at))
        self._earlier[server] = now, at
        return ServerReadings(
            tokens_per_second=_token_rate(before, now, at - then),
            requests_running=now.running,
            requests_waiting=now.waiting,
            kv_cache_percent=now.kv_cache_percent,
            preemptions=_growth(before.preemptions, now.preemptions),
            spilled_percent=now.spilled_percent,
        )


def _not_read(why: str) -> ServerReading:
    return ServerReading(None, clean(f"not read: {why}"))


# Which processes to ask


def _servers_of(job: Job, rows: Iterable[Process]) -> list[_Server]:
    if job.server not in _ENGINES:
        raise Unreadable("accmon reads only vLLM, SGLang, llama-server and Ollama")
    found = list(dict.fromkeys(_server_above(row) for row in rows))
    # A router has no figures of its own, and asking it about a model would load that model.
    routers = {each.process.ppid() for each in found if each.engine == "llama-server"}
    if not (servers := [each for each in found if each.process.pid not in routers]):
        raise Unreadable("none of its processes is seen on a device")
    return servers


def _server_above(row: Process) -> _Server:
    process = psutil.Process(row.pid)
    if not portable.is_same_process(process, row):
        raise Unreadable(_ENDED)
    lineage = ((each, system.arguments(each.pid) or []) for each in (process, *process.parents()))
    servers = [
        _Server(engine, each, tuple(arguments_of(words)))
        for each, words in lineage
        if (engine := server_of(words))
    ]
    if not servers:
        raise Unreadable("the process that took its requests has ended")
    nearest, outermost = servers[0], servers[-1]
    if outermost.engine == "ollama":
        _require_access(outermost, "`ollama ps` says whether a model has spilled to the CPU")
        model = model_of(nearest.engine, nearest.arguments) or ""
        return outermost._replace(model_names=tuple(ollama.names_of(model, nearest.process.pid)))
    # A fork has its parent's command line, while each child of a router listens for itself.
    server = nearest if nearest.engine == "llama-server" else outermost
    _require_access(server, None)
    return server


def _require_access(server: _Server, instead: str | None) -> None:
    pid = server.process.pid
    if server.engine not in _ENGINES:
        raise Unreadable(f"accmon does not read {server.engine}")
    if system.user_id(pid) != system.own_user_id():
        raise Unreadable(f"it is another user's; {instead or 'its owner can run `accmon why`'}")
    # Its port number may belong to any other program in our own network.
    if not system.shares_namespace(pid, "net"):
        advice = instead or "run accmon in its container, or start that with --network host"
        raise Unreadable(f"it has a network of its own; {advice}")


# Asking one


def _figures_of(server: _Server, until: float) -> Figures:
    engine, arguments = _ENGINES[server.engine], server.arguments
    if not server.process.is_running():
        raise Unreadable(_ENDED)
    if value_of(arguments, *_TLS_OPTIONS) or "--grpc-mode" in arguments:
        raise Unreadable("it does not speak plain HTTP")
    if value_of(arguments, "--sleep-idle-seconds"):
        raise Unreadable("asking would wake it, since it has --sleep-idle-seconds")
    ip, port = _address_of(server)
    path = quote(value_of(arguments, "--api-prefix") or "") + engine.path
    status, body = connection.get(server.process, ip, port, path, until)
    if status != 200:
        raise Unreadable(_refusal(server, status, path))
    if server.engine == "ollama":
        figures = pages.of_ollama(body, server.model_names)
    else:
        figures = _PARSERS[server.engine](body)
    if figures.running is None and figures.spilled_percent is None:
        raise Unreadable(engine.if_absent)
    speculates = any(re.match(_SPECULATION_OPTIONS, word) for word in arguments)
    if speculates and server.engine == "llama-server":
        # Each step then makes an unknown number of tokens.
        return replace(figures, tokens=None)
    return figures


def _address_of(server: _Server) -> tuple[str, int]:
    """Its IP and port, never guessed: stray HTTP can disturb a rendezvous or a ZeroMQ socket."""
    addresses = connection.listening_addresses(server.process)
    typed, default = value_of(server.arguments, "--port"), _ENGINES[server.engine].default_port
    port = int(typed) if typed and is_port(typed) else default
    if default is None and len(addresses) == 1:
        (port,) = addresses
    if port is None or port not in addresses:
        where = f"port {port}" if port else "one TCP port"
        advice = "" if typed else ", or needs --port on its command line"
        raise Unreadable(f"it is not listening on {where}; it may still be starting{advice}")
    return addresses[port], port


def _refusal(server: _Server, status: int, path: str) -> str:
    if status in (404, 501):
        return _ENGINES[server.engine].if_absent
    if status in (401, 403):
        return f"it wants its API key, which accmon never sends; ask it for {path} with that key"
    if status == 400 and server.engine == "llama-server":
        return "it is a router; see the job of each of its models"
    if status == 503:
        return "it is not ready; it may still be loading its model"
    return f"it answered {path} with HTTP {status}"


# Arithmetic


def _growth(before: float | None, now: float | None) -> float | None:
    """How much a counter has grown. None if it fell, as after a restart."""
    return None if before is None or now is None or now < before else now - before


def _token_rate(before: Figures, now: Figures, seconds: float) -> float | None:
    made = _growth(before.tokens, now.tokens)
    if made is None or not seconds or now.tokens_rounding > max(made / 10, 0.5):
        return now.tokens_per_second
    return round(made) / seconds


def _added(parts: Sequence[ServerReadings]) -> ServerReadings:
    """Sum the counts, and take the worst percentages. What one server lacks is unknown."""

    def combined(key: str, combine: Callable[[list[float]], float]) -> float | None:
        values = [getattr(each, key) for each in parts]
        return None if None in values else combine(values)

    keys = ServerReadings.__struct_fields__
    return ServerReadings(*(combined(key, max if "percent" in key else sum) for key in keys))
