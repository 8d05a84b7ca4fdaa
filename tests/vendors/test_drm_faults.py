"""AMD's and Intel's cards when they sleep, and when their files are absent, failing or blocked."""

import errno
import re
from itertools import pairwise

import pytest

from tests.drm import FaultyFiles, empty_tree, part
from tests.standins.drm import GIB, KFD

tree = pytest.fixture(empty_tree)
# What the kernel gives of a suspended card without waking it.
SAFE = r"/(uevent|vendor|revision|numa_node|unique_id|power/runtime_status)$"


@pytest.fixture
def files(machine, tree):
    return FaultyFiles(machine)


def first(snapshot):
    return snapshot["devices"][0]


def test_nothing_that_would_wake_a_suspended_card_is_opened(machine, tree, files):
    cards = tree.radeon(), tree.arc("i915", 0x0B), tree.arc("xe", 0x13)
    for card in cards:
        card.sleep()
        tree.client(card, GIB)
    stream = machine.stream()
    devices = stream.until(lambda _: len(stream.seen) > 2)["devices"]
    for device in devices:
        part(device, {"state": "asleep", "temperature_celsius": None, "memory_used_bytes": None})
        assert device["missing"]["power_watts"] == "asleep"
    for command in ("doctor", "topo", "free"):
        machine.accmon(command, status=None)
    opened = {path for _, path in files.opened() if re.search("/pci0000|/fdinfo/|/dev/", path)}
    assert any(path.endswith("runtime_status") for path in opened)
    # The doctor looks at each function's class.
    assert {path for path in opened if not re.search(f"{SAFE}|/class$", path)} == set()
    cards[0].sleep(False)
    woken = first(stream.until(lambda each: first(each)["state"] == "ok"))
    part(woken, {"id": devices[0]["id"], "temperature_celsius": 64})


@pytest.mark.parametrize("driver", ["amdgpu", "xe"])
def test_an_idle_card_is_left_alone_for_longer_than_it_takes_to_suspend(
    machine, tree, files, driver
):
    card = tree.radeon() if driver == "amdgpu" else tree.arc("xe", awake=0)
    power = {"control": "auto", "autosuspend_delay_ms": 200, "runtime_suspended_time": 9000}
    card.set({f"power/{name}": value for name, value in power.items()} | {"gpu_busy_percent": 0})
    tree.client(card, 4 * GIB)
    stream = machine.stream()
    resting = first(stream.until(lambda each: first(each)["utilization_percent"] is None))
    assert (resting["state"], resting["missing"]["temperature_celsius"]) == ("ok", "resting")
    stream.until(lambda each: first(each)["utilization_percent"] == 0)
    wakers = "hwmon|busy_percent|gpu_metrics|_link_|/gt0/" + ("|fdinfo" if driver == "xe" else "")
    times = [time for time, path in files.opened() if re.search(wakers, path)]
    assert max(later - earlier for earlier, later in pairwise(times)) > 1.2


def test_a_card_that_drives_a_display_is_never_left_unread(machine, tree):
    card = tree.radeon()
    power = {"control": "auto", "autosuspend_delay_ms": 5000, "runtime_suspended_time": 9000}
    card.set({f"power/{name}": value for name, value in power.items()} | {"gpu_busy_percent": 0})
    tree.connector(card, is_enabled=True)
    stream = machine.stream()
    assert [first(stream.next())["utilization_percent"] for _ in range(3)] == [0] * 3


def test_each_bad_file_costs_only_its_own_reading_and_is_tried_again(machine, tree, files):
    card = tree.radeon()
    sensor = lambda name: card.file(f"{card.hwmon}/{name}")  # noqa: E731
    sensor("temp3_input").unlink()
    card.set({"mem_busy_percent": b"", "gpu_metrics": card.file("gpu_metrics").read_bytes()[:90]})
    card.sense(freq2_input="12\x1b[0m")
    files.fail(sensor("power1_cap"), errno.EACCES)
    markers = (
        files.fail(sensor("temp1_input"), errno.EPERM),
        files.fail(sensor("pwm1"), errno.EBUSY),
        files.block(sensor("power1_average")),
    )
    stream = machine.stream()
    device = first(stream.next())
    reasons = {
        "memory_temperature_celsius": "unsupported",
        "memory_bandwidth_percent": "invalid",
        "throttle_reasons": "invalid",
        "memory_clock_hertz": "invalid",
        "power_limit_watts": "denied",
        "temperature_celsius": "error",
        "fan_percent": "error",
        "power_watts": "timeout",
    }
    part(device["missing"], reasons)
    part(device, {"state": "ok", "utilization_percent": 61, "sm_clock_hertz": 2304 * 10**6})
    stream.until(lambda _: len(stream.seen) > 3)
    assert sum(path.endswith("power1_average") for _, path in files.opened()) == 1
    for marker in markers:
        marker.unlink()
    stream.until(lambda each: (first(each)["power_watts"], first(each)["fan_percent"]) == (287, 40))


def test_a_wedged_card_a_reset_and_a_lost_card_leave_the_others_as_they_were(machine, tree, files):
    lost, wedged, resetting, well = (tree.radeon(bus) for bus in (0x03, 0x08, 0x0D, 0x13))
    pid = tree.client(well, 4 * GIB)
    for name in ("gpu_metrics", "gpu_busy_percent", "mem_busy_percent"):
        machine.on_exit(files.block(wedged.file(name)).unlink)
    for name in (
        "gpu_busy_percent",
        *(f"{well.hwmon[:6]}*/{n}" for n in ("temp1_input", "power1_average")),
    ):
        files.fail(next(resetting.file("").glob(name)), errno.EPERM)
    stream = machine.stream()
    stream.next()
    (machine.root / f"sys/class/drm/card{lost.number}").unlink()
    snapshot = stream.until(lambda each: any(d["state"] == "lost" for d in each["devices"]))
    states = {each["index"]: each["state"] for each in snapshot["devices"]}
    assert states == {0: "lost", 1: "unresponsive", 2: "failing", 3: "ok"}
    assert [row["pid"] for row in snapshot["processes"]] == [pid]


def test_gpus_that_the_device_cgroup_hides_are_left_out_as_rocm_leaves_them(machine, tree, files):
    cards = tree.mi300x([(1, 5)] * 3)
    files.fail(machine.root / "sys/class/kfd/kfd/topology/nodes/1/properties", errno.EPERM)
    pid = tree.rocm(cards, cards[1], GIB)
    files.fail(machine.root / KFD[1:] / f"proc/{pid}/vram_{cards[1].gpu_ids[0]}", errno.EIO)
    snapshot = machine.snapshot()
    assert [(each["index"], each["bus_id"][9:11]) for each in snapshot["devices"]] == [
        (0, "45"),
        (1, "05"),
    ]
    assert [row["pid"] for row in snapshot["processes"]] == [pid]
