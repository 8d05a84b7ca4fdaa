"""Seeded families of synthetic jobs, sick and healthy. None is a measurement.

This runs a wider sweep than the tests do, with that many seeds for each family:

    .venv/bin/python -m tests.traces 100
"""

import math
import sys
from collections import Counter
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.model.snapshot import Loader
from accmon.model.times import instant
from accmon.model.wire import encode
from tests.snapshots import GIB, START, gpu, process, snapshot

LAUNCHER = 500
# When a sick pattern, or a healthy job's unusual phase, begins.
ONSET = 600
LENGTH = ONSET + 20 * 60


class Rank(NamedTuple):
    """One worker, on a device of its own, at one moment."""

    load: float = 92
    gib: float = 20
    # Whether its kernels only wait for another rank.
    spins: bool = False
    megahertz: int = 1410
    reasons: tuple = ()
    cpu: float | None = 100
    parents: tuple = (f"{LAUNCHER} torchrun", "400 bash", "1 systemd")
    # Bytes a second, from the host.
    copies: int = 20 * 10**6
    loader: Loader | None = None


WORKING, RESTING, SPINNING = Rank(), Rank(0), Rank(100, spins=True)
SATURATED = Loader(2, 99, 1)


def after_onset(sick, healthy=WORKING, seconds=math.inf):
    return lambda t, n: sick(t, n) if ONSET <= t < ONSET + seconds else healthy


def bursts(period, duty, **more):
    return lambda t, n: Rank(92 if t % period < duty * period else 0, **more)


# Each takes a Random, and gives a function from the second and the rank's number to a Rank.
def idle(chance):
    cpu = chance.choice([0, 100])
    return after_onset(lambda t, n: Rank(0, cpu=cpu))


def unused_device(chance):
    used = chance.randint(1, 3)
    return lambda t, n: WORKING if n < used and t >= ONSET else RESTING if t > 1 else Rank(20)


def imbalance(chance):
    load = chance.uniform(10, 45)
    return after_onset(lambda t, n: Rank(load) if n == 2 else WORKING)


def starved(chance):
    return after_onset(bursts(chance.uniform(4, 120), chance.uniform(0.2, 0.5)))


def stalled(chance):
    resting = chance.choice([None, 1])
    return after_onset(lambda t, n: RESTING if n == resting else SPINNING)


