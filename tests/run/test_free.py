"""`accmon free`, and the choice that it shares with `run --gpus`."""

from functools import partial
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.model.device import Device
from accmon.model.snapshot import Job
from accmon.run.plan import DeviceRequest, bytes_in
from accmon.run.pool import Pool, best_set
from tests.machine import can_unshare
from tests.output.test_topo import four_a6000s
from tests.snapshots import snapshot
from tests.standins.nvml import GIB, MIB, bus, uuid
from tests.standins.tpu import install_chips

SHOW = "--", "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" "$CUDA_DEVICE_ORDER"'


def refusal(machine, *arguments, status=1):
    done = machine.accmon(*arguments, status=status)
    assert done.stdout == ""
    return done.stderr


def card(index, **more):
    facts = {"availability": "free", "memory_used_bytes": 0, "memory_free_bytes": 39 * GIB} | more
    return Device(uuid(index), "gpu", index, facts.pop("name", "A100"), bus(index), **facts)


def pool_of(devices, jobs=(), memory=None, **environment):
    whole = snapshot(0, list(devices), tasks=jobs)
    return Pool(whole, DeviceRequest(memory=memory), environment)


def test_an_empty_gpu_comes_before_a_desktop_and_the_others_are_explained(machine):
    driver = machine.gpus(5)
    desktop = [f"{machine.sleeper()}:{460 * MIB}"]
    driver.set(0, graphics=desktop, memory=(460 * MIB, 40 * GIB, 600 * MIB), util=(2, 0))
    driver.run(1, (machine.sleeper(), 8 * GIB, 90))
    driver.run(2, (machine.sleeper(), 39 * GIB, 0))
    driver.set(4, compute_mode=2)
    done = machine.accmon("free")
    assert (done.stdout, done.stderr) == ("3,0\n", "")
    assert machine.accmon("free", "--memory", "30G").stdout == "3,0,1\n"
    assert [each["id"] for each in machine.json("free", "--gpus", 1)["devices"]] == [uuid(3)]
    why = refusal(machine, "free", "--gpus", 3, "--json")
    assert "GPU 1: busy (" in why and "GPU 2: held (" in why and "GPU 4: has a compute mode" in why


def test_jobs_of_one_name_are_counted_and_not_repeated(machine):
    machine.gpus(1).run(0, (machine.sleeper(), GIB, 40), (machine.sleeper(), GIB, 40))
    assert "GPU 0: busy (2 jobs)" in refusal(machine, "free")


def test_only_the_callers_devices_are_chosen_and_linked_ones_first(machine):
    four_a6000s(machine)
    assert machine.accmon("free", "--gpus", 2).stdout == "0,3\n"
    machine.env["CUDA_VISIBLE_DEVICES"] = "3,2,1"
    assert machine.accmon("run", "--gpus", 2, *SHOW).stdout == "1,2 PCI_BUS_ID\n"
    why = refusal(machine, "run", "--gpus", 4, "--wait", *SHOW)
    assert "never" in why and "GPU 0: hidden by CUDA_VISIBLE_DEVICES" in why


def test_the_numbers_are_made_to_hold_for_cuda_or_else_uuids_are_given(machine):
    driver = machine.gpus(3)
    driver.set(0, name="NVIDIA T4")
    done = machine.accmon("free", "--gpus", 2)
    assert done.stdout == "1,2\n" and "CUDA_DEVICE_ORDER=PCI_BUS_ID" in done.stderr
    driver.fault(0, "nvmlDeviceGetHandleByIndex_v2", 15)
    assert machine.accmon("run", "--gpus", 1, *SHOW).stdout.split()[0] == uuid(1)
    assert f"CUDA_VISIBLE_DEVICES={uuid(1)},{uuid(2)}" in machine.accmon("free").stderr


@pytest.mark.skipif(not can_unshare("-rn"), reason="no network namespaces here")
def test_a_command_gets_all_of_a_tpu_host_or_is_refused(machine):
    install_chips(machine)
    for chip in range(4):
        machine.write(f"/sys/bus/pci/devices/0000:00:{4 + chip:02x}.0/enable", "0")
    accmon = partial(machine.accmon, before=("unshare", "-rn"))
    assert accmon("free").stdout == "0,1,2,3\n"
    assert accmon("run", "--gpus", 4, "--", "echo", "ran").stdout == "ran\n"
    done = accmon("run", "--gpus", 2, "--wait", "--", "echo", "ran", status=1)
    assert done.stdout == "" and "ask for all 4" in done.stderr


