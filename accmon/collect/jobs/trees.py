"""Which process leads the tree that a process belongs to, where nothing else claims it.

Processes are joined only on evidence. Joining unrelated ones would hide an idle job behind a
busy one, and that is worse than listing two workers apart.
"""

import os
from collections.abc import Container
from itertools import pairwise

from accmon.collect.processes import RANK_VARIABLES, TrackedProcess

_LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"),
        *("deepspeed", "deepspeed.launcher.launch", "horovodrun", "paddle.distributed.launch"),
        *("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "orted", "prterun", "prted"),
        *("hydra_pmi_proxy", "vllm", "sglang.launch_server", "ollama"),
    }
)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh", "ash"})
# Programs that start other people's work, and that may hold a GPU themselves.
_HOSTS = (
    "systemd",
    "init",
    "sshd",
    "tmux",
    "screen",
    "cron",
    "login",
    "jupyter",
    "code",
    "konsole",
)
_INTERPRETERS = ("python", "pypy", "perl", "ruby", "node", "julia", "Rscript", "bash", "sh")
_OPTIONS_WITH_VALUE = ("-X", "-W")


def program(arguments: list[str]) -> str:
    """The script or module that an interpreter runs; otherwise the executable."""
    if not arguments:
        return ""
    # A process that retitles itself has spaces where its arguments were apart.
    words = arguments[0].split() or [""] if len(arguments) == 1 else arguments
    executable = os.path.basename(words[0])
    if executable.rstrip("0123456789.") in _INTERPRETERS:
        for before, word in pairwise(words):
            if word in ("-c", "-e"):
                break
            if not word.startswith("-") and before not in _OPTIONS_WITH_VALUE:
                return os.path.basename(word)
    return executable


def title(leader: TrackedProcess) -> str:
    name = program(leader.arguments) or leader.stat.name
    script = next((word for word in leader.arguments[1:] if word.endswith(".py")), None)
    if _is_launcher(leader) and script and os.path.basename(script) != name:
        return f"{name} {os.path.basename(script)}"
    return name


def _is_launcher(process: TrackedProcess) -> bool:
    name = program(process.arguments)
    return name in _LAUNCHERS or (name.endswith(".py") and "launch" in name)


def _is_boundary(process: TrackedProcess) -> bool:
    if process.stat.pid == 1 and not _is_launcher(process):
        return True
    return "term" in process.stat.name or process.stat.name.startswith(_HOSTS)


def _is_worker_of(child: TrackedProcess, parent: TrackedProcess) -> bool:
    """A fork, or a child of Python's multiprocessing."""
    spawned = any("multiprocessing" in word for word in child.arguments[:5])
    return spawned or (bool(child.arguments) and child.arguments == parent.arguments)


def leader_of(process: TrackedProcess, computing: Container[int]) -> TrackedProcess:
    """`computing` holds the pids that compute on a device."""
    leader = process
    ranked = any(name in process.variables for name in RANK_VARIABLES) or any(
        word.startswith(("--local-rank", "--local_rank")) for word in process.arguments
    )
    child = process
    for parent in process.ancestors:
        if _is_boundary(parent) or parent.uid != process.uid:
            break
        if _is_launcher(parent):
            leader, ranked = parent, False
        elif parent.stat.name in _SHELLS:
            ranked = False
        elif child is leader and (
            ranked or parent.stat.pid in computing or _is_worker_of(child, parent)
        ):
            leader, ranked = parent, False
        child = parent
    return leader