def memory_growth(chance):
    rate, step = chance.uniform(0.03, 0.6) / 60, chance.uniform(1, 90)
    return after_onset(lambda t, n: Rank(gib=20 + rate * step * ((t - ONSET) // step)))


def throttled(chance):
    reason = chance.choice(["thermal limit", "hardware thermal slowdown", "power brake"])
    slow = Rank(megahertz=chance.randint(300, 1150), reasons=("power limit", reason))
    return after_onset(lambda t, n: slow if n == 0 else WORKING)


def orphaned(chance):
    adopted = chance.choice([("1 systemd",), ("300 systemd", "1 systemd")])
    return after_onset(lambda t, n: Rank(parents=adopted))


def compiles(chance):
    seconds = chance.uniform(60, 660)
    return lambda t, n: RESTING if t < seconds + 10 * n else WORKING


def warms_its_allocator(chance):
    seconds = chance.uniform(30, 900)
    shape = chance.choice([lambda x: min(x, 1), lambda x: 1 - math.exp(-x)])
    return lambda t, n: Rank(gib=5 + 25 * shape(t / seconds))


def fills_and_frees_memory(chance):
    period = chance.uniform(20, 500)
    return lambda t, n: Rank(gib=10 + 8 * (t % period) / period)


def saves_checkpoints(chance):
    period, others = chance.uniform(30, 900), chance.choice([RESTING, SPINNING])
    pause = chance.uniform(0.05, 0.25) * period
    return lambda t, n: WORKING if t % period >= pause else others if n else RESTING


def evaluates_on_one_rank(chance):
    others = chance.choice([RESTING, SPINNING])
    return after_onset(lambda t, n: others if n else WORKING, seconds=chance.uniform(60, 1100))


def runs_at_the_power_limit(chance):
    capped = Rank(99, megahertz=chance.randint(800, 1300), reasons=("power limit",))
    return after_onset(lambda t, n: capped)


def is_warm_and_loses_no_speed(chance):
    warm = Rank(megahertz=chance.randint(1300, 1410), reasons=("thermal limit",))
    return after_onset(lambda t, n: warm)


def is_light(chance):
    loads = [chance.uniform(2, 25) for _ in range(4)]
    return lambda t, n: Rank(loads[n])


def serves_a_changing_demand(chance):
    period = chance.uniform(3, 60)
    return lambda t, n: Rank(45 + 25 * math.sin(t / period) + 10 * math.sin(t / 2.3))


def serves_a_request_now_and_then(chance):
    period = chance.uniform(60, 300)
    return lambda t, n: Rank(80 if t % period < 3 else 1)


def works_in_phases(chance):
    """As in reinforcement learning, which frees its cache while the CPUs score the answers."""
    period, duty = chance.uniform(100, 280), chance.uniform(0.42, 0.6)
    return lambda t, n: (
        Rank(90, chance.uniform(26, 32)) if t % period < duty * period else Rank(0, 12)
    )


def only_copies(chance):
    """But for PCIe, it reads as a rank that waits."""
    copying = Rank(100, spins=True, copies=chance.randint(3, 25) * 10**9)
    return after_onset(lambda t, n: copying)


def computes_rewards(chance):
    """Reinforcement learning whose CPU phase takes most of the time."""
    period = chance.uniform(100, 200)
    return after_onset(lambda t, n: Rank(90, 30) if t % period < 0.2 * period else Rank(0, 12))


def lacks_data_steadily(chance):
    held_back = Rank(chance.uniform(10, 55), loader=SATURATED)
    return after_onset(lambda t, n: held_back)


def trickles(chance):
    period = chance.uniform(15, 40)
    return after_onset(lambda t, n: Rank(20 if t % period < 1 else 0))


def hangs_from_the_start(chance):
    spinning = chance.randint(1, 3)
    return lambda t, n: SPINNING if n < spinning else RESTING


def crawls(chance):
    reasons = chance.choice([("power limit",), (), None])
    return after_onset(lambda t, n: Rank(100, spins=True, megahertz=210, reasons=reasons))


def has_busy_workers_that_keep_up(chance):
    fed = Rank(chance.uniform(92, 100), loader=Loader(8, chance.randint(20, 100), 0))
    return lambda t, n: fed


def is_light_with_resting_workers(chance):
    light = Rank(chance.uniform(10, 55), loader=Loader(4, chance.randint(0, 60), 5))
    return lambda t, n: light


SICK = [idle, unused_device, imbalance, starved, stalled, memory_growth, throttled, orphaned]
HEALTHY = [
    compiles,
    warms_its_allocator,
    fills_and_frees_memory,
    saves_checkpoints,
    evaluates_on_one_rank,
    runs_at_the_power_limit,
    is_warm_and_loses_no_speed,
    is_light,
    serves_a_changing_demand,
    serves_a_request_now_and_then,
    works_in_phases,
    only_copies,
    has_busy_workers_that_keep_up,
    is_light_with_resting_workers,
]
# Further sick families, each with its kind and the second at which it begins.
ALSO_SICK = {
    computes_rewards: ("starved", ONSET),
    lacks_data_steadily: ("starved", ONSET),
    trickles: ("starved", ONSET),
    hangs_from_the_start: ("stalled", 0),
    crawls: ("throttled", ONSET),
}
FAMILIES = [*SICK, *ALSO_SICK, *HEALTHY]


def trace(rank_at, interval=30, length=LENGTH, ranks=4, noise=0, has_means=True, seed=0):
    """The snapshots of one job, "train". Without means, a tick has only its last moment's load."""
    chance, born = Random(seed), instant(START)

    def noisy(rank):
        if not rank.load or rank.spins:
            return rank.load
        return round(min(max(rank.load + chance.uniform(-noise, noise), 1), 100))

    for second in range(0, length + 1, interval):
        devices, rows = [], []
        for n in range(ranks):
            rank = rank_at(second, n)
            moments = range(max(second - interval + 1, 0), second) if has_means else ()
            loads = [noisy(rank_at(t, n)) for t in moments] + [noisy(rank)]
            mean, size = round(sum(loads) / len(loads), 1), int(rank.gib * GIB)
            readings = {
                "power_watts": (90 if rank.spins else 60 + 3 * loads[-1]) + chance.uniform(-3, 3),
                "power_limit_watts": 400,
                "memory_bandwidth_percent": 0 if rank.spins else round(loads[-1] / 2),
                "memory_used_bytes": size,
                "pcie_rx_bytes_per_second": rank.copies,
                "sm_clock_hertz": rank.megahertz * 10**6,
                "sm_clock_max_hertz": 1410 * 10**6,
                "throttle_reasons": rank.reasons,
                "temperature_celsius": 87 if rank.reasons else 60,
            }
            if has_means:
                readings |= {"utilization_mean_percent": mean}
                readings |= {"utilization_peak_percent": max(loads)}
            devices.append(gpu(n, loads[-1], **readings))
            own = {"started": born, "device_memory_bytes": size, "parents": rank.parents}
            own |= {"cpu_percent": rank.cpu, "loader": rank.loader}
            rows.append(process("train", None, n, 600 + n, **own))
        whole = snapshot(second, devices, rows, interval_seconds=interval)
        yield replace(whole, jobs=(replace(whole.jobs[0], pid=LAUNCHER),))


def troubled():
    """An hour on two devices: starved, then idle, then starved again and hot."""

    def rank_at(t, n):
        if 1000 <= t < 2200:
            return RESTING
        hot = {"megahertz": 900, "reasons": ("thermal limit",)} if t > 2800 else {}
        return bursts(23, 0.4, **hot)(t, n)

    return list(trace(rank_at, interval=10, length=3600, ranks=2))


def first_found(snapshots):
    """The second at which each kind was first reported."""
    accounts, found = HostAccounts(), {}
    for each in snapshots:
        for job in accounts.add(each).jobs:
            for finding in job.findings:
                found.setdefault(finding.kind, each.timestamp - START)
    return found


def outcome(family, seed, interval, has_means):
    """One of "right", "missed" (within 15 minutes) and "accused"."""
    chance = Random(f"{family.__name__} {seed}")
    noise = chance.uniform(0, 8)
    found = first_found(trace(family(chance), interval, LENGTH, 4, noise, has_means, seed))
    kind, onset = ALSO_SICK.get(family, (family.__name__, ONSET))
    when = found.pop(kind, math.inf)
    if found or when < onset:
        return f"accused of {', '.join(found)}"
    return "missed" if family not in HEALTHY and when > onset + 15 * 60 else "right"


def sweep(seeds):
    intervals = 1, 2, 5, 10, 15, 30, 60, 120
    for family in FAMILIES:
        for has_means in (True, False):
            counts = Counter()
            for seed in range(seeds):
                interval = intervals[seed % len(intervals)]
                told = outcome(family, seed, interval, has_means)
                counts[told if told == "right" else f"{told} at {interval} s"] += 1
            print(family.__name__, "with means" if has_means else "without", dict(counts))


if __name__ == "__main__":
    families = {each.__name__: each for each in FAMILIES}
    if family := families.get(sys.argv[1]):
        print(*map(encode, trace(family(Random(0)), interval=10)), sep="\n")
    else:
        sweep(int(sys.argv[1]))
