"""What the collector is asked to do."""

from msgspec import Struct

from accmon.model.snapshot import Snapshot


class Followed(Struct, frozen=True):
    """The command of `accmon run`. Every descendant of `root` belongs to its job."""

    root: int
    leader: int
    # Seconds since 1970.
    started: float


class Settings(Struct, frozen=True):
    interval: float = 1.0
    # True has even the first snapshot wait for GPM's readings. None is on, unless `once`.
    gpm: bool | None = None
    tpu_addresses: tuple[str, ...] = ()
    # Those that --vendor names, or "all". Their integrated GPUs are read beside other devices too.
    vendors: tuple[str, ...] = ()
    # Mapped in the background, after the first snapshot.
    topology: bool = True
    # It ends after one snapshot, and so lets go of the drivers while that is being printed.
    once: bool = False
    # A large host without persistence mode takes 30 s to initialise.
    startup_limit: float = 45.0
    followed: Followed | None = None
    # The pid for which devices are being chosen. What its batch job was given is its own.
    chooser: int | None = None
    # The tasks that crashed an earlier collector, each with the time.monotonic() of its next try.
    barred_until: dict[str, float] = {}
    # That collector's last snapshot, so that a crash ends no job and takes no device's name.
    earlier: Snapshot | None = None

    @property
    def uses_gpm(self) -> bool:
        return not self.once if self.gpm is None else self.gpm
