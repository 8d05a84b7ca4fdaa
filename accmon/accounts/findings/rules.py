"""The rules that find what is wrong with a job. docs/keys.md states them.

To add one, add its kind to `FindingKind` in model/snapshot.py, and a function under `@_rule` here.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import sqrt
from operator import attrgetter
from statistics import median
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from accmon.accounts.findings.rule_input import (
    BURST_PERCENT,
    COPYING_BYTES_PER_SECOND,
    LASTING_SECONDS,
    DeviceWindow,
    Minute,
    MinuteStats,
    RuleInput,
    is_slowed,
    minutes_in,
)
from accmon.accounts.limit.readings import Diagnosis
from accmon.accounts.limit.rule import clock_suspects, judge
from accmon.accounts.limit.use import JobUse, mean, use_of
from accmon.accounts.utilization import CLEAR_WORK_PERCENT, DESKTOP_BYTES
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import NOTABLE_MEMORY_BYTES
from accmon.model.snapshot import SCHEDULER_KINDS, Finding, FindingKind
from accmon.model.times import instant

# Opening a device and setting up a communicator run a few kernels.
_SETTING_UP_SECONDS = 3
# A job that works less than this, and is no server, wastes its device however it waits.
_TRICKLE_PERCENT = 2.5
# A job that waits for its data is starved once it works no more than this.
_STARVED_PERCENT = 65
_WARM_UP_SECONDS = 5 * 60
_LEAST_GROWTH_MIB = 128
# No healthy phase of a job looks like it, so it need not last as long as the others.
_THROTTLED_SECONDS = 5 * 60
# Workers may take a while to follow their launcher.
_ORPHANED_SECONDS = 110
_PIDS_NAMED = 8
# A job that is idle or hung is uneven too, which would only distract.
_STOPPED: tuple[FindingKind, ...] = ("idle", "stalled")

_Item = TypeVar("_Item")


class _Pattern(NamedTuple):
    """What a rule has found."""

    windows: Sequence[DeviceWindow]
    # The evidence in numbers, and what to try.
    summary: str
    began: float | None = None


_Check = Callable[[RuleInput], _Pattern | None]


class _Rule(NamedTuple):
    check: _Check
    # It is left out for a job that has one of these. Their rules must come earlier in this file.
    unless: tuple[FindingKind, ...]
    # Whether it is applied before the job has been watched for LASTING_SECONDS.
    is_quick: bool


RULES: dict[FindingKind, _Rule] = {}


def apply(given: RuleInput, earlier: Sequence[Finding]) -> tuple[Finding, ...]:
    """The job's findings now. `earlier` are those of a minute ago."""
    standing = {finding.kind: finding for finding in earlier}
    is_long_enough = minutes_in(given.minutes, LASTING_SECONDS) is not None
    found: dict[FindingKind, Finding] = {}
    for kind, rule in RULES.items():
        if (is_long_enough or rule.is_quick) and found.keys().isdisjoint(rule.unless):
            given = replace(given, standing=standing.get(kind))
            if pattern := rule.check(given):
                since = instant(given.since(pattern.began))
                ids = tuple(window.device.id for window in pattern.windows)
                found[kind] = Finding(kind, since, ids, pattern.summary)
    return tuple(sorted(found.values(), key=attrgetter("since", "kind")))


def _rule(
    kind: FindingKind, unless: tuple[FindingKind, ...] = (), is_quick: bool = False
) -> Callable[[_Check], _Rule]:
    return lambda check: RULES.setdefault(kind, _Rule(check, unless, is_quick))


@_rule("idle")
def _idle(given: RuleInput) -> _Pattern | None:
    windows = [window for window in given.windows if window.rows]
    if not windows or given.last_worked > given.minutes[0].start:
        return None
    if any(window.device.reports_hang for window in windows):
        return None
    draws = any("G" in row.type for window in windows for row in window.rows)
    least_mib = (DESKTOP_BYTES if draws else NOTABLE_MEMORY_BYTES) >> 20
    shows = [
        all(minutes) and sum(stats.least_mib or 0 for stats in minutes) >= least_mib
        for minutes in zip(*(window.minutes for window in windows), strict=True)
    ]
    held = sum(window.place.held_bytes or 0 for window in windows)
    if not held or not given.lasts(shows) or not (given.standing or all(shows)):
        return None
    began = max(given.last_worked, given.minutes[0].start - 60)
    lasted = units.duration(given.now - given.since(began))
    usual = sum(
        each.baseline.idle_mib << 20 if each.baseline.idle_lead else each.place.held_bytes or 0
        for each in windows
    )
    holds = f"Holds {units.size(held)} on {_names(windows)}"
    if abs(usual - held) > held / 5:
        holds = f"Held {units.size(usual)} on {_names(windows)} ({units.size(held)} now)"
    summary = (
        f"{holds}, and has done no work for {lasted}. "
        "End it, or have it free its memory, if it is not waiting for something."
    )
    return _Pattern(windows, summary, began)


