"""Checks of any vendor's driver and devices. They need only a snapshot."""

import re

from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.checks import Fix, Result, as_root
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Backend, Device, Host, Snapshot
from accmon.vendors import VENDORS, title_of
from accmon.vendors.judging import by_device, cause_and_fix, devices_of, judge_reading, unread

_UNDER_LOAD_PERCENT = 50
# Healthy GPUs count a few corrected errors, and one whose memory fails thousands a second.
_NOTABLE_CORRECTED_ERRORS, _TOO_MANY_CORRECTED_ERRORS = 1000, 1_000_000
_DANGEROUS_SLOWDOWNS = {"thermal limit", "hardware thermal slowdown", "hardware slowdown"}
_BASIC_READINGS = ("utilization_percent", "memory_used_bytes", "temperature_celsius")
_FAILED_READS = ("error", "timeout", "invalid")
_PCIE_READINGS = ("pcie_generation", "pcie_generation_max", "pcie_width", "pcie_width_max")


def _unread_host(host: Host) -> Result:
    if host.state == "starting":
        wait = "`accmon --once` waits long enough to tell."
        return Result(
            "skip",
            "The driver did not start in time, so no device was checked. It may be hung, or only "
            "slow: with several cards and no persistence mode, it can take 30 s.",
            Fix(f"{wait} Persistence mode makes it start at once.", on_windows=wait),
            "unknown",
        )
    if host.state == "unreachable":
        summary = f"The host cannot be reached, so its driver was not checked: {host.detail}"
        return Result(
            "fail", summary, f"See whether `ssh {host.name} accmon --once` works.", "unknown"
        )
    fix = "If it recurs, read the system's log, and install accmon afresh."
    return Result("fail", f"Nothing could be read: {host.detail}", fix, "unknown")


def _placed(fix: str | None) -> Fix:
    """A snapshot's advice is the same everywhere, and only its words show that it needs root."""
    text = fix or "Read the system's log, and reboot the host."
    return Fix(text, needs_root=bool(re.search("[Rr]eboot|as root|[Ii]nstall the", text)))


def driver(snapshot: Snapshot) -> list[Result]:
    if snapshot.host.state != "ok":
        return [_unread_host(snapshot.host)]
    if results := [result for each in snapshot.backends if (result := _backend(snapshot, each))]:
        return results
    if snapshot.devices:
        return [Result("skip", f"{named(snapshot.devices)}: nothing is known of the driver.")]
    absences = [each.detail.partition(". ") for each in snapshot.backends if each.detail]
    causes = "; ".join(cause.rstrip(".") for cause, _, _ in absences) or "no driver lists one"
    fix = " ".join(fix for _, _, fix in absences if fix) or (
        "If this machine should have one, check that the card is seated or attached to the VM."
    )
    return [Result("fail", f"accmon finds no accelerator: {causes}.", _placed(fix))]


def _backend(snapshot: Snapshot, backend: Backend) -> Result | None:
    vendor = next((each for each in VENDORS if each.backend == backend.name), None)
    name = title_of(backend.name)
    if backend.state not in ("ok", "absent", "failed"):
        cause, fix = cause_and_fix(backend.detail or f"The {name} backend is {backend.state}")
        return Result("skip", cause, fix, "unknown")
    if backend.state == "failed":
        cause, fix = cause_and_fix(backend.detail or f"The {name} backend is {backend.state}")
        summary = f"{cause} No job can use its devices until that is mended."
        return Result("fail", summary, _placed(fix))
    if not (listed := devices_of(snapshot, vendor.name if vendor else backend.name)):
        return None
    if backend.driver_version:
        return Result("pass", f"{name} driver {backend.driver_version} is loaded.")
    if all(each.state == "asleep" for each in listed):
        return Result("skip", f"The {name} driver was not asked: that would wake {named(listed)}.")
    return Result("pass", f"{named(listed)}: listed, with no driver version to show.")


def devices(snapshot: Snapshot) -> list[Result]:
    working_vendors = {each.vendor for each in snapshot.devices if each.state == "ok"}
    return by_device(
        (each, _device(each, each.vendor in working_vendors)) for each in snapshot.devices
    )


def _device(device: Device, others_work: bool) -> Result:
    # Such a device is read through its job, so a job that is silent is no fault of the device.
    if device.runtime_state and device.state in ("ok", "unresponsive"):
        return Result("pass", "found on the PCI bus.")
    if device.state == "ok":
        return _answers(device)
    if device.state == "asleep":
        return Result("note", "asleep, and so not checked.")
    cause, fix = cause_and_fix(device.detail or "No cause is known")
    if device.state == "denied" and others_work:
        return Result("note", "not open to this user.", fix, "in_use")
    if device.state != "denied":
        return Result("fail", f"{device.state}: {cause}", _placed(fix), "stops")
    return Result("fail", f"denied: {cause}", fix or "Ask for access to it.", "stops")


