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

Tell = Callable[[str], None]


def open_recording(path: str, warn: Tell, progress: Tell, may_take_long: bool = False) -> Recording:
    """`progress` is told how far it has come. Converting an old file is what may take long."""
    return _open(path, warn, progress, may_take_long, keep_overlaps=False)[0]


def open_with_overlaps(path: str, warn: Tell, progress: Tell) -> list[Recording]:
    """Several, for JSON lines in which several watchers saw a host at the same time."""
    return _open(path, warn, progress, may_take_long=True, keep_overlaps=True)


def _open(
    path: str, warn: Tell, progress: Tell, may_take_long: bool, keep_overlaps: bool
) -> list[Recording]:
    if not os.path.exists(path) and path == default_path():
        raise Failure(f"there is no recording at {path} yet; `accmon record` makes one")
    damage = Damage(path, warn)
    with database.explained(path), open(0 if path == "-" else path, "rb") as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_regular and file.peek(100).startswith(database.SQLITE_MAGIC):
            database.require_recording(path, file.read(100))
            # Closing any descriptor of the file would drop SQLite's locks, so ours goes first.
            file.close()
            db = database.connect(path)
            if holds_format_1(db):
                db = Migration(path, db, damage, progress).converted(may_take_long)
            return [Recording(path, db, damage)]

        from accmon.recording import json_lines

        layers = json_lines.load(path, file, warn, progress, keep_overlaps)
        return [Recording(path, each, damage) for each in layers]
