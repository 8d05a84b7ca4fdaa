"""Says which jobs are inference servers, and names them by the models that they have loaded."""

import os
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from accmon.collector.processes import TrackedProcess, shortened
from accmon.model import secrets
from accmon.model.snapshot import Job
from accmon.system import ollama, tasks
from accmon.system.command_lines import arguments_of
from accmon.system.job_names import (
    LLAMA_MODEL_VARIABLES,
    engine_of,
    may_serve,
    model_name,
    model_of,
    server_of,
)

_LONGEST_NAME = 256
_PATIENCE_SECONDS = 0.3


class ServerNamer:
    def __init__(self) -> None:
        # By job id. A name outlasts the server's own process, which may end before its workers.
        self._names: dict[str, str] = {}
        # By pid and start, each read once.
        self._ollama_names: dict[tuple[int, int], tasks.Task[list[str]]] = {}

    def apply(
        self, jobs: Mapping[str, Job], computing: Mapping[str, Sequence[TrackedProcess]]
    ) -> dict[str, Job]:
        """`computing` holds, by job id, the processes that compute on a device."""
        servers = {id: found for id, each in computing.items() if (found := _servers_of(each))}
        live = {_key(server) for each in servers.values() for server in each}
        self._ollama_names = {key: task for key, task in self._ollama_names.items() if key in live}
        self._names = {id: name for id, name in self._names.items() if id in jobs}
        described = dict(jobs)
        for id, found in servers.items():
            described[id] = replace(jobs[id], server=_engine(found[0]))
            if _is_named_by_its_server(jobs[id], found[0]):
                self._names[id] = self._title(found)
        return described | {id: replace(described[id], name=n) for id, n in self._names.items()}

    def _title(self, servers: Sequence[TrackedProcess]) -> str:
        """Such as "ollama gemma3:4b, qwen3:8b"."""
        models: dict[str, set[str]] = {}
        for server in servers:
            models.setdefault(_engine(server), set()).add(self._model_name(server))
        titles = (
            f"{engine} {', '.join(sorted(filter(None, names)))}".rstrip()
            for engine, names in sorted(models.items())
        )
        return shortened(", ".join(titles), _LONGEST_NAME)

    def _model_name(self, server: TrackedProcess) -> str:
        model, key = _model(server) or "", _key(server)
        if not (hash := ollama.hash_of(model)):
            return model_name(model)
        if key not in self._ollama_names:
            task = tasks.Task("Ollama's manifests", lambda: ollama.names_of(model, server.stat.pid))
            self._ollama_names[key] = task
            tasks.run_all([task], _PATIENCE_SECONDS)
        match self._ollama_names[key].outcome:
            case [name, *_]:
                return os.path.basename(name).removesuffix(":latest")
        return hash[:12]


def runs_one_model(process: TrackedProcess) -> bool:
    """Ollama and llama.cpp's router start a process for each model, which work and rest apart."""
    return engine_of(process.program) in ("ollama", "llama-server") and bool(_model(process))


def _servers_of(processes: Iterable[TrackedProcess]) -> list[TrackedProcess]:
    """The nearest above each. Empty if one has none: a trainer may keep a server beside it."""
    found = {}
    for process in processes:
        if not (server := next(filter(_is_server, (process, *process.ancestors)), None)):
            return []
        found[server.stat.pid] = server
    return list(found.values())


def _is_server(process: TrackedProcess) -> bool:
    return may_serve(process.program) and bool(server_of(process.arguments))


def _engine(server: TrackedProcess) -> str:
    """Ollama's runner may be a llama-server."""
    parent = server.ancestors[0] if server.ancestors else server
    return server_of(parent.arguments) or server_of(server.arguments) or ""


def _model(server: TrackedProcess) -> str | None:
    engine = server_of(server.arguments) or ""
    model = model_of(engine, arguments_of(server.arguments))
    if model or engine != "llama-server":
        return model
    return secrets.hide(next(filter(None, map(server.variables.get, LLAMA_MODEL_VARIABLES)), ""))


def _is_named_by_its_server(job: Job, server: TrackedProcess) -> bool:
    """Not where somebody has given it a name, or a script of the user's leads it."""
    if job.kind in ("container", "pod"):
        key = job.id.partition(":")[2]
        return job.name in (key, key[:8])
    leaders = (each for each in (server, *server.ancestors) if each.stat.pid == job.pid)
    return job.kind == "process" and not job.application and any(map(_is_server, leaders))


def _key(process: TrackedProcess) -> tuple[int, int]:
    return process.stat.pid, process.stat.start_ticks
