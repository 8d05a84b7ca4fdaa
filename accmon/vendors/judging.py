"""What the checks of any vendor's devices share."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from msgspec.structs import replace

from accmon import system
from accmon.formatting.words import capitalized, named
from accmon.model.checks import Result
from accmon.model.metrics import explain
from accmon.model.snapshot import Backend, Device, Job, Snapshot
from accmon.system import tasks

_MOST_NAMED = 4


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


def cause_and_fix(detail: str) -> tuple[str, str | None]:
    """A `detail` gives the cause in its first sentence, and then the fix."""
    cause, _, fix = detail.partition(". ")
    return capitalized(cause).rstrip(".") + ".", fix or None


def unread(device: Device, key: str) -> Result:
    return Result("skip", f"not checked, since {explain(device.missing.get(key))}.")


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
