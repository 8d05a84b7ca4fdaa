"""The keys at the bottom of the screen."""

from textual.screen import Screen
from textual.widgets import Footer


class KeyHints(Footer):
    _hints: tuple[tuple[str, str], ...] | None = None

    def bindings_changed(self, screen: Screen[object]) -> None:
        """Textual builds the footer anew on each change of screen, even for the same keys."""
        if not screen.is_active:
            # The application's keys are then those of the page that covers this one.
            return
        hints = tuple(
            (key, each.binding.description) for key, each in screen.active_bindings.items()
        )
        if hints != self._hints:
            # Textual itself does nothing while the terminal's window is not in focus.
            self._hints = hints if self.app.app_focus else None
            super().bindings_changed(screen)
