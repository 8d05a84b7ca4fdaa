"""A device's power, power limit and energy counter, held against each other."""

import pytest

from accmon.accounts.host_accounts import HostAccounts
from tests.snapshots import gpu, process, snapshot, write_lines
from tests.standins.nvml import GIB


def ticks(counter, step=1.0, seconds=100, load=90, **readings):
    for n in range(round(seconds / step) + 1):
        device = gpu(0, load, energy_joules=counter(n * step), **readings)
        yield snapshot(n * step, [device], [process("a", load)], interval_seconds=step)


def judged(snapshots):
    """The device's and the job's energy, and the last device."""
    accounts = HostAccounts()
    *_, last = map(accounts.add, snapshots)
    assert accounts.jobs["a"].joules == accounts.devices["GPU-0"].joules
    return accounts.devices["GPU-0"].joules, last.devices[0]


@pytest.mark.parametrize("has_counter", [False, True])
@pytest.mark.parametrize(("watts", "is_real"), [(41, True), (588, False)])
def test_a_power_far_above_the_limit_is_invalid_and_not_priced(
    machine, watts, is_real, has_counter
):
    def counter(second):
        return 1000 + watts * second if has_counter else None

    readings = {"power_watts": watts, "power_limit_watts": 35}
    joules, device = judged(ticks(counter, **readings))
    assert (joules, device.power_watts) == ((4100, 41) if is_real else (None, None))
    assert device.missing.get("power_watts") == (None if is_real else "invalid")
    assert (device.energy_joules is not None) == (has_counter and is_real)
    path = write_lines(machine.directory / "a.jsonl", ticks(counter, **readings))
    (row,) = machine.json("report", path, "--price", 1000)["devices"]
    assert row["cost"] == (pytest.approx(4100 / 3600, abs=0.01) if is_real else None)


def test_a_counter_that_is_right_still_counts_beside_a_power_that_is_not():
    joules, device = judged(ticks(lambda at: 30 * at, power_watts=588, power_limit_watts=35))
    assert (joules, device.energy_joules) == (3000, 3000)


def test_a_card_at_work_does_not_run_on_nothing():
    assert judged(ticks(lambda _: None, power_watts=0))[0] is None
    assert judged(ticks(lambda _: None, power_watts=0, load=0))[0] == 0


@pytest.mark.parametrize("step", [0.1, 1, 10])
@pytest.mark.parametrize("stuck_at", [0, 123_456])
def test_a_counter_that_stands_still_gives_way_to_the_power(stuck_at, step):
    joules, device = judged(ticks(lambda _: stuck_at, step, power_watts=150))
    assert joules == pytest.approx(15_000)
    assert (device.energy_joules, device.missing["energy_joules"]) == (None, "invalid")


@pytest.mark.parametrize("step", [0.1, 1])
def test_a_counter_that_moves_in_steps_is_not_counted_twice(step):
    readings = {"power_watts": 150, "power_limit_watts": 200}
    joules, device = judged(ticks(lambda at: 160 * 2 * int(at / 2 + 1e-6), step, **readings))
    assert (joules, device.energy_joules) == (pytest.approx(16_000), 16_000)


def test_the_drivers_wrong_power_reaches_no_output(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 50), power=588_000, power_limit=35_000)
    driver.set(1, power=41_000, power_limit=35_000)
    assert [each["power_watts"] for each in machine.snapshot()["devices"]] == [None, 41]
    text = machine.accmon("--once").stdout
    assert "41/35 W" in text and "588/" not in text