@_rule("stalled", unless=("idle",), is_quick=True)
def _stalled(given: RuleInput) -> _Pattern | None:
    windows = given.windows
    if hung := [each for each in windows if each.device.reports_hang]:
        summary = f"Its runtime reports a hang on {_names(hung)}. Check its hosts, and restart it."
        return _Pattern(hung, summary, given.now)
    if minutes_in(given.minutes, LASTING_SECONDS) is None:
        return None
    spinning = [each for each in windows if any(_spins(each, stats) for stats in each.minutes[-3:])]
    if not spinning:
        return None
    # With no fall to go by, it takes several devices that spin, or several ranks.
    is_lone = len(spinning) == 1 and not _has_ranks(windows)
    if is_lone and not _has_fallen(spinning[0], spinning[0].known[-1]):
        return None
    # The rank that the others wait for may rest. If it works, it is evaluating or saving.
    shows = [
        all(_spins(each, each.minutes[n]) for each in spinning) and _may_be_stalled(windows, n)
        for n in range(len(given.minutes))
    ]
    if not given.lasts(shows) or not (given.standing or all(shows)):
        return None
    minutes = [stats for window in spinning for stats in window.known if _spins(window, stats)]
    watts = units.watts(mean(stats.most_watts or 0 for stats in minutes))
    earlier = [window.baseline.working_watts or 0 for window in spinning]
    if all(_has_fallen(window, window.known[-1]) for window in spinning):
        watts += f", down from {units.watts(mean(earlier))},"
    traffic = max(stats.most_traffic_percent or 0 for stats in minutes)
    may_copy = all(stats.most_pcie_mib_per_second is None for stats in minutes)
    summary = (
        f"Reads {units.percent(_mean_percent(minutes))} on {_names(spinning)}, yet power "
        f"is flat at {watts} and memory traffic at {units.percent(traffic)}: likely a hung "
        f"collective{', unless it only copies' if may_copy else ''}. "
        f"{_why(given)} shows where each rank is; restart it if they are stuck."
    )
    return _Pattern(spinning, summary)


def _has_ranks(windows: Sequence[DeviceWindow]) -> bool:
    return len({row.pid for window in windows for row in window.rows}) > 1


def _may_be_stalled(windows: Sequence[DeviceWindow], n: int) -> bool:
    """Whether that minute looked like a hang."""
    return all(_spins(each, each.minutes[n]) or _rests(each.minutes[n]) for each in windows)


def _rests(stats: MinuteStats | None) -> bool:
    return stats is not None and not stats.peak_percent


def _spins(window: DeviceWindow, stats: MinuteStats | None) -> bool:
    if stats is None or stats.percent < 95 or stats.most_watts is None or stats.least_watts is None:
        return False
    if stats.least_watts < 0.75 * stats.most_watts:
        return False
    # Copies, and a clock at its lowest, draw little power too.
    if (stats.most_pcie_mib_per_second or 0) << 20 >= COPYING_BYTES_PER_SECOND:
        return False
    if stats.crawling_samples:
        return False
    limit = window.device.power_limit_watts
    is_low = limit is not None and stats.most_watts <= 0.35 * limit
    return _has_fallen(window, stats) or (is_low and stats.most_traffic_percent == 0)


def _has_fallen(window: DeviceWindow, stats: MinuteStats) -> bool:
    watts, traffic = window.baseline.working_watts, window.baseline.working_traffic_percent
    if not watts or not traffic or stats.most_watts is None or stats.most_traffic_percent is None:
        return False
    return stats.most_watts <= 0.65 * watts and stats.most_traffic_percent <= min(5, traffic / 4)


@_rule("unused_device", unless=_STOPPED)
def _unused_device(given: RuleInput) -> _Pattern | None:
    if len(given.windows) < 2:
        return None
    if _has_ranks(given.windows) and _may_be_stalled(given.windows, -1) and not given.standing:
        return None
    unused = [window for window in given.windows if _is_unused(window)]
    others = [window for window in given.windows if not _is_unused(window) and _has_worked(window)]
    if not unused or not others:
        return None
    shows = [
        all(window.minutes[n] for window in unused)
        and any(stats.peak_percent for window in others if (stats := window.minutes[n]))
        for n in range(len(given.minutes))
    ]
    if not given.lasts(shows):
        return None
    summary = (
        f"Works on {_names(others)} at {units.percent(_mean_percent(others))}, "
        f"and has done nothing on {_names(unused)} for "
        f"{units.duration(given.now - given.since())}. "
        "Ask for fewer devices, or start a worker on each."
    )
    return _Pattern(unused, summary)


