"""What the checks of any vendor's devices share."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from accmon.formatting.devices import named
from accmon.formatting.words import capitalized
from accmon.model.checks import Result
from accmon.model.metrics import explain
from accmon.model.snapshot import Backend, Device, Snapshot


def devices_of(snapshot: Snapshot, vendor: str) -> list[Device]:
    return [device for device in snapshot.devices if device.vendor == vendor]


def backend_of(snapshot: Snapshot, name: str) -> Backend | None:
    everything = (*snapshot.backends, *snapshot.job_sources)
    return next((each for each in everything if each.name == name), None)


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
