"""TPU hosts, against a real gRPC server and a stand-in sysfs tree."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.drm import AS_STRANGER, needs_root
from tests.machine import ACCMON, REPOSITORY, can_unshare
from tests.standins.sshd import free_port
from tests.standins.tpu import DUTY, GIB, TOTAL, USED, TpuJob, install_chips, usual_metrics

HLO_TIMING = "hlo.execution.timing.distribution.microseconds"
HISTOGRAM = {
    "count": 100,
    "mean": 2500.0,
    "bucket_counts": [0, 40, 40, 20, 0],
    "bucket_options": {
        "exponential_buckets": {"num_finite_buckets": 3, "growth_factor": 2, "scale": 1000}
    },
}


@pytest.fixture
def closed_port():
    """An address that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def column(snapshot, key):
    return [device[key] for device in snapshot["devices"]]


def read(machine, *addresses):
    return machine.snapshot("--tpu-address", ",".join(addresses))


def advance_uptime(machine, seconds):
    """Makes every process that much older, to the next accmon."""
    source = f"from accmon import system as s; now = s.uptime; s.uptime = lambda: now() + {seconds}"
    machine.env["PYTHONPATH"] = str(machine.write("/site/sitecustomize.py", source).parent)


def test_tpu_info_reads_the_stand_in_as_scripted(machine):
    labels = {"core_type": "tensor_core", "device_ordinal": "0"}
    job = TpuJob(machine, metrics=usual_metrics([0, 1]) | {HLO_TIMING: [[labels, HISTOGRAM]]})
    client = (
        "import sys; from tpu_info import device, metrics; chip = device.TpuChip.V6E; "
        "print([tuple(u) for u in metrics.get_chip_usage(chip, sys.argv[1])], "
        "metrics.get_hlo_exec_timing(chip, sys.argv[1])[0].p50)"
    )
    seen = subprocess.check_output(
        [sys.executable, "-c", client, job.address], env=machine.env, text=True
    )
    assert seen == f"[(0, {GIB}, {32 * GIB}, 10.0), (1, {2 * GIB}, {32 * GIB}, 20.0)] 2500.0\n"


@pytest.mark.parametrize(
    ("generation", "ids", "duty_ids", "used", "duty", "cores"),
    [
        ("v2", range(8), range(4), [3, 7, 11, 15], [10, 20, 30, 40], 2),
        ("v3", range(8, 16), range(4, 8), [3, 7, 11, 15], [10, 20, 30, 40], 2),
        ("7x", range(8), None, [3, 7, 11, 15], [15, 35, 55, 75], 2),
        *(
            (name, [8, 9, 12, 13], None, [1, 2, 3, 4], [10, 20, 30, 40], 0)
            for name in ("v4", "v5e", "v5p", "v6e", "8i", "8t", "plc")
        ),
    ],
)
def test_each_generation(machine, generation, ids, duty_ids, used, duty, cores):
    job = TpuJob(machine, install_chips(machine, generation), usual_metrics(ids, duty_ids))
    snapshot = read(machine, job.address)
    assert column(snapshot, "name") == [f"TPU {generation}"] * 4
    assert column(snapshot, "memory_used_bytes") == [each * GIB for each in used]
    assert column(snapshot, "memory_total_bytes") == [max(cores, 1) * 32 * GIB] * 4
    assert column(snapshot, "utilization_percent") == duty
    assert list(map(len, column(snapshot, "instances"))) == [cores] * 4
    assert [(each["pid"], each["utilization_percent"]) for each in snapshot["processes"]] == [
        (job.pid, each) for each in duty
    ]
    assert [(each["verdict"], len(each["devices"])) for each in snapshot["jobs"]] == [("used", 4)]


