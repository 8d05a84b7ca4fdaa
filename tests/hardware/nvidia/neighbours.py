"""Tells whether anyone else used the GPU during a check, by asking NVML and not accmon."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tests.hardware.commands import CommandError, Record
from tests.hardware.nvidia import probe

# A desktop that is left alone stays below this.
RESTING_PERCENT = 5
# An empty GPU has a few MiB in use, and a CUDA context takes hundreds.
_EMPTY_BYTES = 200 << 20
# The driver averages utilisation over up to a second, and lists a process for a moment longer.
_SETTLING_SECONDS = 4.0
_QUIET_SECONDS = 0.8


class Neighbours:
    """Its probe also keeps the driver loaded, which without persistence mode saves seconds."""

    def __init__(self, gpu_uuid: str, time_scale: float) -> None:
        self._gpu_uuid = gpu_uuid
        self._quiet_seconds = _QUIET_SECONDS * time_scale
        self._probe = probe.start("watch", gpu_uuid)
        self._check_began = time.monotonic()
        self._own_processes = 0
        # Who was there when the kit last had no load of its own. None if nobody was.
        self.present: str | None = None

    def close(self) -> None:
        self._probe.stop()

    def readings(self, since: float = 0) -> list[Record]:
        return [each for each in self._probe.records() if each["time"] >= since]

    def next_reading(self) -> Record:
        now = time.monotonic()
        return self._probe.wait_for(lambda: next(iter(self.readings(now)), None), "reading")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make no NVML call meanwhile."""
        self._probe.stop()
        try:
            yield
        finally:
            self._probe = probe.start("watch", self._gpu_uuid)

    def begin_check(self) -> None:
        self._check_began, self._own_processes = time.monotonic(), 0

    def count_own_process(self) -> None:
        self._own_processes += 1

    def end_check(self) -> str | None:
        """Why the GPU cannot be taken to have been the kit's alone. None if it was."""
        during = self.so_far()
        self.look()
        return during or self.so_far()

    def so_far(self) -> str | None:
        """The same, from what has been seen until now."""
        # Counted and not matched, since in a container the driver may give the host's pids.
        pids = {pid for each in self.readings(self._check_began) for pid in each["compute"] or ()}
        if len(pids) > self._own_processes:
            return self.present or "another job came onto the GPU"
        return self.present

    def look(self) -> None:
        """Set `present`, once the kit's own load has had time to fade."""
        try:
            self.present = self._wait_for_quiet()
        except CommandError as error:
            self.present = f"cannot tell who else is on the GPU: {error}"
            self._probe.stop()

    def _wait_for_quiet(self) -> str | None:
        reading = self.next_reading()
        if reading["compute"] and not self._own_processes:
            return sign_of_others(reading)
        deadline, quiet_since = reading["time"] + _SETTLING_SECONDS, reading["time"]
        while True:
            if sign := sign_of_others(reading):
                if reading["time"] >= deadline:
                    return sign
                quiet_since = reading["time"]
            elif reading["time"] - quiet_since >= self._quiet_seconds:
                return None
            reading = self.next_reading()


def sign_of_others(reading: Record) -> str | None:
    """What shows someone else, in a reading taken while the kit has no load."""
    if reading["compute"] is None:
        return f"cannot tell who else is on the GPU: {reading['errors']['compute']}"
    if reading["compute"]:
        return "another job is on the GPU"
    if reading["utilization"] is not None and reading["utilization"] > RESTING_PERCENT:
        return f"the GPU is {reading['utilization']}% busy with other work"
    used = reading["used_bytes"]
    if used is not None and used > _EMPTY_BYTES and not reading["graphics"]:
        return f"a process that is not listed holds {used >> 20} MiB of the GPU"
    return None
