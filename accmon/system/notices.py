"""Small records that every accmon on the machine can read, and that end with whoever posted them.

They say what a claim or a place in the queue cannot. Like those they are range locks, of which each
holds four bytes: two in its start, and two in its length. Each kind of record has an area to
itself. Any user can post or read anything there, so no record holds a name or an argument.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from accmon import log

if TYPE_CHECKING:
    from accmon.system.claims import RangeLocks

_Notice = TypeVar("_Notice", bound=Struct)

# An area has a row for each four bytes of a record, and in each row a cell for each record.
_ROWS, _COLUMN_BITS, _CELL_BITS = 32, 17, 18
_MOST_NOTICES = 4096


def post(locks: "RangeLocks", area: range, notice: Struct) -> list[range]:
    """The locks that were taken. There are none for a record of over 127 bytes."""
    data = msgspec.msgpack.encode(notice)
    if len(data) >= 4 * _ROWS:
        return []
    data = bytes([len(data)]) + data + bytes(3)
    column = next((each for each in _random_columns() if not _read_cell(locks, area, 0, each)), 0)
    spans = []
    for row in range(len(data) // 4):
        offset, length = divmod(int.from_bytes(data[4 * row : 4 * row + 4], "big"), 1 << 16)
        spans.append(_cell(area, row, column)[offset : offset + length + 1])
    # Readers begin with the first row, so that comes last.
    for span in reversed(spans):
        locks.add(span)
    return spans


def read(locks: "RangeLocks", area: range, kind: type[_Notice]) -> list[_Notice]:
    """Those that others have posted."""
    notices = []
    for first in locks.of_others(area[: 1 << (_COLUMN_BITS + _CELL_BITS)], _MOST_NOTICES):
        column, data = (first.start - area.start) >> _CELL_BITS, _bytes_in(first)
        size = data[0]
        data += b"".join(_read_cell(locks, area, row, column) for row in range(1, size // 4 + 1))
        # One that is cut short is being taken down.
        if len(data) > size:
            try:
                notices.append(msgspec.msgpack.decode(data[1 : size + 1], type=kind))
            except ValueError as error:
                log.exception("reading a notice", error)
    return notices


def _random_columns() -> Iterator[int]:
    return (int.from_bytes(os.urandom(4), "big") % (1 << _COLUMN_BITS) for _ in range(16))


def _cell(area: range, row: int, column: int) -> range:
    start = (row << _COLUMN_BITS | column) << _CELL_BITS
    return area[start : start + (1 << _CELL_BITS)]


def _read_cell(locks: "RangeLocks", area: range, row: int, column: int) -> bytes:
    return b"".join(map(_bytes_in, locks.of_others(_cell(area, row, column), most=1)))


def _bytes_in(span: range) -> bytes:
    return ((span.start << 16 | len(span) - 1) % (1 << 32)).to_bytes(4, "big")