def test_with_no_device_nothing_is_waited_for(machine):
    assert "accelerator" in refusal(machine, "run", "--gpus", 1, "--wait", "--", "echo", "ran")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("free --memory 40", "with a unit"),
        ("free --timeout 5s", "needs --wait"),
        ("free --wait --timeout soon", "length of time"),
        ("run --wait -- echo ran", "need --gpus"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(machine, words, cause):
    assert cause in refusal(machine, *words.split(), status=2)


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        ("0,3", [0, 3]),
        (" 3, 0,", [0, 3]),
        ("", []),
        ("1,-1,2", [1]),
        ("1,1", []),
        (f"{uuid(2)},{uuid(0)}", [0, 2]),
    ],
)
def test_the_callers_variable_is_read_as_cuda_reads_it(value, indices):
    pool = pool_of(map(card, range(4)), CUDA_VISIBLE_DEVICES=value)
    assert [each.index for each in pool.eligible] == indices


def test_cuda_does_not_count_a_gpu_that_is_closed_to_the_user():
    pool = pool_of([card(0, state="denied"), card(1), card(2)], CUDA_VISIBLE_DEVICES="0")
    assert [each.index for each in pool.eligible] == [1]


@pytest.mark.parametrize(
    ("facts", "memory", "never", "not_now"),
    [
        ({"mig_enabled": True}, None, "MIG", ""),
        ({"ecc_uncorrected_errors": 1}, GIB, "ECC", ""),
        ({"memory_total_bytes": 40 * GIB}, 40 * GIB, "only 39.0 GiB even when empty", ""),
        ({"availability": "unknown"}, None, "", "cannot be seen"),
        ({"availability": "unknown"}, GIB, "", ""),
        ({"availability": "unknown", "memory_free_bytes": None}, GIB, "", "not known"),
        ({"availability": "allocated"}, GIB, "", "reserved"),
        ({"availability": "busy", "compute_mode": "exclusive process"}, GIB, "", "one process"),
        ({"memory_used_bytes": 38 * GIB, "memory_free_bytes": GIB}, 2 * GIB, "", "only 1.0 GiB"),
    ],
)
def test_why_a_device_is_not_chosen(facts, memory, never, not_now):
    pool = pool_of([card(0, **facts)], memory=memory)
    for expected, reasons in ((never, pool.never), (not_now, pool.not_now)):
        assert expected in reasons[uuid(0)] if expected else not reasons


def test_memory_to_spare_on_another_batch_jobs_gpu_is_not_taken():
    job = Job("slurm:7", "slurm", "7", assigned_devices=(uuid(0),))
    assert pool_of([card(0, availability="busy")], [job], GIB).not_now == {uuid(0): "reserved (7)"}


def test_a_set_is_of_one_vendor_and_if_it_can_be_of_one_model():
    cards = [card(0, name="T4"), card(1, vendor="amd"), card(2), card(3)]
    assert [each.index for each in best_set(cards, 2, {uuid(3)})] == [2, 3]
    assert len(best_set(cards, 3, ())) == 3 and best_set(cards, 4, ()) == []


PATHS = ["NV12", "NV2", "NV1", "PIX", "PXB", "PHB", "NODE", "SYS"]


@given(st.lists(st.sampled_from(PATHS), min_size=28, max_size=28), st.integers(2, 7))
def test_no_set_of_eight_cards_has_a_better_slowest_link(paths, count):
    between = dict(zip(map(frozenset, combinations(range(8), 2)), paths, strict=True))
    links = [tuple(between.get(frozenset((a, b)), "X") for b in range(8)) for a in range(8)]
    chosen = best_set([card(index, links=links[index]) for index in range(8)], count, ())

    def slowest(indices):
        return max(PATHS.index(between[frozenset(pair)]) for pair in combinations(indices, 2))

    best = min(map(slowest, combinations(range(8), count)))
    assert len(chosen) == count and slowest([each.index for each in chosen]) == best


@given(st.integers(1, 10**6), st.sampled_from("kKmMgGtT"), st.sampled_from(["", "B", "iB", "b"]))
def test_sizes_are_in_powers_of_1024(number, unit, ending):
    size = number * 1024 ** (1 + "kmgt".index(unit.lower()))
    assert bytes_in(f"{number}{unit}{ending}") == bytes_in(f" {number}.0 {unit}{ending} ") == size


@given(st.text("0123456789.,-+ eGgKKiBbnaf٤", max_size=8) | st.just("9" * 10**6 + "G"))
def test_any_text_is_a_size_or_is_refused(text):
    try:
        assert bytes_in(text) > 0 and text.isascii()
    except ValueError as error:
        assert "such as 40G" in str(error)
