"""The snapshot: everything that accmon knows about one host at one moment.

The field names are the JSON keys, so they are public. A reading that is None has its reason
under the same name in its record's `missing`.
"""

import time
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from accmon.model.metrics import Amount, Count, Integer, Metric, Number, metrics_of, with_reason
from accmon.model.times import Instant, epoch, instant, snapshot_epoch

SCHEMA = 1

# Less than this is the driver's own bookkeeping, not somebody's process.
NOTABLE_MEMORY_BYTES = 256 << 20
# How far back a stream's first reading looks, so that a single snapshot can judge a job.
FIRST_WINDOW_SECONDS = 5.0

MAX_DEVICES = 1024
MAX_ROWS = 20_000
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.1, 3600
Interval = Annotated[float, Meta(ge=SHORTEST_INTERVAL, le=LONGEST_INTERVAL)]

if TYPE_CHECKING:
    HostState = Literal["ok", "starting", "unreachable", "failed"]
    BackendState = Literal["ok", "absent", "failed", "unknown"]
    DeviceState = Literal["ok", "failing", "lost", "unresponsive", "denied", "asleep"]
    Availability = Literal["free", "busy", "held", "allocated", "unusable", "unknown"]
    ProcessType = Literal["C", "G", "C+G", "M"]
    JobKind = Literal[
        "boinc", "fah", "slurm", "pbs", "lsf", "sge", "condor", "pod", "container", "process"
    ]
    JobState = Literal["running", "suspended", "finished"]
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
else:
    # A newer accmon may send values that this one does not know, so decoding takes any text.
    HostState = BackendState = DeviceState = ProcessType = JobKind = JobState = Verdict = str
    Availability = FindingKind = str

# The kinds of job whose `name` is a scheduler's number, and whose `application` is their name.
SCHEDULER_KINDS = frozenset({"slurm", "pbs", "lsf", "sge", "condor"})

# For snapshots from before devices had a `vendor`.
_VENDOR_BY_KIND = {"gpu": "nvidia", "tpu": "google"}


def vendor_of_kind(kind: str) -> str:
    return _VENDOR_BY_KIND.get(kind, "unknown")


# Throttle reasons that cost speed. The others are settings that somebody chose.
SLOWDOWNS = frozenset(
    {
        "power limit",
        "current limit",
        "thermal limit",
        "hardware slowdown",
        "hardware thermal slowdown",
        "power brake",
        "board limit",
        "reliability limit",
    }
)


class _Record(Struct, frozen=True, gc=False):
    """No record is part of a cycle, so the garbage collector need not search them."""


class Host(_Record, frozen=True):
    """The machine itself. Where `state` is not ok, the snapshot holds no readings."""

    name: str
    state: HostState = "ok"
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


class Backend(_Record, frozen=True):
    """How one source of facts is doing: a vendor's driver, or the BOINC client."""

    name: str
    state: BackendState
    detail: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None


class Instance(_Record, frozen=True):
    """A MIG instance, a partition of an AMD GPU, or one core of a TPU chip."""

    id: str
    name: str
    gpu_instance_id: Integer | None = None
    compute_instance_id: Integer | None = None
    utilization_percent: Annotated[
        Amount | None, Metric("Utilisation", "Busy share of the instance")
    ] = None
    memory_used_bytes: Annotated[
        Count | None, Metric("Memory used", "Memory in use on the instance")
    ] = None
    memory_total_bytes: Annotated[
        Count | None, Metric("Memory total", "Memory of the instance")
    ] = None
    missing: dict[str, str] = {}


class Xid(_Record, frozen=True):
    """An error that the NVIDIA driver reported."""

    time: Instant
    code: Integer
    meaning: str


class Timing(_Record, frozen=True):
    """A distribution that a TPU runtime has gathered since its job began."""

    name: str
    count: Integer
    mean_seconds: Number
    p50_seconds: Number | None = None
    p90_seconds: Number | None = None
    p95_seconds: Number | None = None
    p999_seconds: Number | None = None


