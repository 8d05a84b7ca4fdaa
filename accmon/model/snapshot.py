"""The snapshot: everything that accmon knows about one host at one moment.

The field names are the JSON keys, so they are public. A reading that is None has its reason
under the same name in its record's `missing`. No record is part of a cycle, so the garbage
collector need not search them: hence `gc=False`.
"""

import time
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from msgspec import Meta, Struct

from accmon.model.device import Device
from accmon.model.metrics import Amount, Count, Integer, Metric, Number, with_reason
from accmon.model.times import Instant, epoch, instant

SCHEMA = 1

# How far back a stream's first reading looks, so that a single snapshot can judge a job.
FIRST_WINDOW_SECONDS = 5.0

MAX_DEVICES = 1024
MAX_ROWS = 20_000
MAX_LINE_BYTES = 16 << 20
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.1, 3600
Interval = Annotated[float, Meta(ge=SHORTEST_INTERVAL, le=LONGEST_INTERVAL)]

HostStatus = Literal["ok", "starting", "unreachable", "failed"]
BackendState = Literal["ok", "absent", "failed", "unknown", "no_gpu"]
ProcessType = Literal["C", "G", "C+G", "M"]
JobKind = Literal[
    "boinc", "fah", "slurm", "pbs", "lsf", "sge", "condor", "pod", "container", "process"
]
JobState = Literal["running", "suspended", "finished", "waiting"]
Verdict = Literal["used", "idle", "never_opened", "unknown"]
FindingKind = Literal[
    "idle",
    "unused_device",
    "imbalance",
    "starved",
    "stalled",
    "memory_growth",
    "throttled",
    "orphaned",
]
Limit = Literal[
    "compute",
    "memory_bandwidth",
    "precision",
    "small_kernels",
    "transfer",
    "input",
    "cpu",
    "requests",
    "waiting",
    "clocks",
    "idle",
    "unknown",
]
VERDICTS: tuple[str, ...] = get_args(Verdict)
FINDING_KINDS: tuple[str, ...] = get_args(FindingKind)
if not TYPE_CHECKING:
    # A newer accmon may send values that this one does not know, so decoding takes any text.
    HostStatus = BackendState = ProcessType = JobKind = JobState = Verdict = FindingKind = str
    Limit = str

# The kinds of job whose `name` is a scheduler's number, and whose `application` is their name.
SCHEDULER_KINDS = frozenset({"slurm", "pbs", "lsf", "sge", "condor"})


class BadSnapshot(ValueError):
    pass


class Host(Struct, frozen=True, gc=False):
    """The machine itself. Where `state` is not ok, the snapshot holds no readings."""

    name: str
    state: HostStatus = "ok"
    detail: str | None = None
    cpu_percent: Annotated[Amount | None, Metric("CPU", "Busy share of all the host's CPUs")] = None
    memory_used_bytes: Annotated[
        Count | None, Metric("RAM used", "Host memory that is not available")
    ] = None
    memory_total_bytes: Annotated[Count | None, Metric("RAM", "Host memory")] = None
    shm_used_bytes: Annotated[Count | None, Metric("shm used", "Space used in /dev/shm")] = None
    shm_total_bytes: Annotated[Count | None, Metric("shm", "Size of /dev/shm")] = None
    cpu_count: Annotated[Count | None, Metric("CPUs", "The host's logical CPUs")] = None
    load_average: Annotated[
        Amount | None, Metric("Load", "Tasks running or waiting, as a mean over a minute")
    ] = None
    swap_used_bytes: Annotated[Count | None, Metric("Swap used", "Swap space in use")] = None
    swap_total_bytes: Annotated[Count | None, Metric("Swap", "Swap space")] = None
    missing: dict[str, str] = {}


class Backend(Struct, frozen=True, gc=False):
    """How one source of facts is doing: a vendor's driver, or the BOINC client."""

    name: str
    state: BackendState
    detail: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None


class Loader(Struct, frozen=True, gc=False):
    """A process's PyTorch loader workers that are at work. The shares are means over them."""

    workers: Count
    # 100 is one core.
    cpu_percent: Amount
    # The share of the time in which each was ready to run, and waited for a core.
    queue_percent: Amount


