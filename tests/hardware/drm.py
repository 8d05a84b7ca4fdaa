"""The checks of AMD's and Intel's GPUs, on every card that the host has."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.hardware import accmon_cli
from tests.hardware.commands import CommandError, Record, describe, run
from tests.hardware.findings import Finding, Skip, in_range, judged, skipped
from tests.hardware.report import Report

# The tests lay out a machine under it, for accmon and for these checks alike.
_ROOT = Path(os.environ.get("ACCMON_TEST_ROOT") or "/")
_VENDORS = {"amdgpu": "amd", "i915": "intel", "xe": "intel"}
# By accmon's key, how far off it may be, and rocm-smi's names for it. The first that it has counts.
_ROCM_SMI: dict[str, tuple[int, list[str]]] = {
    "utilization_percent": (15, ["GPU use (%)"]),
    "memory_used_bytes": (64 << 20, ["VRAM Total Used Memory (B)"]),
    "memory_total_bytes": (0, ["VRAM Total Memory (B)"]),
    "temperature_celsius": (3, [f"Temperature (Sensor {n}) (C)" for n in ("edge", "junction")]),
    "power_watts": (25, [f"{n} Graphics Package Power (W)" for n in ("Average", "Current Socket")]),
    "power_limit_watts": (1, ["Max Graphics Package Power (W)"]),
}
_SMI_OPTIONS = "--showbus --showuse --showmeminfo vram --showtemp --showpower --showmaxpower --json"


@dataclass
class Host:
    vendor: str
    # The folders of its cards, found by another way than accmon's.
    cards: list[Path]
    report: Report
    time_scale: float
    # A command of the user's that keeps a GPU busy.
    load: str | None

    def devices(self) -> dict[str, Record]:
        """By address."""
        snapshot = accmon_cli.ask("--once", "--vendor", self.vendor)
        return {each["bus_id"][4:].lower(): each for each in snapshot["devices"]}

    def begin_check(self) -> None:
        pass

    def end_check(self) -> str | None:
        """These checks hold beside other people's jobs too."""
        return None


def cards_by_vendor() -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for link in sorted(_ROOT.glob("sys/bus/pci/devices/*/driver")):
        if vendor := _VENDORS.get(link.resolve().name):
            found.setdefault(vendor, []).append(link.parent)
    return found


def listed(host: Host) -> Iterator[Finding]:
    devices = host.devices()
    for address, device in devices.items():
        host.report.record(address, {k: v for k, v in device.items() if v not in (None, [], {})})
    expected = {card.name for card in host.cards}
    has_all_nodes = len(list(_ROOT.glob("dev/dri/renderD*"))) >= len(expected)
    if (
        devices
        and devices.keys() < expected
        and ("SLURM_JOB_ID" in os.environ or not has_all_nodes)
    ):
        raise Skip(f"this job was given {len(devices)} of the {len(expected)} cards")
    yield judged("", devices.keys() == expected, f"{len(devices)} listed, of {len(expected)} cards")
    for address, device in devices.items():
        faults = {
            k: why for k, why in device["missing"].items() if why in ("error", "invalid", "timeout")
        }
        yield judged(address, not faults, f"{device['name']}: {faults or 'no reading fails'}")


def _rocm_smi(host: Host) -> dict[str, Record]:
    reply = run("rocm-smi", ["rocm-smi", *_SMI_OPTIONS.split()])
    if "{" not in reply.output:
        raise CommandError(f"rocm-smi gave no readings: {describe(reply)}")
    cards = json.loads(reply.output[reply.output.index("{") :])
    host.report.record("rocm-smi", cards)
    return {each["PCI Bus"].lower(): each for each in cards.values() if "PCI Bus" in each}


