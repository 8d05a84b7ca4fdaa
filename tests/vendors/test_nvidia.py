"""What the installed command reads from a healthy driver."""

import getpass
import re
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from accmon.model.device import Device
from accmon.model.metrics import REASONS, metrics_of
from accmon.model.snapshot import Host, Process
from tests.collector.stepped import SteppedCollector
from tests.machine import ACCMON, REPOSITORY
from tests.standins.nvml import BRANCHES, GIB, MIB, NO_VALUE, bus, uuid
from tests.terminal import wait_for


def test_nvitop_reads_the_stand_in_as_scripted(machine, driver):
    pid = machine.sleeper()
    driver.run(0, (pid, 13 * GIB, 93))
    done = subprocess.run(
        [ACCMON.with_name("nvitop"), "--once"], env=machine.env, capture_output=True, text=True
    )
    for expected in (
        "550.127.08",
        "A100-SXM4-40GB",
        bus(1),
        "41C",
        "62W / 400W",
        "13312MiB",
        "93%",
    ):
        assert expected in done.stdout
    assert f"{pid} C" in done.stdout


@pytest.mark.parametrize("branch", BRANCHES)
def test_every_driver_branch_gives_the_same_readings(machine, branch):
    driver = machine.gpus(2, branch)
    pids = [machine.sleeper() for _ in range(3)]
    driver.run(1, (pids[0], GIB, 10), (pids[1], 2 * GIB, 20), (pids[2], 3 * GIB, 0), throttle=0x25)
    driver.set(1, encoder=(7, 1), decoder=(9, 1), ecc_errors=(5, 2, 50, 20), compute_mode=3)
    snapshot = machine.snapshot()
    assert snapshot["backends"][0]["driver_version"] == BRANCHES[branch][0]
    expected = {
        "id": uuid(1),
        "kind": "gpu",
        "index": 1,
        "name": "NVIDIA A100-SXM4-40GB",
        "bus_id": bus(1),
        "state": "ok",
        "utilization_percent": 30,
        "memory_bandwidth_percent": 15,
        "memory_used_bytes": 6 * GIB,
        "memory_total_bytes": 40 * GIB,
        "memory_unaccounted_bytes": 0,
        "temperature_celsius": 41,
        "memory_temperature_celsius": 48,
        "power_watts": 62,
        "power_limit_watts": 400,
        "performance_state": "P0",
        "throttle_reasons": ["power limit", "thermal limit"],
        "sm_clock_hertz": 1_410_000_000,
        "memory_clock_hertz": 1_215_000_000,
        "encoder_percent": 7,
        "decoder_percent": 9,
        "pcie_generation": 4,
        "pcie_width": 16,
        "persistence_enabled": True,
        "display_active": False,
        "compute_mode": "exclusive process",
        "mig_enabled": False,
        "ecc_uncorrected_errors": 2,
        "ecc_corrected_errors": 5,
    }
    assert {key: snapshot["devices"][1][key] for key in expected} == expected
    rows = [
        (p["pid"], p["device_memory_bytes"], p["utilization_percent"])
        for p in snapshot["processes"]
    ]
    assert rows == [(pids[0], GIB, 10), (pids[1], 2 * GIB, 20), (pids[2], 3 * GIB, 0)]


def test_the_wide_entries_of_early_535_drivers_are_read_whole(machine):
    driver = machine.gpus(1, 535)
    pids = [machine.sleeper() for _ in range(3)]
    driver.run(0, *((pid, GIB, 0) for pid in pids))
    driver.fault(0, "nvmlDeviceGetComputeRunningProcesses_v2", 3)
    assert [each["pid"] for each in machine.snapshot()["processes"]] == pids


def test_each_unknown_reading_has_a_reason_and_no_known_one_has(machine, driver):
    driver.run(0, (machine.sleeper(), NO_VALUE, 0), (4_000_000, GIB, 0), memory=(GIB, 8 * GIB, 0))
    driver.fault(1, "*", 15)
    snapshot = machine.snapshot()
    records = [(Host, snapshot["host"]), *((Process, each) for each in snapshot["processes"])]
    for kind, record in [*records, *((Device, each) for each in snapshot["devices"])]:
        unknown = {key for key in metrics_of(kind) if record[key] is None}
        assert unknown == set(record["missing"]) - {"bus_id"}
        assert set(record["missing"].values()) <= set(REASONS)
    assert snapshot["devices"][0]["missing"]["fan_percent"] == "unsupported"
    assert snapshot["processes"][0]["missing"] == {"device_memory_bytes": "unsupported"}
    assert snapshot["processes"][1]["missing"]["command"] == "gone"


