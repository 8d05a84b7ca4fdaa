"""What the rule for `limit` is given, and what it answers. None is unknown.

The costly readings are no part of a snapshot: `accmon why` and a job's page take them. Each is a
mean over the time that was watched, and each `percent` of a thread is a share of that time.
"""

from msgspec import Struct

from accmon.model.snapshot import Limit


class ThreadUse(Struct, frozen=True):
    """The main thread of a process on a device, or a loader worker with all of its threads."""

    pid: int
    # 100 is one core.
    cpu_percent: float
    # Ready to run, and waiting for a core.
    queue_percent: float | None = None
    # In state D, which is nearly always a wait for storage.
    disk_percent: float | None = None


class MainStack(Struct, frozen=True):
    """Where the main thread of a process on a device was. A sample counts once at most."""

    pid: int
    rank: int | None = None
    # In or under a data loader's `next`, the user's own `__getitem__` included.
    loader_percent: float = 0
    collective_percent: float = 0
    # In a call that is known to wait for the device, such as `synchronize`.
    synchronize_percent: float = 0
    save_percent: float = 0
    # In none of those, and in no GPU framework: the user's own code, or a library such as NumPy.
    # A direct call into a framework's C code looks the same.
    own_code_percent: float = 0


class HostReadings(Struct, frozen=True):
    """The costly readings of one job's processes."""

    main_threads: tuple[ThreadUse, ...] = ()
    # Empty where it has none, and None where that cannot be told.
    loader_workers: tuple[ThreadUse, ...] | None = None
    # The share of its cgroup's periods, or of a cgroup above, in which it had used up its quota.
    throttled_percent: float | None = None
    # The cores that it may use: the lesser of its affinity mask and its quota.
    allowed_cores: float | None = None
    # How many of those nobody used.
    free_cores: float | None = None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    # Only of the processes whose stacks could be read.
    stacks: tuple[MainStack, ...] = ()
    # Whether it has loaded a framework with mixed precision: PyTorch, JAX or TensorFlow.
    has_mixed_precision: bool | None = None


class ServerReadings(Struct, frozen=True):
    """What an inference server says of itself."""

    tokens_per_second: float | None = None
    requests_running: float | None = None
    requests_waiting: float | None = None
    kv_cache_percent: float | None = None
    # How often it put a request back, for want of cache.
    preemptions: float | None = None
    # The share of its model that is in the host's memory, and is run by the CPU.
    spilled_percent: float | None = None


class Diagnosis(Struct, frozen=True):
    limit: Limit
    # What follows the job's name, with no full stop: "waiting for its data".
    summary: str
    # What follows "Try". None where nothing is wrong, or nothing is known to help.
    advice: str | None = None
    # The readings that it was judged by, under their usual keys. Unknown ones are left out.
    evidence: dict[str, float] = {}
    # The same in words, each under a label: ("GPU", "works 22% of the time; tensor cores 6%").
    facts: tuple[tuple[str, str], ...] = ()
    # Whether nothing is wrong with the job.
    is_healthy: bool = False
