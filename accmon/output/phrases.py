"""Sentences about a snapshot that the plain text and the live view share."""

from collections.abc import Iterable
from typing import Literal

from accmon.accounts.availability import why_unusable
from accmon.formatting import units
from accmon.formatting.words import ranges
from accmon.model.device import Device, Instance
from accmon.model.filters import Filters
from accmon.model.snapshot import Host, Snapshot
from accmon.model.text import clean
from accmon.vendors import title_of

Severity = Literal["bad", "warn", "plain"]

SIMULATED = "SIMULATED"
_FAILING = "it answers, but most of its readings are errors"


def versions(snapshot: Snapshot) -> list[tuple[str, str]]:
    pairs = (
        pair
        for backend in snapshot.backends
        for pair in (("driver", backend.driver_version), ("CUDA", backend.cuda_version))
    )
    return [(name, clean(version)) for name, version in pairs if version]


def host_load(host: Host) -> list[tuple[str, str]]:
    load = [
        ("CPU", units.percent(host.cpu_percent)),
        ("RAM", units.used_of(host.memory_used_bytes, host.memory_total_bytes)),
    ]
    if host.missing.get("shm_total_bytes") != "unsupported":
        load.append(("shm", units.used_of(host.shm_used_bytes, host.shm_total_bytes)))
    return load


def device_memory(device: Device | Instance) -> str:
    return units.used_of(device.memory_used_bytes, device.memory_total_bytes)


def instance_lines(device: Device) -> list[str]:
    return [
        f"{device.index}:{position} {clean(each.name)}  "
        f"{units.percent(each.utilization_percent)}  {device_memory(each)}"
        for position, each in enumerate(device.instances)
    ]


def no_processes(snapshot: Snapshot, filtered: bool) -> str:
    if filtered:
        return "No process matches."
    hidden = any(device.hidden_processes or not device.is_read for device in snapshot.devices)
    return "No process is visible." if hidden else "No process is using a device."


def device_notes(device: Device) -> list[tuple[Severity, str]]:
    """What a glance at the numbers would not tell, the gravest first."""
    notes: list[tuple[Severity, str]] = []
    if device.state != "ok":
        severity: Severity = "plain" if device.state == "asleep" else "bad"
        cause = _FAILING if device.state == "failing" else "no cause is known"
        notes.append((severity, f"{device.state}: {device.detail or cause}"))
    is_explained = device.state != "ok" or device.ecc_uncorrected_errors or device.needs_recovery
    if not is_explained and (why := why_unusable(device)):
        notes.append(("bad", f"it {why}"))
    if device.xids:
        notes.append(("bad", f"Xid {device.xids[-1].code}, {device.xids[-1].meaning}"))
    if device.ecc_uncorrected_errors:
        notes.append(("bad", f"uncorrected ECC errors: {device.ecc_uncorrected_errors}"))
    if device.recovery_action not in (None, "none"):
        notes.append(("warn", f"the driver asks for recovery: {device.recovery_action}"))
    if brakes := device.brakes:
        notes.append(("warn", f"slowed by its {' and '.join(brakes)}"))
    if device.has_unaccounted_memory:
        held = units.size(device.memory_unaccounted_bytes)
        notes.append(("warn", f"{held} is held by no visible process"))
    if device.state == "ok" and device.detail:
        notes.append(("plain", device.detail))
    if device.memory_shared:
        notes.append(("plain", "its memory is the host's RAM, shared"))
    if device.integrated and device.power_watts is not None:
        notes.append(("plain", "its power is the whole package's, CPU cores included"))
    if "utilization_percent" in device.estimated:
        notes.append(("plain", "its load is an estimate, and may be lower"))
    return [(severity, clean(text)) for severity, text in notes]


def host_notes(snapshot: Snapshot) -> list[str]:
    """Trouble with a whole driver, and what BOINC has to say."""
    backends = (*snapshot.backends, *snapshot.job_sources)
    return [clean(each.detail) for each in backends if each.detail and each.state != "absent"]


def why_no_match(snapshot: Snapshot, selectors: Iterable[str]) -> str:
    here = ranges(list({device.index for device in snapshot.devices}))
    return clean(f"No device matches --device {','.join(selectors)}. The indices here are {here}.")


def _why_no_vendor(snapshot: Snapshot, wanted: Iterable[str]) -> str:
    here = ", ".join(dict.fromkeys(device.vendor for device in snapshot.devices))
    others = f" The vendors here are {here}." if here else ""
    return clean(f"No device matches --vendor {','.join(wanted)}.{others}")


def why_no_device(snapshot: Snapshot) -> list[str]:
    """For a snapshot that lists none."""
    if snapshot.host.state != "ok":
        return [clean(snapshot.host.detail or snapshot.host.state)]
    lines = [
        clean(f"  {title_of(backend.name)}: {backend.detail or backend.state}")
        for backend in snapshot.backends
    ]
    if any(backend.state == "failed" for backend in snapshot.backends):
        return ["No accelerator can be read.", *lines, "`accmon doctor` looks further."]
    return ["No accelerator was found.", *lines, "`accmon --demo` shows a simulated machine."]


def why_none_listed(snapshot: Snapshot, filters: Filters) -> str:
    """`snapshot` is the one from before the filters."""
    has_some = snapshot.devices or snapshot.hidden_devices
    if filters.vendors and has_some and not any(map(filters.wants_vendor, snapshot.devices)):
        return _why_no_vendor(snapshot, filters.vendors)
    if not snapshot.devices:
        return "\n".join(why_no_device(snapshot))
    of_vendors = Filters(vendors=filters.vendors).apply(snapshot)
    return why_no_match(of_vendors, filters.unmatched(snapshot))
