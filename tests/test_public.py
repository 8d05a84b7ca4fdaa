"""Names that programs rely on. fixtures/public.txt may grow, and must never lose a line."""

import re
from pathlib import Path

from accmon.cli import parser
from accmon.doctor import checks
from accmon.model import snapshot
from accmon.model.records import Record
from accmon.outputs import spreadsheet
from tests import reference

PROMISED = Path(__file__).parent / "fixtures" / "public.txt"


def names():
    for command in parser._COMMANDS:
        yield from (f"option {command or 'accmon'} {name}" for name in parser._options_of(command))
    for record in vars(snapshot).values():
        if record in Record.__subclasses__():
            yield from (f"key {record.__name__} {name}" for name in record.types)
    yield from (f"column {n} {name}" for n, name in enumerate(spreadsheet.DEVICE_HEADER, 1))
    yield from (f"series {name}" for name in re.findall(r"accmon_\w+", reference.render()))
    ids = checks.OF_SNAPSHOT | checks.OF_THIS_MACHINE | checks.OF_PROCESS
    yield from (f"check {id}" for id in ids)


def test_no_public_name_has_gone_and_each_new_one_is_listed():
    promised, present = set(PROMISED.read_text().splitlines()), set(names())
    assert promised - present == set()
    assert present - promised == set(), "add these lines to fixtures/public.txt"
