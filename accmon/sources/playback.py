"""The controls of a source that can move through time."""

from typing import Protocol


class PlaybackControls(Protocol):
    """Safe to call from any thread. A request takes effect in the source's next read()."""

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
