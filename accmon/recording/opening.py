"""Opens whichever kind of file the user named, for reading."""

import os
import stat
from collections.abc import Callable

from accmon.errors import Failure
from accmon.recording import database
from accmon.recording.damage import Damage
from accmon.recording.location import default_path
from accmon.recording.migration import Migration, holds_format_1
from accmon.recording.reader import Recording


def open_recording(
    path: str,
    warn: Callable[[str], None],
    progress: Callable[[str], None],
    may_take_long: bool = False,
) -> Recording:
    """`progress` is told how far a slow opening has come."""
    if not os.path.exists(path) and path == default_path():
        raise Failure(f"there is no recording at {path} yet; `accmon record` makes one")
    with database.explained(path), open(0 if path == "-" else path, "rb") as file:
        status = os.fstat(file.fileno())
        regular = stat.S_ISREG(status.st_mode)
        if regular and file.peek(100).startswith(database.SQLITE_MAGIC):
            database.require_recording(path, file.read(100))
            # Closing any descriptor of the file would drop SQLite's locks, so ours goes first.
            file.close()
            db, damage = database.connect(path), Damage(path, warn)
            if holds_format_1(db):
                db = Migration(path, db, damage, progress).converted(may_take_long)
            return Recording(path, db, damage)

        from accmon.recording import json_lines

        def report() -> None:
            # The file is closed at its end, before the last snapshots are stored.
            has_position = regular and not file.closed
            done = f": {100 * file.tell() // max(status.st_size, 1)}%" if has_position else ""
            progress(f"reading {path}{done}")

        db = json_lines.load(path, file, warn, report)
        return Recording(path, db, Damage(path, warn))
