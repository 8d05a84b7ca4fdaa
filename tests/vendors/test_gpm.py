"""GPM's readings, and PCIe traffic with and without it, from the stand-in driver."""

from collections import Counter

import pytest

from tests.machine import Stream
from tests.standins.nvml import GIB

KEYS = [f"{each}_percent" for each in ("sm_activity", "tensor_activity", "sm_occupancy")]
KEYS += [f"{each}_activity_percent" for each in ("dram", "fp32", "fp64")]
TRAINING = 88, 58, 21, 37, 4.5, 0


def activity(record):
    return tuple(record[key] for key in KEYS)


def reasons(record):
    return {record["missing"].get(key) for key in KEYS}


def has_activity(snapshot):
    return snapshot["devices"] and activity(snapshot["devices"][0]) == TRAINING


def gpm_calls(driver):
    return Counter(each for each in driver.calls() if "Gpm" in each[0])


def test_repeated_readings_have_it_and_a_card_without_it_is_asked_once(machine, driver):
    driver.set(0, gpm=TRAINING, pcie_kib=(1 << 20, 8 << 20))
    driver.start_log()
    stream = Stream(machine.start("--json", "--interval", "0.15"))
    assert reasons(stream.next()["devices"][0]) == {"pending"}
    # After a slow first tick, the second comes too soon for GPM, and PCIe is sampled once.
    was_late = "pending" in reasons(stream.next()["devices"][0])
    last = stream.until(lambda each: each["devices"][1]["pcie_rx_bytes_per_second"])
    new, old = last["devices"]
    assert activity(new) == TRAINING
    assert (new["pcie_rx_bytes_per_second"], new["pcie_tx_bytes_per_second"]) == (8.59e9, 1.07e9)
    assert (reasons(old), old["pcie_rx_bytes_per_second"]) == ({"unsupported"}, 3000 * 1024)
    assert {call: n for (call, gpu), n in gpm_calls(driver).items() if gpu == "1"} == {
        "nvmlGpmQueryDeviceSupport": 1
    }
    assert driver.calls().count(("nvmlDeviceGetPcieThroughput", "0")) <= 2 * was_late


@pytest.mark.parametrize("options", [["--once"], ["--no-gpm", "--count", 3, "-i", 0.1]])
def test_it_is_off_for_one_snapshot_and_on_request(machine, driver, options):
    driver.set(0, gpm=TRAINING)
    driver.start_log()
    fields = "--fields", "index,sm_activity_percent,missing"
    assert '""sm_activity_percent"":""off""' in machine.accmon("--csv", *fields, *options).stdout
    assert not gpm_calls(driver)


def test_one_snapshot_has_it_on_request_though_first_samples_are_slow(machine):
    """Slow calls get further threads, and the driver crashes on two first samples at once."""
    driver = machine.gpus(3)
    driver.set(gpm_first_ms=350)
    for index in range(3):
        driver.set(index, gpm=TRAINING)
    devices = machine.snapshot("--gpm")["devices"]
    assert [(each["state"], activity(each)) for each in devices] == [("ok", TRAINING)] * 3


def test_ticks_that_come_too_fast_for_the_driver_read_no_zero(machine, driver):
    driver.set(0, gpm=TRAINING)
    stream = machine.stream()
    stream.until(has_activity)
    assert all(has_activity(stream.next()) for _ in range(12))


@pytest.mark.parametrize(
    ("fault", "reason"), [("segv", "error"), ("hang", "timeout"), (999, "error")]
)
def test_a_fault_in_it_costs_no_other_reading(machine, driver, fault, reason):
    driver.set(0, gpm=TRAINING)
    driver.fault(0, "nvmlGpmSampleGet", fault)
    stream = machine.stream()
    last = stream.until(
        lambda each: each["devices"] and each["devices"][0]["pcie_rx_bytes_per_second"]
    )
    gpu = last["devices"][0]
    assert (gpu["state"], gpu["temperature_celsius"], reasons(gpu)) == ("ok", 41, {reason})
    if fault == "segv":
        assert "--no-gpm" in gpu["detail"]
    else:
        driver.fault(0, "nvmlGpmSampleGet", None)
        stream.until(has_activity)


def test_each_mig_instance_has_its_own(machine, driver):
    driver.set(0, {"gpm.2": (*TRAINING, 99), "gpm.5": (0.76, 0, 0, 0, 0, 0, 100)})
    driver.set(0, gpm=(40,), mig=(1, 1), util=None)
    driver.set(1, mig=(1, 1), util=None)
    for slot, instance in (("0/0", 2), ("0/3", 5), ("1/0", 2)):
        memory = GIB, 5 * GIB, 0
        driver.set(slot, uuid=f"MIG-{slot}", name="MIG 1g", instance=(instance, 0), memory=memory)
    new, old = machine.snapshot("--gpm")["devices"]
    assert [(each["utilization_percent"], activity(each)) for each in new["instances"]] == [
        (99, TRAINING),
        (100, (0.8, 0, 0, 0, 0, 0)),
    ]
    assert reasons(old["instances"][0]) == {"unsupported"}


def test_a_value_that_cannot_be_right_loses_only_itself(machine, driver):
    driver.set(0, gpm=("nan", 100.2, 250, -1, 0, 0))
    gpu = machine.snapshot("--gpm")["devices"][0]
    assert activity(gpu) == (None, 100, None, None, 0, 0)
    assert [gpu["missing"].get(key) for key in KEYS[:4]] == [
        "invalid",
        None,
        "invalid",
        "unsupported",
    ]


def test_without_it_traffic_is_sampled_often_only_where_it_tells_a_copy_from_a_hang(
    machine, driver
):
    driver.set(0, util=(100, 0))
    driver.set(1, util=(100, 45))
    stream = machine.stream()
    stream.until(lambda each: all(gpu["pcie_rx_bytes_per_second"] for gpu in each["devices"]))
    for index in (0, 1):
        driver.set(index, pcie_kib=(0, 1 << 20))
    last = stream.until(lambda each: each["devices"][0]["pcie_rx_bytes_per_second"] == GIB)
    assert last["devices"][1]["pcie_rx_bytes_per_second"] == 3000 * 1024


def test_a_long_interval_has_traffic_from_its_second_snapshot(machine, driver):
    stream = Stream(machine.start("--json", "--interval", "4.1"))
    stream.next()
    assert stream.next()["devices"][0]["pcie_rx_bytes_per_second"] == 3000 * 1024