def amd_readings(host: Host) -> Iterator[Finding]:
    if not shutil.which("rocm-smi"):
        raise Skip("rocm-smi is not on the PATH, so there is nothing to compare with")
    before, devices, after = _rocm_smi(host), host.devices(), _rocm_smi(host)
    for address in sorted(devices.keys() & before.keys() & after.keys()):
        for key, (margin, names) in _ROCM_SMI.items():
            name = next((each for each in names if before[address].get(each, "N/A") != "N/A"), None)
            # An APU's memory is the sum of two pools, of which rocm-smi gives one.
            if name is None or (key.startswith("memory") and devices[address]["memory_shared"]):
                yield skipped(f"{address}.{key}", "rocm-smi has no such figure")
                continue
            low, high = sorted(float(each[address][name]) for each in (before, after))
            yield in_range(f"{address}.{key}", devices[address][key], low - margin, high + margin)


def intel_readings(host: Host) -> Iterator[Finding]:
    """Intel's own tools need privilege, so the power is held against the driver's counter."""
    for card in host.cards:
        if (meter := min(card.glob("hwmon/*/energy*_input"), default=None)) is None:
            yield skipped(card.name, "it has no energy counter")
            continue
        began, first = time.monotonic(), int(meter.read_text())
        snapshots = accmon_cli.watch(8, host.time_scale, "--device", card.name)
        watts = (int(meter.read_text()) - first) / 1e6 / (time.monotonic() - began)
        devices = [each["devices"][0] for each in snapshots]
        known = [each["power_watts"] for each in devices if each["power_watts"] is not None]
        mean = sum(known) / len(known) if known else None
        yield in_range(f"{card.name}.power_watts", mean, 0.7 * watts - 2, 1.3 * watts + 2)
        lanes = devices[0]["pcie_width_max"]
        if lanes is None:
            yield skipped(f"{card.name}.link", accmon_cli.why_unknown(devices[0], "pcie_width_max"))
        else:
            yield judged(f"{card.name}.link", lanes > 1, f"up to x{lanes}; the inner link is x1")


def sleep(host: Host) -> Iterator[Finding]:
    """A sleeping card stays so, and one that is woken goes back to sleep, while accmon polls."""
    asleep = [c for c in host.cards if (c / "power/runtime_status").read_text() == "suspended\n"]
    if not asleep:
        raise Skip("no card is asleep; one with no display and no work may be")
    card = asleep[0]

    def states(seconds: float) -> list[str]:
        snapshots = accmon_cli.watch(round(seconds), host.time_scale, "--device", card.name)
        return [each["devices"][0]["state"] for each in snapshots]

    active = card / "power/runtime_active_time"
    before, seen = int(active.read_text()), set(states(4))
    awake = int(active.read_text()) - before
    yield judged("stays", seen == {"asleep"} and not awake, f"{seen}, and awake for {awake} ms")
    # Reading its configuration space wakes it.
    (card / "config").read_bytes()
    delay = int((card / "power/autosuspend_delay_ms").read_text()) / 1000
    later = states(3 * delay + 10)
    yield judged("returns", "asleep" in later, f"asleep in {later.count('asleep')} of {len(later)}")


def job(host: Host) -> Iterator[Finding]:
    if not host.load:
        raise Skip("name a command that keeps a GPU busy, as in --load clpeak")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        command = "timeout", f"{15 * host.time_scale:g}", "sh", "-c", host.load
        options = "--vendor", host.vendor, "--report", str(path)
        reply = run("accmon", accmon_cli.words("run", *options, "--", *command))
        if not path.exists():
            raise CommandError(f"accmon wrote no report: {describe(reply)}")
        found = json.loads(path.read_text())
    if not found["devices"] and found["verdict"] == "used":
        raise Skip("the command used another vendor's GPU")
    text = f"{found['verdict']}, on {len(found['devices'])} of {len(host.cards)} cards"
    yield judged("", found["verdict"] == "used", text)


# `sleep` is first, since the others wake the cards.
CHECKS: dict[str, Callable[[Host], Iterator[Finding]]] = {
    f"{vendor}.{name}": check
    for vendor, readings in (("amd", amd_readings), ("intel", intel_readings))
    for name, check in (("sleep", sleep), ("listed", listed), ("readings", readings), ("job", job))
}
