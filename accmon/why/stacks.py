"""What sampled stacks show: the user's own lines, the calls that wait, and the odd rank. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct

from accmon.accounts.limit.readings import MainStack


class Frame(Struct, frozen=True):
    # With its class, from Python 3.11 on.
    name: str
    file: str | None = None
    line: int | None = None


# The outermost frame first.
Stack = tuple[Frame, ...]


class Thread(NamedTuple):
    is_main: bool
    samples: Counter[Stack]


class Share(NamedTuple):
    """A line, the share of a group's time in or under it, and the processes that were there."""

    frame: Frame
    percent: float
    pids: tuple[int, ...]


class RankSplit(NamedTuple):
    """Most ranks stay at one line, and the odd ones are elsewhere."""

    frame: Frame
    # The collective that they are in there, if any.
    call: str | None
    together: list[int]
    # By the line where they mostly are.
    odd: dict[Frame | None, list[int]]


_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python3\.[0-9]+t?/|/Lib/|^<frozen ")
# Also in a checkout, which is not among the installed packages.
_TORCH = re.compile(r"/torch/(nn|utils|cuda|distributed|autograd|optim|serialization|_\w+)[/.]")
_FRAMEWORK = re.compile(r"/(torch|jax|tensorflow|keras|triton|cupy)/")
# What a compiler has written, and the stub that starts an installed program.
_GENERATED = re.compile(r"^<(?!ipython-|stdin>)|/torchinductor_[^/]*/|/bin/[^/.]+$")
# The field of MainStack, then a library's file and function. The outermost such call counts.
_KNOWN_CALLS = (
    ("loader_percent", r"/torch/utils/data/dataloader\.py|/torchdata/", ".*"),
    ("save_percent", r"/torch/serialization\.py|/safetensors/", "save(_file|_model)?"),
    ("save_percent", r"/torch/distributed/checkpoint/", "save(_state_dict)?"),
    ("collective_percent", r"/torch/distributed/distributed_c10d\.py", ".*"),
    ("synchronize_percent", r"/torch/|/jax/", "synchronize|block_until_ready"),
)
_WAITING_FILES = ("/threading.py", "/selectors.py")
# A rank stays at a line from this share of its time on, and is elsewhere under the next.
_STAYS_PERCENT, _ELSEWHERE_PERCENT = 50, 5
# Of a thread's time in a lock, queue or select: the main thread waits, and another is idle.
_WAITS_PERCENT, _IDLE_PERCENT = 50, 90


class ProcessStacks:
    """One process's samples."""

    def __init__(self, pid: int, threads: Sequence[Thread]) -> None:
        """A script that has not imported threading has one thread, and that has no name."""
        self.pid = pid
        main = next((each for each in threads if each.is_main), threads[0])
        self.samples = Counter[Stack]()
        for stack, count in main.samples.items():
            self.samples[_without_inherited(stack)] += count
        self._others = [each for each in threads if each is not main]
        self.is_worker = any(_is_worker_loop(frame) for stack in self.samples for frame in stack)
        has_own = any(_is_own(frame.file) for stack in self.samples for frame in stack)
        # A program that was itself installed has no other lines to show.
        self._is_shown = _is_own if has_own else _is_outside_torch
        self.lines = Counter[Frame]()
        for stack, count in self.samples.items():
            if frame := self._line_of(stack):
                self.lines[frame] += count

    def _line_of(self, stack: Stack) -> Frame | None:
        if not (line := next((f for f in reversed(stack) if self._is_shown(f.file)), None)):
            return None
        # A comprehension or a lambda has a frame of its own, on the same line as its caller's.
        return next(each for each in stack if (each.file, each.line) == (line.file, line.line))

    def percent_at(self, frame: Frame) -> float:
        return 100 * self.lines[frame] / self.samples.total()

    def main_stack(self, rank: int | None) -> MainStack:
        counts = Counter[str]()
        for stack, count in self.samples.items():
            if call := _known_call(stack):
                counts[call[0]] += count
            elif stack and not _is_in_framework(stack):
                counts["own_code_percent"] += count
        total = self.samples.total()
        shares = {field: round(100 * count / total, 1) for field, count in counts.items()}
        return MainStack(self.pid, rank, **shares)

    def collective_at(self, frame: Frame) -> str | None:
        """The collective that the process is mostly in at that line, if any."""
        stacks = (each for each, _ in self.samples.most_common() if self._line_of(each) == frame)
        call = _known_call(next(stacks))
        return call[1] if call and call[0] == "collective_percent" else None

    def working_thread(self) -> "ProcessStacks | None":
        """Another thread in the user's code, where the main one mostly waits for threads."""
        if _waiting_percent(self.samples) < _WAITS_PERCENT:
            return None
        others = (ProcessStacks(self.pid, [each]) for each in self._others)
        working = (
            each
            for each in others
            if each._is_shown is _is_own and _waiting_percent(each.samples) < _IDLE_PERCENT
        )
        return max(working, key=lambda each: each.lines.total(), default=None)


