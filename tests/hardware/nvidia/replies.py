"""The kit's side of `replies_main`: keeps NVML's raw replies beside what the jobs did."""

import gzip
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.hardware.commands import Command, CommandError, Record, python_module
from tests.hardware.findings import Finding, skipped
from tests.hardware.nvidia.rig import Rig

FILE_NAME = "hardware-replies.jsonl.gz"
FORMAT = 1


@dataclass
class Replies:
    command: Command
    # What each job is known to have done, and its `pids`. Whoever runs the jobs adds them.
    jobs: list[Record] = field(default_factory=list)

    @property
    def polls(self) -> list[Record]:
        return self.command.records()[1:]

    @property
    def lineages(self) -> dict[int, list[int]]:
        """By each pid that the driver has named."""
        return {int(pid): each for poll in self.polls for pid, each in poll["lineages"].items()}

    def pids_under(self, ancestor: int) -> list[int]:
        return sorted({each[0] for each in self.lineages.values() if ancestor in each})

    def catch_up(self) -> str | None:
        """Wait for the next poll. Returns why none comes, if none does."""
        now = time.monotonic()
        try:
            self.command.wait_for(
                lambda: next((each for each in self.polls[-1:] if each["time"] > now), None), "poll"
            )
        except CommandError as error:
            return str(error)
        return None


@contextmanager
def recorded(rig: Rig, name: str) -> Iterator[Replies]:
    """Adds a line to the file. A failure to do so is reported, and costs the check nothing."""
    words = python_module("tests.hardware.nvidia.replies_main", rig.gpu)
    with Command("the recorder of NVML's replies", words) as command:
        replies = Replies(command)
        problem = replies.catch_up()
        yield replies
        problem = problem or replies.catch_up()
    if problem:
        rig.report.add(Finding("replies", "fail", problem))
    elif replies.polls[0]["replies"].get("nvmlDeviceGetMigMode", [])[:2] == [0, [1]]:
        rig.report.add(skipped("replies", "those of MIG instances are not kept"))
    else:
        _append(rig, name, replies)


def _append(rig: Rig, name: str, replies: Replies) -> None:
    recording = {
        "format": FORMAT,
        "name": name,
        "gpu": rig.gpu,
        "neighbour": rig.neighbours.so_far(),
        "jobs": replies.jobs,
        "pids": {pid: each[0] if each else None for pid, each in replies.lineages.items()},
        **replies.command.records()[0],
        "polls": [[each["time"], each["replies"]] for each in replies.polls],
    }
    line = json.dumps(recording, separators=(",", ":")) + "\n"
    path = rig.report.path.with_name(FILE_NAME)
    try:
        # A gzip file may be many, end to end. So no run loses an earlier one's replies.
        with path.open("ab") as file:
            file.write(gzip.compress(line.encode()))
    except OSError as error:
        rig.report.add(Finding("replies", "fail", f"cannot write {FILE_NAME}: {error.strerror}"))
    else:
        rig.report.replies_path = path
