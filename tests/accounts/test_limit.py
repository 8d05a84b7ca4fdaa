"""The rule for what limits a job. The figures follow published readings of real GPUs."""

import pytest
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.limit.readings import HostReadings, MainStack, ServerReadings, ThreadUse
from accmon.model.device import Instance
from accmon.model.filters import Filters
from accmon.model.snapshot import Job, Loader
from accmon.recording import blobs
from tests.snapshots import GIB, fold, gpu, process, snapshot

QUIET = {"pcie_rx_bytes_per_second": 10**7, "pcie_tx_bytes_per_second": 10**7}
COPYING = {"pcie_rx_bytes_per_second": 15 * 10**9, "pcie_tx_bytes_per_second": 10**9}
EXCHANGING = {"pcie_rx_bytes_per_second": 8 * 10**9, "pcie_tx_bytes_per_second": 8 * 10**9}


def card(percent, power, traffic=None, **more):
    """Without GPM. Its power is in percent of the limit."""
    readings = {"power_watts": 7 * power, "power_limit_watts": 700}
    return gpu(0, percent, memory_bandwidth_percent=traffic, **(readings | QUIET | more))


def with_gpm(percent, sm, tensor, dram, fp32, power, **more):
    units = {"sm": sm, "tensor": tensor, "dram": dram, "fp32": fp32}
    return card(percent, power, **{f"{k}_activity_percent": v for k, v in units.items()}, **more)


def at_clock(megahertz, *reasons):
    clocks = {"sm_clock_hertz": megahertz * 10**6, "sm_clock_max_hertz": 3105 * 10**6}
    return clocks | {"throttle_reasons": reasons}


TRAINING, SPINNING, RESTING = with_gpm(100, 88, 58, 37, 3, 98), card(100, 20, 0), card(0, 17, 0)
FP32, ONE_THREAD = with_gpm(100, 97, 0, 8, 70, 98), with_gpm(100, 1, 0, 0, 0, 18)
HELD_BACK = card(22, 30, 8)


def ticks(devices, seconds=10, beside=(), job=(), start=0, **row):
    """The job "a", with a process on each device."""
    devices = [replace(each, id=f"GPU-{n}", index=n) for n, each in enumerate(devices)]
    row = {"cpu_percent": 100, "device_memory_bytes": 20 * GIB} | row
    rows = [process("a", **({"device": n, "pid": 7 + n} | row)) for n in range(len(devices))]
    ids = tuple(each.id for each in devices)
    whole = replace(Job("a", "process", "a.py", pid=7, devices=ids), **dict(job))
    moments = range(start, start + seconds + 1)
    return [snapshot(second, devices, [*rows, *beside], [whole]) for second in moments]


def diagnosed(*devices, host=None, server=None, **more):
    return fold(ticks(devices, **more)).diagnose("a", host, server, seconds=10)


