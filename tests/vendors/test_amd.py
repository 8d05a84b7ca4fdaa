"""AMD's GPUs and their processes, on a stand-in for sysfs, fdinfo and KFD."""

import signal

import pytest

from tests.drm import AS_STRANGER, empty_tree, needs_root, part
from tests.output.test_serve import Server
from tests.recording.test_record import record, report_when
from tests.standins import gpu_metrics
from tests.standins.boinc import BoincServer, result
from tests.standins.drm import (
    GIB,
    KFD,
    MI300X_BUSES,
    MI300X_RESERVE,
    MIB,
    fdinfo,
    mi300x_metrics,
    radeon_metrics,
)

tree = pytest.fixture(empty_tree)
REVISIONS = [(1, 5), (1, 6), (1, 7), (1, 8), (1, 9), (1, 9), (1, 4), (1, 10)]


def at_work(card, memory, load=97):
    card.set({"mem_info_vram_used": MI300X_RESERVE + memory, "gpu_busy_percent": load})


def test_a_radeon_and_a_program_with_two_descriptors_of_one_client(machine, tree):
    card = tree.radeon()
    pid = tree.client(card, 4 * GIB, 0.6, copies=2)
    stream = machine.stream("--interval", "0.5")
    snapshot = stream.next()
    (device,), (row,), (job,) = (snapshot[key] for key in ("devices", "processes", "jobs"))
    expected = {
        "id": "GPU-5eed000000000003",
        "vendor": "amd",
        "name": "AMD Radeon RX 7900 XTX",
        "bus_id": "00000000:03:00.0",
        "utilization_percent": 61,
        "memory_used_bytes": 4 * GIB + 26 * MIB,
        "memory_free_bytes": 20 * GIB - 26 * MIB,
        "memory_unaccounted_bytes": 0,
        "power_watts": 287,
        "power_limit_watts": 339,
        "energy_joules": None,
        "sm_clock_hertz": 2304 * 10**6,
        "sm_clock_max_hertz": 2526 * 10**6,
        "memory_clock_hertz": 1249 * 10**6,
        "fan_percent": 40,
        "temperature_celsius": 64,
        "memory_temperature_celsius": 72,
        # The hotspot's bit is set too, at 81 of 110 degrees.
        "throttle_reasons": ["power limit"],
        "pcie_generation": 3,
        "pcie_generation_max": 3,
        "pcie_width": 8,
        "pcie_width_max": 8,
        "compute_capability": "gfx1100",
        "ecc_uncorrected_errors": None,
        "availability": "busy",
        "estimated": [],
    }
    part(device, expected)
    part(row, {"pid": pid, "type": "C", "device_memory_bytes": 4 * GIB})
    assert job["verdict"] == "used"
    # The stand-in's counter moves in steps, so one span may be off.
    if row["utilization_percent"] != pytest.approx(60, abs=5):
        stream.until(lambda each: 55 <= each["processes"][0]["utilization_percent"] <= 65)
    assert [each["name"] for each in snapshot["backends"]] == ["nvidia", "tpu", "amd", "intel"]

    card.set(
        {"gpu_metrics": radeon_metrics(junction=104, throttle_bits=1 << 36 | 1 << 17, speed=0xFFFF)}
    )
    card.sense(fan1_input=0)
    expected = {"throttle_reasons": ["current limit", "thermal limit"], "fan_percent": 0}
    # The link now comes from the card's upstream port.
    part(machine.snapshot()["devices"][0], expected | {"pcie_generation": 3, "pcie_width": 8})


def test_clients_add_up_and_one_that_processes_share_counts_once(machine, tree):
    card = tree.radeon()
    manager = machine.directory / "systemd-logind"
    manager.symlink_to("/bin/sleep")
    node = f"dri/{card.render_node}"
    (keeper, kept), (owner, own), (fork, forked) = (
        tree.holder(node, command=(manager, "600")),
        tree.holder(node, node),
        tree.holder(node),
    )
    tree.describe(card, owner, own[:1], GIB)
    text = (machine.root / f"proc/{owner}/fdinfo/{own[0]}").read_bytes()
    for pid, descriptors in ((keeper, kept), (fork, forked)):
        tree.write(f"/proc/{pid}/fdinfo", {str(descriptors[0]): text})
    tree.describe(card, owner, own[1:], 2 * GIB)
    # An old kernel's fdinfo has no figures.
    old, descriptors = tree.holder(node)
    tree.write(f"/proc/{old}/fdinfo", {str(descriptors[0]): "pos:\t0"})
    rows = machine.snapshot()["processes"]
    figures = {row["pid"]: (row["device_memory_bytes"], row["utilization_percent"]) for row in rows}
    assert figures == {owner: (3 * GIB, 0), old: (None, None)}


