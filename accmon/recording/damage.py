"""A damaged row costs what only it held. It is passed over, with a warning."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accmon import log

DECODING_ERRORS = (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError)
# For SQL. NULL fails it, and so do texts and BLOBs, which sort above every number.
SOUND_TIMES = "(first BETWEEN 0 AND 1e11 AND last BETWEEN first AND 1e11)"


class Damage:
    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self.warn, self._path = warn, path
        self._told: set[str] = set()

    def note(self, table: str) -> None:
        if table not in self._told:
            self._told.add(table)
            self.warn(f"{self._path} has a damaged row in `{table}`; what only it held is left out")

    @contextmanager
    def skipped(self, table: str) -> Iterator[None]:
        """Leaves the block if a row of that table cannot be decoded in it."""
        try:
            yield
        except DECODING_ERRORS as error:
            log.exception(f"decoding a row of {table}", error)
            self.note(table)