def _answers(device: Device) -> Result:
    for key in _BASIC_READINGS:
        if (reason := device.missing.get(key)) in _FAILED_READS:
            title = metrics_of(Device)[key].title.lower()
            return Result(
                "skip",
                f"found, but with no reading of {title}: {explain(reason)}.",
                effect="unknown",
            )
    if all(getattr(device, key) is None for key in _BASIC_READINGS):
        return Result("skip", "found, but it gives no load, memory or temperature.")
    return Result("pass", "found and answering.")


def _at_the_machine(text: str) -> Fix:
    return Fix(text, in_slurm_job=f"Pass this on to the cluster's administrators: {text}")


def ecc(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if not device.ecc_uncorrected_errors:
            return Result("pass", "no uncorrected ECC error.")
        return Result(
            "fail",
            f"{plural(device.ecc_uncorrected_errors, 'uncorrected ECC error')} since the driver "
            "was loaded. Results from it may be wrong, and jobs may crash.",
            as_root(
                "End its jobs and reset the GPU, or reboot. If errors return, have it replaced."
            ),
            "stops",
        )

    off = [d for d in snapshot.devices if d.ecc_enabled is False and not d.ecc_uncorrected_errors]
    others = [device for device in snapshot.devices if device not in off]
    return [
        *judge_reading(others, "ecc_uncorrected_errors", judge),
        *by_device((device, _corrected_errors(device)) for device in others),
        *by_device((device, Result("skip", "not checked, since ECC is off.")) for device in off),
    ]


def _corrected_errors(device: Device) -> Result | None:
    if (count := device.ecc_corrected_errors) is None:
        has_failed = device.missing.get("ecc_corrected_errors") in _FAILED_READS
        return unread(device, "ecc_corrected_errors") if has_failed else None
    if count < _NOTABLE_CORRECTED_ERRORS:
        return None
    seen = f"{count:,} corrected ECC errors since the driver was loaded, where a few are normal."
    if count < _TOO_MANY_CORRECTED_ERRORS:
        return Result("note", seen, "See whether the count rises under load.")
    return Result(
        "warn",
        f"{seen} Its memory is failing, and jobs may slow down or crash.",
        as_root("End its jobs and reset the GPU. If the count climbs again, have it replaced."),
    )


def memory_repair(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if device.memory_repair == "none":
            return Result("pass", "no remap of faulty memory is pending.")
        if device.memory_repair == "pending":
            return Result(
                "warn",
                "a remap of faulty memory is pending. Until then the fault can hit another job.",
                as_root("End its jobs and reset the GPU, or reboot."),
            )
        if device.memory_repair == "failed":
            return Result(
                "fail",
                "a remap of faulty memory has failed, so the fault stays in use.",
                as_root("Take the GPU out of service and ask its vendor to replace it."),
                "stops",
            )
        return Result("skip", f"this accmon does not know the state {device.memory_repair!r}.")

    return judge_reading(snapshot.devices, "memory_repair", judge)


def slowdown(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if "power brake" in device.slowdowns:
            return Result(
                "warn",
                "the power brake is on, which cuts the clocks by half or more.",
                _at_the_machine(
                    "Check the power supply, the GPU's cables and the server's power policy."
                ),
            )
        if _DANGEROUS_SLOWDOWNS & set(device.slowdowns):
            return Result(
                "warn",
                f"slowed by its {' and '.join(device.slowdowns)} at "
                f"{units.celsius(device.temperature_celsius)}, so jobs run slower than they could.",
                _at_the_machine("Check its fans, dust and airflow, and the room's temperature."),
            )
        return Result("pass", "no thermal or power-brake slowdown.")

    return judge_reading(snapshot.devices, "throttle_reasons", judge)


def pcie(snapshot: Snapshot) -> list[Result]:
    return judge_reading(snapshot.devices, "pcie_generation", _pcie_link)


def _pcie_link(device: Device) -> Result:
    if device.memory_shared:
        return Result("pass", "built in, so its PCIe link does not matter.")
    if device.utilization_percent is None:
        return unread(device, "utilization_percent")
    if device.utilization_percent < _UNDER_LOAD_PERCENT:
        # An idle link slows down to save power.
        return Result("skip", "not under load, so the PCIe link's speed was not judged.")
    # Drivers give 0 for a figure that they do not have.
    generation, best, lanes, most = (getattr(device, key) or 0 for key in _PCIE_READINGS)
    link = f"PCIe gen {generation or '?'} x{lanes or '?'}, of gen {best or '?'} x{most or '?'}"
    # Cloud hosts and many boards give a card half of its lanes by design.
    if 0 < generation < best or 0 < 2 * lanes < most:
        return Result(
            "warn",
            f"under load at {link}. Copies to and from the host are slow.",
            _at_the_machine(
                "Reseat the card, avoid risers, and check the slot's lanes and BIOS setting."
            ),
        )
    if not all((generation, best, lanes, most)):
        return Result("skip", f"not judged, since the driver gives only {link}.")
    return Result("pass", f"under load at {link}.")
