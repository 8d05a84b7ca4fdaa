"""The record of `run --report`, of `track` and of a remembered run. Its keys are public."""

from accmon.model.snapshot import SCHEMA, Job
from accmon.model.times import Instant


class JobReport(Job, frozen=True, kw_only=True):
    """A job, and its figures over the time that it was watched. One that is unknown is None."""

    schema: int = SCHEMA
    first_seen: Instant
    last_seen: Instant
    first_used: Instant | None
    duration_seconds: float
    watched_seconds: float
    first_use_seconds: float | None
    utilization_mean_percent: float | None
    utilization_peak_percent: float | None
    active_percent: float | None
    device_memory_peak_bytes: int | None
    energy_joules: float | None
    energy_estimated: bool
    throttled_seconds: float | None
    device_seconds_held: float | None
    device_seconds_busy: float | None
    temperature_peak_celsius: float | None