class Device(_Record, frozen=True):
    """A GPU, or a TPU chip."""

    id: str
    kind: str
    index: Integer
    name: str
    bus_id: str | None = None
    state: DeviceState = "ok"
    detail: str | None = None

    utilization_percent: Annotated[
        Amount | None,
        Metric("Utilisation", "Share of the time in which a kernel ran; on a TPU, the duty cycle"),
    ] = None
    utilization_mean_percent: Annotated[
        Amount | None,
        Metric(
            "Recent mean load",
            "Mean of the driver's utilisation samples since the last reading",
            only="gpu",
        ),
    ] = None
    utilization_peak_percent: Annotated[
        Amount | None,
        Metric("Recent peak load", "Highest utilisation sample since the last reading", only="gpu"),
    ] = None
    sm_activity_percent: Annotated[
        Amount | None,
        Metric("SM activity", "Share of the multiprocessors that were busy", only="gpu"),
    ] = None
    tensor_activity_percent: Annotated[
        Amount | None,
        Metric("Tensor activity", "Share of the time in which tensor cores were busy", only="gpu"),
    ] = None
    memory_used_bytes: Annotated[
        Count | None,
        Metric(
            "Memory used", "Device memory in use, without what the driver reserves; on a TPU, HBM"
        ),
    ] = None
    memory_total_bytes: Annotated[Count | None, Metric("Memory total", "Device memory")] = None
    memory_unaccounted_bytes: Annotated[
        Count | None,
        Metric(
            "Unaccounted memory", "Memory in use that no listed process accounts for", only="gpu"
        ),
    ] = None
    memory_shared: Annotated[
        bool | None,
        Metric("Memory is host RAM", "Whether device memory is the host's own RAM", only="gpu"),
    ] = None
    memory_bandwidth_percent: Annotated[
        Amount | None,
        Metric(
            "Memory bandwidth",
            "Share of the time in which memory was busy; on a TPU, of HBM bandwidth",
        ),
    ] = None
    encoder_percent: Annotated[
        Amount | None, Metric("Encoder", "Video encoder use", only="gpu")
    ] = None
    decoder_percent: Annotated[
        Amount | None, Metric("Decoder", "Video decoder use", only="gpu")
    ] = None
    temperature_celsius: Annotated[
        Number | None, Metric("Temperature", "Core temperature", only="gpu")
    ] = None
    memory_temperature_celsius: Annotated[
        Number | None, Metric("Memory temperature", "Temperature of the memory", only="gpu")
    ] = None
    fan_percent: Annotated[
        Amount | None, Metric("Fan", "Intended fan speed; may pass 100", only="gpu")
    ] = None
    power_watts: Annotated[Amount | None, Metric("Power", "Power draw", only="gpu")] = None
    power_limit_watts: Annotated[
        Amount | None, Metric("Power limit", "Enforced power limit", only="gpu")
    ] = None
    energy_joules: Annotated[
        Amount | None,
        Metric("Energy", "Energy used since the driver was loaded", only="gpu", counter=True),
    ] = None
    performance_state: Annotated[
        str | None, Metric("Performance state", "From P0, the fastest, to P15", only="gpu")
    ] = None
    throttle_reasons: Annotated[
        tuple[str, ...] | None,
        Metric("Clocks held by", "What holds the clocks down, other than being idle", only="gpu"),
    ] = None
    sm_clock_hertz: Annotated[
        Count | None, Metric("SM clock", "Multiprocessor clock", only="gpu")
    ] = None
    sm_clock_max_hertz: Annotated[
        Count | None, Metric("SM clock, max", "Highest SM clock", only="gpu")
    ] = None
    memory_clock_hertz: Annotated[
        Count | None, Metric("Memory clock", "Memory clock", only="gpu")
    ] = None
    pcie_generation: Annotated[
        Count | None, Metric("PCIe generation", "Link generation now", only="gpu")
    ] = None
    pcie_generation_max: Annotated[
        Count | None,
        Metric("PCIe generation, max", "Best generation of this card in this slot", only="gpu"),
    ] = None
    pcie_width: Annotated[Count | None, Metric("PCIe lanes", "Link width now", only="gpu")] = None
    pcie_width_max: Annotated[
        Count | None, Metric("PCIe lanes, max", "Widest possible link", only="gpu")
    ] = None
    pcie_rx_bytes_per_second: Annotated[
        Count | None, Metric("PCIe in", "PCIe traffic received", only="gpu")
    ] = None
    pcie_tx_bytes_per_second: Annotated[
        Count | None, Metric("PCIe out", "PCIe traffic sent", only="gpu")
    ] = None
    nvlink_rx_bytes_per_second: Annotated[
        Count | None, Metric("NVLink in", "Traffic received over all NVLinks", only="gpu")
    ] = None
    nvlink_tx_bytes_per_second: Annotated[
        Count | None, Metric("NVLink out", "Traffic sent over all NVLinks", only="gpu")
    ] = None
    persistence_enabled: Annotated[
        bool | None,
        Metric("Persistence", "Whether the driver stays loaded with no client", only="gpu"),
    ] = None
    display_active: Annotated[
        bool | None, Metric("Display", "Whether it drives a display", only="gpu")
    ] = None
    compute_mode: Annotated[
        str | None, Metric("Compute mode", "Who may open the GPU", only="gpu")
    ] = None
    compute_capability: Annotated[
        str | None, Metric("Compute capability", "Architecture, such as 8.0 or gfx942", only="gpu")
    ] = None
    mig_enabled: Annotated[bool | None, Metric("MIG", "Whether MIG mode is on", only="gpu")] = None
    ecc_enabled: Annotated[
        bool | None, Metric("ECC", "Whether memory errors are corrected", only="gpu")
    ] = None
    ecc_uncorrected_errors: Annotated[
        Count | None,
        Metric(
            "Uncorrected ECC errors",
            "Uncorrected errors since driver load",
            only="gpu",
            counter=True,
        ),
    ] = None
    memory_repair: Annotated[
        str | None,
        Metric(
            "Memory repair", "Row remapping or page retirement: none, pending or failed", only="gpu"
        ),
    ] = None
    recovery_action: Annotated[
        str | None,
        Metric("Recovery action", "What the driver says that the GPU needs, or none", only="gpu"),
    ] = None
    xid_errors: Annotated[
        Count | None,
        Metric(
            "Xids seen", "Xid errors seen since the collector started", only="gpu", counter=True
        ),
    ] = None
    cpu_affinity: Annotated[str | None, Metric("CPU affinity", "The nearest CPUs", only="gpu")] = (
        None
    )
    numa_affinity: Annotated[
        str | None, Metric("NUMA affinity", "The nearest NUMA nodes", only="gpu")
    ] = None
    links: Annotated[
        tuple[str, ...] | None,
        Metric(
            "Paths to GPU 0, 1, ...",
            "The path to each GPU, by index, as `accmon topo` shows it",
            only="gpu",
        ),
    ] = None
    runtime_state: Annotated[
        str | None,
        Metric("Runtime", "`serving`, or the reason why the runtime gives no readings", only="tpu"),
    ] = None
    runtime_ids: Annotated[
        str | None, Metric("Runtime ids", "The runtime's ids for the chip", only="tpu")
    ] = None
    idle_seconds: Annotated[
        Amount | None, Metric("Idle for", "How long the chip has been idle", only="tpu")
    ] = None
    hlo_queue_size: Annotated[
        Count | None, Metric("HLO queue", "Programs waiting to run", only="tpu")
    ] = None
    vendor: str = ""
    fabric_state: Annotated[
        str | None,
        Metric(
            "NVLink fabric",
            "Its part in a switched fabric: not started, in progress, completed, failed, "
            "unhealthy or limited",
            only="gpu",
        ),
    ] = None
    memory_free_bytes: Annotated[
        Count | None, Metric("Memory free", "What a program could still allocate")
    ] = None
    availability: Availability = "unknown"
    # True where something may be using the device that `processes` does not name.
    hidden_processes: bool = False
    # Built into the CPU's package. Its power, where it has a reading, is the whole package's.
    integrated: bool = False
    # The keys of the readings that are only estimates. An estimated load is an upper bound.
    estimated: tuple[str, ...] = ()
    # CSV columns follow this order, so a new reading goes here, just above this comment.

    instances: tuple[Instance, ...] = ()
    xids: tuple[Xid, ...] = ()
    timings: tuple[Timing, ...] = ()
    missing: dict[str, str] = {}

    def __post_init__(self) -> None:
        if not self.vendor:
            force_setattr(self, "vendor", vendor_of_kind(self.kind))

    def can_report(self, key: str) -> bool:
        """Whether a device of its kind ever has that reading."""
        return metrics_of(Device)[key].applies_to(self.kind)

    @property
    def label(self) -> str:
        return f"{self.kind.upper()} {self.index}"

    @property
    def partitions(self) -> tuple[Instance, ...]:
        """The instances that separate jobs can each have to themselves."""
        return self.instances if self.kind == "gpu" else ()

    @property
    def is_dormant(self) -> bool:
        """Whether it is known to do nothing, although it gives no load."""
        return self.state == "asleep" or self.runtime_state == "no_job"

    @property
    def is_read(self) -> bool:
        """Whether what it is doing is being watched. A sleeping GPU is known to do nothing."""
        late = self.missing.get("utilization_percent") == "timeout"
        return self.state in ("ok", "asleep") and not late

    @property
    def covers_interval(self) -> bool:
        """False where the driver had dropped some of the samples since the last reading."""
        return self.missing.get("utilization_mean_percent") != "partial"

    @property
    def memory_percent(self) -> float | None:
        if self.memory_used_bytes is None or not self.memory_total_bytes:
            return None
        return 100 * self.memory_used_bytes / self.memory_total_bytes

    @property
    def slowdowns(self) -> list[str]:
        return [reason for reason in self.throttle_reasons or () if reason in SLOWDOWNS]

    @property
    def needs_recovery(self) -> bool:
        """Whether the driver asks for something without which jobs on this host fail."""
        return (self.recovery_action or "").startswith(("reset", "reboot", "drain"))

    @property
    def has_unaccounted_memory(self) -> bool:
        return (self.memory_unaccounted_bytes or 0) >= NOTABLE_MEMORY_BYTES


class Process(_Record, frozen=True):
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


class Finding(_Record, frozen=True):
    """Something that is wrong with a job."""

    kind: FindingKind
    # When the pattern began, which is minutes before it is first reported.
    since: Instant
    devices: tuple[str, ...]
    # The evidence in numbers, and what to try.
    summary: str


class Job(_Record, frozen=True):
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


class Snapshot(_Record, frozen=True, kw_only=True):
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
        return snapshot_epoch(self.time)

    def age_of(self, row: Process | Job) -> float | None:
        return None if row.started is None else max(self.timestamp - epoch(row.started), 0.0)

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


def status_snapshot(name: str, state: HostState, detail: str, interval: float) -> Snapshot:
    """A snapshot with no readings, which says why."""
    host = with_reason(Host(name, state, detail), "pending" if state == "starting" else "timeout")
    return Snapshot(schema=SCHEMA, time=instant(time.time()), interval_seconds=interval, host=host)