def _has_worked(window: DeviceWindow) -> bool:
    return window.baseline.busy_seconds > _SETTING_UP_SECONDS and bool(window.known)


def _is_unused(window: DeviceWindow) -> bool:
    if window.baseline.busy_seconds > _SETTING_UP_SECONDS:
        return False
    return bool(window.known) and not any(stats.peak_percent for stats in window.known)


@_rule("imbalance", unless=_STOPPED)
def _imbalance(given: RuleInput) -> _Pattern | None:
    if _may_be_stalled(given.windows, -1):
        return None
    windows = [window for window in given.windows if window.known and not _is_unused(window)]
    if len(windows) < 2:
        return None
    busiest = max(window.percent for window in windows)
    low = [window for window in windows if _is_far_below(window.percent, busiest)]
    rest = [window for window in windows if not _is_far_below(window.percent, busiest)]
    # One rank that works while the others rest is evaluating, or saving.
    if not low or len(low) > len(rest):
        return None
    if len(rest) == 1 and not all(stats.peak_percent for stats in low[0].known[1:-1]):
        return None
    usual = [
        median(percents) if (percents := [stats.percent for stats in minutes if stats]) else None
        for minutes in zip(*(window.minutes for window in rest), strict=True)
    ]

    def shows(window: DeviceWindow) -> list[bool]:
        return [
            stats is not None and level is not None and stats.percent <= 0.75 * level and level > 0
            for stats, level in zip(window.minutes, usual, strict=True)
        ]

    level = _mean_percent(rest)
    low = [each for each in low if _is_far_below(each.percent, level) and given.lasts(shows(each))]
    if not low:
        return None
    summary = (
        f"Works at {units.percent(_mean_percent(low))} on {_names(low)}, and at "
        f"{units.percent(level)} on {_names(rest)}. {_remedy(low)}"
    )
    return _Pattern(low, summary)


def _remedy(low: Sequence[DeviceWindow]) -> str:
    if shared := [each for each in low if each.place.others_percent >= CLEAR_WORK_PERCENT]:
        taken = mean(each.place.others_percent for each in shared)
        return (
            f"Other work takes {units.percent(taken)} of "
            f"{_names(shared)}: give each rank a device of its own."
        )
    return "Check how the data or the layers are split, and that rank's input."


def _is_far_below(percent: float, other: float) -> bool:
    return percent <= 0.6 * other and other - percent >= 30


@_rule("starved", unless=_STOPPED)
def _starved(given: RuleInput) -> _Pattern | None:
    if given.job.server:
        return None
    used = [window for window in given.windows if not _is_unused(window)]
    is_steady = _trickles(given, used) or _lacks_data(given, used)
    if is_steady and (use := _use(given, used, given.minutes)):
        # The sums are of whole percentages, and it does work.
        how = f"on {_names(used)} for only {units.percent(use.working_percent or 0.5)}"
    elif used and all(_is_starved(window, bool(given.standing)) for window in used):
        minutes = [stats for window in used for stats in window.known]
        level = _burst_percent(minutes)
        waiting = units.percent(100 * _waiting_share(minutes, level))
        how = f"in bursts of {units.percent(level)} on {_names(used)}, and waits {waiting}"
    else:
        return None
    return _Pattern(used, f"Works {how} of the time. {_cause(given, used)}")


def _trickles(given: RuleInput, used: Sequence[DeviceWindow]) -> bool:
    """Whether it does a little work again and again, and holds its devices for that."""
    most = 2 * _TRICKLE_PERCENT if given.standing else _TRICKLE_PERCENT
    if not used or not all(each.known and each.percent <= most for each in used):
        return False
    if any(row.type != "C" for window in used for row in window.rows):
        return False
    peaks = [
        max(stats.peak_percent for stats in minutes)
        for minutes in zip(*(window.minutes for window in used), strict=True)
        if all(minutes) and sum(s.least_mib or 0 for s in minutes) >= NOTABLE_MEMORY_BYTES >> 20
    ]
    if len(peaks) < max(0.8 * len(given.minutes), 3):
        return False
    if given.job.kind in SCHEDULER_KINDS:
        return all(map(any, _split(peaks, 3)))
    # Any other job may be a service. That answers at full speed, or works lightly all the time.
    rests = any(stats.resting_ticks for window in used for stats in window.known)
    return rests and given.lasts([0 < peak < BURST_PERCENT for peak in peaks])


