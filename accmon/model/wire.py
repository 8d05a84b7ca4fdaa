"""Snapshots to and from JSON. What comes in is untrusted: every value is checked."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, lru_cache
from itertools import compress
from types import NoneType, UnionType
from typing import Any, Generic, Literal, Union, get_args, get_origin

from accmon.model.records import REQUIRED, AnyRecord, Record, amend, assemble
from accmon.model.snapshot import SCHEMA, Job, Snapshot
from accmon.model.times import Instant, epoch

MAX_LINE_BYTES = 16 << 20
MAX_DEVICES = 1024
MAX_ITEMS = 20_000
MAX_NUMBER = 1e20
INTERVAL_RANGE = (0.1, 3600.0)

Convert = Callable[[Any], Any]

_TEXT = frozenset({str})
_encoder = json.JSONEncoder(separators=(",", ":"), default=vars, check_circular=False)


class BadSnapshot(ValueError):
    pass


class NewerSchema(BadSnapshot):
    pass


def encode(value: object) -> str:
    return _encoder.encode(value)


def parse(line: bytes | str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSnapshot(f"not JSON ({error})") from None


def decode(line: bytes | str) -> Snapshot:
    return to_snapshot(parse(line))


class StreamDecoder:
    """Decodes one host's lines. The jobs, a third of a line, are read only when they change."""

    def __init__(self) -> None:
        self._ending = b""
        self._jobs: tuple[Job, ...] = ()

    def decode(self, line: bytes) -> Snapshot:
        if self._ending and line.endswith(self._ending):
            # If what is left is no whole object, those were not the snapshot's own jobs.
            with suppress(BadSnapshot):
                return amend(decode(line[: -len(self._ending)] + b"}"), jobs=self._jobs)
        raw = parse(line)
        snapshot, start = to_snapshot(raw), line.rfind(b',"jobs":[')
        self._ending = line[start:] if start > 0 and next(reversed(raw)) == "jobs" else b""
        self._jobs = snapshot.jobs
        return snapshot


def to_snapshot(raw: Any) -> Snapshot:
    if type(raw) is not dict or type(raw.get("schema")) is not int:
        raise BadSnapshot("not an accmon snapshot")
    if raw["schema"] > SCHEMA:
        raise NewerSchema(f"schema {raw['schema']} needs a newer accmon")
    snapshot = to_record(Snapshot, raw)
    if len(snapshot.devices) > MAX_DEVICES:
        raise BadSnapshot(f"more than {MAX_DEVICES} devices")
    if not INTERVAL_RANGE[0] <= snapshot.interval_seconds <= INTERVAL_RANGE[1]:
        raise BadSnapshot("interval_seconds is out of range")
    return snapshot


def to_record(record: type[AnyRecord], raw: Any) -> AnyRecord:
    reader: _Reader[AnyRecord] = _reader(record)
    return reader.read(raw)


@cache
def converters_of(record: Any) -> dict[str, Convert | None]:
    """For each field, what turns its JSON value into its own, where the two differ."""
    return {name: _rule(annotation)[1] for name, annotation in record.types.items()}


class _Reader(Generic[AnyRecord]):
    """Builds one kind of record. Unknown keys are dropped, and absent ones take their default."""

    def __init__(self, record: type[AnyRecord]) -> None:
        self._record = record
        self._rules = [(name, *_rule(annotation)) for name, annotation in record.types.items()]
        self._keys = tuple(record.types)
        # Records come in few shapes, so the types of their values are checked once a shape.
        self._plan = lru_cache(maxsize=256)(self._check_types)

    def read(self, raw: Any) -> AnyRecord:
        if type(raw) is not dict:
            raise BadSnapshot(f"a {self._record.__name__.lower()} is not an object")
        values = raw.copy() if tuple(raw) == self._keys else self._with_our_keys(raw)
        numeric, conversions = self._plan(tuple(map(type, values.values())))
        if not all(map(MAX_NUMBER.__gt__, map(abs, compress(values.values(), numeric)))):
            raise BadSnapshot(f"a {self._record.__name__.lower()} has a number out of range")
        for name, convert in conversions:
            values[name] = convert(values[name])
        return assemble(self._record, values)

    def _check_types(self, kinds: tuple[type, ...]) -> tuple[list[bool], list[tuple[str, Convert]]]:
        """Which values are numbers, and which need converting."""
        conversions = []
        for (name, accepted, convert), kind in zip(self._rules, kinds, strict=True):
            if kind not in accepted:
                raise BadSnapshot(f"{name} has the wrong type")
            if convert and kind is not NoneType:
                conversions.append((name, convert))
        return [kind in (int, float) for kind in kinds], conversions

    def _with_our_keys(self, raw: dict[str, Any]) -> dict[str, Any]:
        record = self._record
        values = {name: raw.get(name, default) for name, default in record.defaults.items()}
        for name, value in values.items():
            if value is REQUIRED:
                raise BadSnapshot(f"a {record.__name__.lower()} has no {name}")
        unreported = {name: "unreported" for name in record.declarations if name not in raw}
        if unreported and type(values["missing"]) is dict:
            values["missing"] = values["missing"] | unreported
        return values


_reader: Callable[[Any], _Reader[Any]] = cache(_Reader)


def _rule(annotation: Any) -> tuple[frozenset[type], Convert | None]:
    """The JSON types that a field accepts, and what turns such a value into the field's."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        types, convert = _rule(arguments[0])
        return types | {NoneType}, convert
    if origin is Literal:
        # A newer accmon may know more states than this one does.
        return frozenset({str}), None
    if origin is tuple:
        if arguments[0] is str:
            return frozenset({list, tuple}), lambda items: _texts(tuple(_limited(items)))
        read = _reader(arguments[0]).read
        return frozenset({list, tuple}), lambda items: tuple(map(read, _limited(items)))
    if origin is dict:
        return frozenset({dict}), _texts_by_key
    if annotation is Instant:
        return frozenset({str}), _instant
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return frozenset({dict}), _reader(annotation).read
    return frozenset({int, float} if annotation is float else {annotation}), None


def _limited(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ITEMS:
        raise BadSnapshot(f"a list has more than {MAX_ITEMS} items")
    return items


def _texts(values: Collection[Any]) -> Collection[str]:
    if not _TEXT.issuperset(map(type, values)):
        raise BadSnapshot("a list of texts holds something else")
    return values


def _texts_by_key(values: dict[str, Any]) -> dict[str, str]:
    _texts(values.values())
    return values


def _instant(text: str) -> str:
    try:
        epoch(text[:64])
    except (ValueError, OverflowError):
        raise BadSnapshot("a time is not in ISO form with a zone") from None
    return text