@pytest.mark.parametrize(
    ("devices", "limit", "is_healthy"),
    [
        ([with_gpm(98, 95, 92, 25, 0, 100)], "compute", True),
        ([with_gpm(100, 98, 48, 15, 0, 100)], "compute", True),
        ([TRAINING] * 8, "compute", True),
        ([with_gpm(85, 64, 19, 32, 2, 78)] * 8, "compute", True),
        ([with_gpm(100, 98, 0, 2, 0, 95)], "compute", True),
        ([with_gpm(100, 88, 19, 86, 2, 100)], "memory_bandwidth", True),
        ([with_gpm(98, 85, 12, 40, 15, 90)], "unknown", True),
        ([FP32], "precision", False),
        ([with_gpm(100, 97, 0, 6, None, 99)], "unknown", False),
        ([with_gpm(100, 99, 0, 4, 6, 40)], "unknown", False),
        ([with_gpm(99, 45, 11, 32, 1, 60)] * 2, "unknown", False),
        ([with_gpm(54, 32, 0, 0, 7, 51)], "unknown", False),
        ([with_gpm(14, 9, 6, 4, 0, 27, **COPYING)] * 2, "unknown", False),
        ([ONE_THREAD], "small_kernels", False),
        ([with_gpm(95, 20, 2, 5, 3, 30)], "small_kernels", False),
        ([with_gpm(95, 20, 2, 5, 3, 30)] * 2, "unknown", False),
        ([with_gpm(100, 0, 0, 0, 0, 18, **COPYING)], "transfer", False),
        ([with_gpm(95, 25, 8, 9, 2, 35, **COPYING)], "transfer", False),
        ([with_gpm(95, 25, 8, 9, 2, 35, **EXCHANGING)] * 2, "unknown", False),
        ([with_gpm(100, 15, 0, 0, 0, 22)] * 2, "waiting", False),
        ([with_gpm(100, 15, 0, 0, 0, 22), *[TRAINING] * 7], "waiting", False),
        # Without GPM.
        ([card(99, 74, 25)] * 7, "compute", True),
        ([card(100, 90, 92)], "memory_bandwidth", True),
        ([card(99, 45, 21)] * 4, "unknown", True),
        ([card(100, 100)], "unknown", True),
        ([card(100, 55, 0)], "unknown", False),
        ([card(95, 25, 3)], "small_kernels", False),
        ([card(100, 18, 0, **EXCHANGING)] * 2, "transfer", False),
        ([SPINNING, RESTING], "waiting", False),
        ([card(100, 20, 0, **dict.fromkeys(QUIET))] * 2, "unknown", False),
        ([card(100, 90, 30), RESTING], "unknown", False),
        ([card(100, 15, 0, **at_clock(210, "power limit"))] * 2, "clocks", False),
        ([card(100, 80, 30, **at_clock(1500, "thermal limit"))], "clocks", False),
        ([card(100, 100, 30, **at_clock(1500, "power limit"))], "compute", True),
        ([card(25, 8, 5, **at_clock(210))], "unknown", False),
        ([HELD_BACK], "unknown", False),
        ([card(0, 48)], "idle", False),
        ([RESTING] * 3, "unknown", False),
        ([gpu(0, None)], "unknown", False),
        ([gpu(0, 100, runtime_state="hung")], "waiting", False),
    ],
)
def test_what_the_devices_show(devices, limit, is_healthy):
    found = diagnosed(*devices)
    assert (found.limit, found.is_healthy) == (limit, is_healthy)


@pytest.mark.parametrize(
    ("tensor", "bandwidth", "limit"), [(60, 30, "compute"), (10, 80, "memory_bandwidth")]
)
def test_a_tpu_is_judged_by_its_tensor_cores_and_its_bandwidth(tensor, bandwidth, limit):
    chip = gpu(0, 99, tensor_activity_percent=tensor, memory_bandwidth_percent=bandwidth)
    assert diagnosed(replace(chip, kind="tpu")).limit == limit


@pytest.mark.parametrize(
    ("command", "has_it", "limit", "is_advised"),
    [
        ("python a.py", True, "precision", True),
        ("python a.py", None, "precision", False),
        ("python a.py", False, "compute", False),
        ("gmx mdrun", None, "compute", False),
    ],
)
def test_mixed_precision_is_advised_only_where_there_is_one(command, has_it, limit, is_advised):
    found = diagnosed(FP32, host=HostReadings(has_mixed_precision=has_it), command=command)
    assert (found.limit, found.advice is not None) == (limit, is_advised)


def test_what_may_be_a_rank_that_waits_for_another_host_is_not_told_of_small_kernels():
    assert diagnosed(ONE_THREAD, job={"kind": "pod"}).limit == "unknown"
    for rank, limit in ((None, "small_kernels"), (0, "unknown")):
        host = HostReadings(SPINS, stacks=(MainStack(7, rank, synchronize_percent=99),))
        assert diagnosed(ONE_THREAD, host=host, job={"kind": "pod"}).limit == limit
    fallen = ticks([card(100, 90, 30)], 60) + ticks([SPINNING], 100, start=61)
    assert fold(fallen).diagnose("a").limit == "unknown"