def _lacks_data(given: RuleInput, used: Sequence[DeviceWindow]) -> bool:
    """Steps far shorter than a tick make a steady reading, which only the host explains."""
    if not any(stats.most_loader_workers for window in used for stats in window.known):
        return False
    uses = [_use(given, used, [minute]) for minute in given.minutes]
    return given.lasts(
        [
            bool(use and use.is_measured and use.working_percent <= _STARVED_PERCENT and _seen(use))
            for use in uses
        ]
    )


def _use(
    given: RuleInput, windows: Sequence[DeviceWindow], minutes: Sequence[Minute]
) -> JobUse | None:
    baselines = {window.device.id: window.baseline for window in windows}
    return use_of(given.job, (window.place for window in windows), baselines, minutes)


def _seen(use: JobUse | None) -> Diagnosis | None:
    """The rule's answer, where it names a cause on the host."""
    found = use and judge(use)
    return found if found and found.limit in ("input", "cpu") else None


def _cause(given: RuleInput, used: Sequence[DeviceWindow]) -> str:
    if found := _seen(_use(given, used, given.minutes)):
        return f"It is {found.summary}. Try {found.advice}."
    why = _why(given)
    if all(map(_may_work_in_phases, used)):
        return f"It frees memory as it waits, so it may work in phases: {why} shows the other one."
    return f"What it waits for was not seen: {why} looks at its threads and stacks."


