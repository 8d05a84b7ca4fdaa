"""What the collector is asked to do."""

from typing import NamedTuple


class Settings(NamedTuple):
    interval: float = 1.0
    gpm: bool = False
    tpu_addresses: tuple[str, ...] = ()
    # Mapped in the background, after the first snapshot.
    topology: bool = True
    # Nobody is looking, so figures that no account uses are read less often.
    unattended: bool = False
    # A large host without persistence mode takes 30 s to initialise.
    startup_limit: float = 45.0
    # For `accmon run`: every descendant of this pid belongs to one job, led by `follow_leader`.
    follow_root: int | None = None
    follow_leader: int | None = None
    # The lanes in which an earlier collector crashed.
    crashed: tuple[str, ...] = ()
