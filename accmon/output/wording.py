"""How hosts, devices and jobs read, wherever they are printed or drawn.

A job's verdict is in accounts/verdicts.py, since events quote it.
"""

import math
import re
from collections.abc import Callable, Iterable

from accmon.accounts.availability import why_unusable
from accmon.formatting import units
from accmon.formatting.commands import short_command
from accmon.formatting.text import DASH
from accmon.formatting.words import named, ordinal, plural, ranges
from accmon.model.device import Device, Instance
from accmon.model.filters import Filters
from accmon.model.metrics import explain
from accmon.model.snapshot import SCHEDULER_KINDS, Host, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output.lines import BAD, DIM, PLAIN, WARN
from accmon.vendors import title_of

# What a glance at the numbers would not tell, and how grave that is: one of `_GRAVITIES`.
Note = tuple[str, str]

SIMULATED = "SIMULATED"
_GRAVITIES = BAD, WARN, PLAIN, DIM
_FAILING = "it answers, but most of its readings are errors"
_MAIN_READINGS = {"utilization_percent": "utilisation", "memory_used_bytes": "memory use"}
_BRAND = re.compile(r"^(?:NVIDIA|AMD|Intel(?:\(R\))?) (?:GeForce |Instinct |Radeon (?=RX))?(?=\S)")
# How a card is mounted and its kind of memory matter less than its model and size.
_LESSER_WORDS = re.compile(r"[- ](SXM\d?|PCIE|HBM\de?)\b")


# Hosts


def versions(snapshot: Snapshot) -> list[str]:
    pairs = (
        pair
        for backend in snapshot.backends
        for pair in (("driver", backend.driver_version), ("CUDA", backend.cuda_version))
    )
    return [clean(f"{name} {version}") for name, version in pairs if version]


def host_load(host: Host) -> list[str]:
    cpu = f"CPU {units.percent(host.cpu_percent)}"
    if host.cpu_percent is None and host.load_average is not None:
        # A single snapshot has no time over which to measure the CPU.
        cores = f" on {plural(host.cpu_count, 'core')}" if host.cpu_count else ""
        cpu = f"load {host.load_average:.1f}{cores}"
    load = [
        cpu,
        f"RAM {units.used_of(host.memory_used_bytes, host.memory_total_bytes)}",
    ]
    if host.missing.get("shm_total_bytes") != "unsupported":
        load.append(f"shm {units.used_of(host.shm_used_bytes, host.shm_total_bytes)}")
    return load


def host_notes(snapshot: Snapshot) -> list[str]:
    """Trouble with a whole driver, and what BOINC has to say."""
    backends = (*snapshot.backends, *snapshot.job_sources)
    return [clean(each.detail) for each in backends if each.detail and each.state != "absent"]


# Devices


def device_noun(kinds: set[str]) -> str:
    return "DEV" if len(kinds) > 1 else next(iter(kinds), "gpu").upper()


def short_name(device: Device) -> str:
    """Without its maker."""
    return clean(_BRAND.sub("", device.name)) or "?"


def model_name(device: Device) -> str:
    """Shorter still."""
    return _LESSER_WORDS.sub("", short_name(device))


def availability(value: str) -> str:
    return "reserved" if value == "allocated" else clean(value)


def reports_use(devices: Iterable[Device]) -> bool:
    """Whether any says how much of its compute or its memory bandwidth is used."""
    return any((each.compute_percent, each.bandwidth_percent) != (None, None) for each in devices)


def use_labels(device: Device) -> tuple[str, str]:
    """For `compute_percent` and `bandwidth_percent`. A TPU reports only its TensorCores."""
    return "compute" if device.can_report("fp32_activity_percent") else "TensorCore", "bandwidth"


def estimate(text: str, is_estimate: bool) -> str:
    return f"~{text}" if is_estimate and text != DASH else text


def reading(device: Device, key: str) -> str:
    return estimate(units.by_key(key)(getattr(device, key)), key in device.estimated)


def why_missing(record: Device | Process, key: str) -> str:
    return clean(explain(record.missing.get(key)))


