"""The only two private attributes of Textual that accmon reads. It works without either."""

from collections.abc import Callable

from textual.app import App


def terminal_writer(app: App[None]) -> Callable[[str], None] | None:
    """What writes to the terminal in order with Textual's own output.

    Without it Textual repaints each changed line, with the same result in five times the bytes.
    """
    write: Callable[[str], None] | None = getattr(getattr(app, "_driver", None), "write", None)
    return None if app.is_headless else write


def crash_of(app: App[None]) -> Exception | None:
    """The exception that ended the app, if one did."""
    if not app.return_code:
        return None
    error = getattr(app, "_exception", None)
    return error if isinstance(error, Exception) else RuntimeError("the live view crashed")