@pytest.mark.parametrize(
    ("devices", "loader", "limit"),
    [
        ([HELD_BACK], Loader(2, 99, 1), "input"),
        ([HELD_BACK], Loader(4, 22, 78), "cpu"),
        ([HELD_BACK], Loader(4, 50, 2), "unknown"),
        ([SPINNING, HELD_BACK], Loader(2, 99, 1), "input"),
        ([TRAINING], Loader(2, 99, 1), "compute"),
    ],
)
def test_what_the_loader_workers_show(devices, loader, limit):
    assert diagnosed(*devices, loader=loader).limit == limit


def main_thread(cpu, queue=0, disk=0):
    return (ThreadUse(7, cpu, queue, disk),)


def fed_by(*shares, **more):
    """Two workers, for which the main thread waits, and two of a loader that is not in use."""
    workers = [ThreadUse(8, *shares)] * 2 + [ThreadUse(9, 0, 0, 0)] * 2
    return HostReadings(main_thread(4), tuple(workers), **({"stacks": at(loader=82)} | more))


def at(**shares):
    return (MainStack(7, **{f"{key}_percent": value for key, value in shares.items()}),)


SPINS = main_thread(98)
STUCK = tuple(MainStack(7 + n, n, collective_percent=0 if n == 2 else 99) for n in range(3))


@pytest.mark.parametrize(
    ("device", "host", "limit", "words"),
    [
        (HELD_BACK, HostReadings(SPINS, (), stacks=at(loader=90)), "input", "num_workers"),
        (HELD_BACK, fed_by(71, 27, free_cores=14), "input", "Try more loader workers."),
        (HELD_BACK, fed_by(99, 0, free_cores=14, stacks=()), "input", "Try more loader workers."),
        (HELD_BACK, fed_by(71, 27, free_cores=0), "input", "less work for each sample"),
        (HELD_BACK, fed_by(11, 0, 89), "input", "a faster or a local disk"),
        (HELD_BACK, fed_by(6, 0, 0), "input", "mostly sleep"),
        (HELD_BACK, fed_by(22, 78, allowed_cores=1), "cpu", "more cores (it may use 1)"),
        (HELD_BACK, fed_by(24, 76, throttled_percent=100), "cpu", "a higher CPU limit"),
        (HELD_BACK, fed_by(24, 5, throttled_percent=100), "cpu", "a higher CPU limit"),
        (HELD_BACK, fed_by(99, 0, stacks=at(own_code=99)), "unknown", "no known cause"),
        (HELD_BACK, HostReadings(main_thread(9, 0, 85), write_bytes_per_second=0), "input", "disk"),
        (HELD_BACK, HostReadings(main_thread(9, 0, 85), write_bytes_per_second=1e8), "unknown", ""),
        (HELD_BACK, HostReadings(SPINS, stacks=at(own_code=98)), "cpu", "its busiest lines"),
        (HELD_BACK, HostReadings(SPINS, stacks=at(own_code=10)), "cpu", "CUDA graphs"),
        (HELD_BACK, HostReadings(SPINS, stacks=at(synchronize=96)), "unknown", ""),
        (HELD_BACK, HostReadings(SPINS), "unknown", "the readings do not show why"),
        (HELD_BACK, HostReadings(main_thread(25, 74)), "cpu", "for CPU cores"),
        (HELD_BACK, HostReadings(main_thread(25, 74), stacks=at()), "cpu", "for CPU cores"),
        # With a whole core, its device would still work only 44% of the time.
        (HELD_BACK, HostReadings(main_thread(50, 50), stacks=at()), "cpu", "own main thread"),
        (HELD_BACK, HostReadings(main_thread(50, 50)), "unknown", ""),
        (HELD_BACK, HostReadings(main_thread(24), stacks=at(own_code=99)), "unknown", ""),
        (HELD_BACK, HostReadings(main_thread(51), stacks=at(save=45)), "unknown", "checkpoint"),
        (TRAINING, HostReadings(SPINS, stacks=at(synchronize=96)), "compute", ""),
        (TRAINING, HostReadings(SPINS, stacks=at(own_code=96)), "compute", ""),
        (TRAINING, HostReadings(SPINS, (), stacks=at(loader=60)), "compute", ""),
        (card(99, 55, 9), HostReadings(SPINS, stacks=at(collective=90)), "unknown", ""),
        (SPINNING, HostReadings(SPINS, stacks=at(collective=99)), "waiting", "other hosts"),
        (RESTING, HostReadings(main_thread(0), stacks=STUCK), "waiting", "waiting for rank 2"),
        (RESTING, HostReadings(main_thread(0), stacks=at(own_code=100)), "idle", ""),
    ],
)
def test_what_the_threads_and_stacks_show(device, host, limit, words):
    found = diagnosed(device, host=host)
    assert found.limit == limit
    assert words in f"{found.summary}. Try {found.advice}."


