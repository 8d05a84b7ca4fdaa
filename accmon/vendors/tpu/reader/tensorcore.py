"""TensorCore use, which only libtpu's own Python module gives.

That can crash or hang, so it runs in a child process, and only for as long as a job does.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

import msgspec
from msgspec import Struct

from accmon import log, system
from accmon.backoff import Backoff
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.model.settings import Settings
from accmon.system import tasks
from accmon.system.files import link_target
from accmon.system.programs import Program
from accmon.system.tasks import Failed, Task
from accmon.vendors.tpu.reader import Chip

KEY = "tensor_activity_percent"

_SCRIPT = os.path.join(os.path.dirname(__file__), "tensorcore_child.py")
# It is to ask no metadata server, and to leave no logs in /tmp.
_VARIABLES = {"TPU_SKIP_MDS_QUERY": "true", "TPU_LOG_DIR": "disabled"}
_STALE_SECONDS = 5.0
# The library is half a gigabyte, which may be slow to load.
_GIVE_UP_SECONDS = 30.0
_FIRST_SNAPSHOT_SECONDS = 5.0
_PENDING, _TIMEOUT, _ERROR = Missing("pending"), Missing("timeout"), Missing("error")

# For each core of the host.
Percents = list[float] | Missing


class _Report(Struct):
    percents: list[float] = []
    refusal: str | None = None


class TensorCores:
    def __init__(self, settings: Settings) -> None:
        self._is_on, self._delays_first_snapshot = settings.uses_gpm, settings.gpm is True
        self._task = Task("tpu/tensorcore", self._read)
        self._pids: Sequence[int] | None = None
        self._job: object = None
        self._child: _Child | None = None
        self._problem = _PENDING
        self._backoff = Backoff(first=5, longest=900)

    def read(self, pids: Sequence[int] | None) -> Percents:
        """`pids` are the chips' known owners, oldest first, or None where no job is seen to run."""
        if not self._is_on:
            return Missing("off")
        self._pids = pids
        # Reading a job's memory map blocks while the job is stuck in the kernel.
        tasks.run_all([self._task], patience=0.3)
        outcome = self._task.outcome
        return Missing(outcome.reason) if isinstance(outcome, Failed) else outcome

    def keep_up(self) -> None:
        """Within a long interval, so that the next reading is a recent one."""
        if self._child:
            self.read(self._pids)

    def _read(self) -> Percents:
        pids, waits, self._delays_first_snapshot = self._pids, self._delays_first_snapshot, False
        # Whatever libtpu holds must not be in the next job's way.
        if (job := pids and pids[0]) != self._job:
            self._job = job
            self.close()
            self._backoff.succeeded()
        if pids is None:
            return _PENDING
        if self._child is None and self._backoff.is_due:
            self._start(pids)
        if self._child is None:
            return self._problem
        percents = self._child.read(_FIRST_SNAPSHOT_SECONDS if waits else 0)
        if self._child.has_failed and isinstance(percents, Missing):
            self._problem = percents
            self._backoff.failed(self._child.started_at)
            self.close()
        return percents

    def _start(self, pids: Sequence[int]) -> None:
        try:
            if found := next(filter(None, map(_libtpu_of, pids)), None) or _own_libtpu():
                self._child = _Child(*found)
                return
            self._problem = Missing("no_libtpu")
        except OSError as error:
            log.exception("starting libtpu", error)
            self._problem = _ERROR
        self._backoff.failed()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()


class _Child:
    def __init__(self, python: str, folder: str) -> None:
        self.started_at = self._heard_at = time.monotonic()
        self.has_failed = False
        self._latest: Percents = _PENDING
        self._unread = b""
        # Without `site`, none of the start-up hooks of the job's environment run.
        command = python, "-I", "-S", "-B", _SCRIPT, folder
        self._process = Program(command, _VARIABLES, stderr=subprocess.DEVNULL)
        assert self._process.stdout
        self._output = self._process.stdout

    def read(self, seconds: float) -> Percents:
        """It waits that long for the first report."""
        deadline = tasks.note_progress("libtpu") + seconds
        self._receive(0)
        while self._latest == _PENDING and tasks.note_progress("libtpu") < deadline:
            self._receive(0.1)
        silence = time.monotonic() - self._heard_at
        if self.has_failed:
            return self._latest
        self.has_failed = silence >= _GIVE_UP_SECONDS
        is_stale = self._latest != _PENDING and silence >= _STALE_SECONDS
        return _TIMEOUT if self.has_failed or is_stale else self._latest

    def _receive(self, seconds: float) -> None:
        if not system.wait_for_input([self._output.fileno()], seconds):
            return
        data = os.read(self._output.fileno(), 1 << 16)
        *lines, self._unread = (self._unread + data)[-(1 << 17) :].split(b"\n")
        if reports := [each for each in lines if each.startswith(b"accmon {")]:
            self._latest, self._heard_at = _parse(reports[-1]), time.monotonic()
            self.has_failed = self._latest in (UNSUPPORTED, _ERROR)
        elif not data:
            log.note(f"libtpu's process ended with status {self._process.poll()}")
            self._latest, self.has_failed = _ERROR, True

    def end(self) -> None:
        self._process.end_group(by_force=True)
        self._output.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)


def _parse(line: bytes) -> Percents:
    try:
        report = msgspec.json.decode(line.removeprefix(b"accmon "), type=_Report)
    except msgspec.DecodeError:
        return Missing("invalid")
    if report.refusal:
        log.note(f"libtpu gives no TensorCore use: {report.refusal}")
        return UNSUPPORTED
    if not all(0 <= each <= 100 for each in report.percents):
        return Missing("invalid")
    return report.percents or Missing("no_samples")


def _libtpu_of(pid: int) -> tuple[str, str] | None:
    """The job's interpreter, and the folder of the libtpu that it has loaded.

    Another user's would run with our rights. In a container, its paths mean other files.
    """
    if system.user_id(pid) != system.own_user_id() or not system.shares_namespace(pid, "mnt"):
        return None
    python = link_target(f"/proc/{pid}/exe") or ""
    if not re.fullmatch(r"python[0-9.]*t?", os.path.basename(python)):
        return None
    for path in system.mapped_files(pid):
        if path.endswith("/libtpu/libtpu.so"):
            return python, os.path.dirname(os.path.dirname(path))
    return None


def _own_libtpu() -> tuple[str, str] | None:
    spec = find_spec("libtpu")
    if spec and spec.origin:
        return sys.executable, os.path.dirname(os.path.dirname(spec.origin))
    return None


def of_chip(percents: Percents, chip: Chip, chip_count: int) -> list[float] | Missing:
    """Its cores'. On v4 and v5p, the runtime's one device is two TensorCores."""
    if isinstance(percents, Missing):
        return percents
    cores, rest = divmod(len(percents), chip_count)
    if rest or cores not in (2, chip.generation.cores or len(chip.functions)):
        return Missing("unmatched")
    return percents[chip.index * cores : (chip.index + 1) * cores]
