"""What a recording's BLOB columns hold: zlib-compressed JSON of snapshots, accounts or graphs.

Snapshots are stored by column, where they compress many times better. A packed column is a list
that starts with its form:

    ["=", value]                     the same in every row
    ["{", {key: column}]             objects with the same keys
    ["[", lengths, [column, ...]]    lists; column n has the nth item of each list that has one
    ["+", [first, step, ...]]        integers, as differences
    ["*", [value, ...], [count, ...]]   anything else, as runs
"""

import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, groupby, repeat
from operator import sub
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from accmon.accounts.device import DeviceAccount
from accmon.accounts.findings.job_window import JobWindow
from accmon.accounts.history import TIERS, Trace
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.profile import Point, Profile
from accmon.accounts.totals import DeviceTime, Seconds
from accmon.model.snapshot import Job, Snapshot
from accmon.model.wire import JsonObject, encode, parse, without_secrets

_MAX_BYTES = 256 << 20
_MOST_SNAPSHOTS = 1000
_PROFILE_POINTS = 12
_JOB_DEFAULTS = asdict(Job("", "process", ""))


class _TraceRow(Struct, array_like=True, gc=False):
    what: str
    id: str
    tier: Annotated[int, msgspec.Meta(ge=0, lt=len(TIERS))]
    first: int
    # Cells run from 0 to 101. As hex they need no escapes, and compress as well.
    cells: str


def dump_snapshots(lead: Snapshot | None, snapshots: Sequence[Snapshot]) -> bytes:
    """`lead` is the snapshot before these, without which the first could not be accounted."""
    rows = [lead, *snapshots] if lead else snapshots
    return _dump([lead is not None, len(rows), pack(rows)])


def load_raw_snapshots(blob: bytes) -> tuple[JsonObject | None, list[JsonObject]]:
    """The lead or None, and the snapshots, as JSON objects."""
    has_lead, count, packed = _load(blob)
    if count > _MOST_SNAPSHOTS:
        raise ValueError("a block holds too many snapshots")
    rows = unpack(packed, count)
    return (rows[0], rows[1:]) if has_lead else (None, rows)


def dump_accounts(accounts: HostAccounts) -> bytes:
    jobs = list(map(_job_row, accounts.jobs.values()))
    devices = list(map(_device_row, accounts.devices.values()))
    return _dump([accounts.simulated, accounts.until, jobs, devices])


def load_accounts(blob: bytes) -> HostAccounts:
    accounts = HostAccounts()
    accounts.simulated, accounts.until, jobs, devices, *_ = _load(blob)
    accounts.jobs = {account.job.id: account for account in map(_job_account, jobs)}
    accounts.devices = {account.id: account for account in map(_device_account, devices)}
    return accounts


def dump_jobs(accounts: Iterable[JobAccount]) -> bytes:
    return _dump(list(map(_job_row, accounts)))


def load_jobs(blob: bytes) -> list[JobAccount]:
    return list(map(_job_account, _load(blob)))


def dump_windows(windows: dict[str, JobWindow]) -> bytes:
    return _dump(windows)


def load_windows(blob: bytes) -> dict[str, JobWindow]:
    return msgspec.convert(_load(blob), dict[str, JobWindow])


def dump_traces(traces: list[Trace]) -> bytes:
    return _dump([_TraceRow(*each.key, each.tier, each.first, each.cells.hex()) for each in traces])


def load_traces(blob: bytes) -> list[Trace]:
    return [
        Trace((row.what, row.id), row.tier, row.first, bytes.fromhex(row.cells))
        for row in msgspec.convert(_load(blob), list[_TraceRow])
    ]


def inflate(blob: bytes) -> bytes:
    reader = zlib.decompressobj()
    text = reader.decompress(blob, _MAX_BYTES)
    if not reader.eof:
        raise ValueError("a block is cut short, or too large")
    return text