def test_a_model_whose_layers_take_turns_on_its_devices_does_not_wait_for_the_cpu():
    host = HostReadings(SPINS, stacks=at(own_code=98))
    assert diagnosed(*[card(24, 30, 20)] * 4, host=host, pid=7).limit == "unknown"
    assert diagnosed(*[card(24, 30, 20)] * 4, host=host).limit == "cpu"


@pytest.mark.parametrize(
    ("device", "server", "cpu", "limit", "words"),
    [
        (RESTING, None, 100, "requests", ""),
        (card(10, 20, 5), None, 800, "unknown", ""),
        (card(69, 30, 15), None, 100, "unknown", ""),
        (card(69, 30, 15), ServerReadings(90, 1, 0), 100, "requests", ""),
        (card(69, 30, 15), ServerReadings(900, 64, 20), 100, "unknown", ""),
        (card(10, 20, 5), ServerReadings(5, 1, 0), 100, "unknown", ""),
        (RESTING, ServerReadings(0, 4, 0), 100, "unknown", ""),
        (card(100, 95, 90), ServerReadings(900, 8, 0, 40), 100, "memory_bandwidth", ""),
        (card(100, 95, 90), ServerReadings(900, 8, 5, 98), 100, "memory_bandwidth", "KV cache"),
        (card(10, 20, 5), ServerReadings(spilled_percent=40), 800, "cpu", "a smaller model"),
        (RESTING, ServerReadings(spilled_percent=40), 0, "requests", "a smaller model"),
    ],
)
def test_a_server_is_no_trainer(device, server, cpu, limit, words):
    host = HostReadings(SPINS, stacks=at(own_code=98))
    found = diagnosed(device, host=host, server=server, job={"server": "vllm"}, cpu_percent=cpu)
    assert found.limit == limit
    assert words in found.advice if words else found.advice is None


@pytest.mark.parametrize(
    ("own", "other", "limit", "words"),
    [
        (45, process("b", 55), "unknown", "sharing GPU 0 with b (b-user), which takes 55%"),
        (None, process("b"), "unknown", "beside b (b-user)"),
        (100, process("b", 0), "compute", ""),
        (75, process("Xorg", 2, type="G"), "compute", ""),
    ],
)
def test_a_shared_devices_readings_are_nobodys(own, other, limit, words):
    host = HostReadings(SPINS, stacks=at(own_code=98))
    found = diagnosed(TRAINING, host=host, beside=[other], share=own)
    assert (found.limit, words in found.summary) == (limit, True)
    assert ("tensor_activity_percent" in found.evidence) == (limit == "compute")
    assert ("Shared" in dict(found.facts)) == (other.type == "C")


