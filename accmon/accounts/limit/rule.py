"""The one rule for what limits a job. A wrong cause is worse than `unknown`."""

from accmon.accounts.findings.rule_input import COPYING_BYTES_PER_SECOND, is_slowed
from accmon.accounts.limit import host as host_side
from accmon.accounts.limit.readings import Diagnosis, HostReadings, ServerReadings
from accmon.accounts.limit.use import JobUse, mean, names
from accmon.accounts.limit.wording import HEALTHY_LIMITS, in_words
from accmon.accounts.utilization import DESKTOP_PERCENT
from accmon.formatting import units
from accmon.model.snapshot import Limit

# Utilisation from which a device is busy, and from which nothing on the host holds it back.
_BUSY_PERCENT, _FULL_PERCENT = 80, 90
# A share of the ticks.
_MOSTLY = 0.6
# A server with fewer requests than this has room in its batches.
_FEW_REQUESTS = 8
_FULL_CACHE_PERCENT = 90

_NOT_TAKEN = HostReadings()
_NO_UNITS = "no reading shows which part of the chip is its limit"


def judge(
    use: JobUse, host: HostReadings | None = None, server: ServerReadings | None = None
) -> Diagnosis:
    """Name the job's limit. `facts.diagnose` adds the evidence."""
    host = host or _NOT_TAKEN
    if hung := [each for each in use.devices if each.place.device.reports_hang]:
        advice = "checking the job's other hosts, and restarting it"
        return Diagnosis("waiting", f"hung on {names(hung)}, as its runtime reports", advice)
    found = _slowed(use) or _copying(use)
    if server or use.job.server:
        return _serving(use, server or ServerReadings(), found)
    busy = _busy(use, host)
    # A rank reads as busy while it waits for another's batch. A lone process does not.
    percent = use.percent if _is_lone(use, host) else use.working_percent
    found = found or (host_side.waits_for_data(use, host) if percent < _FULL_PERCENT else None)
    if not found and busy and (busy.is_healthy or busy.limit == "precision"):
        return busy
    return (
        found
        or host_side.waits_in_collective(use, host)
        or _spinning(use)
        or host_side.waits_for_host(use, host)
        or busy
        or _unsettled(use, host)
    )


def _is_lone(use: JobUse, host: HostReadings) -> bool:
    """Whether the job is known to have a single rank, counting other hosts."""
    if len(use.pids) > 1 or len(use.devices) > 1:
        return False
    if host.stacks:
        return all(each.rank is None and not each.collective_percent for each in host.stacks)
    return use.job.kind in ("boinc", "fah") or (
        use.job.kind == "process" and use.job.pid in (None, *use.pids)
    )


def _named(limit: Limit, advice: str | None = None) -> Diagnosis:
    return Diagnosis(limit, in_words(limit), advice, is_healthy=limit in HEALTHY_LIMITS)


def _slowed(use: JobUse) -> Diagnosis | None:
    """One slow device holds back every rank."""
    slow = [
        each
        for each in use.devices
        if (each.percent or 0) + each.others_percent >= _BUSY_PERCENT
        and is_slowed(each.stats, each.baseline, each.place.device)
    ]
    if not slow:
        return None
    slowest = min(slow, key=lambda each: each.stats.megahertz)
    brake = slowest.baseline.last_brake if slowest.stats.braked_samples else None
    summary = (
        f"slowed by {f'the {brake}' if brake else 'low clocks'}: {names(slow)} at "
        f"{units.hertz(slowest.stats.megahertz * 1e6)}"
    )
    return Diagnosis("clocks", summary, f"checking {clock_suspects(brake)}")


def clock_suspects(brake: str | None) -> str:
    if brake is None:
        return "its power supply and cables, its power limit, and whether its clocks are locked"
    return "its cooling" if "thermal" in brake else "its power supply, cables and cooling"


def _copying(use: JobUse) -> Diagnosis | None:
    if mean(each.chip.share(each.chip.copying_ticks) for each in use.devices) < _MOSTLY:
        return None
    advice = "keeping the data on the device, or pinned copies that overlap the work (non_blocking)"
    return _named("transfer", advice)


