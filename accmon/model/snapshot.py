"""The snapshot: everything that accmon knows about one host at one moment.

The field names are the JSON keys, so they are public. A reading that is None has its reason
under the same name in its record's `missing`.
"""

from typing import Literal

from accmon.model.metrics import metric
from accmon.model.records import Record
from accmon.model.times import Instant, epoch

SCHEMA = 1

# Less than this is the driver's own bookkeeping, not somebody's process.
NOTABLE_MEMORY_BYTES = 256 << 20
# How far back a stream's first reading looks, so that a single snapshot can judge a job.
FIRST_WINDOW_SECONDS = 5.0

DeviceState = Literal["ok", "lost", "unresponsive", "denied", "asleep"]
JobKind = Literal["boinc", "fah", "slurm", "pod", "container", "process"]
Verdict = Literal["used", "idle", "never_opened", "unknown"]

# Throttle reasons that cost speed. The others are settings that somebody chose.
SLOWDOWNS = frozenset(
    {
        "power limit",
        "thermal limit",
        "hardware slowdown",
        "hardware thermal slowdown",
        "power brake",
        "board limit",
        "reliability limit",
    }
)


# Shared by every record that lacks nothing, and so never to be changed.
_NOTHING: dict[str, str] = {}


class Host(Record):
    """The machine itself. Where `state` is not ok, the snapshot holds no readings."""

    name: str
    state: Literal["ok", "starting", "unreachable", "failed"] = "ok"
    detail: str | None = None
    cpu_percent: float | None = metric("CPU", "Busy share of all the host's CPUs")
    memory_used_bytes: int | None = metric("RAM used", "Host memory that is not available")
    memory_total_bytes: int | None = metric("RAM", "Host memory")
    shm_used_bytes: int | None = metric("shm used", "Space used in /dev/shm")
    shm_total_bytes: int | None = metric("shm", "Size of /dev/shm")
    missing: dict[str, str] = _NOTHING


class Backend(Record):
    """How one source of facts is doing: a vendor's driver, or the BOINC client."""

    name: str
    state: Literal["ok", "absent", "failed"]
    detail: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None


class Instance(Record):
    """A MIG instance, or one core of a TPU chip."""

    id: str
    name: str
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    utilization_percent: float | None = metric("Utilisation", "Busy share of the instance")
    memory_used_bytes: int | None = metric("Memory used", "Memory in use on the instance")
    memory_total_bytes: int | None = metric("Memory total", "Memory of the instance")
    missing: dict[str, str] = _NOTHING


class Xid(Record):
    """An error that the NVIDIA driver reported."""

    time: Instant
    code: int
    meaning: str


class Timing(Record):
    """A distribution that a TPU runtime has gathered since its job began."""

    name: str
    count: int
    mean_seconds: float
    p50_seconds: float | None = None
    p90_seconds: float | None = None
    p95_seconds: float | None = None
    p999_seconds: float | None = None


