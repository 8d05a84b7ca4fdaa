"""The rules about how much a job works: idle, unused_device, imbalance and starved."""

from collections.abc import Sequence
from math import sqrt
from statistics import median

from accmon.accounts.findings.case import Case, Part, mean, names, split
from accmon.accounts.findings.minutes import BURST_PERCENT, Use, held_bytes
from accmon.accounts.load import CLEAR_WORK_PERCENT, DESKTOP_BYTES, device_load
from accmon.formatting import units
from accmon.model.device import NOTABLE_MEMORY_BYTES
from accmon.model.snapshot import Finding

# Opening a device and setting up a communicator run a few kernels.
_SETTING_UP_SECONDS = 3
_BUSY_CORE_PERCENT = 85


def idle(case: Case) -> Finding | None:
    parts = [part for part in case.parts if part.place.rows]
    if not parts or case.last_worked > case.minutes[0].start:
        return None
    draws = any("G" in row.type for part in parts for row in part.place.rows)
    least_mib = (DESKTOP_BYTES if draws else NOTABLE_MEMORY_BYTES) >> 20
    shows = [
        all(uses) and sum(use.least_mib or 0 for use in uses) >= least_mib
        for uses in zip(*(part.uses for part in parts), strict=True)
    ]
    held = sum(held_bytes(part.place) or 0 for part in parts)
    if not held or not case.lasts("idle", shows) or not ("idle" in case.standing or all(shows)):
        return None
    began = max(case.last_worked, case.minutes[0].start - 60)
    lasted = units.duration(case.now - case.since("idle", began))
    summary = (
        f"Holds {units.size(held)} on {names(parts)}, and has done no work for {lasted}. "
        "End it, or have it free its memory, if it is not waiting for something."
    )
    return case.finding("idle", parts, summary, began)


def unused_device(case: Case) -> Finding | None:
    if len(case.parts) < 2:
        return None
    unused = [part for part in case.parts if _is_unused(part)]
    others = [part for part in case.parts if not _is_unused(part) and _has_worked(part)]
    if not unused or not others:
        return None
    shows = [
        all(part.uses[n] for part in unused)
        and any(use.peak_percent for part in others if (use := part.uses[n]))
        for n in range(len(case.minutes))
    ]
    if not case.lasts("unused_device", shows):
        return None
    summary = (
        f"Works on {names(others)} at {units.percent(mean(part.percent for part in others))}, "
        f"and has done nothing on {names(unused)} for "
        f"{units.duration(case.now - case.since('unused_device'))}. "
        "Ask for fewer devices, or start a worker on each."
    )
    return case.finding("unused_device", unused, summary)


def _has_worked(part: Part) -> bool:
    return part.past.busy_seconds > _SETTING_UP_SECONDS and bool(part.known)


def _is_unused(part: Part) -> bool:
    if part.past.busy_seconds > _SETTING_UP_SECONDS:
        return False
    return bool(part.known) and not any(use.peak_percent for use in part.known)


def imbalance(case: Case) -> Finding | None:
    parts = [part for part in case.parts if part.known and not _is_unused(part)]
    if len(parts) < 2:
        return None
    busiest = max(part.percent for part in parts)
    low = [part for part in parts if _is_far_below(part.percent, busiest)]
    rest = [part for part in parts if not _is_far_below(part.percent, busiest)]
    # One rank that works while the others rest is evaluating, or saving.
    if not low or len(low) > len(rest):
        return None
    if len(rest) == 1 and not all(use.peak_percent for use in low[0].known[1:-1]):
        return None
    usual = [
        median(percents) if (percents := [use.percent for use in uses if use]) else None
        for uses in zip(*(part.uses for part in rest), strict=True)
    ]

    def shows(part: Part) -> list[bool]:
        return [
            use is not None and level is not None and use.percent <= 0.75 * level and level > 0
            for use, level in zip(part.uses, usual, strict=True)
        ]

    level = mean(part.percent for part in rest)
    low = [
        part
        for part in low
        if _is_far_below(part.percent, level) and case.lasts("imbalance", shows(part))
    ]
    if not low:
        return None
    summary = (
        f"Works at {units.percent(mean(part.percent for part in low))} on {names(low)}, and at "
        f"{units.percent(level)} on {names(rest)}. {_remedy(low)}"
    )
    return case.finding("imbalance", low, summary)


