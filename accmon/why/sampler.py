"""Samples Python stacks with py-spy, which here never pauses a process and reads no variable."""

import math
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from accmon import log, system
from accmon.system.programs import Program
from accmon.why.processes import ProcessInfo
from accmon.why.stacks import Frame, Thread

# A hundred samples give a share to within 5 points, and each costs about a millisecond of a core.
_SAMPLES_OF_A_PROCESS = 100
# It notices SIGINT only at its next tick, and those are randomly spaced.
_SLOWEST_HERTZ, _FASTEST_HERTZ = 5, 25
# For it to write its file. On Windows it cannot be interrupted, and stops by its count of ticks.
_WRITING_SECONDS = 5.0
_OPTIONS = "record --nonblocking --idle --threads --full-filenames --format=speedscope"
_UNBLOCK_AND_EXEC = (
    "import os, signal, sys; signal.pthread_sigmask(signal.SIG_SETMASK, ()); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_THREAD_TITLE = re.compile(r'(?:Process ([0-9]+) )?Thread (\S+)(?: "(.*)")?', re.S)


class NoStacks(NamedTuple):
    # As a reason in `missing`.
    reason: str
    # Why, and what would work.
    text: str


class Runner(Protocol):
    """What runs py-spy: a child of ours, or the `Ancestor` of a command that we have started."""

    def become(self, words: Sequence[str]) -> None: ...
    def send_signal(self, number: int) -> None: ...
    def ends_within(self, seconds: float) -> bool: ...


class _Child:
    def become(self, words: Sequence[str]) -> None:
        # A command's supervisor blocks every signal. py-spy would inherit that, and miss SIGINT.
        if sys.platform != "win32" and signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            words = [sys.executable, "-I", "-S", "-c", _UNBLOCK_AND_EXEC, *words]
        self._program = Program(words, {}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def send_signal(self, number: int) -> None:
        self._program.send_signal(number)

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._program.wait(seconds)
        return self._program.returncode is not None


class _Profile(Struct):
    name: str
    # Indices of frames, the outermost first.
    samples: list[tuple[int, ...]]


class _Shared(Struct):
    frames: list[Frame]


class _Speedscope(Struct):
    profiles: list[_Profile]
    shared: _Shared


class Sampler:
    """The py-spy processes of one window. Call `add`, `stop`, `threads`, and always `close`."""

    def __init__(self, seconds: float) -> None:
        """For a window that begins now."""
        self.problem: NoStacks | None = None
        self._started_at, self._seconds = time.monotonic(), seconds
        self._hertz = round(
            min(max(_SAMPLES_OF_A_PROCESS / seconds, _SLOWEST_HERTZ), _FASTEST_HERTZ)
        )
        self._runs: dict[int, Runner] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, pid: int, ancestor: Runner | None = None) -> None:
        """Start sampling that process, or with an `ancestor` all below it.

        To follow children, py-spy lists the host's processes ten times a second. Where there are
        400, that costs as much as sampling eight.
        """
        if not (program := _py_spy()):
            self.problem = NoStacks("unsupported", "py-spy is not installed: pip install py-spy")
            return
        left = max(self._started_at + self._seconds - time.monotonic(), 1)
        duration = math.ceil(left if sys.platform == "win32" else 2 * left + 5)
        words = [program, *_OPTIONS.split(), f"--rate={self._hertz}", f"--duration={duration}"]
        if ancestor:
            words.append("--subprocesses")
        runner = ancestor or _Child()
        try:
            runner.become([*words, f"--pid={pid}", f"--output={self._file_of(pid)}"])
        except OSError as error:
            log.exception("starting py-spy", error)
            self.problem = NoStacks("error", f"py-spy cannot be started: {error.strerror}")
        else:
            self._runs[pid] = runner

    def _file_of(self, pid: int) -> str:
        """py-spy's file, in a private folder since it may hold command lines. Raises OSError."""
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="accmon-", ignore_cleanup_errors=True
        )
        return os.path.join(self._folder.name, f"{pid}.json")

    def stop(self) -> None:
        """Interrupt each py-spy. It writes its samples on SIGINT, and on no other signal."""
        self._stopped_at = time.monotonic()
        # One that cannot read its process has ended by now.
        self._interrupted = {pid for pid, each in self._runs.items() if not each.ends_within(0)}
        if sys.platform != "win32":
            for runner in self._runs.values():
                runner.send_signal(signal.SIGINT)

    def threads(self) -> dict[int, list[Thread]]:
        """Each process's samples, by pid. py-spy silently omits one that it cannot read."""
        found: dict[int, list[Thread]] = {}
        for pid, runner in self._runs.items():
            if not runner.ends_within(self._stopped_at + _WRITING_SECONDS - time.monotonic()):
                self.problem = NoStacks("timeout", "py-spy did not answer in time")
            elif os.path.exists(path := self._file_of(pid)):
                try:
                    with open(path, "rb") as file:
                        found |= parse(file.read(), pid)
                except (OSError, ValueError) as error:
                    log.exception("reading py-spy's file", error)
                    self.problem = NoStacks("error", "py-spy's file cannot be read")
        if self._interrupted and not found and not self.problem:
            self.problem = NoStacks("pending", "py-spy had no time to start. Try a longer --for")
        return found

    def close(self) -> None:
        for runner in self._runs.values():
            # In an `Ancestor`, most signals are blocked.
            runner.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            runner.ends_within(0.1)
        if self._folder:
            self._folder.cleanup()


