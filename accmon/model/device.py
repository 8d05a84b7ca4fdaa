"""A device and its readings. The field names are the JSON keys, so they are public."""

from typing import TYPE_CHECKING, Annotated, Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from accmon.model.metrics import Amount, Count, Integer, Metric, Number, metrics_of
from accmon.model.times import Instant

# Less than this is the driver's own bookkeeping, not somebody's process.
NOTABLE_MEMORY_BYTES = 256 << 20

DeviceState = Literal["ok", "failing", "lost", "unresponsive", "denied", "asleep"]
Availability = Literal["free", "busy", "held", "allocated", "unusable", "unknown"]
DEVICE_STATES: tuple[str, ...] = get_args(DeviceState)
AVAILABILITIES: tuple[str, ...] = get_args(Availability)
if not TYPE_CHECKING:
    # A newer accmon may send values that this one does not know, so decoding takes any text.
    DeviceState = Availability = str

# The throttle reasons that cost speed. The others are settings that somebody chose.
# A healthy job runs at a power cap, so only heat and brakes are worth a warning.
POWER_CAPS = ("power limit", "current limit", "board limit", "reliability limit")
# The gravest first.
HEAT_AND_BRAKES = ("hardware thermal slowdown", "thermal limit", "power brake", "hardware slowdown")
SLOWDOWNS = frozenset(POWER_CAPS + HEAT_AND_BRAKES)

# The values of `recovery_action` without which jobs on this host fail.
_NEEDED_RECOVERIES = (
    "reset the GPU",
    "reset the GPU's PCIe bus",
    "drain and reset the GPU",
    "drain peer-to-peer traffic",
    "reboot the host",
    "reboot the whole system",
)

# For snapshots from before devices had a `vendor`.
_VENDOR_BY_KIND = {"gpu": "nvidia", "tpu": "google"}

# Readings of a device, and of each of its instances.
_SM_ACTIVITY = Metric("SM activity", "Share of the multiprocessors that were busy", only="gpu")
_TENSOR_ACTIVITY = Metric(
    "Tensor activity",
    "Share of the time in which tensor cores were busy; on a TPU, TensorCore use",
)
_SM_OCCUPANCY = Metric(
    "SM occupancy", "Share of the multiprocessors' warp slots in use", only="gpu"
)
_DRAM_ACTIVITY = Metric(
    "DRAM activity", "Share of the device memory's bandwidth in use", only="gpu"
)
_FP32_ACTIVITY = Metric(
    "FP32 activity", "Share of the time in which the FP32 units were busy", only="gpu"
)
_FP64_ACTIVITY = Metric(
    "FP64 activity", "Share of the time in which the FP64 units were busy", only="gpu"
)


def id_while_asleep(bus_id: str | None) -> str:
    """For a GPU whose driver gives its id only once it has woken."""
    return f"PCI-{bus_id}"


def vendor_of_kind(kind: str) -> str:
    return _VENDOR_BY_KIND.get(kind, "unknown")


class Instance(Struct, frozen=True, gc=False):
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
    sm_activity_percent: Annotated[Amount | None, _SM_ACTIVITY] = None
    tensor_activity_percent: Annotated[Amount | None, _TENSOR_ACTIVITY] = None
    sm_occupancy_percent: Annotated[Amount | None, _SM_OCCUPANCY] = None
    dram_activity_percent: Annotated[Amount | None, _DRAM_ACTIVITY] = None
    fp32_activity_percent: Annotated[Amount | None, _FP32_ACTIVITY] = None
    fp64_activity_percent: Annotated[Amount | None, _FP64_ACTIVITY] = None
    missing: dict[str, str] = {}

    @property
    def compute_percent(self) -> float | None:
        return _compute_percent(self)

    @property
    def bandwidth_percent(self) -> float | None:
        return self.dram_activity_percent


class Xid(Struct, frozen=True, gc=False):
    """An error that the NVIDIA driver reported."""

    time: Instant
    code: Integer
    meaning: str