class Device(Record):
    """A GPU, or a TPU chip."""

    id: str
    kind: Literal["gpu", "tpu"]
    index: int
    name: str
    bus_id: str | None = None
    state: DeviceState = "ok"
    detail: str | None = None

    utilization_percent: float | None = metric(
        "Utilisation", "Share of the time in which a kernel ran; on a TPU, the duty cycle"
    )
    utilization_mean_percent: float | None = metric(
        "Recent mean load",
        "Mean of the driver's utilisation samples since the last reading",
        only="gpu",
    )
    utilization_peak_percent: float | None = metric(
        "Recent peak load", "Highest utilisation sample since the last reading", only="gpu"
    )
    sm_activity_percent: float | None = metric(
        "SM activity", "Share of the multiprocessors that were busy", only="gpu"
    )
    tensor_activity_percent: float | None = metric(
        "Tensor activity", "Share of the time in which tensor cores were busy", only="gpu"
    )
    memory_used_bytes: int | None = metric(
        "Memory used", "Device memory in use, without what the driver reserves; on a TPU, HBM"
    )
    memory_total_bytes: int | None = metric("Memory total", "Device memory")
    memory_unaccounted_bytes: int | None = metric(
        "Unaccounted memory", "Memory in use that no listed process accounts for", only="gpu"
    )
    memory_shared: bool | None = metric(
        "Memory is host RAM", "Whether device memory is the host's own RAM", only="gpu"
    )
    memory_bandwidth_percent: float | None = metric(
        "Memory bandwidth", "Share of the time in which memory was busy; on a TPU, of HBM bandwidth"
    )
    encoder_percent: float | None = metric("Encoder", "Video encoder use", only="gpu")
    decoder_percent: float | None = metric("Decoder", "Video decoder use", only="gpu")
    temperature_celsius: float | None = metric("Temperature", "Core temperature", only="gpu")
    memory_temperature_celsius: float | None = metric(
        "Memory temperature", "Temperature of the memory", only="gpu"
    )
    fan_percent: float | None = metric("Fan", "Intended fan speed; may pass 100", only="gpu")
    power_watts: float | None = metric("Power", "Power draw", only="gpu")
    power_limit_watts: float | None = metric("Power limit", "Enforced power limit", only="gpu")
    energy_joules: float | None = metric(
        "Energy", "Energy used since the driver was loaded", only="gpu", counter=True
    )
    performance_state: str | None = metric(
        "Performance state", "From P0, the fastest, to P15", only="gpu"
    )
    throttle_reasons: tuple[str, ...] | None = metric(
        "Clocks held by", "What holds the clocks down, other than being idle", only="gpu"
    )
    sm_clock_hertz: int | None = metric("SM clock", "Multiprocessor clock", only="gpu")
    sm_clock_max_hertz: int | None = metric("SM clock, max", "Highest SM clock", only="gpu")
    memory_clock_hertz: int | None = metric("Memory clock", "Memory clock", only="gpu")
    pcie_generation: int | None = metric("PCIe generation", "Link generation now", only="gpu")
    pcie_generation_max: int | None = metric(
        "PCIe generation, max", "Best generation of this card in this slot", only="gpu"
    )
    pcie_width: int | None = metric("PCIe lanes", "Link width now", only="gpu")
    pcie_width_max: int | None = metric("PCIe lanes, max", "Widest possible link", only="gpu")
    pcie_rx_bytes_per_second: int | None = metric("PCIe in", "PCIe traffic received", only="gpu")
    pcie_tx_bytes_per_second: int | None = metric("PCIe out", "PCIe traffic sent", only="gpu")
    nvlink_rx_bytes_per_second: int | None = metric(
        "NVLink in", "Traffic received over all NVLinks", only="gpu"
    )
    nvlink_tx_bytes_per_second: int | None = metric(
        "NVLink out", "Traffic sent over all NVLinks", only="gpu"
    )
    persistence_enabled: bool | None = metric(
        "Persistence", "Whether the driver stays loaded with no client", only="gpu"
    )
    display_active: bool | None = metric("Display", "Whether it drives a display", only="gpu")
    compute_mode: str | None = metric("Compute mode", "Who may open the GPU", only="gpu")
    compute_capability: str | None = metric(
        "Compute capability", "CUDA architecture, such as 8.0", only="gpu"
    )
    mig_enabled: bool | None = metric("MIG", "Whether MIG mode is on", only="gpu")
    ecc_enabled: bool | None = metric("ECC", "Whether memory errors are corrected", only="gpu")
    ecc_uncorrected_errors: int | None = metric(
        "Uncorrected ECC errors", "Uncorrected errors since driver load", only="gpu", counter=True
    )
    memory_repair: str | None = metric(
        "Memory repair", "Row remapping or page retirement: none, pending or failed", only="gpu"
    )
    recovery_action: str | None = metric(
        "Recovery action", "What the driver says that the GPU needs, or none", only="gpu"
    )
    xid_errors: int | None = metric(
        "Xids seen", "Xid errors seen since the collector started", only="gpu", counter=True
    )
    cpu_affinity: str | None = metric("CPU affinity", "The nearest CPUs", only="gpu")
    numa_affinity: str | None = metric("NUMA affinity", "The nearest NUMA nodes", only="gpu")
    links: tuple[str, ...] | None = metric(
        "Paths to GPU 0, 1, ...",
        "The path to each GPU, by index, as `accmon topo` shows it",
        only="gpu",
    )
    runtime_state: str | None = metric(
        "Runtime", "`serving`, or the reason why the runtime gives no readings", only="tpu"
    )
    runtime_ids: str | None = metric("Runtime ids", "The runtime's ids for the chip", only="tpu")
    idle_seconds: float | None = metric("Idle for", "How long the chip has been idle", only="tpu")
    hlo_queue_size: int | None = metric("HLO queue", "Programs waiting to run", only="tpu")

    # True where something may be using the device that `processes` does not name.
    hidden_processes: bool = False
    instances: tuple[Instance, ...] = ()
    xids: tuple[Xid, ...] = ()
    timings: tuple[Timing, ...] = ()
    missing: dict[str, str] = _NOTHING

    @property
    def label(self) -> str:
        return f"{self.kind.upper()} {self.index}"

    @property
    def is_read(self) -> bool:
        """Whether what it is doing is being watched. A sleeping GPU is known to do nothing."""
        late = self.missing.get("utilization_percent") == "timeout"
        return self.state in ("ok", "asleep") and not late

    @property
    def memory_percent(self) -> float | None:
        if self.memory_used_bytes is None or not self.memory_total_bytes:
            return None
        return 100 * self.memory_used_bytes / self.memory_total_bytes

    @property
    def slowdowns(self) -> list[str]:
        return [reason for reason in self.throttle_reasons or () if reason in SLOWDOWNS]

    @property
    def has_unaccounted_memory(self) -> bool:
        return (self.memory_unaccounted_bytes or 0) >= NOTABLE_MEMORY_BYTES