def test_a_process_that_opens_the_card_late_is_found_and_its_first_work_counts(machine, tree):
    card = tree.radeon()
    card.set({"gpu_busy_percent": 0, "mem_info_vram_used": 0})
    node = machine.root / "dev/dri" / card.render_node
    script = f"trap 'exec 7<{node}' USR1; echo; while :; do sleep 0.1; done"
    process = machine.spawn("sh", "-c", script, stdout=-1)
    process.stdout.readline()
    stream = machine.stream()
    assert stream.next()["processes"] == []
    # Its counter never moves again.
    text = "drm-client-id:\t9\ndrm-memory-vram:\t1024 KiB\ndrm-engine-gfx:\t50000000 ns"
    tree.write(f"/proc/{process.pid}/fdinfo", {"7": text})
    process.send_signal(signal.SIGUSR1)
    stream.until(lambda each: any(job["verdict"] == "used" for job in each["jobs"]))


def test_eight_mi300x_in_rocms_order_under_each_revision(machine, tree):
    cards = tree.mi300x(REVISIONS, hives=2)
    cards[1].set(
        {"ras/umc_err_count": "ue: 2\nce: 9", "ras/gpu_vram_bad_pages": "0x1 : 0x1000 : P"}
    )
    cards[2].set({"ras/umc_err_count": "Query currently inaccessible"})
    for card, revision in zip(cards[:7], REVISIONS, strict=False):
        # The power limit's count stands above 0, and only that of the HBM's heat rises.
        tree.count(
            f"{card.path}/gpu_metrics",
            lambda t, r=revision: mi300x_metrics(
                r, samples=int(999 * t), throttled=[0, 7, 0, 0, int(99 * t)]
            ),
        )
    devices = machine.snapshot()["devices"]
    assert [int(each["bus_id"][9:11], 16) for each in devices] == list(MI300X_BUSES)
    for index, device in enumerate(devices):
        expected = {"index": index, "name": "AMD Instinct MI300X OAM", "instances": []}
        part(
            device, expected | {"temperature_celsius": 41, "power_watts": 137, "pcie_generation": 5}
        )
    assert [each["energy_joules"] for each in devices] == [5000] * 7 + [None]
    assert [each["throttle_reasons"] for each in devices] == [
        None,
        *[["thermal limit"]] * 5,
        None,
        None,
    ]
    assert [each["ecc_uncorrected_errors"] for each in devices[:3]] == [0, 2, None]
    assert [each["ecc_corrected_errors"] for each in devices[:3]] == [3, 9, None]
    part(devices[1], {"ecc_enabled": True, "memory_repair": "pending", "availability": "unusable"})
    # What the driver reserves is nobody's process.
    part(devices[0], {"memory_unaccounted_bytes": 0, "availability": "free", "fan_percent": None})
    topo = machine.json("topo")
    assert topo["matrix"][0] == ["X", "XGMI", "XGMI", "XGMI", "SYS", "SYS", "SYS", "SYS"]
    assert topo["summary"].startswith("XGMI joins all of 0-3 and all of 4-7;")


def test_a_rocm_process_is_on_the_gpu_that_it_uses_and_is_judged_only_alone(machine, tree):
    cards = tree.mi300x()
    alone = tree.rocm(cards, cards[5], 40 * GIB)
    sharing = [tree.rocm(cards, cards[2], 10 * GIB) for _ in range(2)]
    idle = tree.rocm(cards, cards[7], 8 * GIB)
    at_work(cards[5], 40 * GIB), at_work(cards[2], 20 * GIB), at_work(cards[7], 8 * GIB, 0)
    snapshot = machine.snapshot()
    index = {each["id"]: each["index"] for each in snapshot["devices"]}
    rows = {row["pid"]: row for row in snapshot["processes"]}
    assert sorted(index[row["device"]] for row in snapshot["processes"]) == [2, 2, 5, 7]
    part(rows[alone], {"device_memory_bytes": 40 * GIB, "utilization_percent": None, "type": "C"})
    assert rows[alone]["missing"]["utilization_percent"] == "rocm"
    verdicts = {job["pid"]: job["verdict"] for job in snapshot["jobs"]}
    assert verdicts == {alone: "used", idle: "idle", **dict.fromkeys(sharing, "unknown")}

    stream = machine.stream()
    stream.next()
    tree.write(f"{KFD}/proc/{alone}", {f"vram_{cards[0].gpu_ids[0]}": GIB})
    at_work(cards[0], GIB)
    stream.until(lambda each: sum(row["pid"] == alone for row in each["processes"]) == 2)


