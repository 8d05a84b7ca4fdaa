"""The rules about a job's other readings: stalled, memory_growth and throttled."""

from itertools import pairwise

from accmon.accounts.findings.case import Case, Part, mean, minutes_in, names, split
from accmon.accounts.findings.minutes import Use
from accmon.formatting import units
from accmon.model.snapshot import Finding

_WARM_UP_SECONDS = 5 * 60
_LEAST_GROWTH_MIB = 128
# No healthy phase of a job looks like it, so it need not last as long as the others.
_THROTTLED_SECONDS = 5 * 60
# Copies read 100% at idle power too. An H100 that only copies moves 7 to 16 GB/s.
_COPYING_MIB_PER_SECOND = 1024


def stalled(case: Case) -> Finding | None:
    spinning = [part for part in case.parts if any(_spins(part, use) for use in part.uses[-3:])]
    if not spinning:
        return None
    # With no fall to go by, only several devices that spin together say enough.
    if len(spinning) == 1 and not _has_fallen(spinning[0], spinning[0].known[-1]):
        return None
    # The rank that the others wait for may rest. If it works, it is evaluating or saving.
    shows = [
        all(_spins(part, part.uses[n]) for part in spinning)
        and all(_spins(part, part.uses[n]) or _rests(part.uses[n]) for part in case.parts)
        for n in range(len(case.minutes))
    ]
    if not case.lasts("stalled", shows) or not ("stalled" in case.standing or all(shows)):
        return None
    uses = [use for part in spinning for use in part.known if _spins(part, use)]
    watts = units.watts(mean(use.most_watts or 0 for use in uses))
    earlier = [part.past.working_watts or 0 for part in spinning]
    if all(_has_fallen(part, part.known[-1]) for part in spinning):
        watts += f", down from {units.watts(mean(earlier))},"
    traffic = max(use.most_traffic_percent or 0 for use in uses)
    summary = (
        f"Reads {units.percent(mean(use.percent for use in uses))} on {names(spinning)}, yet power "
        f"is flat at {watts} and memory traffic at {units.percent(traffic)}: likely a hung "
        "collective. Look at each rank's stack, as with py-spy dump, and restart it."
    )
    return case.finding("stalled", spinning, summary)


def may_be_stalled(case: Case) -> bool:
    """Whether the last minute looked like a hang."""
    return all(_spins(part, part.uses[-1]) or _rests(part.uses[-1]) for part in case.parts)


def _rests(use: Use | None) -> bool:
    return use is not None and not use.peak_percent


def _spins(part: Part, use: Use | None) -> bool:
    if use is None or use.percent < 95 or use.most_watts is None or use.least_watts is None:
        return False
    if use.least_watts < 0.75 * use.most_watts:
        return False
    if (use.most_pcie_mib_per_second or 0) >= _COPYING_MIB_PER_SECOND:
        return False
    limit = part.place.device.power_limit_watts
    is_low = limit is not None and use.most_watts <= 0.35 * limit
    return _has_fallen(part, use) or (is_low and use.most_traffic_percent == 0)


def _has_fallen(part: Part, use: Use) -> bool:
    watts, traffic = part.past.working_watts, part.past.working_traffic_percent
    if not watts or not traffic or use.most_watts is None or use.most_traffic_percent is None:
        return False
    return use.most_watts <= 0.65 * watts and use.most_traffic_percent <= min(5, traffic / 4)


def memory_growth(case: Case) -> Finding | None:
    rates = [(part, rate) for part in case.parts if (rate := _growth(case, part))]
    if not rates:
        return None
    age = case.snapshot.age_of(case.job) or case.job.elapsed_seconds
    if age is None or age - (case.now - case.minutes[0].start) < _WARM_UP_SECONDS:
        return None
    parts = [part for part, _ in rates]
    left = [
        (max(device.memory_total_bytes - device.memory_used_bytes, 0) / rate, device.label)
        for part, rate in rates
        if (device := part.place.device).memory_total_bytes and device.memory_used_bytes
    ]
    full = "the free memory is not known"
    if left:
        seconds, label = min(left)
        full = f"at that rate {label} will be full in {units.duration(seconds)}"
    summary = (
        f"Its memory on {names(parts)} grows by {units.size(60 * max(r for _, r in rates))} a "
        f"minute, and {full}. Look for tensors that are kept from step to step."
    )
    return case.finding("memory_growth", parts, summary)


def _growth(case: Case, part: Part) -> float | None:
    """In bytes a second, where it is steady. A minute's least ignores what comes and goes."""
    points = [
        (minute.start, use.least_mib)
        for minute in case.minutes
        if (use := minute.uses.get(part.place.device.id)) and use.least_mib is not None
    ]
    if len(points) < max(0.8 * len(case.minutes), 3):
        return None
    sizes = [size for _, size in points]
    gain, seconds = sizes[-1] - sizes[0], points[-1][0] - points[0][0]
    if gain < _LEAST_GROWTH_MIB / 2 or seconds <= 0:
        return None
    standing = case.standing.get("memory_growth")
    if standing and part.place.device.id in standing.devices:
        return (gain << 20) / seconds if sizes[-1] > sizes[len(sizes) // 2] else None
    steps = [after - before for before, after in pairwise(sizes)]
    floors = [min(quarter) for quarter in split(sizes, min(len(sizes), 4))]
    gains = [after - before for before, after in pairwise(floors)]
    is_steady = (
        gain >= _LEAST_GROWTH_MIB
        and -sum(step for step in steps if step < 0) <= gain / 10
        and len([step for step in steps if step > 0]) >= 0.45 * len(steps)
        and min(gains) >= max(gains) / 3
        and min(gains) > 0
        # An allocator that is warming up grows ever more slowly, or has stopped.
        and gains[-1] >= 0.7 * gains[0]
        and sum(steps[-2:]) > 0
    )
    return (gain << 20) / seconds if is_steady else None


def throttled(case: Case) -> Finding | None:
    braked = [part for part in case.parts if part.past.last_brake]
    if not braked or (count := minutes_in(case.minutes, _THROTTLED_SECONDS)) is None:
        return None
    parts = [
        part
        for part in braked
        if case.lasts("throttled", [_is_slowed(part, use) for use in part.uses[-count:]])
    ]
    if not parts:
        return None
    clocks = [
        (mean(use.megahertz for use in part.uses[-count:] if use and _is_slowed(part, use)), part)
        for part in parts
    ]
    megahertz, slowest = min(clocks, key=lambda each: each[0])
    device, brake = slowest.place.device, slowest.past.last_brake or ""
    usual = slowest.past.free_megahertz or (device.sm_clock_max_hertz or 0) / 1e6
    heat = device.temperature_celsius
    advice = "its cooling" if "thermal" in brake else "its power supply, cables and cooling"
    summary = (
        f"Runs at {units.hertz(megahertz * 1e6)} in place of {units.hertz(usual * 1e6)} on "
        f"{names(parts)}, held by the {brake}"
        f"{'' if heat is None else ' at ' + units.celsius(heat)}. Check {advice}."
    )
    return case.finding("throttled", parts, summary, case.minutes[-count].start)


def _is_slowed(part: Part, use: Use | None) -> bool:
    if use is None or not use.braked_samples or use.braked_samples < use.clock_samples / 3:
        return False
    if part.past.free_megahertz:
        return use.megahertz <= 0.88 * part.past.free_megahertz
    # Many cards never reach their highest clock, so it takes a greater loss against that.
    return use.megahertz <= 0.8 * (part.place.device.sm_clock_max_hertz or 0) / 1e6