def test_a_process_has_one_row_with_what_proc_knows(machine, driver):
    both, client, viewer = machine.sleeper("--epochs", "3"), machine.sleeper(), machine.sleeper()
    driver.set(
        0,
        compute=[f"{both}:{GIB}", f"{both}:{GIB}", "0:1", "4294967295:1"],
        graphics=[f"{both}:{GIB}", f"{viewer}:{MIB}"],
        mps=f"{client}:{MIB}",
    )
    rows = {each["pid"]: each for each in machine.snapshot()["processes"]}
    assert {pid: row["type"] for pid, row in rows.items()} == {
        both: "C+G",
        viewer: "G",
        client: "M",
    }
    assert rows[both]["device_memory_bytes"] == GIB
    assert rows[both]["user"] == getpass.getuser()
    assert rows[both]["command"].endswith("time.sleep(600) --epochs 3")
    assert rows[viewer]["host_memory_bytes"] == pytest.approx(
        psutil.Process(viewer).memory_info().rss, rel=0.5
    )
    assert rows[client]["missing"]["utilization_percent"] == "no_samples"


def test_cpu_is_first_the_lifetime_average_and_then_the_last_interval(machine, driver):
    burn = "import time\nwhile time.process_time() < 0.4: pass\nprint(flush=True); time.sleep(600)"
    burner = machine.spawn(sys.executable, "-c", burn, stdout=subprocess.PIPE)
    burner.stdout.readline()
    driver.run(0, (burner.pid, GIB, 0))
    stream = machine.stream()
    assert 1 < stream.next()["processes"][0]["cpu_percent"] <= 105
    stream.until(lambda snapshot: snapshot["processes"][0]["cpu_percent"] == 0)


def test_host_memory_agrees_with_psutil(machine, driver):
    host, memory = machine.snapshot()["host"], psutil.virtual_memory()
    assert host["memory_total_bytes"] == memory.total
    assert host["memory_used_bytes"] == pytest.approx(memory.total - memory.available, abs=GIB)
    assert host["shm_total_bytes"] == psutil.disk_usage(str(machine.root)).total


def test_a_list_longer_than_the_first_buffer_is_read_whole(machine, driver):
    driver.run(0, *((4_100_000 + n, MIB, 1) for n in range(500)))
    processes = machine.snapshot()["processes"]
    assert [each["utilization_percent"] for each in processes] == [1] * 500


def test_mig_instances_carry_the_memory_and_processes(machine, driver):
    pid = machine.sleeper()
    driver.set(0, mig=(1, 1), util=None, shares=None)
    driver.fault(0, "nvmlDeviceGetMemoryInfo_v2", 4)
    driver.fault(0, "nvmlDeviceGetComputeRunningProcesses_v2", 4)
    # Slot 1 is empty, and the last two compute instances share one GPU instance.
    for slot, ids, used in ((0, (2, 0), GIB), (2, (9, 0), 3 * GIB), (3, (9, 1), 3 * GIB)):
        name = "NVIDIA A100-SXM4-40GB MIG 3g.20gb"
        driver.set(
            f"0/{slot}", uuid=f"MIG-{slot}", name=name, instance=ids, memory=(used, 20 * GIB, 0)
        )
    driver.set("0/2", compute=f"{pid}:{3 * GIB}")
    snapshot = machine.snapshot()
    gpu = snapshot["devices"][0]
    assert [(each["id"], each["name"]) for each in gpu["instances"]] == [
        (f"MIG-{slot}", "MIG 3g.20gb") for slot in (0, 2, 3)
    ]
    assert (gpu["utilization_percent"], gpu["memory_used_bytes"]) == (None, 4 * GIB)
    assert [(p["pid"], p["device"], p["instance"]) for p in snapshot["processes"]] == [
        (pid, uuid(0), "MIG-2")
    ]
    assert snapshot["jobs"][0]["verdict"] == "unknown"
    assert "0:1 MIG 3g.20gb  –  3.0/20.0 GiB" in machine.accmon("--once").stdout


def test_what_is_static_in_a_mig_instance_is_read_once(machine, driver):
    driver.set(0, mig=(1, 1))
    driver.set("0/0", uuid="MIG-0", name="MIG 1g.5gb", instance=(2, 0), memory=(0, 5 * GIB, 0))
    driver.start_log()
    machine.accmon("--json", "--count", 10, "--interval", 0.1)
    counts = Counter(call for call, device in driver.calls() if device == "0/0")
    assert (counts["nvmlDeviceGetName"], counts["nvmlDeviceGetGpuInstanceId"]) == (1, 1)