class Process(Struct, frozen=True, gc=False):
    """One process on one device."""

    pid: Integer
    device: str
    type: ProcessType
    instance: str | None = None
    user: Annotated[
        str | None, Metric("User", "Its owner's name, or the user id where there is none")
    ] = None
    command: Annotated[str | None, Metric("Command", "Its command line")] = None
    started: Annotated[Instant | None, Metric("Started", "When it started")] = None
    device_memory_bytes: Annotated[
        Count | None, Metric("Device memory", "Its memory on this device")
    ] = None
    utilization_percent: Annotated[
        Amount | None, Metric("Device share", "Its share of the device's time")
    ] = None
    utilization_peak_percent: Annotated[
        Amount | None, Metric("Recent peak", "Its highest share since the last reading")
    ] = None
    cpu_percent: Annotated[Amount | None, Metric("CPU", "Its CPU use; 100 is one core")] = None
    host_memory_bytes: Annotated[Count | None, Metric("RAM", "Its resident memory on the host")] = (
        None
    )
    parents: tuple[str, ...] = ()
    job: str | None = None
    missing: dict[str, str] = {}
    # None where no such worker was seen.
    loader: Loader | None = None


class Finding(Struct, frozen=True, gc=False):
    """Something that is wrong with a job."""

    kind: FindingKind
    # When the pattern began, which is minutes before it is first reported.
    since: Instant
    devices: tuple[str, ...]
    # The evidence in numbers, and what to try.
    summary: str
    # When it last stood, once it has cleared or its job has ended.
    until: Instant | None = None


class Job(Struct, frozen=True, gc=False):
    """The work that some processes, or none yet, belong to."""

    id: str
    kind: JobKind
    name: str
    project: str | None = None
    application: str | None = None
    user: str | None = None
    # The process at the top of the job's tree, where it can be told.
    pid: Integer | None = None
    started: Instant | None = None
    state: JobState = "running"
    detail: str | None = None
    progress_percent: Number | None = None
    elapsed_seconds: Number | None = None
    remaining_seconds: Number | None = None
    exit_status: Integer | None = None
    assigned_devices: tuple[str, ...] | None = None
    devices: tuple[str, ...] = ()
    verdict: Verdict = "unknown"
    findings: tuple[Finding, ...] = ()
    # Why `verdict`, `findings` or `assigned_devices` may not tell all, or a figure is None.
    missing: dict[str, str] = {}
    # Of a job that is `waiting`, from 1.
    queue_position: Integer | None = None
    # What has limited it lately.
    limit: Limit | None = None
    # The signal that ended it, such as "SIGKILL". `exit_status` is then 128 and its number.
    exit_signal: str | None = None
    # The inference server that does all of its work on the devices, such as "vllm".
    server: str | None = None
    # Of this moment: its processes' memory on all of its devices, and its mean share of them.
    device_memory_bytes: Count | None = None
    utilization_percent: Amount | None = None
    # What `accmon run` was given to run, without secrets. Only of our own user's runs.
    command: str | None = None

    def __hash__(self) -> int:
        """The default would fail on `missing`."""
        return hash(self.id)


class Snapshot(Struct, frozen=True, gc=False, kw_only=True):
    """One host at one moment."""

    schema: int
    time: Instant
    simulated: bool = False
    # Changes whenever the watching was broken: by a restart, a suspend or a step of the clock.
    stream: str = ""
    interval_seconds: Interval = 1.0
    host: Host
    backends: tuple[Backend, ...] = ()
    job_sources: tuple[Backend, ...] = ()
    devices: Annotated[tuple[Device, ...], Meta(max_length=MAX_DEVICES)] = ()
    processes: Annotated[tuple[Process, ...], Meta(max_length=MAX_ROWS)] = ()
    jobs: Annotated[tuple[Job, ...], Meta(max_length=MAX_ROWS)] = ()
    # True where the host has devices that `devices` leaves out, as after --device.
    hidden_devices: bool = False

    @property
    def timestamp(self) -> float:
        return epoch(self.time)

    def age_of(self, row: Process | Job) -> float | None:
        if row.started is None:
            return None
        return max(epoch(self.time) - epoch(row.started), 0.0)

    def seconds_since(self, previous: "Snapshot | None") -> float:
        """How long the host was watched between `previous` and this: 0 across a gap."""
        if previous is None or previous.stream != self.stream:
            return 0.0
        if previous.host.state != "ok" or self.host.state != "ok":
            return 0.0
        seconds = self.timestamp - previous.timestamp
        return seconds if 0 < seconds <= self.overdue_after else 0.0

    @property
    def overdue_after(self) -> float:
        """Seconds without a next snapshot after which the watching counts as broken."""
        return overdue_after(self.interval_seconds)


def overdue_after(interval: float) -> float:
    """The one rule for stale readings."""
    return 2 * interval + 4


def status_snapshot(name: str, state: HostStatus, detail: str, interval: float) -> Snapshot:
    """A snapshot with no readings, which says why."""
    host = with_reason(Host(name, state, detail), "pending" if state == "starting" else "timeout")
    return Snapshot(schema=SCHEMA, time=instant(time.time()), interval_seconds=interval, host=host)
