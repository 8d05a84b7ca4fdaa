"""What `why` says of one job: what limits it, and where in its code it is."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.limit.readings import Diagnosis, HostReadings, ServerReadings
from accmon.formatting.words import named
from accmon.model.snapshot import SCHEMA, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.output.wording import job_title_with_name
from accmon.why.places import CodeLocations
from accmon.why.sampler import NoStacks

_OFF_DEVICES = Diagnosis("unknown", "not seen on any device")
_QUEUED = Diagnosis("unknown", "not started yet, as it waits for a device", "accmon queue")
_TOO_FEW_READINGS = Diagnosis("unknown", "too few readings of its devices to tell")


class Gathered(Struct, frozen=True):
    """All that was read of a job beyond the snapshots."""

    host: HostReadings | None = None
    server: ServerReadings | None = None
    # The server's figures in words, or why there are none.
    server_text: str | None = None
    locations: CodeLocations = CodeLocations()
    # Why the stacks of some or all of its processes are lacking.
    no_stacks: NoStacks | None = None
    # What else the reader must know, such as that the job has ended.
    note: str | None = None


class Answer(Struct, frozen=True):
    job: Job
    # Such as "train.py (pid 4242, GPU 0)".
    title: str
    diagnosis: Diagnosis
    gathered: Gathered


def rows_of(job: Job, snapshot: Snapshot) -> list[Process]:
    return [row for row in snapshot.processes if row.job == job.id]


def answer_for(
    job: Job, accounts: HostAccounts, snapshot: Snapshot, gathered: Gathered, seconds: float
) -> Answer:
    """`snapshot` is the last that `accounts` have had."""
    rows = rows_of(job, snapshot)
    diagnosis = accounts.diagnose(job.id, gathered.host, gathered.server, seconds)
    if diagnosis is None:
        is_queued = job.state == "waiting"
        diagnosis = _TOO_FEW_READINGS if rows else _QUEUED if is_queued else _OFF_DEVICES
    missing = {key: reason for key, reason in job.missing.items() if key != "limit"}
    if gathered.no_stacks:
        missing["places"] = gathered.no_stacks.reason
    pid = job.pid or min((row.pid for row in rows), default=None)
    devices = named(each for each in snapshot.devices if any(each.id == row.device for row in rows))
    details = ", ".join(filter(None, (f"pid {pid}" if pid else "", devices)))
    title = job_title_with_name(job) + (f" ({details})" if details else "")
    job = replace(job, limit=diagnosis.limit, missing=missing)
    return Answer(job, clean(title), diagnosis, gathered)


def as_json(answers: Iterable[Answer]) -> str:
    return encode({"schema": SCHEMA, "jobs": list(map(_as_record, answers))}) + "\n"


def _as_record(answer: Answer) -> dict[str, Any]:
    diagnosis, locations = answer.diagnosis, answer.gathered.locations
    places = [spot.place for group in locations.groups for spot in group.spots]
    return {
        **asdict(answer.job),
        "summary": "; ".join(filter(None, (diagnosis.summary, locations.odd_ranks))),
        "advice": diagnosis.advice,
        "evidence": diagnosis.evidence,
        "places": sorted(places, key=lambda each: -each.percent),
    }
