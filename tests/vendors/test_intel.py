"""Intel's GPUs under both drivers, on a stand-in for sysfs and fdinfo."""

import shutil

import pytest

from tests.drm import AS_STRANGER, empty_tree, needs_root, part
from tests.standins.drm import GIB

tree = pytest.fixture(empty_tree)


@pytest.mark.parametrize(
    ("driver", "name", "limit", "fan"),
    [("i915", "Arc A380", 55, None), ("xe", "Arc B580", 190, 50)],
)
def test_an_arc(machine, tree, driver, name, limit, fan):
    card = tree.arc(driver, watts=40, awake=0.7)
    card.set({card.is_throttled: 1, f"{card.throttle}pl2": 1, f"{card.throttle}thermal": 0})
    pid = tree.client(card, 2 * GIB, 0.5)
    stream = machine.stream("--interval", "0.5")

    def rates(snapshot):
        device, row = snapshot["devices"][0], snapshot["processes"][0]
        return device["power_watts"], device["utilization_percent"], row["utilization_percent"]

    # The stand-in's counters move in steps, so one span may be off.
    snapshot = stream.until(lambda each: rates(each) == pytest.approx((40, 70, 50), abs=5))
    assert all(rates(stream.seen[0])), "a single snapshot has them too"
    (device,), (row,), (job,) = (snapshot[key] for key in ("devices", "processes", "jobs"))
    expected = {
        "vendor": "intel",
        "name": f"Intel {name}",
        "temperature_celsius": 55,
        "power_limit_watts": limit,
        "fan_percent": fan,
        "estimated": ["utilization_percent", "fan_percent"] if fan else ["utilization_percent"],
        "sm_clock_hertz": 2 * 10**9,
        "throttle_reasons": ["power limit"],
        "pcie_generation": 4,
        "pcie_generation_max": 4,
        "pcie_width": 8,
        "pcie_width_max": 8,
        **dict.fromkeys(("memory_used_bytes", "memory_total_bytes", "memory_free_bytes")),
    }
    part(device, expected)
    assert device["missing"]["memory_total_bytes"] == "unsupported"
    part(row, {"pid": pid, "device_memory_bytes": 2 * GIB, "type": "C"})
    assert job["verdict"] == "used"


def test_a_card_counter_that_stays_at_0_gives_way_to_the_packages(machine, tree):
    card = tree.arc("xe")
    tree.count(f"{card.path}/{card.hwmon}/energy1_input", lambda _: 0)
    tree.count(f"{card.path}/{card.hwmon}/energy2_input", lambda t: int((900 + 120 * t) * 1e6))
    stream = machine.stream("--interval", "0.5")
    # The stand-in's counter is written a little late on a machine under load.
    found = stream.until(lambda each: 110 < (each["devices"][0]["power_watts"] or 0) < 130)
    assert found["devices"][0]["energy_joules"] > 900
    assert stream.seen[0]["devices"][0]["power_watts"] > 0


def test_counters_that_stand_still_or_fall_give_no_rate_and_a_hidden_switch_no_link(machine, tree):
    card = tree.arc("xe")
    tree.close()
    card.set({"tile0/gt0/freq0/act_freq": 0})
    # A virtual machine shows the function alone.
    moved = machine.root / "sys/devices/pci0000:00" / card.address
    shutil.copytree(card.file(""), moved, symlinks=True)
    (machine.root / "sys/class/drm/card1").unlink()
    tree.link("/sys/class/drm/card1", f"/sys/devices/pci0000:00/{card.address}/drm/card1")
    stream = machine.stream()
    missing = stream.next()["devices"][0]["missing"]
    expected = {"power_watts": "no_samples", "utilization_percent": "no_samples"}
    part(missing, expected | {"pcie_generation": "unsupported"})
    card.path = f"/sys/devices/pci0000:00/{card.address}"
    card.sense(energy1_input=5)
    # A tick that comes hard on the last one shows the new energy with the old rate.
    fallen = stream.until(lambda each: each["devices"][0]["missing"]["power_watts"] == "pending")
    assert fallen["devices"][0]["energy_joules"] == 0


def test_idle_time_that_nothing_counts_is_not_full_load(machine, tree):
    _frozen, never, busy = (tree.arc("i915", bus, awake=1) for bus in (0x0B, 0x13, 0x1B))
    tree.close()
    never.set({f"{never.primary}/gt/gt0/rc6_residency_ms": 0})
    for card in never, busy:
        card.file(f"{card.hwmon}/energy1_input").unlink()
    loads = [each["utilization_percent"] for each in machine.snapshot()["devices"]]
    assert loads == [None, None, 100]


def test_an_idle_job_still_holds_a_card_that_sleeps(machine, tree):
    seen, unseen, desktop = [tree.arc("xe", bus, awake=0) for bus in (0x0B, 0x13, 0x1B)]
    tree.client(seen, GIB, 0.5), tree.client(desktop, GIB)
    runtime = shutil.copy(shutil.which("sleep"), machine.directory / "libze_intel_gpu.so.1")
    tree.client(unseen, GIB, command=(runtime, "600"))
    unseen.sleep(), desktop.sleep()
    stream = machine.stream()
    stream.next(), seen.sleep()
    snapshot = stream.until(lambda each: each["devices"][0]["state"] == "asleep")
    assert [row["type"] for row in snapshot["processes"]] == ["C", "C", "G"]
    assert [each["availability"] == "free" for each in snapshot["devices"]] == [False, False, True]


@needs_root
def test_an_arc_with_no_readable_process_is_never_free(machine, tree):
    tree.client(tree.arc("i915", awake=0), GIB)
    snapshot = machine.snapshot(before=AS_STRANGER)
    assert snapshot["processes"] == []
    part(snapshot["devices"][0], {"utilization_percent": 0, "availability": "unknown"})


def test_an_integrated_gpu_has_no_sensors_and_its_programs_memory_is_the_hosts(machine, tree):
    card = tree.intel_integrated()
    pid, (descriptor,) = tree.holder(f"dri/{card.render_node}")
    fdinfo = "drm-client-id:\t3\ndrm-resident-system:\t4096\ndrm-resident-gtt:\t2 MiB"
    tree.write(f"/proc/{pid}/fdinfo", {str(descriptor): fdinfo})
    snapshot = machine.snapshot()
    lacking = dict.fromkeys(("power_watts", "temperature_celsius", "pcie_width"))
    part(snapshot["devices"][0], lacking | {"name": "Intel GPU 8086:9a49", "integrated": True})
    part(
        snapshot["processes"][0],
        {"device_memory_bytes": 4096 + (2 << 20), "utilization_percent": None},
    )