class Timing(Struct, frozen=True, gc=False):
    """A distribution that a TPU runtime has gathered since its job began."""

    name: str
    count: Integer
    mean_seconds: Number
    p50_seconds: Number | None = None
    p90_seconds: Number | None = None
    p95_seconds: Number | None = None
    p999_seconds: Number | None = None


class Device(Struct, frozen=True, gc=False):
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
            "Recent mean use",
            "Mean of the driver's utilisation samples since the last reading",
            only="gpu",
        ),
    ] = None
    utilization_peak_percent: Annotated[
        Amount | None,
        Metric("Recent peak use", "Highest utilisation sample since the last reading", only="gpu"),
    ] = None
    sm_activity_percent: Annotated[Amount | None, _SM_ACTIVITY] = None
    tensor_activity_percent: Annotated[Amount | None, _TENSOR_ACTIVITY] = None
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
            "Uncorrected errors since the driver was loaded",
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
        Metric("Xids seen", "Xid errors seen since accmon started", only="gpu", counter=True),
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
        Metric(
            "Runtime",
            "`serving`; `hung` where it reports a hang; or the reason why it gives no readings",
            only="tpu",
        ),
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
    # The keys of the readings that are only estimates. An estimated utilisation is an upper bound.
    estimated: tuple[str, ...] = ()
    ecc_corrected_errors: Annotated[
        Count | None,
        Metric(
            "Corrected ECC errors",
            "Corrected errors since the driver was loaded",
            only="gpu",
            counter=True,
        ),
    ] = None
    sm_occupancy_percent: Annotated[Amount | None, _SM_OCCUPANCY] = None
    dram_activity_percent: Annotated[Amount | None, _DRAM_ACTIVITY] = None
    fp32_activity_percent: Annotated[Amount | None, _FP32_ACTIVITY] = None
    fp64_activity_percent: Annotated[Amount | None, _FP64_ACTIVITY] = None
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
        return self.instances if self.instances and self.can_report("mig_enabled") else ()

    @property
    def is_dormant(self) -> bool:
        """Whether it is known to do nothing, although it gives no utilisation."""
        return self.state == "asleep" or self.runtime_state == "no_job"

    @property
    def reports_hang(self) -> bool:
        """Whether its job's runtime itself says that the job hangs."""
        return self.runtime_state == "hung"

    @property
    def is_read(self) -> bool:
        """Whether what it is doing is being watched. A sleeping GPU is known to do nothing."""
        late = self.missing.get("utilization_percent") == "timeout"
        return self.state in ("ok", "asleep") and not late

    @property
    def is_silent(self) -> bool:
        """Whether no reading of its own could show a job, as on a Jetson Orin.

        Its process list may then be empty only because the driver keeps none.
        """
        has_memory = self.memory_used_bytes is not None and not self.memory_shared
        return self.missing.get("utilization_percent") == "unsupported" and not has_memory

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
    def compute_percent(self) -> float | None:
        """How much of its arithmetic is in use: the activity of the busiest kind of unit."""
        return _compute_percent(self)

    @property
    def bandwidth_percent(self) -> float | None:
        """How much of its memory's bandwidth is in use.

        A GPU's `memory_bandwidth_percent` is only the share of the time with any traffic at all.
        """
        if self.can_report("dram_activity_percent"):
            return self.dram_activity_percent
        return self.memory_bandwidth_percent

    @property
    def slowdowns(self) -> list[str]:
        return [reason for reason in self.throttle_reasons or () if reason in SLOWDOWNS]

    @property
    def brakes(self) -> list[str]:
        """The slowdowns that are no power cap."""
        return [reason for reason in self.throttle_reasons or () if reason in HEAT_AND_BRAKES]

    @property
    def needs_recovery(self) -> bool:
        """Whether the driver asks for something without which jobs on this host fail."""
        return self.recovery_action in _NEEDED_RECOVERIES

    @property
    def has_unaccounted_memory(self) -> bool:
        return (self.memory_unaccounted_bytes or 0) >= NOTABLE_MEMORY_BYTES


def _compute_percent(of: Device | Instance) -> float | None:
    units = of.tensor_activity_percent, of.fp32_activity_percent, of.fp64_activity_percent
    return max((each for each in units if each is not None), default=None)