def _spinning(use: JobUse) -> Diagnosis | None:
    spinning = [each for each in use.devices if each.chip.share(each.chip.empty_ticks) >= _MOSTLY]
    if not spinning or max(len(spinning), len(use.pids)) < 2:
        return None
    summary = f"reading as busy on {names(spinning)}, where next to nothing happens"
    if _pcie(use) is None and use.reading("sm_activity_percent") is None:
        return Diagnosis("unknown", f"{summary}: it waits for a rank, or copies")
    if others := [each for each in use.devices if not any(each is one for one in spinning)]:
        advice = f"finding what keeps the rank on {names(others)}"
    else:
        advice = "checking each rank's stack, and the network between them (NCCL_DEBUG=INFO)"
    return Diagnosis("waiting", f"waiting for another rank, although {summary}", advice)


def _pcie(use: JobUse) -> float | None:
    rates = [use.reading(f"pcie_{way}_bytes_per_second") for way in ("rx", "tx")]
    return None if rates == [None, None] else sum(filter(None, rates))


def _busy(use: JobUse, host: HostReadings) -> Diagnosis | None:
    """The limit of a job that keeps all its devices busy and has them to itself; else None."""
    if use.percent < _BUSY_PERCENT or not all(each.chip.ticks for each in use.devices):
        return None
    has_units = use.reading("tensor_activity_percent") is not None
    is_even = min(each.working_percent for each in use.devices) >= 100 * _MOSTLY
    works = is_even and use.working_percent >= _BUSY_PERCENT
    if works and (found := _by_units(use, host) if has_units else _by_power(use)):
        return found
    if not _fills_little(use):
        if not works:
            return None
        lacks = "no unit that is measured is near its limit" if has_units else _NO_UNITS
        return Diagnosis("unknown", f"reading as busy; {lacks}")
    little = "reading as busy, yet filling little of the chip"
    pcie = _pcie(use)
    if (pcie or 0) >= COPYING_BYTES_PER_SECOND or (pcie is None and not has_units):
        return Diagnosis("unknown", f"{little}: it has small kernels, or copies")
    # A rank that was started by hand looks alone, and its power falls when it begins to wait.
    has_fallen = (use.reading("power_watts") or 0) < 0.65 * (
        use.devices[0].baseline.working_watts or 0
    )
    if not _is_lone(use, host) or (has_fallen and not works):
        return Diagnosis("unknown", f"{little}: it has small kernels, or waits for a rank")
    return _named("small_kernels", "larger batches, or fused kernels (torch.compile)")


def _by_units(use: JobUse, host: HostReadings) -> Diagnosis | None:
    """Judge by the arithmetic and memory units: utilisation and SM activity overstate the work."""
    tensor, fp32, fp64, dram = (
        100 * (use.reading(f"{unit}_activity_percent") or 0) / use.percent
        for unit in ("tensor", "fp32", "fp64", "dram")
    )
    if not use.devices[0].place.device.can_report("dram_activity_percent"):
        # On a TPU this is a share of the bandwidth.
        dram = 100 * (use.reading("memory_bandwidth_percent") or 0) / use.percent
    if dram >= 50 and dram > max(tensor, fp32, fp64):
        return _named("memory_bandwidth")
    if max(tensor, fp64) >= 20:
        return _named("compute")
    if fp32 >= 30:
        return _in_fp32(use, host) if tensor < 2 else _named("compute")
    sm, power = use.reading("sm_activity_percent") or 0, use.power_percent or 0
    if sm >= 80 and power >= 85 and dram < 30 and use.reading("fp32_activity_percent") is not None:
        # Integer work shows in none of the units.
        return _named("compute")
    if sm >= 60 and (tensor >= 10 or dram >= 30):
        summary = "at work, with no sign of a fault; neither arithmetic nor memory is its one limit"
        return Diagnosis("unknown", summary, is_healthy=True)
    return None


def _in_fp32(use: JobUse, host: HostReadings) -> Diagnosis:
    """A simulation code is not at fault for leaving the tensor cores alone."""
    has_loader = any(each.stats.most_loader_workers for each in use.devices)
    if host.has_mixed_precision or has_loader:
        return _named("precision", "mixed precision (bfloat16), or TF32 for its matrix products")
    commands = (row.command or "" for each in use.devices for row in each.place.rows)
    if host.has_mixed_precision is None and any("python" in each for each in commands):
        return _named("precision")
    return _named("compute")