def device_memory(device: Device | Instance) -> str:
    """Always in GiB, so that devices compare at a glance."""
    used, total = device.memory_used_bytes, device.memory_total_bytes
    if total is None:
        return units.in_gibibytes(used)
    return f"{units.gibibytes(used)}/{units.in_gibibytes(total)}"


def instance_lines(device: Device) -> list[str]:
    texts = []
    for position, each in enumerate(device.instances):
        use = zip(use_labels(device), (each.compute_percent, each.bandwidth_percent), strict=True)
        parts = [f"{device.index}:{position} {clean(each.name)}"]
        parts += [units.percent(each.utilization_percent), device_memory(each)]
        parts += [f"{label} {units.percent(value)}" for label, value in use if value is not None]
        texts.append("  ".join(parts))
    return texts


def device_notes(device: Device) -> list[Note]:
    """The gravest first."""
    notes = []
    if device.state != "ok":
        cause = device.detail or (_FAILING if device.state == "failing" else "no cause is known")
        notes.append((f"{device.state}: {cause}", PLAIN if device.state == "asleep" else BAD))
    is_explained = device.state != "ok" or device.ecc_uncorrected_errors or device.needs_recovery
    if not is_explained and (why := why_unusable(device)):
        notes.append((f"it {why}", BAD))
    if device.xids:
        notes.append((f"Xid {device.xids[-1].code}, {device.xids[-1].meaning}", BAD))
    if device.ecc_uncorrected_errors:
        notes.append((f"uncorrected ECC errors: {device.ecc_uncorrected_errors}", BAD))
    if device.recovery_action not in (None, "none"):
        notes.append((f"the driver asks for recovery: {device.recovery_action}", WARN))
    if brakes := device.brakes:
        notes.append((f"slowed by its {' and '.join(brakes)}", WARN))
    if device.has_unaccounted_memory:
        held = units.size(device.memory_unaccounted_bytes)
        notes.append((f"{held} is held by no visible process", WARN))
    if device.state == "ok" and device.detail:
        notes.append((device.detail, BAD if device.reports_hang else PLAIN))
    if device.memory_shared:
        notes.append(("its memory is the host's RAM, shared", PLAIN))
    if device.integrated and device.power_watts is not None:
        notes.append(("its power is the whole package's, CPU cores included", PLAIN))
    if "utilization_percent" in device.estimated:
        notes.append(("its utilisation is an estimate, and may be lower", PLAIN))
    return [(clean(text), gravity) for text, gravity in notes]


def unknown_notes(device: Device) -> list[Note]:
    """Why a device that is well has no utilisation, memory or availability to show."""
    notes = []
    # A partitioned device's utilisation is that of its instances.
    if device.state == "ok" and not device.detail and not device.partitions:
        for key, name in _MAIN_READINGS.items():
            if getattr(device, key) is None:
                notes.append((f"its {name} is unknown: {why_missing(device, key)}", PLAIN))
    if device.state == "ok" and device.availability == "unknown" and device.hidden_processes:
        notes.append(("it may be in use: not all of its processes can be seen", PLAIN))
    return notes


def modes(device: Device, whole: bool) -> str:
    """Unless `whole`, only those that change how a program can use it, and have no other note."""
    if not whole:
        is_exclusive = device.compute_mode not in (None, "default", "prohibited")
        mode = f"compute mode {units.text(device.compute_mode)}" if is_exclusive else ""
        return ", ".join(filter(None, (mode, "MIG on" if device.mig_enabled else "")))
    settings = {
        "persistence": device.persistence_enabled,
        "display": device.display_active,
        "ECC": device.ecc_enabled,
        "compute mode": device.compute_mode,
        "MIG": device.mig_enabled,
    }
    texts = {name: f"{name} {units.text(on)}" for name, on in settings.items() if on is not None}
    if "ECC" in texts and device.ecc_uncorrected_errors is not None:
        texts["ECC"] += f" ({device.ecc_uncorrected_errors} uncorrected)"
    return ", ".join(texts.values())


