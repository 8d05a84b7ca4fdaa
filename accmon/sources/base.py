"""What every source of snapshots provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from accmon.model.snapshot import Snapshot
from accmon.sources.playback import PlaybackControls
from accmon.sources.wakeup import WakeupPipe

if TYPE_CHECKING:
    from accmon.accounts.watch import Watch


def _new_watch(host: str) -> "Watch":
    # Imported late, so that the collector starts first, and works meanwhile.
    from accmon.accounts.watch import Watch

    return Watch(host)


class Update(Struct, frozen=True):
    """What a source has received, and has not yet put into its accounts."""

    snapshots: Sequence[Snapshot] = ()
    # These replace what is remembered of their hosts, before the snapshots are added.
    restored: Sequence["Watch"] = ()


class Source(ABC):
    """Gives snapshots that are already judged, and keeps each host's accounts in `watches`.

    `read` is `receive` and then `apply`. The live view calls the two apart, so that it can wait
    on another thread while only its own ever touches the accounts.
    """

    # Whether its pids are this machine's, now.
    is_local = False
    # The controls of a source that can move through time.
    playback: PlaybackControls | None = None
    # Graphs and events cost memory and time, so they are kept only on request.
    keeps_history = False

    def __init__(self, hosts: Sequence[str] = ()) -> None:
        """`hosts` are those that it will speak of, where it names them beforehand."""
        self.hosts = tuple(hosts)
        self.watches = {host: _new_watch(host) for host in hosts}
        self._wakeup = WakeupPipe()

    @abstractmethod
    def receive(self, timeout: float) -> Update:
        """Whatever arrives within `timeout`. A host with no readings says why in its `state`."""

    def apply(self, update: Update) -> list[Snapshot]:
        """Add the update to the accounts, and return its snapshots with their verdicts."""
        self.watches.update({watch.host: watch for watch in update.restored})
        return [self.watch_of(each).add(each, self.keeps_history) for each in update.snapshots]

    def read(self, timeout: float) -> list[Snapshot]:
        return self.apply(self.receive(timeout))

    def watch_of(self, snapshot: Snapshot) -> "Watch":
        name = snapshot.host.name
        if not self.hosts and self.watches:
            # A lone host may be renamed while it is watched.
            name = next(iter(self.watches))
        if name not in self.watches:
            self.watches[name] = _new_watch(name)
        return self.watches[name]

    def interrupt(self) -> None:
        """From another thread: make the wait that is under way, or else the next, end soon."""
        self._wakeup.wake()

    def pause(self) -> None:
        """Let go of whatever is being read, until the next `receive`."""

    def close(self) -> None:
        self.pause()