def pack(values: Sequence[Any]) -> list[object]:
    """`values` may hold records, which count as objects."""
    first = values[0]
    if values.count(first) == len(values):
        return ["=", asdict(first) if isinstance(first, Struct) else first]
    if isinstance(first, Struct):
        fields = zip(first.__struct_fields__, zip(*map(astuple, values), strict=True), strict=True)
        return ["{", {key: pack(column) for key, column in fields}]
    kinds = set(map(type, values))
    if kinds == {int}:
        return ["+", [first, *map(sub, values[1:], values)]]
    if kinds == {dict} and len(set(map(tuple, values))) == 1:
        columns = zip(first, zip(*map(dict.values, values), strict=True), strict=True)
        return ["{", {key: pack(column) for key, column in columns}]
    if kinds <= {list, tuple}:
        lengths = list(map(len, values))
        items = [[each[n] for each in values if n < len(each)] for n in range(max(lengths))]
        return ["[", pack(lengths), list(map(pack, items))]
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    return ["*", [value for value, _ in runs], [count for _, count in runs]]


def unpack(column: list[Any], count: int) -> list[Any]:
    """The `count` values of a packed column. Rows share the objects that never change."""
    form, content = column[:2]
    if form == "=":
        return [content] * count
    if form == "+":
        return list(accumulate(content))
    if form == "*":
        return list(chain.from_iterable(map(repeat, content, column[2])))
    if form == "{":
        # Most keys never change, so each row starts as a copy of those.
        varying = {key: unpack(each, count) for key, each in content.items() if each[0] != "="}
        template = {key: each[1] for key, each in content.items()}
        rows = [template.copy() for _ in range(count)]
        for key, values in varying.items():
            for row, value in zip(rows, values, strict=True):
                row[key] = value
        return rows
    lengths = unpack(content, count)
    lists: list[list[object]] = [[] for _ in lengths]
    for position, items in enumerate(column[2]):
        long_enough = [
            each for each, length in zip(lists, lengths, strict=True) if position < length
        ]
        for each, item in zip(long_enough, unpack(items, len(long_enough)), strict=True):
            each.append(item)
    return lists


def _dump(value: object) -> bytes:
    return zlib.compress(encode(value).encode())


def _load(blob: bytes) -> Any:
    return parse(inflate(blob))


def _job_row(account: JobAccount) -> list[object]:
    """The job, without the keys that have their defaults, and then the account's figures."""
    told = {k: v for k, v in asdict(account.job).items() if k == "kind" or v != _JOB_DEFAULTS[k]}
    return [told, *_rounded(astuple(account)[1:])]


def _job_account(row: list[Any]) -> JobAccount:
    stored = dict(zip(JobAccount.__struct_fields__, row, strict=False))
    if "device_time" in stored and stored["device_time"] is None:
        # A job's whole account, begun in chunks of format 1 that are gone. No report reads it.
        del stored["device_time"]
    account = msgspec.convert(stored | {"job": _JOB_DEFAULTS | row[0]}, JobAccount)
    account.command = account.command and without_secrets(account.command)
    account.job = replace(account.job, name=without_secrets(account.job.name))
    return account


def _device_row(account: DeviceAccount) -> list[object]:
    """The points of its profile, and then its figures."""
    return [_rounded(account.profile.thinned(_PROFILE_POINTS)), *_rounded(astuple(account)[1:])]


def _device_account(row: list[Any]) -> DeviceAccount:
    profile = Profile(msgspec.convert(row[0], list[Point]))
    return DeviceAccount(profile, *row[1 : len(DeviceAccount.__struct_fields__)])


def _rounded(figures: Iterable[object]) -> list[object]:
    rounded: list[object] = []
    for each in figures:
        if type(each) is float:
            rounded.append(round(each, 3))
        elif isinstance(each, (DeviceTime, Seconds, Point)):
            rounded.append(_rounded(astuple(each)))
        else:
            rounded.append(each)
    return rounded