def shares_of(group: Sequence[ProcessStacks]) -> list[Share]:
    """Each line's share of the group's time, the largest first."""
    counts, pids = Counter[Frame](), dict[Frame, list[int]]()
    for process in group:
        counts += process.lines
        for frame in process.lines:
            pids.setdefault(frame, []).append(process.pid)
    total = sum(each.samples.total() for each in group)
    return [
        Share(frame, round(100 * count / total, 1), tuple(sorted(pids[frame])))
        for frame, count in counts.most_common()
    ]


def rank_split_of(ranks: Mapping[int, ProcessStacks]) -> RankSplit | None:
    """Find the odd ranks. None where all do the same, or each does something else.

    It goes by lines, since NCCL's collectives return at once, and a rank waits at its next sync.
    """
    splits = []
    for frame in dict.fromkeys(frame for each in ranks.values() for frame in each.lines):
        percents = {pid: each.percent_at(frame) for pid, each in ranks.items()}
        together = [pid for pid, percent in percents.items() if percent >= _STAYS_PERCENT]
        elsewhere = [pid for pid, percent in percents.items() if percent < _ELSEWHERE_PERCENT]
        if together and elsewhere and len(together) + len(elsewhere) == len(ranks):
            odd: dict[Frame | None, list[int]] = {}
            for pid in elsewhere:
                lines = ranks[pid].lines
                odd.setdefault(max(lines, key=lines.__getitem__, default=None), []).append(pid)
            call = ranks[together[0]].collective_at(frame)
            if call or len(together) >= len(elsewhere):
                splits.append(RankSplit(frame, call, together, odd))
    return max(splits, key=lambda each: (len(each.together), bool(each.call)), default=None)


def _path(file: str | None) -> str:
    return (file or "").replace("\\", "/")


def _function(frame: Frame) -> str:
    return frame.name.rpartition(".")[2]


@lru_cache(4096)
def _is_own(file: str | None) -> bool:
    return not any(each.search(_path(file)) for each in (_INSTALLED, _STANDARD, _TORCH, _GENERATED))


@lru_cache(4096)
def _is_outside_torch(file: str | None) -> bool:
    path = _path(file)
    return path == "<string>" or bool(_INSTALLED.search(path) and "-packages/torch/" not in path)


@lru_cache(4096)
def _field_of(frame: Frame) -> str | None:
    if _is_own(frame.file):
        return None
    path, function = _path(frame.file), _function(frame)
    for field, files, functions in _KNOWN_CALLS:
        if re.search(files, path) and re.fullmatch(functions, function):
            return field
    return None


def _known_call(stack: Stack) -> tuple[str, str] | None:
    """A field of MainStack, and the function's name."""
    return next(((field, _function(each)) for each in stack if (field := _field_of(each))), None)


def _is_in_framework(stack: Stack) -> bool:
    """Whether the user's innermost line has called a GPU framework, directly or not."""
    called = takewhile(lambda each: not _is_own(each.file), reversed(stack))
    return any(_FRAMEWORK.search(_path(each.file)) for each in called)


def _is_worker_loop(frame: Frame) -> bool:
    return frame.name == "_worker_loop" and not _is_own(frame.file)


def _without_inherited(stack: Stack) -> Stack:
    """Drop a fork's inherited frames, which would put an idle worker at the user's `for`."""
    for position in reversed(range(len(stack))):
        frame = stack[position]
        if _function(frame) == "_bootstrap" and _path(frame.file).endswith("/process.py"):
            return stack[position:]
    return stack


def _waiting_percent(samples: Counter[Stack]) -> float:
    waiting = sum(
        count
        for stack, count in samples.items()
        if stack and _path(stack[-1].file).endswith(_WAITING_FILES) and not _known_call(stack)
    )
    return 100 * waiting / samples.total()
