"""Which process leads the tree that a process belongs to, where nothing else claims it.

Processes are joined only on evidence. Joining unrelated ones would hide an idle job behind a
busy one, and that is worse than listing two workers apart.
"""

import os
import re
from collections.abc import Container

from accmon.collector import servers
from accmon.collector.processes import RANK_VARIABLES, TrackedProcess
from accmon.model import secrets
from accmon.system.job_names import LAUNCHERS, engine_of, is_named_like_a_launcher, job_name
from accmon.system.run_arguments import run_arguments

_OTHER_SERVICES = ("raylet", "nvidia-cuda-mps-server")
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


def leader_of(process: TrackedProcess, computing: Container[int]) -> TrackedProcess:
    """`computing` holds the pids that compute on a device."""
    leader = process
    ranked = any(name in process.variables for name in RANK_VARIABLES) or any(
        word.startswith(("--local-rank", "--local_rank")) for word in process.arguments
    )
    child, is_in_run = process, False
    for parent in process.ancestors:
        # The command of the nearest `accmon run` is one job, as it is in that run's summary.
        if not is_in_run and run_arguments(parent.arguments):
            leader, ranked, is_in_run = child, False, True
        # A script may start several servers, and each of those is a job.
        launches = _is_launcher(parent) or (
            is_named_like_a_launcher(parent.program) and not engine_of(leader.program)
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
    return process if servers.runs_one_model(process) and not is_in_run else leader


def title(leader: TrackedProcess) -> str:
    return _notebook(leader) or job_name(leader.arguments) or secrets.hide(leader.stat.name)


def serves_others(process: TrackedProcess) -> bool:
    """Whether it belongs to a program that works on request: an inference server, Ray or MPS."""
    return any(
        engine_of(each.program) or each.program in _OTHER_SERVICES
        for each in (process, *process.ancestors)
    )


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
    return process.program in LAUNCHERS or engine_of(process.program) is not None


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