def notes_of_all(
    devices: Iterable[Device], notes_of: Callable[[Device], list[Note]] = device_notes
) -> list[Note]:
    """Each once, after the devices that it is about."""
    about: dict[Note, list[Device]] = {}
    for device in devices:
        for note in notes_of(device):
            about.setdefault(note, []).append(device)
    return [(f"{named(each)}: {text}", gravity) for (text, gravity), each in about.items()]


def gravest_first(notes: Iterable[Note]) -> list[Note]:
    return sorted(notes, key=lambda note: _GRAVITIES.index(note[1]))


# Jobs and processes


def job_title(job: Job | None, difference: str = "") -> str:
    """Such as "slurm 4242". `difference` is what tells it from others of the same name."""
    if job is None:
        return DASH
    name = f"{job.kind} {job.name}" if job.kind in SCHEDULER_KINDS else job.name
    return clean(f"{name} {difference}".rstrip())


def job_title_with_name(job: Job, difference: str = "") -> str:
    """A scheduler's job has the name that its owner gave it, as in "4242 llm-13b"."""
    if job.kind in SCHEDULER_KINDS and job.application:
        return clean(f"{job.name} {job.application} {difference}".rstrip())
    return job_title(job, difference)


def waiting_words(snapshots: Iterable[Snapshot]) -> str:
    """Such as "5 waiting". Empty where nobody is."""
    count = [job.state for each in snapshots for job in each.jobs].count("waiting")
    return f"{count} waiting" if count else ""


def place_in_line(job: Job) -> str:
    """Of a job that waits, such as "3rd in line, waits for 2 GPUs"."""
    place = (
        "passed over" if job.queue_position is None else f"{ordinal(job.queue_position)} in line"
    )
    return clean(f"{place}, {job.detail}" if job.detail else place)


def queue_order(job: Job) -> float:
    """To sort by. Those that do not wait come first."""
    return (job.queue_position or math.inf) if job.state == "waiting" else 0


def warning_of(job: Job) -> str | None:
    """Its `detail`, unless that says what it waits for, or why it failed."""
    return None if job.state in ("waiting", "finished") else job.detail


def claimed_devices(job: Job) -> tuple[str, ...]:
    """The ids of those that it has been given, or that are kept for it while it waits."""
    return job.assigned_devices or () if job.state in ("running", "waiting") else ()


def energy_of(joules: float | None, estimated: bool) -> str:
    return estimate(units.energy(joules), estimated)


def command_of(process: Process) -> str:
    if process.command is None:
        return f"({why_missing(process, 'command')})"
    return clean(process.command)


def short_command_of(process: Process) -> str:
    """For a table, where an interpreter's path would push the script out of sight."""
    return short_command(command_of(process))


# Where there is nothing to list


def no_processes(snapshot: Snapshot, filtered: bool) -> str:
    if filtered:
        return "No process matches."
    hidden = any(device.hidden_processes or not device.is_read for device in snapshot.devices)
    return "No process is visible." if hidden else "No process is using a device."


def why_none_listed(snapshot: Snapshot, filters: Filters) -> str:
    """`snapshot` is the one from before the filters."""
    has_some = snapshot.devices or snapshot.hidden_devices
    if filters.vendors and has_some and not any(map(filters.wants_vendor, snapshot.devices)):
        here = ", ".join(dict.fromkeys(device.vendor for device in snapshot.devices))
        others = f" The vendors here are {here}." if here else ""
        return clean(f"No device matches --vendor {','.join(filters.vendors)}.{others}")
    if not snapshot.devices:
        return "\n".join(why_no_device(snapshot))
    of_vendors = Filters(vendors=filters.vendors).apply(snapshot)
    return why_no_match(of_vendors, filters.unmatched(snapshot))


def why_no_match(snapshot: Snapshot, selectors: Iterable[str]) -> str:
    here = ranges(list({device.index for device in snapshot.devices}))
    return clean(f"No device matches --device {','.join(selectors)}. The indices here are {here}.")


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
