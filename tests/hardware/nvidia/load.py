"""The kit's side of a running load: what `load_main` says that it has done."""

from tests.hardware.commands import Command, CommandError, Record, python_module
from tests.hardware.findings import Skip


class LoadRefused(Skip):
    """CUDA would not start the load, so there is nothing to judge accmon by."""


def load_words(mode: str, *options: str) -> list[str]:
    return python_module("tests.hardware.nvidia.load_main", mode, *options)


class Load:
    def __init__(self, mode: str, command: Command) -> None:
        self.mode = mode
        self.command = command

    @property
    def pid(self) -> int:
        """As the load sees it, in its own PID namespace."""
        return int(self.wait_for("started")["pid"])

    def find(self, event: str) -> Record | None:
        return next((each for each in self.command.records() if each["event"] == event), None)

    def wait_for(self, event: str) -> Record:
        try:
            return self.command.wait_for(lambda: self.find(event), f"'{event}' line")
        except CommandError:
            if (error := self.find("error")) and not self.find("ready"):
                raise LoadRefused(f"no load can be made: {error['message']}") from None
            raise

    def steps_per_second(self, start: float, end: float) -> float:
        """Kernels or copies, between two readings of the monotonic clock."""
        progress = [
            each
            for each in self.command.records()
            if each["event"] == "progress" and start <= each["time"] <= end
        ]
        if len(progress) < 2 or not self.command.is_running:
            raise CommandError(f"the '{self.mode}' load stopped making progress")
        first, last = progress[0], progress[-1]
        return float((last["steps"] - first["steps"]) / (last["time"] - first["time"]))