def test_what_is_supported_is_asked_again_after_mig_is_turned_off(machine, driver):
    driver.set(0, mig=(1, 1), util=None)
    stream = SteppedCollector(machine)
    assert stream.next()["devices"][0]["utilization_percent"] is None
    driver.set(0, mig=(0, 0), util=(55, 0))
    stream.until(lambda snapshot: snapshot["devices"][0]["utilization_percent"] == 55)


def test_wsl_has_its_library_elsewhere_and_a_name_that_is_not_utf8(machine, driver):
    machine.link("/usr/lib/wsl/lib", driver.env["LD_LIBRARY_PATH"])
    machine.write("/dev/dxg")
    machine.without_library()
    driver.set(0, name="\udcf8\udc95rubbish")
    gpu = machine.snapshot()["devices"][0]
    assert (gpu["name"], gpu["temperature_celsius"], gpu["hidden_processes"]) == (
        "NVIDIA GPU",
        41,
        True,
    )


@pytest.mark.parametrize(
    ("name", "memory", "shared"),
    [("NVIDIA GB10", None, True), ("Other", (0, 0, 0), True), ("Other", None, None)],
)
def test_unified_memory_is_the_hosts_and_is_labelled(machine, driver, name, memory, shared):
    driver.set(0, name=name, memory=memory)
    snapshot = machine.snapshot()
    gpu = snapshot["devices"][0]
    assert gpu["memory_shared"] is shared
    assert gpu["memory_total_bytes"] == (shared and snapshot["host"]["memory_total_bytes"])


def test_a_sleeping_gpu_is_left_asleep_until_something_wakes_it(machine):
    driver = machine.gpus(1)
    machine.pci("0000:2f:00.0", power__runtime_status="suspended")
    driver.start_log()
    stream = machine.stream()
    for _ in range(3):
        gpu = stream.next()["devices"][0]
        assert (gpu["state"], gpu["bus_id"], gpu["missing"]["power_watts"]) == (
            "asleep",
            bus(0),
            "asleep",
        )
    assert driver.calls() == []
    machine.write("/sys/bus/pci/devices/0000:2f:00.0/power/runtime_status", "active")
    stream.until(lambda snapshot: snapshot["devices"][0]["temperature_celsius"] == 41)


def test_only_the_gpu_that_is_awake_is_asked(machine, driver):
    machine.pci("0000:2f:00.0", power__runtime_status="suspended")
    machine.pci("0000:30:00.0", power__runtime_status="active")
    machine.pci("0000:31:00.0", driver="vfio-pci", power__runtime_status="suspended")
    driver.start_log()
    assert [each["state"] for each in machine.snapshot()["devices"]] == ["asleep", "ok"]
    assert {device for _, device in driver.calls()} == {"-", "1"}


def test_a_sleeping_card_that_no_driver_has_taken_is_not_listed(machine, driver):
    machine.pci("0000:01:00.0", driver=None, power__runtime_status="suspended")
    machine.pci("0000:2f:00.0", power__runtime_status="active")
    machine.pci("0000:30:00.0", power__runtime_status="active")
    listed = [(each["index"], each["id"]) for each in machine.snapshot()["devices"]]
    assert listed == [(0, uuid(0)), (1, uuid(1))]


def test_a_card_that_a_container_was_not_given_is_not_called_lost(machine):
    machine.gpus(1)
    machine.enter_container()
    for address, power in (("2f", "active"), ("40", "active"), ("50", "suspended")):
        machine.pci(f"0000:{address}:00.0", power__runtime_status=power)
    assert [each["state"] for each in machine.snapshot()["devices"]] == ["ok", "asleep"]


def test_traffic_comes_from_counters_where_the_driver_has_them(machine):
    driver = machine.gpus(1, 610)
    rates = {198: 8_000_000, 197: 1_000_000, 139: 5_000_000, 138: 0}
    driver.set(0, {f"field.{field}": (2**32, rate) for field, rate in rates.items()})
    driver.start_log()
    stream = machine.stream()
    assert stream.next()["devices"][0]["missing"]["pcie_rx_bytes_per_second"] == "pending"
    expected = pytest.approx([8e6, 1e6, 5e6 * 1024, 0], rel=0.05)
    keys = [f"{link}_{way}_bytes_per_second" for link in ("pcie", "nvlink") for way in ("rx", "tx")]
    stream.until(lambda snapshot: [snapshot["devices"][0][key] for key in keys] == expected)
    assert ("nvmlDeviceGetPcieThroughput", "0") not in driver.calls()


