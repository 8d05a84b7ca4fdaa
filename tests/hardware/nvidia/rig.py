"""What every check is given: the chosen GPU, a way to load it, and the report."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tests.hardware.commands import Command, CommandError
from tests.hardware.findings import Skip
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.load import Load, load_words
from tests.hardware.nvidia.neighbours import Neighbours
from tests.hardware.report import Report

# A load that the kit fails to stop ends by itself.
_LONGEST_LOAD_SECONDS = 180.0
# Two contexts take over 1 GiB on a large GPU, and a neighbour must not run short for them.
_SPARE_BYTES = 3 << 30


@dataclass
class Rig:
    gpu: str
    report: Report
    neighbours: Neighbours
    time_scale: float
    # One that has PyTorch.
    python: str | None = None

    def seconds(self, nominal: float) -> float:
        return nominal * self.time_scale

    def sleep(self, nominal: float) -> None:
        time.sleep(self.seconds(nominal))

    def require_gpu_alone(self) -> None:
        """For a check that would slow a neighbour and learn nothing."""
        if self.neighbours.present:
            raise Skip(self.neighbours.present)

    @contextmanager
    def load(
        self,
        mode: str,
        seconds: float | None = None,
        *,
        prefix: Sequence[str] = (),
        uid: int | None = None,
    ) -> Iterator[Load]:
        """A job that has opened the GPU. `prefix` is a command that runs it."""
        if seconds is None:
            seconds = max(_LONGEST_LOAD_SECONDS, self.seconds(_LONGEST_LOAD_SECONDS))
        words = load_words(mode, "--gpu", self.gpu, "--seconds", str(seconds))
        if uid is not None:
            words += ["--uid", str(uid)]
        if mode != "never":
            self._require_spare_memory()
            self.neighbours.count_own_process()
        with Command(f"the '{mode}' load", [*prefix, *words]) as command:
            load = Load(mode, command)
            load.wait_for("ready")
            yield load

    def _require_spare_memory(self) -> None:
        readings = self.neighbours.readings()
        if self.neighbours.present and readings:
            free = readings[-1]["free_bytes"]
            if free is not None and free < _SPARE_BYTES:
                raise Skip(f"{self.neighbours.present}, and only {free >> 20} MiB are free")


@contextmanager
def open_rig(
    report: Report, wanted_gpu: str | None, time_scale: float, python: str | None
) -> Iterator[Rig]:
    if not shutil.which("nvidia-smi"):
        raise Skip("nvidia-smi is not on the PATH, so there is nothing to compare with")
    rows = smi.gpus(["index", "name", "driver_version", "utilization.gpu", "memory.used"])
    row = _named_gpu(rows, wanted_gpu) if wanted_gpu else _least_busy_gpu(rows, report)
    report.heading.append(
        f"GPU {row['index']} of {len(rows)}: {row['name']}, driver {row['driver_version']}"
    )
    with closing(Neighbours(row["uuid"], time_scale)) as neighbours:
        neighbours.look()
        yield Rig(row["uuid"], report, neighbours, time_scale, python)


def _named_gpu(rows: dict[str, smi.Row], name: str) -> smi.Row:
    for row in rows.values():
        if name in (row["index"], row["uuid"]):
            return row
    raise CommandError(f"nvidia-smi lists no GPU {name}")


def _least_busy_gpu(rows: dict[str, smi.Row], report: Report) -> smi.Row:
    """Among those that CUDA offers, so that a scheduler's allocation is kept to."""
    try:
        with Command("CUDA", load_words("list")) as command:
            offered = Load("list", command).wait_for("devices")["uuids"]
    except (Skip, CommandError) as error:
        # The checks that need no load can still run, and the `load` check will fail.
        report.record("CUDA's devices", str(error))
        offered = []

    def busyness(row: smi.Row) -> list[float]:
        values = smi.number(row["utilization.gpu"]), smi.number(row["memory.used"])
        return [float("inf") if value is None else value for value in values]

    return min(
        [row for row in rows.values() if row["uuid"] in offered] or rows.values(), key=busyness
    )
