"""What a recording's BLOB columns hold: zlib-compressed JSON of snapshots, accounts or graphs."""

import json
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, astuple, replace

from accmon.accounts.device import DeviceAccount
from accmon.accounts.device_time import DeviceTime, Seconds
from accmon.accounts.findings.evidence import Evidence
from accmon.accounts.history import TIERS, Trace
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.profile import Profile
from accmon.model import secrets
from accmon.model.encoding import encode
from accmon.model.snapshot import Job, Snapshot
from accmon.model.wire import JsonObject
from accmon.recording import columns

MAX_BYTES = 256 << 20
_MOST_SNAPSHOTS = 1000
_PROFILE_POINTS = 12

_job_figures = attrgetter(*JobAccount.__struct_fields__[1:])
_device_figures = attrgetter(*DeviceAccount.__struct_fields__[1:])
_JOB_DEFAULTS = asdict(Job("", "process", ""))
# An earlier release hid fewer secrets. Each command comes again in every chunk of its job.
_hidden = lru_cache(maxsize=1024)(secrets.hide)


class _TraceRow(msgspec.Struct, array_like=True, gc=False):
    what: str
    id: str
    tier: Annotated[int, msgspec.Meta(ge=0, lt=len(TIERS))]
    first: int
    # Cells run from 0 to 101. As hex they need no escapes, and compress as well.
    cells: str


def _dump(value: object) -> bytes:
    return zlib.compress(encode(value).encode())


def _load(blob: bytes) -> Any:
    text = inflate(blob)
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Only json, which is slower, reads a lone surrogate.
        return json.loads(text)


def inflate(blob: bytes) -> bytes:
    reader = zlib.decompressobj()
    text = reader.decompress(blob, MAX_BYTES)
    if not reader.eof:
        raise ValueError("a block is cut short, or too large")
    return text


def dump_snapshots(lead: Snapshot | None, snapshots: Sequence[Snapshot]) -> bytes:
    """`lead` is the snapshot before these, without which the first could not be accounted."""
    rows = [lead, *snapshots] if lead else snapshots
    return _dump([lead is not None, len(rows), columns.pack(rows)])


def load_raw_snapshots(blob: bytes) -> tuple[JsonObject | None, list[JsonObject]]:
    """The lead or None, and the snapshots, as JSON objects."""
    has_lead, count, packed = _load(blob)
    if count > _MOST_SNAPSHOTS:
        raise ValueError("a block holds too many snapshots")
    rows = columns.unpack(packed, count)
    return (rows[0], rows[1:]) if has_lead else (None, rows)


def _rounded(figures: Iterable[object]) -> list[object]:
    return [
        round(each, 3)
        if type(each) is float
        else _rounded(astuple(each))
        if isinstance(each, DeviceTime | Seconds)
        else each
        for each in figures
    ]


def _job_row(account: JobAccount) -> list[object]:
    """The job, without the keys that have their defaults, and then the account's figures."""
    told = {k: v for k, v in asdict(account.job).items() if k == "kind" or v != _JOB_DEFAULTS[k]}
    return [told, *_rounded(_job_figures(account))]


def _job_account(row: list[Any]) -> JobAccount:
    stored = dict(zip(JobAccount.__struct_fields__, row, strict=False))
    if "device_time" in stored and stored["device_time"] is None:
        # A job's whole account, begun in chunks of format 1 that are gone. No report reads it.
        del stored["device_time"]
    account = msgspec.convert(stored | {"job": _JOB_DEFAULTS | row[0]}, JobAccount)
    account.command = account.command and _hidden(account.command)
    account.job = replace(account.job, name=_hidden(account.job.name))
    return account


def dump_jobs(accounts: Iterable[JobAccount]) -> bytes:
    return _dump(list(map(_job_row, accounts)))


def load_jobs(blob: bytes) -> list[JobAccount]:
    return list(map(_job_account, _load(blob)))


def dump_accounts(accounts: HostAccounts) -> bytes:
    devices = [
        [
            list(map(_rounded, each.profile.thinned(_PROFILE_POINTS))),
            *_rounded(_device_figures(each)),
        ]
        for each in accounts.devices.values()
    ]
    return _dump(
        [accounts.simulated, accounts.until, list(map(_job_row, accounts.jobs.values())), devices]
    )


def load_accounts(blob: bytes) -> HostAccounts:
    accounts = HostAccounts()
    accounts.simulated, accounts.until, jobs, devices, *_ = _load(blob)
    accounts.jobs = {account.job.id: account for account in map(_job_account, jobs)}
    known = len(DeviceAccount.__struct_fields__)
    accounts.devices = {row[1]: DeviceAccount(Profile(row[0]), *row[1:known]) for row in devices}
    return accounts


def dump_evidence(evidence: dict[str, Evidence]) -> bytes:
    return _dump(evidence)


def load_evidence(blob: bytes) -> dict[str, Evidence]:
    return msgspec.convert(_load(blob), dict[str, Evidence])


def dump_traces(traces: list[Trace]) -> bytes:
    return _dump([_TraceRow(*each.key, each.tier, each.first, each.cells.hex()) for each in traces])


def load_traces(blob: bytes) -> list[Trace]:
    return [
        Trace((row.what, row.id), row.tier, row.first, bytes.fromhex(row.cells))
        for row in msgspec.convert(_load(blob), list[_TraceRow])
    ]
