"""One job's account on one of its devices."""

from msgspec import Struct

from accmon.accounts.usage import Place


class JobOnDevice(Struct, array_like=True, gc=False):
    """Stored by position in recordings: add new fields at the end. Whole numbers store smaller."""

    opened: bool = False
    percent_milliseconds: int = 0
    # Time that counts towards the job's mean, in which its share of this device was not known.
    unknown_milliseconds: int = 0
    peak_percent: int | float | None = None
    peak_memory_bytes: int | None = None
    # The device's memory, or that of the MIG instances that the job is on.
    capacity_bytes: int | None = None
    # Whether heat or a brake ever slowed the device.
    braked: bool = False
    # When it last worked there, in whole seconds since 1970.
    last_used: int | None = None

    def add(self, place: Place, milliseconds: int, now: float) -> None:
        if place.load is None:
            self.unknown_milliseconds += milliseconds
        else:
            mean, peak = place.load
            self.percent_milliseconds += round(mean * milliseconds)
            if peak:
                self.last_used = int(now)
            if self.peak_percent is None or peak > self.peak_percent:
                self.peak_percent = peak
        self.opened = self.opened or bool(place.rows)
        if place.rows and place.device.throttle_reasons and not self.braked:
            self.braked = bool(place.device.brakes)
        memory = None
        for row in place.rows:
            if row.device_memory_bytes is not None:
                memory = (memory or 0) + row.device_memory_bytes
        if self.peak_memory_bytes is None or (memory or 0) > self.peak_memory_bytes:
            self.peak_memory_bytes, self.capacity_bytes = memory, _capacity(place)

    def plus(self, later: "JobOnDevice") -> "JobOnDevice":
        peaks = [each.peak_percent for each in (self, later) if each.peak_percent is not None]
        is_fuller = (
            self.peak_memory_bytes is None
            or (later.peak_memory_bytes or 0) > self.peak_memory_bytes
        )
        fullest = later if is_fuller else self
        return JobOnDevice(
            self.opened or later.opened,
            self.percent_milliseconds + later.percent_milliseconds,
            self.unknown_milliseconds + later.unknown_milliseconds,
            max(peaks, default=None),
            fullest.peak_memory_bytes,
            fullest.capacity_bytes,
            self.braked or later.braked,
            later.last_used or self.last_used,
        )


def _capacity(place: Place) -> int | None:
    if not (place.rows and place.device.partitions):
        return place.device.memory_total_bytes
    used = {row.instance for row in place.rows}
    # The compute instances of one GPU instance share its memory.
    totals = {
        each.id if each.gpu_instance_id is None else each.gpu_instance_id: each.memory_total_bytes
        for each in place.device.partitions
        if each.id in used
    }
    return None if None in totals.values() else sum(filter(None, totals.values())) or None
