"""What a check is given and what it returns, and how a result is worded for some devices."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cache, partial
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.formatting.words import capitalized, named
from accmon.model.device import Device
from accmon.model.metrics import explain
from accmon.model.snapshot import Backend, Job, Snapshot
from accmon.system import tasks

Status = Literal["fail", "warn", "note", "skip", "pass"]
GRAVEST_FIRST: tuple[Status, ...] = ("fail", "warn", "note", "skip", "pass")
ALARMS: tuple[Status, ...] = ("fail", "warn")

# What a result says to the question "will a job start on these devices?":
#   ran      a computation ran there, which outweighs whatever was only inferred
#   starts   what a job needs first was seen to work
#   stops    a job fails there; if that leaves no device, the check has failed
#   in_use   another job has them, which is no fault of the machine
#   unknown  it cannot be told
Effect = Literal["ran", "starts", "stops", "in_use", "unknown"]

ASK_SLURM = "Ask Slurm for a GPU, as with --gres=gpu:1."
_MOST_NAMED = 4

_Key = TypeVar("_Key", bound=Hashable)


class Fix(Struct, frozen=True):
    """A fix that depends on where the user is. A text for that place replaces `text`."""

    text: str
    needs_root: bool = False
    in_container: str | None = None
    in_slurm_job: str | None = None
    on_wsl: str | None = None
    on_windows: str | None = None


class Result(Struct, frozen=True):
    status: Status
    # What was seen, and then why it matters. The doctor's answer quotes the first sentence.
    summary: str
    fix: Fix | str | None = None
    effect: Effect | None = None
    # The ids of the devices that `effect` is about. A card that no driver lists has none.
    devices: tuple[str, ...] = ()
    # Words that go before `summary`, and are said once for several results, as in "In ~/venv, ".
    lead: str = ""


class Observation(Struct, frozen=True):
    """One result of one check."""

    id: str
    result: Result
    # The process that the check was of, if any.
    pid: int | None = None


class CheckRequest(Struct, frozen=True, kw_only=True):
    """What the user has asked the doctor to do on this machine."""

    # A reading of time.monotonic(), by which trials must end.
    deadline: float
    # The ids of the devices that --device leaves.
    devices: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    python: str | None = None
    may_try: bool = False
    may_wake: bool = False


# One result, or one for each thing that was looked at. None where the check does not apply.
# A check that raises OSError is reported as not made, with the reason.
Outcome = Result | Iterable[Result] | None
Check = Callable[[Snapshot], Outcome]
MachineCheck = Callable[[Snapshot, CheckRequest], Outcome]
ProcessCheck = Callable[[Snapshot, int], Outcome]


class Checks(Struct, frozen=True):
    """Checks by their public ids. All the results for one id are joined, whoever gave them."""

    # These need only a snapshot, and so also work on another host or a recording.
    of_snapshot: Mapping[str, Check] = {}
    of_this_machine: Mapping[str, MachineCheck] = {}
    of_process: Mapping[str, ProcessCheck] = {}
    # These may run a program, and take until the request's deadline.
    trials: Mapping[str, MachineCheck] = {}
    # Of those that look at this machine or a process, the ids that are made beyond Linux too.
    portable: Collection[str] = ()


def as_root(text: str) -> Fix:
    """For what only the host's administrator can do."""
    return Fix(text, needs_root=True)


def about(devices: Iterable[Device], result: Result) -> Result:
    """The result, with these as the devices that its effect is about."""
    return replace(result, devices=tuple(device.id for device in devices))


def by_device(verdicts: Iterable[tuple[Device, Result | None]]) -> list[Result]:
    """Each distinct result once, after the names of the devices that it is about."""
    groups: dict[Result, list[Device]] = {}
    for device, result in verdicts:
        if result:
            groups.setdefault(result, []).append(device)
    return [
        about(devices, replace(result, summary=f"{named(devices)}: {result.summary}"))
        for result, devices in groups.items()
    ]


def judge_reading(
    devices: Iterable[Device], key: str, judge: Callable[[Device], Result]
) -> list[Result]:
    """Judge each device that can have the reading. Only one that is well and gave it can pass."""

    def verdict(device: Device) -> Result:
        if getattr(device, key) is None:
            return unread(device, key)
        result = judge(device)
        if result.status == "pass" and device.state != "ok":
            return Result("skip", f"not checked, since the device is {device.state}.")
        return result

    return by_device((each, verdict(each)) for each in devices if each.can_report(key))


def unread(device: Device, key: str) -> Result:
    return Result("skip", f"not checked, since {explain(device.missing.get(key))}.")


def grouped(devices: Iterable[Device], key: Callable[[Device], _Key]) -> dict[_Key, list[Device]]:
    groups: dict[_Key, list[Device]] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return groups


def cause_and_fix(detail: str) -> tuple[str, str | None]:
    """A `detail` gives the cause in its first sentence, and then the fix."""
    cause, _, fix = detail.partition(". ")
    return capitalized(cause).rstrip(".") + ".", fix or None


def devices_of(snapshot: Snapshot, vendor: str) -> list[Device]:
    return [device for device in snapshot.devices if device.vendor == vendor]


def backend_of(snapshot: Snapshot, name: str) -> Backend | None:
    everything = (*snapshot.backends, *snapshot.job_sources)
    return next((each for each in everything if each.name == name), None)


def holders_of(snapshot: Snapshot, device: Device) -> str:
    """Such as "pid 7, 8 (your job train.py)", the largest first. Empty where none is listed.

    A job has its pids on other devices too, so that its devices share one sentence.
    """
    rows = [row for row in snapshot.processes if row.device == device.id]
    rows.sort(key=lambda row: -(row.device_memory_bytes or 0))
    jobs, holders = {job.id: job for job in snapshot.jobs}, []
    for row in list({row.job or row.pid: row for row in rows}.values())[: _MOST_NAMED + 1]:
        if job := jobs.get(row.job or ""):
            pids = sorted({each.pid for each in snapshot.processes if each.job == job.id})
            holders.append(f"pid {_first_of(list(map(str, pids)), ', ')} ({_whose(job)})")
        else:
            holders.append(f"pid {row.pid}")
    return _first_of(holders, " and ")


def _first_of(words: list[str], separator: str) -> str:
    return separator.join(words[:_MOST_NAMED]) + (" and more" if words[_MOST_NAMED:] else "")


def _whose(job: Job) -> str:
    owner = "your" if job.user in _own_names() else f"{job.user}'s" if job.user else "the"
    return f"{owner} job {job.name}"


@cache
def _own_names() -> tuple[object, ...]:
    """A snapshot has the id where a directory server was slow to give the name."""
    id = system.own_user_id()
    return str(id), tasks.run("user name", partial(system.user_name, id), 0.3)