def _by_power(use: JobUse) -> Diagnosis | None:
    """Judge by power and memory traffic, which is a share of the time and not of the bandwidth."""
    power, traffic = use.power_percent or 0, use.reading("memory_bandwidth_percent")
    if traffic is not None and traffic >= 75:
        return _named("memory_bandwidth")
    # A small card draws half of its limit at rest.
    is_drawing = power >= 85 or (power >= 65 and (traffic or 0) >= 5)
    if is_drawing and traffic is not None and traffic < 50 and not use.job.server:
        return _named("compute")
    if is_drawing or (power >= 40 and (traffic or 0) >= 15):
        return Diagnosis(
            "unknown", f"at work, with no sign of a fault; {_NO_UNITS}", is_healthy=True
        )
    return None


def _fills_little(use: JobUse) -> bool:
    if (sm := use.reading("sm_activity_percent")) is not None:
        return sm <= 0.4 * use.percent and (use.reading("dram_activity_percent") or 0) <= 20
    power, traffic = use.power_percent, use.reading("memory_bandwidth_percent")
    return power is not None and traffic is not None and power <= 35 and traffic <= 10


def _serving(use: JobUse, server: ServerReadings, found: Diagnosis | None) -> Diagnosis:
    """Judge an inference server. Its pauses and its busy main thread are no fault."""
    rests = all(each.rests for each in use.devices)
    if server.spilled_percent:
        share = units.percent(server.spilled_percent)
        advice = "a smaller model or context, or more free memory on the device"
        if rests and (use.cpu_percent or 0) < 100:
            return Diagnosis("requests", f"waiting for requests, with {share} on the CPU", advice)
        return Diagnosis("cpu", f"running {share} of its model on the CPU", advice)
    busy = _busy(use, _NOT_TAKEN)
    found = found or (busy if busy and busy.is_healthy else None)
    if not found and _has_room(use, server):
        return _named("requests")
    found = found or _spinning(use) or busy or _unsettled(use, None)
    is_full = server.preemptions or (server.kv_cache_percent or 0) >= _FULL_CACHE_PERCENT
    if is_full and server.requests_waiting:
        advice = "more memory for the KV cache, or a shorter context: requests wait for room in it"
        return Diagnosis(found.limit, found.summary, advice)
    return found


def _has_room(use: JobUse, server: ServerReadings) -> bool:
    # A model that is partly on the CPU leaves the device nearly at rest, too.
    if (use.cpu_percent or 0) >= 200 or (server.requests_waiting or 0) >= 1:
        return False
    if (running := server.requests_running) is None:
        return all(4 * each.stats.resting_ticks >= (each.stats.ticks or 1) for each in use.devices)
    return running < 1 or (running < _FEW_REQUESTS and use.working_percent >= 50)


def _unsettled(use: JobUse, host: HostReadings | None) -> Diagnosis:
    """Say what is known where no cause was found. `host` is None for a server."""
    resting = [each for each in use.devices if each.rests]
    ask = None if not host or host.main_threads else f"accmon why {use.job.pid or min(use.pids)}"
    if len(resting) == len(use.devices) and host:
        summary = f"doing nothing on {names(resting)}"
        if len(use.pids) > 1 and not host.stacks:
            doubt = "its ranks rest, or wait for each other; its stacks would show which"
            return Diagnosis("unknown", f"{summary}: {doubt}", ask)
        if (use.cpu_percent or 0) >= 50:
            return Diagnosis("idle", f"{summary}, while it is busy on the CPU", ask)
        return Diagnosis("idle", summary, "ending it, if it is not waiting for something")
    if shared := [each for each in use.devices if each.others_percent > DESKTOP_PERCENT]:
        taken = units.percent(mean(each.others_percent for each in shared))
        summary = f"sharing {names(shared)} with {use.neighbours}, which takes {taken} of the time"
        return Diagnosis(
            "unknown", summary, "a device of its own: a shared one's readings mix all of its jobs"
        )
    if unmeasured := [each for each in use.devices if each.percent is None]:
        summary = f"on {names(unmeasured)}, where the driver does not measure its share"
        if not all(each.place.alone for each in unmeasured):
            summary += f", beside {use.neighbours}"
        return Diagnosis("unknown", summary)
    summary = f"working {use.percent_in_words}"
    if resting and (working := [each for each in use.devices if not each.rests]):
        summary = f"working on {names(working)}, and doing nothing on {names(resting)}"
    if host and host.stacks:
        return Diagnosis("unknown", f"{summary}; no known cause fits, but its lines may show why")
    if not ask:
        return Diagnosis("unknown", f"{summary}; the readings do not show why")
    return Diagnosis("unknown", f"{summary}; its stacks may show why", ask)