def test_further_metrics_are_read_and_an_absent_one_loses_only_itself(machine):
    metrics = usual_metrics([8, 9]) | {
        DUTY: [[9, 70], [8, 0]],
        USED: None,
        "tpu.runtime.hbm.utilization.percent": [[8, 12.5]],
        "tpu.runtime.tensorcore.idle_duration.seconds": [[8, 90.0], [9, 0.0]],
        "hlo.queue.size.gauge": [[{"device_ordinal": "1"}, 3], [{"device_ordinal": 0}, 0]],
        HLO_TIMING: [[{"device_ordinal": "1"}, HISTOGRAM], [{"device_ordinal": "0"}, {"count": 0}]],
        "megascale.dcn_transfer_latencies.microsecond.cumulative.distribution": [
            [{"buffer-size": "8MB+"}, HISTOGRAM]
        ],
    }
    job = TpuJob(machine, install_chips(machine, count=2), metrics)
    snapshot = read(machine, job.address)
    assert column(snapshot, "utilization_percent") == [0, 70]
    assert [each["memory_used_bytes"] for each in column(snapshot, "missing")] == [
        "unsupported"
    ] * 2
    assert column(snapshot, "memory_bandwidth_percent") == [12.5, None]
    assert column(snapshot, "idle_seconds") == [90, 0]
    assert column(snapshot, "hlo_queue_size") == [0, 3]
    first, second = column(snapshot, "timings")
    assert [each["name"] for each in first] == ["DCN transfer 8MB+"]
    assert (second[0]["name"], second[0]["p50_seconds"], second[0]["p90_seconds"]) == (
        "HLO execution",
        0.0025,
        0.006,
    )
    terminal = machine.terminal("--tpu-address", job.address, size=(120, 50))
    assert "fan" not in terminal.wait_for("TPU v6e", "Duty", "HLO queue 3")
    terminal.send("\x1b[D\x1b[C\r")
    assert "Fan" not in terminal.wait_for("TPU 1", "HLO execution", "2.5 ms", "DCN transfer")


@pytest.mark.parametrize(
    ("enable", "state"), [(None, "owner_hidden"), ("1", "owner_hidden"), ("0", "no_job")]
)
def test_where_owners_cannot_be_seen_only_sysfs_can_say_that_there_is_no_job(
    machine, closed_port, enable, state
):
    install_chips(machine)
    machine.enter_container()
    for function in (machine.root / "sys/bus/pci/devices").iterdir() if enable else ():
        (function / "enable").write_text(enable)
    snapshot = read(machine, closed_port)
    assert column(snapshot, "runtime_state") == [state] * 4
    assert column(snapshot, "hidden_processes") == [state != "no_job"] * 4


@needs_root
@pytest.mark.skipif(not can_unshare("-m"), reason="needs a mount namespace")
@pytest.mark.parametrize("level", [1, 2])
def test_a_chip_whose_owner_proc_hides_is_not_said_to_have_no_job(machine, closed_port, level):
    TpuJob(machine, install_chips(machine))
    script = f'mount -t proc -o hidepid={level} proc /proc && exec "$@"'
    before = "unshare", "-m", "sh", "-c", script, "sh", *AS_STRANGER
    snapshot = machine.snapshot("--tpu-address", closed_port, before=before)
    assert column(snapshot, "runtime_state") == ["owner_hidden"] * 4


def test_a_bus_that_cannot_be_read_is_not_one_without_tpus(machine):
    machine.write("/sys/bus/pci/devices", "no directory")
    backend = machine.snapshot(status=1)["backends"][1]
    assert (backend["state"], "cannot be read" in backend["detail"]) == ("failed", True)
    machine.gpus(1)
    assert [each["state"] for each in machine.snapshot()["backends"][:2]] == ["ok", "unknown"]


def test_no_job_is_not_zero_percent(machine, closed_port):
    install_chips(machine, "v3")
    snapshot = read(machine, closed_port)
    assert set(column(snapshot, "runtime_state")) <= {"no_job", "owner_hidden"}
    assert (
        column(snapshot, "utilization_percent")
        == column(snapshot, "memory_used_bytes")
        == [None] * 4
    )
    assert column(snapshot, "memory_total_bytes") == [32 * GIB] * 4


def test_a_job_without_metrics_is_first_warming_up_and_then_told_how_to_serve_them(
    machine, closed_port
):
    TpuJob(machine, install_chips(machine))
    assert column(read(machine, closed_port), "runtime_state") == ["warming_up"] * 4
    advance_uptime(machine, 15)
    settled = read(machine, closed_port)
    assert column(settled, "runtime_state") == ["no_metrics"] * 4
    assert "TPU_RUNTIME_METRICS_PORTS" in settled["devices"][0]["detail"]
    assert (settled["devices"][0]["utilization_percent"], settled["jobs"][0]["verdict"]) == (
        None,
        "unknown",
    )