def parse(data: bytes, pid: int) -> dict[int, list[Thread]]:
    """`pid` is the one that py-spy was given. Raises ValueError."""
    file = msgspec.json.decode(data.decode(errors="replace"), type=_Speedscope)
    # Those without a file stand for the process and the thread.
    frames = {index: frame for index, frame in enumerate(file.shared.frames) if frame.file}
    found: dict[int, list[Thread]] = {}
    for profile in file.profiles:
        if (title := _THREAD_TITLE.fullmatch(profile.name)) and profile.samples:
            samples = Counter[tuple[Frame, ...]]()
            for indices, count in Counter(profile.samples).items():
                samples[tuple(frames[each] for each in indices if each in frames)] += count
            process = int(title[1] or pid)
            is_main = title[3] == "MainThread" or title[2] == str(process)
            found.setdefault(process, []).append(Thread(is_main, samples))
    return found


def _py_spy() -> str | None:
    """Find py-spy. pipx leaves it off PATH, and `pip install --user` away from Python."""
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    name = "py-spy.exe" if sys.platform == "win32" else "py-spy"
    paths = (os.path.join(sysconfig.get_path("scripts", scheme), name) for scheme in schemes)
    return next(filter(os.path.isfile, paths), None) or system.find_program("py-spy")


def refusal(pid: int) -> NoStacks | None:
    """Why the system keeps its memory from us, where that can be told without trying."""
    if sys.platform != "linux" or not system.IS_LINUX:
        return None
    from accmon.system.linux import scheduling

    if scheduling.may_read_memory(pid):
        return None
    scope, user = scheduling.ptrace_scope(), system.own_user_id()
    as_root = f"run {_with_sudo(pid)}" if user else "give the container --cap-add SYS_PTRACE"
    if scope >= 3:
        text = f"this kernel lets nobody read a process (ptrace_scope={scope})"
    elif system.user_id(pid) != user:
        text = f"it is another user's. Ask its owner, or {as_root}"
    elif scope == 1:
        text = (
            "this kernel lets only its parents read a process (ptrace_scope=1). "
            f"Start it with `accmon why -- COMMAND`, or {as_root}"
        )
    else:
        text = f"the kernel does not let this user read it. To get them, {as_root}"
    return NoStacks("denied", text)


def why_unread(pid: int, info: ProcessInfo, problem: NoStacks | None) -> NoStacks:
    """Why a process has no samples. `problem` is the Sampler's."""
    if refused := refusal(pid):
        return refused
    if info.is_python is False:
        return NoStacks("unsupported", "it is not a Python program, so it takes a native profiler")
    if problem:
        return problem
    if system.stat(pid) is None:
        return NoStacks("gone", "it has ended")
    if system.IS_MACOS and system.own_user_id() != 0:
        return NoStacks("denied", f"macOS lets only root read a process: run {_with_sudo(pid)}")
    text = "py-spy cannot read it, as with a free-threaded or very new Python. Upgrade py-spy"
    return NoStacks("unsupported", text)


def _with_sudo(pid: int) -> str:
    """The command to type. sudo has its own PATH, which may lack accmon."""
    return f'sudo "$(command -v accmon)" why {pid}'