@pytest.mark.parametrize(("narrow", "rate"), [("declared", 25e9), ("hidden", 25e9), (None, 26e9)])
def test_a_pcie_counter_of_32_bits_gives_way_to_the_sample(machine, narrow, rate):
    driver = machine.gpus(1, 610)
    counters = {"field.197": (0, 26 * 10**9), "field.198": (0, 26 * 10**9)}
    driver.set(0, counters, narrow=narrow, pcie_kib=(25 * 10**9 // 1024,) * 2)
    stream = machine.stream()

    def received(snapshot):
        return snapshot["devices"][0]["pcie_rx_bytes_per_second"]

    stream.until(lambda snapshot: received(snapshot) == pytest.approx(rate, rel=0.01))
    assert min(filter(None, map(received, stream.seen))) > 2**32 / 0.5


def test_a_process_that_only_encodes_video_uses_the_gpu(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 35), video=1, util=(0, 0))
    snapshot = machine.snapshot()
    assert snapshot["processes"][0]["utilization_percent"] == 35
    assert snapshot["jobs"][0]["verdict"] == "used"


def test_no_tick_waits_for_the_call_that_sleeps(machine, driver):
    driver.fault(0, "nvmlDeviceGetPcieThroughput", "hang")
    stream = machine.stream()
    gpus = stream.until(lambda each: each["devices"][1]["pcie_rx_bytes_per_second"])["devices"]
    assert (gpus[1]["pcie_rx_bytes_per_second"], gpus[1]["pcie_tx_bytes_per_second"]) == (
        3000 * 1024,
        2000 * 1024,
    )
    assert (gpus[0]["temperature_celsius"], gpus[0]["pcie_rx_bytes_per_second"]) == (41, None)


def test_an_xid_comes_with_its_meaning(machine, driver):
    stream = machine.stream()
    assert stream.next()["devices"][1]["xid_errors"] == 0
    driver.set(xids=["1:48"])
    first, second = stream.until(lambda each: each["devices"][1]["xids"])["devices"]
    assert (second["xids"][0]["code"], second["xids"][0]["meaning"]) == (48, "double-bit ECC error")
    assert (first["xid_errors"], second["xid_errors"]) == (0, 1)


def test_clocks_and_the_link_are_read_again_as_soon_as_load_begins(machine, driver):
    driver.set(0, pcie=(1, 16, 4, 16))
    stream = machine.stream()
    assert stream.next()["devices"][0]["pcie_generation"] == 1
    driver.set(0, pcie=(4, 16, 4, 16), util=(99, 0))
    busy = stream.until(lambda snapshot: snapshot["devices"][0]["utilization_percent"])
    assert busy["devices"][0]["pcie_generation"] == 4


def test_driver_calls_stay_within_their_budget(machine):
    driver = machine.gpus(1)
    driver.run(0, (machine.sleeper(), GIB, 50))
    driver.start_log()
    machine.accmon("--json", "--count", 20, "--interval", 0.1)
    counts = Counter(call.removeprefix("nvmlDeviceGet") for call, _ in driver.calls())
    # The topology asks about each of 36 links, once.
    assert {call for call, count in counts.items() if count >= 20} - {"NvLinkState"} == {
        "nvmlEventSetWait_v2",
        "UtilizationRates",
        "MemoryInfo_v2",
        "FieldValues",
        "Samples",
        "ComputeRunningProcesses_v2",
        "GraphicsRunningProcesses_v2",
        "MPSComputeRunningProcesses_v2",
        "ProcessUtilization",
    }
    assert [counts[each] for each in ("Name", "UUID", "MaxClockInfo", "PowerUsage")] == [1, 1, 1, 0]


def test_the_source_names_no_function_that_changes_a_setting():
    """The stand-in has no such function, so a call to one would not show in its log."""
    source = "".join(each.read_text() for each in (REPOSITORY / "accmon").rglob("*.py"))
    named = set(re.findall(r"\bnvml[A-Z][A-Za-z0-9]+\b", source)) - {"nvmlLib", "nvmlReturn"}
    reading = r"nvml(System|Device)Get|nvmlGpm(Mig)?(Sample|Metrics|Query)|nvmlEvent(Set|Type)"
    others = {name for name in named if not re.match(reading, name)}
    assert others == {"nvmlInit", "nvmlDeviceRegisterEvents", "nvmlShutdown"}


def test_the_sleeping_pcie_call_is_made_once_a_period(machine, driver, tmp_path):
    def count(name):
        return driver.calls().count((name, "0"))

    driver.start_log()
    machine.start("record", "--interval", "0.1", tmp_path / "a.db")
    wait_for(lambda: count("nvmlDeviceGetPcieThroughput"), "a sample")
    ticks = count("nvmlDeviceGetUtilizationRates")
    wait_for(lambda: count("nvmlDeviceGetUtilizationRates") > ticks + 5, "more ticks")
    assert count("nvmlDeviceGetPcieThroughput") == 2