@pytest.mark.parametrize(
    ("metrics", "state"),
    [
        ({TOTAL: [], USED: [], DUTY: []}, "warming_up"),
        (usual_metrics([0, 1]) | {DUTY: [[0, 1.0]]}, "warming_up"),
        (usual_metrics([0, 1, 2]), "unmatched"),
        (usual_metrics([0, 1, 0, 1]), "unmatched"),
        ({}, "warming_up"),
        (dict.fromkeys([TOTAL, USED, DUTY], "hang"), "not_answering"),
    ],
)
def test_a_server_that_gives_nothing_usable_is_described_and_not_guessed_at(
    machine, metrics, state
):
    job = TpuJob(machine, install_chips(machine), metrics)
    snapshot = read(machine, job.address)
    assert column(snapshot, "runtime_state") == [state] * 4
    assert column(snapshot, "utilization_percent") == [None] * 4
    assert snapshot["devices"][0]["missing"]["utilization_percent"] == state


def test_a_stopped_job_is_not_answering_and_recovers(machine):
    job = TpuJob(machine, install_chips(machine), usual_metrics(range(4)))
    stream = machine.stream("--tpu-address", job.address)
    stream.until(lambda each: each["devices"][0]["utilization_percent"] == 10)
    os.kill(job.pid, signal.SIGSTOP)
    stopped = stream.until(lambda each: column(each, "state") == ["unresponsive"] * 4)
    assert column(stopped, "utilization_percent") == [None] * 4
    assert column(read(machine, job.address), "runtime_state") == ["not_answering"] * 4
    os.kill(job.pid, signal.SIGCONT)
    stream.until(lambda each: each["devices"][0]["utilization_percent"] == 10)


def test_an_owner_that_cannot_be_seen_is_said_to_be_so(machine, closed_port):
    install_chips(machine, "v4")
    machine.write("/sys/class/accel/accel2/is_device_owned", "1")
    assert read(machine, closed_port)["devices"][2]["runtime_state"] == "owner_hidden"
    served = read(machine, TpuJob(machine, metrics=usual_metrics(range(4))).address)
    assert (served["devices"][0]["utilization_percent"], served["processes"]) == (10, [])
    assert "not visible" in served["devices"][0]["detail"]


def test_a_job_that_starts_later_on_its_own_port_appears_and_leaves(machine, closed_port):
    chips, port = install_chips(machine), free_port()
    stream = machine.stream("--tpu-address", closed_port)
    stream.next()
    job = TpuJob(
        machine, chips, usual_metrics(range(4)), port, {"TPU_RUNTIME_METRICS_PORTS": str(port)}
    )
    stream.until(lambda each: column(each, "utilization_percent") == [10, 20, 30, 40])
    job.process.kill()
    gone = stream.until(
        lambda each: not each["processes"] and not each["devices"][0]["runtime_ids"]
    )
    assert column(gone, "utilization_percent") == [None] * 4


def test_two_jobs_that_both_count_from_zero_are_told_apart_by_their_owners(machine):
    chips = install_chips(machine)
    first = TpuJob(machine, chips[2:], usual_metrics([0, 1]) | {DUTY: [[0, 91.0], [1, 92.0]]})
    second = TpuJob(machine, chips[:1], usual_metrics([0]) | {DUTY: [[0, 0.0]]})
    machine.env["TPU_RUNTIME_METRICS_PORTS"] = f"{second.port}, {first.port}"
    snapshot = read(machine, first.address)
    assert column(snapshot, "utilization_percent") == [0, None, 91, 92]
    assert {each["pid"]: each["verdict"] for each in snapshot["jobs"]} == {
        first.pid: "used",
        second.pid: "idle",
    }


def test_jobs_that_share_one_port_are_not_guessed_at(machine):
    chips = install_chips(machine)
    first = TpuJob(machine, chips[:2], usual_metrics([0, 1]))
    TpuJob(machine, chips[2:], usual_metrics([0, 1]), first.port)
    assert column(read(machine, first.address), "runtime_state") == ["unmatched"] * 4


def test_workers_that_each_report_the_whole_host_are_counted_once(machine):
    chips = install_chips(machine)
    jobs = [TpuJob(machine, own, usual_metrics(range(4))) for own in (chips[:2], chips[2:])]
    snapshot = read(machine, *(job.address for job in jobs))
    assert column(snapshot, "memory_used_bytes") == [GIB, 2 * GIB, 3 * GIB, 4 * GIB]


