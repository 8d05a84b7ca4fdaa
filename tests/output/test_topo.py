"""`accmon topo`."""

import json
from types import SimpleNamespace

import pytest

from accmon.cli import doctor, parser
from accmon.sources.base import Source, Update
from tests.snapshots import gpu as a_gpu
from tests.snapshots import snapshot
from tests.standins.nvml import bus
from tests.terminal import wait_for

NODE, PIX = 40, 10


def cpus(*spans):
    mask = sum(1 << cpu for first, last in spans for cpu in range(first, last + 1))
    return [mask >> 64 * word & (1 << 64) - 1 for word in range(8)]


def wire(driver, gpu, peer, count):
    driver.set(gpu, {f"nvlink.{link}": peer for link in range(count)})


def four_a6000s(machine):
    driver = machine.gpus(4)
    for gpu in range(4):
        node = gpu // 2
        near = cpus((20 * node, 20 * node + 19), (20 * node + 40, 20 * node + 59))
        driver.set(gpu, {f"path.{gpu ^ 1}": NODE}, cpus=near, numa=1 << node)
        wire(driver, gpu, bus(3 - gpu), 4)
    return driver


def test_the_matrix_of_four_bridged_cards(machine):
    four_a6000s(machine)
    assert machine.accmon("topo").stdout.startswith(
        "      GPU0  GPU1  GPU2  GPU3  CPU Affinity  NUMA\n"
        "GPU0  X     NODE  SYS   NV4   0-19,40-59    0\n"
        "GPU1  NODE  X     NV4   SYS   0-19,40-59    0\n"
        "GPU2  SYS   NV4   X     NODE  20-39,60-79   1\n"
        "GPU3  NV4   SYS   NODE  X     20-39,60-79   1\n\n"
        "NVLink joins 0-3 and 1-2; the other pairs go through the CPU.\n"
    )
    chosen = machine.json("topo", "--device", "1,2")
    assert chosen["matrix"] == [["X", "NV4"], ["NV4", "X"]]
    assert [each["cpu_affinity"] for each in chosen["devices"]] == ["0-19,40-59", "20-39,60-79"]


@pytest.mark.parametrize(("state", "path"), [(0, "SYS"), (1, "NV36"), (2, "NV36"), (3, "SYS")])
def test_a_link_counts_while_it_is_active_or_asleep_and_not_with_traffic_disabled(
    machine, driver, state, path
):
    for gpu in (0, 1):
        wire(driver, gpu, bus(1 - gpu), 36)
        driver.set(gpu, {"field.165": state})
    assert machine.json("topo")["matrix"][0] == ["X", path]


def test_it_is_a_tab_of_the_live_view(machine):
    four_a6000s(machine)
    terminal = machine.terminal("--interval", "0.1")
    terminal.wait_for("A100")
    terminal.send("5")
    terminal.wait_for("NVLink joins 0-3 and 1-2", "GPU3  NV4   SYS   NODE  X")


@pytest.mark.parametrize("branch", [450, 610])
def test_nvswitch_joins_every_pair_on_a_host_with_more_cpus_than_ours(machine, branch):
    driver = machine.gpus(8, branch)
    for gpu in range(8):
        wire(driver, gpu, "FFFFFFFF:FF:FF.0", 12)
        driver.set(gpu, cpus=cpus((48, 95), (336, 383)))
    topology = machine.json("topo")
    assert topology["matrix"][2] == ["NV12"] * 2 + ["X"] + ["NV12"] * 5
    assert topology["summary"] == "NVLink joins every pair."
    assert topology["devices"][0]["cpu_affinity"] == "48-95,336-383"


def test_a_gpu_that_is_cut_off_from_the_switch_or_lost_is_not_said_to_be_joined(machine):
    driver = machine.gpus(5)
    for gpu in range(5):
        wire(driver, gpu, "00000000:C0:00.0", 6)
    driver.set(3, {"path.2": PIX}, no_p2p=1)
    driver.fault(4, "*", 15)
    topology = machine.json("topo")
    assert topology["matrix"][2] == ["NV6", "NV6", "X", "PIX", None]
    assert topology["summary"] == (
        "NVLink joins all of 0-2; a PCIe switch joins 2-3; "
        "the path is not known for 0-4, 1-4, 2-4 and 3-4; the other pairs go through the CPU."
    )


def test_one_gpu_and_none(machine):
    assert "not loaded" in machine.accmon("topo", status=1).stderr
    assert machine.json("topo", status=1)["matrix"] == []
    machine.gpus(1)
    assert "Only one GPU" in machine.accmon("topo").stdout


def test_at_a_long_interval_the_map_is_not_left_to_a_later_snapshot(machine, driver):
    def first_links():
        return machine.snapshot("--interval", 3600)["devices"][0]["links"]

    # On a machine that is short of CPU, the map may miss the snapshot's deadline.
    assert wait_for(first_links, "the map") == ["X", "SYS"]


class SlowMapping(Source):
    """Each snapshot comes ten seconds of its own clock after the last."""

    def __init__(self, mapped_at):
        super().__init__()
        self.now, self.mapped_at = 0, mapped_at

    def receive(self, timeout):
        self.now += 10
        second = {"missing": {"links": "pending"}}
        if self.now >= self.mapped_at:
            second = {"links": ("PIX", "X")}
        return Update([snapshot(self.now, [a_gpu(0, links=("X", "PIX")), a_gpu(1, **second)])])


@pytest.mark.parametrize(("mapped_at", "last_link"), [(50, "PIX"), (500, None)])
def test_it_waits_for_a_slow_mapping_but_not_for_ever(monkeypatch, capfd, mapped_at, last_link):
    source = SlowMapping(mapped_at)
    monkeypatch.setattr(doctor, "open_source", lambda *_, **__: source)
    monkeypatch.setattr(doctor, "time", SimpleNamespace(monotonic=lambda: source.now))
    assert doctor.topo(parser.parse(["topo", "--json"])) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["matrix"] == [["X", "PIX"], [last_link, "X"]]
    assert ("has not given every link" in err) == (last_link is None)