@pytest.mark.parametrize(("others", "limit"), [("MIG-1", "compute"), ("MIG-2", "unknown")])
def test_a_job_is_judged_by_a_mig_instance_that_is_its_alone(others, limit):
    busy = {"utilization_percent": 99, "sm_activity_percent": 90, "tensor_activity_percent": 50}
    instances = tuple(Instance(f"MIG-{n}", "3g", n % 2, n, **busy) for n in range(3))
    device = gpu(0, None, mig_enabled=True, instances=instances)
    found = diagnosed(device, beside=[process("b", instance=others)], instance="MIG-0")
    assert found.limit == limit


def test_the_evidence_is_in_keys_and_in_words():
    found = diagnosed(with_gpm(22, 15, 6, 4, 1, 30), host=fed_by(100, 0, free_cores=14))
    assert (found.summary, found.advice) == ("waiting for its data", "more loader workers")
    assert dict(found.facts) == {
        "GPU": "works 22% of the time; tensor cores 6%, SMs 15%, memory bandwidth 4%",
        "CPU": "both loader workers are at 100% of a core, and 14 cores are free",
    }
    known = {"utilization_percent": 22, "tensor_activity_percent": 6, "power_watts": 210}
    assert known.items() <= found.evidence.items()
    assert "fp64_activity_percent" not in found.evidence


def limits(snapshots):
    jobs = [each.jobs[0] for each in map(HostAccounts().add, snapshots)]
    return [job.missing.get("limit", job.limit) for job in jobs]


@pytest.mark.parametrize("interval", [1, 3, 10])
def test_a_fresh_fold_has_it_within_30_seconds(interval):
    snapshots = [replace(s, interval_seconds=interval) for s in ticks([TRAINING], 30)[::interval]]
    found = limits(snapshots)
    assert (found[0], found[-1]) == ("pending", "compute")


def test_it_follows_the_job_and_is_not_carried_over_a_gap():
    working = ticks([TRAINING], 100)
    assert limits(working + ticks([RESTING], 100, start=101))[-1] == "idle"
    after_gap = limits(working + ticks([RESTING], 20, start=200))[101:]
    assert list(dict.fromkeys(after_gap)) == ["pending", "idle"]


def test_a_filter_changes_no_limit():
    *_, judged = map(HostAccounts().add, ticks([SPINNING, RESTING], 20))
    assert limits([Filters(devices=("1",)).apply(judged)]) == ["waiting"]


def test_an_account_keeps_its_limit_and_its_means_through_a_recording():
    snapshots = ticks([TRAINING], 300) + ticks([with_gpm(0, 0, 0, 0, 0, 17)], 99, start=301)
    first = fold(snapshots[:333])
    later = HostAccounts(first.previous, blobs.load_windows(blobs.dump_windows(first.windows)))
    for each in snapshots[333:]:
        later.add(each)
    stored = blobs.load_accounts(blobs.dump_accounts(first))
    stored.merge(blobs.load_accounts(blobs.dump_accounts(later)))
    account, whole = stored.jobs["a"], fold(snapshots).jobs["a"]
    assert account.limit_milliseconds == whole.limit_milliseconds
    assert (account.summary()["limit"], "idle" in account.limit_milliseconds) == ("compute", True)
    means = account.compute_mean_percent, account.bandwidth_mean_percent
    assert means == pytest.approx((0.75 * 58, 0.75 * 37))


def test_an_account_takes_no_mean_from_a_shared_device():
    account = fold(ticks([TRAINING], beside=[process("b", 55)], share=45)).jobs["a"]
    assert (account.compute_mean_percent, account.bandwidth_mean_percent) == (None, None)


@pytest.mark.parametrize(
    ("second", "words"),
    [(10, "70% of the time on GPU 0, but 10% on GPU 1"), (50, "60% of the time;")],
)
def test_devices_that_differ_widely_are_not_given_as_their_mean(second, words):
    found = diagnosed(card(70, 50, 20), card(second, 30, 8))
    assert words in found.summary and words in dict(found.facts)["GPU"]