def test_workers_with_distinct_ids_are_joined_without_their_owners(machine):
    install_chips(machine)
    jobs = [TpuJob(machine, metrics=usual_metrics(ids)) for ids in ([12, 13], [8, 9])]
    assert column(read(machine, *(job.address for job in jobs)), "runtime_ids") == [
        "8",
        "9",
        "12",
        "13",
    ]


def test_a_fork_is_listed_and_its_parents_memory_is_counted_once(machine):
    job = TpuJob(machine, install_chips(machine, count=1), usual_metrics([0]), fork=True)
    snapshot = read(machine, job.address)
    assert [each["device_memory_bytes"] for each in snapshot["processes"]] == [GIB, None]
    assert len(snapshot["jobs"]) == 1


@pytest.mark.parametrize("each_serves_its_own", [False, True])
def test_two_owners_of_a_7x_chip_each_have_their_own_core(machine, each_serves_its_own):
    ((first, second),) = install_chips(machine, "7x", 1)
    of_second = {TOTAL: [[0, 32 * GIB]], USED: [[0, 2 * GIB]], DUTY: [[0, 20.0]]}
    jobs = [
        TpuJob(machine, [[second]], of_second if each_serves_its_own else None),
        TpuJob(machine, [[first]], usual_metrics([0] if each_serves_its_own else [0, 1])),
    ]
    snapshot = read(machine, *(job.address for job in jobs if job.port))
    keys = "instance", "device_memory_bytes", "utilization_percent"
    chip = snapshot["devices"][0]["id"]
    assert {row["pid"]: [row[key] for key in keys] for row in snapshot["processes"]} == {
        jobs[0].pid: [f"{chip}/1", 2 * GIB, 20],
        jobs[1].pid: [f"{chip}/0", GIB, 10],
    }
    assert column(snapshot, "memory_used_bytes") == [3 * GIB]


@pytest.mark.skipif(not can_unshare("-rn"), reason="no network namespaces here")
def test_a_job_in_its_own_network_namespace_is_said_to_be_there(machine, closed_port):
    ((node,),) = install_chips(machine, count=1)
    script = f"exec 3<{node}; echo; exec sleep 600"
    machine.spawn("unshare", "-rn", "sh", "-c", script, stdout=subprocess.PIPE).stdout.readline()
    (chip,) = read(machine, closed_port)["devices"]
    assert chip["runtime_state"] == "no_metrics"
    assert "--network host" in chip["detail"]
    assert "libtpu" not in chip["detail"]


def test_a_proxy_is_never_used(machine, closed_port):
    job = TpuJob(machine, install_chips(machine), usual_metrics(range(4)))
    machine.env |= dict.fromkeys(
        ["http_proxy", "https_proxy", "grpc_proxy"], f"http://{closed_port}"
    )
    assert column(read(machine, job.address), "runtime_state") == ["serving"] * 4


def test_a_host_with_both_kinds_shows_both(machine, driver):
    job = TpuJob(machine, install_chips(machine, count=1), usual_metrics([0]))
    assert column(read(machine, job.address), "kind") == ["gpu", "gpu", "tpu"]
    text = machine.accmon("--once", "--tpu-address", job.address).stdout
    assert "0 TPU v6e 00000000:00:04.0 10% 1.0/32.0 GiB" in " ".join(text.split())
    assert "NVIDIA A100" in text
    checks = {
        each["id"]: each for each in machine.json("doctor", "--tpu-address", job.address)["checks"]
    }
    assert f"held by pid {job.pid}" in checks["tpu-owners"]["summary"]
    assert checks["tpu-metrics"]["status"] == "pass"


@pytest.mark.skipif(not can_unshare("-rn"), reason="no network namespaces here")
def test_the_default_port_is_asked_with_no_option(machine):
    install_chips(machine)
    script = machine.write("/metrics.json", json.dumps(usual_metrics(range(4))))
    settings = json.dumps({"nodes": [], "port": 8431, "fork": False})
    job = f"{sys.executable} {REPOSITORY}/tests/standins/tpu.py {script} '{settings}'"
    shell = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; "
    shell += f"{job} | {{ read port; {ACCMON} --once --json; }}"
    process = machine.spawn("unshare", "-rn", "sh", "-c", shell, stdout=subprocess.PIPE)
    assert column(json.loads(process.stdout.readline()), "utilization_percent") == [10, 20, 30, 40]