def test_a_data_loaders_worker_that_inherits_rocms_descriptors_gets_no_row(machine, tree):
    (card,) = tree.mi300x([(1, 5)])
    node = f"dri/{card.render_node}"
    parent, (own, _) = tree.holder(node, "kfd")
    tree.write(f"/proc/{parent}/fdinfo", {str(own): fdinfo(card, 1, MIB, 0, 0, None)})
    tree.kfd_process(parent, {card.gpu_ids[0]: GIB})
    stream = machine.stream()
    stream.next()
    # The parent's client has grown since it was last read.
    worker, (copy, _) = tree.holder(node, "kfd")
    for pid, descriptor in ((parent, own), (worker, copy)):
        tree.write(f"/proc/{pid}/fdinfo", {str(descriptor): fdinfo(card, 1, GIB, 0, 0, None)})
    card.set({"gpu_busy_percent": 5})
    stream.until(lambda each: each["devices"][0]["utilization_percent"])
    assert [row["pid"] for row in stream.next()["processes"]] == [parent]


def test_in_a_container_a_kfd_pid_names_no_innocent_process(machine, tree):
    machine.enter_container()
    cards = tree.mi300x([(1, 8)] * 3)
    innocent = machine.sleeper()
    tree.kfd_process(innocent, {cards[0].gpu_ids[0]: 5 * GIB})
    ours = tree.rocm(cards, cards[1], 9 * GIB, host_pid=4_000_001)
    at_work(cards[0], 5 * GIB), at_work(cards[1], 9 * GIB)
    (machine.root / "dev/dri" / cards[2].render_node).unlink()
    snapshot = machine.snapshot()
    stranger, own = snapshot["processes"]
    part(stranger, {"pid": innocent, "command": None, "started": None, "job": None})
    assert stranger["missing"]["command"] == "other_namespace"
    part(own, {"pid": ours, "device_memory_bytes": 9 * GIB, "utilization_percent": None})
    assert [job["verdict"] for job in snapshot["jobs"]] == ["used"]
    assert len(snapshot["devices"]) == 2
    assert "not given 1 of the host's 3" in snapshot["backends"][2]["detail"]


@needs_root
def test_another_users_processes_are_named_by_kfd_or_leave_the_card_in_doubt(machine, tree):
    cards = [tree.radeon(bus) for bus in (0x03, 0x08, 0x0D, 0x13)]
    pid = tree.rocm(cards, cards[0], 4 * GIB)
    tree.client(cards[1], GIB)
    tree.client(cards[2], MIB, 0.6)
    cards[1].set({"gpu_busy_percent": 0, "mem_info_vram_used": GIB})
    cards[2].set({"mem_info_vram_used": MIB})
    cards[3].set({"gpu_busy_percent": 0, "mem_info_vram_used": 26 * MIB})
    snapshot = machine.snapshot(before=AS_STRANGER)
    assert [(row["pid"], row["user"]) for row in snapshot["processes"]] == [(pid, "root")]
    assert [each["hidden_processes"] for each in snapshot["devices"]] == [False, True, True, False]
    assert [each["availability"] for each in snapshot["devices"]] == [
        "busy",
        "unknown",
        "busy",
        "free",
    ]


def test_in_cpx_mode_each_card_has_eight_instances(machine, tree):
    cards = tree.mi300x([(1, 6), (1, 7), (1, 8), (1, 9)] * 2, partitions=8)
    loads = [0, 10, 20, 88, 40, 50, 60, 70]
    for card, revision in zip(cards, [(1, 6), (1, 7), (1, 8), (1, 9)], strict=False):
        card.set({"gpu_metrics": mi300x_metrics(revision, [[each] for each in loads])})
    pids = [tree.rocm(cards, cards[1], 6 * GIB, partition) for partition in (3, 0)]
    at_work(cards[1], 12 * GIB, 42)
    snapshot = machine.snapshot()
    assert [len(each["instances"]) for each in snapshot["devices"]] == [8] * 8
    for device in snapshot["devices"][:4]:
        assert [each["utilization_percent"] for each in device["instances"]] == loads
    instance = snapshot["devices"][1]["instances"][3]
    part(instance, {"name": "CPX", "memory_used_bytes": 6 * GIB, "memory_total_bytes": 24 * GIB})
    rows = {row["pid"]: row for row in snapshot["processes"]}
    part(rows[pids[0]], {"instance": instance["id"], "utilization_percent": 88})
    assert {job["pid"]: job["verdict"] for job in snapshot["jobs"]} == {
        pids[0]: "used",
        pids[1]: "idle",
    }