def _is_starved(window: DeviceWindow, is_standing: bool) -> bool:
    minutes = window.known
    bursts = sum(stats.bursts for stats in minutes)
    if bursts < (2 if is_standing else 4) or len(minutes) < max(0.8 * len(window.minutes), 3):
        return False
    ticks, level = sum(stats.ticks for stats in minutes), _burst_percent(minutes)
    waiting = _waiting_share(minutes, level)
    # Another phase may well take half of the time.
    if _may_work_in_phases(window) and waiting < (0.55 if is_standing else 0.7):
        return False
    thirds = _split(minutes, 3)
    if is_standing:
        is_going_on = any(stats.bursts for stats in minutes[len(minutes) // 2 :])
        return is_going_on and waiting >= 0.25 and _waiting_share(thirds[-1], level) >= 0.1
    # Without the driver's mean each tick is one glance, and a few may all fall on short pauses.
    has_means = window.device.utilization_mean_percent is not None
    margin = 0.05 if has_means else max(1.35 / sqrt(ticks), 0.05)
    return (
        0.3 + margin <= waiting <= 0.9
        # Utilisation that wanders between the two is not one of bursts and waits.
        and sum(stats.waiting_ticks + stats.burst_ticks for stats in minutes) >= 0.75 * ticks
        # A compilation and a checkpoint are long waits, but do not come again and again.
        and all(_waiting_share(third, level) >= 0.25 for third in thirds)
        and all(any(stats.bursts for stats in third) for third in thirds)
    )


def _may_work_in_phases(window: DeviceWindow) -> bool:
    """A job that waits for data keeps its memory. One that hands over to another phase frees it."""
    waiting, working = window.baseline.waiting_mib, window.baseline.working_mib
    if waiting is not None and working is not None:
        return waiting < 0.8 * working
    # Ticks a minute or more apart may all have fallen on one phase.
    return waiting != working and all(stats.ticks == 1 for stats in window.known)


def _burst_percent(minutes: Sequence[MinuteStats]) -> float:
    if ticks := sum(stats.burst_ticks for stats in minutes):
        return sum(stats.burst_percent_sum for stats in minutes) / ticks
    return mean(stats.peak_percent for stats in minutes if stats.peak_percent >= BURST_PERCENT)


def _waiting_share(minutes: Sequence[MinuteStats], burst_percent: float) -> float:
    percent = sum(stats.percent_sum for stats in minutes) / sum(stats.ticks for stats in minutes)
    return 1 - percent / burst_percent


@_rule("memory_growth")
def _memory_growth(given: RuleInput) -> _Pattern | None:
    rates = [(window, rate) for window in given.windows if (rate := _growth(given, window))]
    if not rates:
        return None
    age = given.snapshot.age_of(given.job) or given.job.elapsed_seconds
    if age is None or age - (given.now - given.minutes[0].start) < _WARM_UP_SECONDS:
        return None
    windows = [window for window, _ in rates]
    left = [
        (max(device.memory_total_bytes - device.memory_used_bytes, 0) / rate, device.label)
        for window, rate in rates
        if (device := window.device).memory_total_bytes and device.memory_used_bytes
    ]
    full = "the free memory is not known"
    if left:
        seconds, label = min(left)
        full = f"at that rate {label} will be full in {units.duration(seconds)}"
    summary = (
        f"Its memory on {_names(windows)} grows by {units.size(60 * max(r for _, r in rates))} a "
        f"minute, and {full}. Look for tensors that are kept from step to step."
    )
    return _Pattern(windows, summary)


def _growth(given: RuleInput, window: DeviceWindow) -> float | None:
    """In bytes a second, where it is steady. A minute's least ignores what comes and goes."""
    points = [
        (minute.start, stats.least_mib)
        for minute in given.minutes
        if (stats := minute.by_device.get(window.device.id)) and stats.least_mib is not None
    ]
    if len(points) < max(0.8 * len(given.minutes), 3):
        return None
    sizes = [size for _, size in points]
    gain, seconds = sizes[-1] - sizes[0], points[-1][0] - points[0][0]
    if gain < _LEAST_GROWTH_MIB / 2 or seconds <= 0:
        return None
    if given.standing and window.device.id in given.standing.devices:
        return (gain << 20) / seconds if sizes[-1] > sizes[len(sizes) // 2] else None
    steps = [after - before for before, after in pairwise(sizes)]
    floors = [min(quarter) for quarter in _split(sizes, min(len(sizes), 4))]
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


@_rule("throttled", is_quick=True)
def _throttled(given: RuleInput) -> _Pattern | None:
    slow = [each for each in given.windows if any(_is_slowed(each, s) for s in each.minutes[-3:])]
    if not slow or (count := minutes_in(given.minutes, _THROTTLED_SECONDS)) is None:
        return None
    windows = [
        window
        for window in slow
        if given.lasts([_is_slowed(window, stats) for stats in window.minutes[-count:]])
    ]
    if not windows:
        return None

    def slowed_megahertz(window: DeviceWindow) -> float:
        minutes = filter(None, window.minutes[-count:])
        return mean(stats.megahertz for stats in minutes if _is_slowed(window, stats))

    slowest = min(windows, key=slowed_megahertz)
    megahertz = slowed_megahertz(slowest)
    device, is_braked = slowest.device, any(s.braked_samples for s in slowest.known[-count:])
    brake = slowest.baseline.last_brake if is_braked else None
    # The driver's reason may be a power limit that the card is nowhere near.
    reason = f"held by the {brake}" if brake else "under full use"
    usual = slowest.baseline.free_megahertz or (device.sm_clock_max_hertz or 0) / 1e6
    heat = device.temperature_celsius
    summary = (
        f"Runs at {units.hertz(megahertz * 1e6)} in place of {units.hertz(usual * 1e6)} on "
        f"{_names(windows)}, {reason}"
        f"{'' if heat is None else ' at ' + units.celsius(heat)}. Check {clock_suspects(brake)}."
    )
    return _Pattern(windows, summary, given.minutes[-count].start)


def _is_slowed(window: DeviceWindow, stats: MinuteStats | None) -> bool:
    return is_slowed(stats, window.baseline, window.device)


@_rule("orphaned", is_quick=True)
def _orphaned(given: RuleInput) -> _Pattern | None:
    since = given.orphaned_since
    if since is None or given.now - since < _ORPHANED_SECONDS:
        return None
    devices = {row.device for row in given.orphans}
    windows = [window for window in given.windows if window.device.id in devices]
    sizes = [window.place.held_bytes for window in windows]
    held = "" if None in sizes else f"{units.size(sum(filter(None, sizes)))} on "
    pids = list(dict.fromkeys(row.pid for row in given.orphans))
    listed = " ".join(map(str, pids[:_PIDS_NAMED])) + (" ..." if len(pids) > _PIDS_NAMED else "")
    summary = (
        f"Its launcher has been gone for {units.duration(given.now - since)}, and left "
        f"{plural(len(pids), 'worker')} holding {held}{_names(windows)}. "
        f"If that was not meant, end {'it' if len(pids) == 1 else 'them'}: pid {listed}."
    )
    return _Pattern(windows, summary, since)


def _why(given: RuleInput) -> str:
    pids = (row.pid for window in given.windows for row in window.rows)
    return f"`accmon why {given.job.pid or next(pids, 'PID')}`"


def _split(items: Sequence[_Item], count: int) -> list[Sequence[_Item]]:
    return [items[n * len(items) // count : (n + 1) * len(items) // count] for n in range(count)]


def _mean_percent(periods: Sequence[DeviceWindow | MinuteStats]) -> float:
    return mean(each.percent for each in periods)


def _names(windows: Sequence[DeviceWindow]) -> str:
    return named(window.device for window in windows)