def _remedy(low: Sequence[Part]) -> str:
    if shared := [part for part in low if _others_percent(part) >= CLEAR_WORK_PERCENT]:
        return (
            f"Other work takes {units.percent(mean(map(_others_percent, shared)))} of "
            f"{names(shared)}: give each rank a device of its own."
        )
    return "Check how the data or the layers are split, and that rank's input."


def _others_percent(part: Part) -> float:
    place = part.place
    whole, _ = device_load(place.device, fresh=True)
    return whole - place.load[0] if whole and place.load and not place.alone else 0


def _is_far_below(percent: float, other: float) -> bool:
    return percent <= 0.6 * other and other - percent >= 30


def starved(case: Case) -> Finding | None:
    parts = [part for part in case.parts if not _is_unused(part)]
    if not parts or not all(_is_starved(part, "starved" in case.standing) for part in parts):
        return None
    uses = [use for part in parts for use in part.known]
    level = _burst_percent(uses)
    summary = (
        f"Works in bursts of {units.percent(level)} on {names(parts)}, and waits "
        f"{units.percent(100 * _waiting_share(uses, level))} of the time. {_cause(case, uses)}"
    )
    return case.finding("starved", parts, summary)


def _is_starved(part: Part, is_standing: bool) -> bool:
    uses = part.known
    bursts = sum(use.bursts for use in uses)
    if bursts < (2 if is_standing else 4) or len(uses) < max(0.8 * len(part.uses), 3):
        return False
    if _may_work_in_phases(part):
        return False
    ticks, level = sum(use.ticks for use in uses), _burst_percent(uses)
    waiting = _waiting_share(uses, level)
    thirds = split(uses, 3)
    if is_standing:
        is_going_on = any(use.bursts for use in uses[len(uses) // 2 :])
        return is_going_on and waiting >= 0.25 and _waiting_share(thirds[-1], level) >= 0.1
    # Without the driver's mean each tick is one glance, and a few may all fall on short pauses.
    has_means = part.place.device.utilization_mean_percent is not None
    margin = 0.05 if has_means else max(1.35 / sqrt(ticks), 0.05)
    return (
        0.3 + margin <= waiting <= 0.9
        # A load that wanders between the two is not one of bursts and waits.
        and sum(use.waiting_ticks + use.burst_ticks for use in uses) >= 0.75 * ticks
        # A compilation and a checkpoint are long waits, but do not come again and again.
        and all(_waiting_share(third, level) >= 0.25 for third in thirds)
        and all(any(use.bursts for use in third) for third in thirds)
    )


def _may_work_in_phases(part: Part) -> bool:
    """A job that waits for data keeps its memory. One that hands over to another phase frees it."""
    waiting, working = part.past.waiting_mib, part.past.working_mib
    if waiting is not None and working is not None:
        return waiting < 0.8 * working
    # Ticks a minute or more apart may all have fallen on one phase.
    return waiting != working and all(use.ticks == 1 for use in part.known)


def _burst_percent(uses: Sequence[Use]) -> float:
    if ticks := sum(use.burst_ticks for use in uses):
        return sum(use.burst_percent_sum for use in uses) / ticks
    return mean(use.peak_percent for use in uses if use.peak_percent >= BURST_PERCENT)


def _waiting_share(uses: Sequence[Use], burst_percent: float) -> float:
    return 1 - sum(use.percent_sum for use in uses) / sum(use.ticks for use in uses) / burst_percent


def _cause(case: Case, uses: Sequence[Use]) -> str:
    host = case.snapshot.host.cpu_percent
    samples = sum(use.cpu_samples for use in uses)
    own = sum(use.cpu_percent_sum for use in uses) / samples if samples else None
    if own is not None and own >= _BUSY_CORE_PERCENT:
        return (
            f"Its CPUs are likely the limit, at {units.percent(own)} of a core: "
            "give it more cores or loader workers."
        )
    if host is not None and host >= _BUSY_CORE_PERCENT:
        return (
            f"The host's CPUs are likely the limit, at {units.percent(host)}: "
            "run less beside it, or prepare the data beforehand."
        )
    if own is None:
        return "Its CPU use is not known: check how it loads its data."
    return (
        f"Its own CPU is not the limit, at {units.percent(own)} of a core: "
        "check the disk, the network and its loader workers."
    )