class Process(Record):
    """One process on one device."""

    pid: int
    device: str
    type: Literal["C", "G", "C+G", "M"]
    instance: str | None = None
    user: str | None = metric("User", "Its owner's name, or the user id where there is none")
    command: str | None = metric("Command", "Its command line")
    started: Instant | None = metric("Started", "When it started")
    device_memory_bytes: int | None = metric("Device memory", "Its memory on this device")
    utilization_percent: float | None = metric("Device share", "Its share of the device's time")
    utilization_peak_percent: float | None = metric(
        "Recent peak", "Its highest share since the last reading"
    )
    cpu_percent: float | None = metric("CPU", "Its CPU use; 100 is one core")
    host_memory_bytes: int | None = metric("RAM", "Its resident memory on the host")
    parents: tuple[str, ...] = ()
    job: str | None = None
    missing: dict[str, str] = _NOTHING


class Job(Record):
    """The work that some processes, or none yet, belong to."""

    id: str
    kind: JobKind
    name: str
    project: str | None = None
    application: str | None = None
    user: str | None = None
    # The process at the top of the job's tree, where it can be told.
    pid: int | None = None
    started: Instant | None = None
    state: Literal["running", "suspended", "finished"] = "running"
    detail: str | None = None
    progress_percent: float | None = None
    elapsed_seconds: float | None = None
    remaining_seconds: float | None = None
    exit_status: int | None = None
    assigned_devices: tuple[str, ...] | None = None
    devices: tuple[str, ...] = ()
    verdict: Verdict = "unknown"


class Snapshot(Record, kw_only=True):
    """One host at one moment."""

    schema: int = SCHEMA
    time: Instant
    simulated: bool = False
    # Changes whenever the watching was broken: by a restart, a suspend or a step of the clock.
    stream: str = ""
    interval_seconds: float = 1.0
    host: Host
    backends: tuple[Backend, ...] = ()
    job_sources: tuple[Backend, ...] = ()
    devices: tuple[Device, ...] = ()
    processes: tuple[Process, ...] = ()
    jobs: tuple[Job, ...] = ()

    @property
    def timestamp(self) -> float:
        return epoch(self.time)

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.kind == "gpu"]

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
        return 2 * self.interval_seconds + 4
