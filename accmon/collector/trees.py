"""Which process leads the tree that a process belongs to, where nothing else claims it.

Processes are joined only on evidence. Joining unrelated ones would hide an idle job behind a
busy one, and that is worse than listing two workers apart.
"""

import os
import re
from collections.abc import Container
from itertools import pairwise

from accmon import system
from accmon.collector.processes import RANK_VARIABLES, TrackedProcess
from accmon.model import secrets

_LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"),
        *("deepspeed", "deepspeed.launcher.launch", "horovodrun", "paddle.distributed.launch"),
        *("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "orted", "prterun", "prted"),
        *("hydra_pmi_proxy", "ollama"),
    }
)
# An inference server's program, or the package of its module.
_SERVERS = frozenset(
    {
        *("vllm", "sglang", "lmdeploy", "aphrodite", "trtllm-serve", "tritonserver"),
        *("text-generation-launcher", "llama-server"),
    }
)
_OTHER_SERVICES = ("ollama", "raylet", "nvidia-cuda-mps-server")
_MODEL_OPTIONS = ("--served-model-name", "--model", "--model-path", "--model-id", "serve")
_SHELLS = frozenset(
    {
        *("sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh", "ash"),
        *("cmd", "powershell", "pwsh"),
    }
)
# Programs that start other people's work, and that may hold a GPU themselves.
_HOSTS = frozenset(
    {
        *("init", "tini", "docker-init", "dumb-init", "supervisord", "raylet", "conmon"),
        *("systemd", "sshd", "cron", "crond", "login", "screen", "tmux", "jupyter"),
        *("code", "code-server", "code-insiders", "code-oss", "codex", "codium", "cursor"),
        *("konsole", "kitty", "alacritty", "ghostty", "foot", "tilix", "ptyxis", "kgx"),
        *("terminator", "terminology", "termite", "wezterm-gui"),
        *("explorer", "services", "svchost", "WindowsTerminal", "Code", "Cursor"),
    }
)
_HOST_PREFIXES = ("systemd-", "sshd-", "sshd:", "tmux:", "screen-4", "jupyter-", "jupyterhub")
_WORD = 1 << 64
_PRIME_1, _PRIME_2, _PRIME_5 = 11400714785074694791, 14029467366897019727, 2870177450012600261


def leader_of(process: TrackedProcess, computing: Container[int]) -> TrackedProcess:
    """`computing` holds the pids that compute on a device."""
    leader = process
    ranked = any(name in process.variables for name in RANK_VARIABLES) or any(
        word.startswith(("--local-rank", "--local_rank")) for word in process.arguments
    )
    child = process
    for parent in process.ancestors:
        # A script may start several servers, and each of those is a job.
        launches = _is_launcher(parent) or (
            _is_named_like_a_launcher(parent) and not _server(leader)
        )
        if parent.uid != process.uid or (parent.stat.pid == 1 and not launches):
            break
        if _is_host(parent) and not (child is leader and _is_fork_of(child, parent)):
            break
        if launches:
            leader, ranked = parent, False
        elif parent.stat.name in _SHELLS:
            ranked = False
        elif child is leader and (
            ranked or parent.stat.pid in computing or _is_worker_of(child, parent)
        ):
            leader, ranked = parent, False
        child = parent
    return leader


def title(leader: TrackedProcess) -> str:
    name = leader.program or secrets.hide(leader.stat.name)
    if server := _server(leader):
        return f"{server} {_model(leader.arguments)}".rstrip()
    if notebook := _notebook(leader):
        return notebook
    script = next((word for word in leader.arguments[1:] if word.endswith(".py")), None)
    launches = _is_launcher(leader) or _is_named_like_a_launcher(leader)
    if launches and script and os.path.basename(script) != name:
        return f"{name} {os.path.basename(script)}"
    return name


def serves_others(process: TrackedProcess) -> bool:
    """Whether it belongs to a program that works on request: an inference server, Ray or MPS."""
    return any(
        _server(each) or each.program in _OTHER_SERVICES for each in (process, *process.ancestors)
    )


def opaque_key(pid: int, start_ticks: int) -> str:
    """The same in every collector, and opaque: it is a Prometheus label, and a pid must not be."""
    return f"{_stable_hash(system.boot_id(), pid, start_ticks) & 0xFFFFFFFFFFFF:012x}"


def _stable_hash(*numbers: int) -> int:
    """Rounds of xxHash, as in 64-bit CPython's hash of a tuple, which Python may change.

    Recordings hold ids that were made so, and a job must keep its id across an upgrade.
    """
    state = _PRIME_5
    for number in numbers:
        state = (state + number * _PRIME_2) % _WORD
        state = ((state << 31 | state >> 33) * _PRIME_1) % _WORD
    return (state + (len(numbers) ^ _PRIME_5 ^ 3527539)) % _WORD


def _server(process: TrackedProcess) -> str | None:
    name = process.program
    package = name.partition(".")[0]
    return package if package in _SERVERS and not name.endswith(".py") else None


def _model(arguments: list[str]) -> str:
    words = [part for word in arguments for part in word.split("=", 1)]
    values = {option: value for option, value in pairwise(words) if not value.startswith("-")}
    model = next(filter(None, map(values.get, _MODEL_OPTIONS)), "")
    return os.path.basename(model.rstrip("/"))


def _notebook(process: TrackedProcess) -> str | None:
    """For a Jupyter kernel. Its connection file holds a key, so only that file's name is used."""
    files = [os.path.basename(word) for word in process.arguments if word.endswith(".json")]
    kernel = next((name for name in files if name.startswith("kernel-")), None)
    if kernel is None and not process.program.startswith("ipykernel"):
        return None
    if path := process.variables.get("JPY_SESSION_NAME"):
        return os.path.basename(path)
    # VS Code puts a version before the part that differs.
    return kernel and "kernel " + re.sub(r"^kernel-(v[0-9]-?)?|\.json$", "", kernel)[:8]


def _is_launcher(process: TrackedProcess) -> bool:
    return process.program in _LAUNCHERS or _server(process) is not None


def _is_named_like_a_launcher(process: TrackedProcess) -> bool:
    name = process.program
    return name.endswith(".py") and "launch" in name


def _is_host(process: TrackedProcess) -> bool:
    """A script that is run as ./name.py has that for its process name, cut to 15 bytes."""
    name = process.stat.name
    is_terminal = name.endswith("term") or "terminal" in name
    is_like_one = is_terminal or name in _HOSTS or name.startswith(_HOST_PREFIXES)
    return is_like_one and not process.program.endswith(".py")


def _is_fork_of(child: TrackedProcess, parent: TrackedProcess) -> bool:
    return bool(child.arguments) and child.arguments == parent.arguments


def _is_worker_of(child: TrackedProcess, parent: TrackedProcess) -> bool:
    """A fork, a child of Python's multiprocessing, or one titled like VLLM::Worker_TP0."""
    spawned = any("multiprocessing" in word for word in child.arguments[:5])
    prefix, colons, _ = child.program.partition("::")
    # One raylet starts the workers of unrelated jobs.
    has_role = bool(colons) and prefix != "ray"
    return spawned or has_role or _is_fork_of(child, parent)