def test_full_load_from_a_radeon_that_only_holds_queues_proves_no_work(machine, tree):
    card = tree.radeon()
    tree.rocm([card], card, 4 * GIB)
    card.set({"gpu_busy_percent": 100, "mem_busy_percent": 0})
    card.sense(power1_average=85 * 10**6)
    snapshot = machine.snapshot()
    assert snapshot["devices"][0]["estimated"] == ["utilization_percent"]
    assert snapshot["jobs"][0]["verdict"] == "unknown"


def test_an_apu_alone_has_shared_memory_and_package_power(machine, tree):
    card = tree.apu()
    tree.count(
        f"{card.path}/gpu_metrics",
        lambda t: gpu_metrics.table((3, 0), throttled=[0, 5, int(99 * t), 0, 8, 0, 0]),
    )
    expected = {
        "index": 0,
        "name": "AMD Phoenix1",
        "integrated": True,
        "memory_shared": True,
        "memory_used_bytes": 3 * GIB + 490 * MIB,
        "memory_total_bytes": 15 * GIB + 512 * MIB,
        "power_watts": 9.8,
        "power_limit_watts": None,
        "pcie_generation": None,
        "throttle_reasons": ["power limit"],
    }
    part(machine.snapshot()["devices"][0], expected)
    text = " ".join(machine.accmon("--once").stdout.split())
    assert "the host's RAM, shared" in text and "the whole package's" in text


def test_boincs_tasks_are_matched_to_each_vendors_gpu(machine, tree):
    boinc, radeon, arc = BoincServer(machine), tree.radeon(), tree.arc("xe")
    radeon.set({"gpu_busy_percent": 97})
    tree.client(radeon, 10 * MIB, 0.03, "gfx")
    amd, intel = (f"1 CPU + 1 {name} GPU (device 0)" for name in ("AMD/ATI", "Intel"))
    boinc.results = result("rocm", tree.rocm([radeon], radeon, 4 * GIB), resources=amd) + result(
        "arc", tree.client(arc, GIB, 0.5), resources=intel
    )
    snapshot = machine.snapshot()
    jobs = {job["name"]: job for job in snapshot["jobs"]}
    for name, device in zip(("rocm", "arc"), snapshot["devices"], strict=True):
        places = dict.fromkeys(("devices", "assigned_devices"), [device["id"]])  # noqa: RUF024
        part(jobs[name], places | {"verdict": "used", "detail": None})


@pytest.mark.parametrize(
    ("case", "verdict", "words"),
    [
        ("visible", "never_opened", ""),
        ("beside an APU", "unknown", "may run on the integrated GPU"),
        pytest.param("another user's", "unknown", "only as the user root", marks=needs_root),
    ],
)
def test_a_boinc_task_is_accused_only_where_it_would_be_seen(machine, tree, case, verdict, words):
    boinc = BoincServer(machine)
    tree.radeon().set({"gpu_busy_percent": 0, "mem_info_vram_used": 0})
    if case == "beside an APU":
        tree.apu()
    boinc.results = result("lazy", machine.sleeper(), resources="1 CPU + 1 AMD/ATI GPU")
    (job,) = machine.snapshot(before=AS_STRANGER if case == "another user's" else ())["jobs"]
    assert (job["verdict"], words in (job["detail"] or "")) == (verdict, True)


@pytest.fixture
def radeon_and_arc(tree):
    tree.client(tree.radeon(), 4 * GIB, 0.6)
    tree.arc("i915")


def test_they_reach_prometheus(machine, radeon_and_arc):
    server = Server(machine)
    server.until(lambda: server.values("device_estimated", reading="utilization_percent") == [1])
    assert server.values("device_power_watts", index="0") == [287]
    assert server.values("device_vendor_info", index="1", value="intel") == [1]


def test_they_are_recorded_and_replayed(machine, radeon_and_arc):
    path = machine.directory / "both.db"
    recorder = record(machine, path)
    report_when(
        machine, lambda report: [job["verdict"] for job in report["jobs"]] == ["used"], path
    )
    recorder.terminate()
    report = machine.json("report", path, "--vendor", "intel")
    assert ([each["name"] for each in report["devices"]], report["jobs"]) == (
        ["Intel Arc A380"],
        [],
    )
    machine.terminal("replay", path).wait_for("RX 7900 XTX", "Arc A380")
