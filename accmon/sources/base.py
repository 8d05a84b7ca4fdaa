"""What every source of snapshots provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from accmon.model.snapshot import Snapshot
from accmon.sources.pipes import WakeupPipe

if TYPE_CHECKING:
    from accmon.accounts.hosts import HostState


class Update(Struct, frozen=True):
    """What a source has received."""

    snapshots: Sequence[Snapshot] = ()
    # These replace what is remembered of their hosts, before the snapshots are added.
    restored: Sequence["HostState"] = ()
    # With `Settings.chooser`: the id of the batch job that the chooser runs in.
    choosers_job: str | None = None


class PlaybackControls(Protocol):
    """Safe to call from any thread. A request takes effect in the source's next `receive`."""

    start: float
    end: float
    position: float
    speed: int
    playing: bool
    # When something happened, in order.
    marks: list[float]

    def toggle(self) -> None: ...

    def change_speed(self, direction: int) -> None: ...

    def seek(self, moment: float) -> None: ...

    def step(self, direction: int) -> None:
        """Pause, and move by one snapshot."""


class Source(ABC):
    """Gives snapshots as they came. Whoever reads them keeps the accounts, in a `Fleet`."""

    # Whether its pids are this machine's, now.
    is_local = False
    # The controls of a source that can move through time.
    playback: PlaybackControls | None = None

    def __init__(self, hosts: Sequence[str] = ()) -> None:
        """`hosts` are those that it will speak of, where it names them beforehand."""
        self.hosts = tuple(hosts)
        self._wakeup = WakeupPipe()

    @abstractmethod
    def receive(self, timeout: float) -> Update:
        """Whatever arrives within `timeout`. A host with no readings says why in its `state`."""

    def ask_for_past(self) -> None:
        """A source that knows what came before its first snapshot is to give that too."""

    def interrupt(self) -> None:
        """From another thread: make the wait that is under way, or else the next, end soon."""
        self._wakeup.wake()

    def pause(self) -> None:
        """Let go of whatever is being read, until the next `receive`."""

    def close(self) -> None:
        self.pause()
