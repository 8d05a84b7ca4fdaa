"""BOINC's tasks as jobs, against a stand-in RPC server. test_boinc_client.py has the real one."""

import shutil

import pytest

from tests.machine import can_unshare, descendants
from tests.standins.boinc import SECRET, URL, BoincServer, result
from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for


@pytest.fixture
def boinc(machine, driver):
    return BoincServer(machine)


def wrapped_worker(machine):
    """A wrapper's pid, and its grandchild's."""
    wrapper = machine.spawn("sh", "-c", "sh -c 'sleep 600; :'; :")
    wait_for(lambda: len(descendants(wrapper.pid)) == 2, "the worker")
    return wrapper.pid, descendants(wrapper.pid)[-1].pid


def test_a_task_is_described_and_its_descendants_are_its_own(machine, driver, boinc):
    wrapper, worker = wrapped_worker(machine)
    boinc.results = (
        result("busy", wrapper)
        + result("lazy", machine.sleeper())
        + result("cpu", 1, resources="4 CPUs")
    )
    driver.run(1, (worker, 8 * GIB, 31))
    snapshot = machine.snapshot()
    busy, lazy = snapshot["jobs"]
    expected = {
        "kind": "boinc",
        "name": "busy",
        "project": "R&D Grid",
        "application": "Molecules",
        "progress_percent": 25,
        "elapsed_seconds": 1800,
        "remaining_seconds": 5400,
        "assigned_devices": [uuid(1)],
        "devices": [uuid(1)],
        "detail": None,
        "verdict": "used",
    }
    assert {key: busy[key] for key in expected} == expected
    assert snapshot["processes"][0]["job"] == busy["id"]
    assert (lazy["name"], lazy["devices"], lazy["verdict"]) == ("lazy", [], "never_opened")


def test_work_in_a_container_is_matched_by_its_name_or_else_left_unknown(machine, driver, boinc):
    def worker_under(program, *words):
        shell = shutil.copy(shutil.which("sh"), machine.directory / program)
        parent = machine.spawn(shell, "-c", "sleep 600; :", *words)
        return wait_for(lambda: descendants(parent.pid), "the worker")[0].pid

    def verdicts():
        jobs = machine.snapshot()["jobs"]
        return {job["name"]: job["verdict"] for job in jobs if job["kind"] == "boinc"}

    boinc.results = result("plain", machine.sleeper())
    for name in ("Task_1", "other"):
        boinc.results += result(name, machine.sleeper("../../projects/p/docker_wrapper_1"))
    podman = worker_under("conmon", "-c", "e" * 64, "-n", "boinc__proj.invalid_demo__task_1")
    driver.run(1, (podman, GIB, 50))
    assert verdicts() == {"plain": "never_opened", "Task_1": "used", "other": "never_opened"}
    driver.run(0, (worker_under("containerd-shim"), GIB, 50))
    assert verdicts() == {"plain": "never_opened", "Task_1": "used", "other": "unknown"}


def test_tasks_whose_gpu_is_missing_are_listed_and_the_doctor_gives_the_fix(machine, boinc):
    resources = "0.2 CPUs + NVIDIA GPU (missing)"
    boinc.results = result("started", 0, 0, resources)
    boinc.queued = result("queued", resources=resources).replace("active_task>", "other>")
    snapshot = machine.snapshot()
    jobs = snapshot["jobs"]
    assert snapshot["job_sources"][0]["state"] == "no_gpu"
    assert [(job["name"], job["state"], job["detail"]) for job in jobs] == [
        (name, "suspended", "waits for its NVIDIA GPU, which BOINC cannot find")
        for name in ("started", "queued")
    ]
    check = next(each for each in machine.json("doctor")["checks"] if each["id"] == "boinc")
    assert (check["status"], check["fix"][:24]) == ("warn", "Restart the BOINC client")


def test_a_task_on_another_gpu_than_it_was_given_is_pointed_out(machine, driver, boinc):
    pid = machine.sleeper()
    boinc.results = result("stray", pid)
    driver.run(0, (pid, GIB, 50))
    assert "stray: was given GPU 1, but runs on GPU 0" in machine.accmon("--once").stdout


@pytest.mark.parametrize(
    ("buses", "resources", "given"),
    [
        ([0x30], "1 CPU + 0.5 NVIDIA GPUs", [uuid(1)]),
        ([0x30, 0x2F], "1 CPU + 2 NVIDIA GPUs (devices 0, 1)", [uuid(1), uuid(0)]),
        ([0x30, 0x2F], "1 CPU + 1 NVIDIA GPU (device 5)", None),
        ([0x30, 0x2F], "1 CPU + 1 Intel GPU (device 0)", None),
    ],
)
def test_the_given_gpu_is_mapped_by_pci_address_or_left_unknown(
    machine, boinc, buses, resources, given
):
    boinc.buses, boinc.results = buses, result("t", machine.sleeper(), resources=resources)
    (job,) = machine.snapshot()["jobs"]
    assert job["assigned_devices"] == given
    assert (job["verdict"] == "unknown") == ("Intel" in resources)


def test_a_task_is_not_accused_where_its_process_or_the_drivers_list_cannot_be_seen(
    machine, driver, boinc
):
    boinc.results = result("elsewhere", 4_000_000)
    assert machine.snapshot()["jobs"][0]["verdict"] == "unknown"
    boinc.results = result("here", machine.sleeper())
    driver.fault(1, "nvmlDeviceGetComputeRunningProcesses_v2", 999)
    assert machine.snapshot()["jobs"][0]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ({}, None),
        ({"pid": 4_000_000}, "gone"),
        ({"pid": 0, "state": 0}, "gone"),
        ({"resources": "1 CPU + 1 Intel GPU"}, "unsupported"),
        ({"resources": "1 CPU + 1 Mali-G610 GPU"}, "unsupported"),
    ],
    ids=["control", "not found", "suspended", "no such device", "no such vendor"],
)
def test_a_task_that_gets_no_verdict_says_why(machine, boinc, task, reason):
    boinc.results = result("t", **{"pid": machine.sleeper()} | task)
    (job,) = machine.snapshot()["jobs"]
    assert job["missing"].get("verdict") == reason
    assert job["verdict"] == ("unknown" if reason else "never_opened")


def test_a_task_keeps_its_verdict_between_its_end_and_the_client_noticing(machine, driver, boinc):
    process = machine.spawn("sleep", "600")
    boinc.results = result("t", process.pid)
    stream = machine.stream()
    assert stream.next()["jobs"][0]["verdict"] == "never_opened"
    process.kill()
    process.wait()
    ended = stream.until(lambda each: each["jobs"][0]["pid"] is None)["jobs"][0]
    assert (ended["verdict"], ended["detail"]) == ("never_opened", None)


def test_a_tasks_life_from_work_through_suspension_to_its_exit_status(machine, driver, boinc):
    first = machine.sleeper()
    boinc.results = result("t", first)
    driver.run(1, (first, GIB, 50))
    stream = machine.stream()
    id = stream.next()["jobs"][0]["id"]

    driver.run(1)
    boinc.status, boinc.results = "<gpu_suspend_reason>2</gpu_suspend_reason>", result("t", 0, 0)
    job = stream.until(lambda each: "in use" in (each["jobs"][0]["detail"] or ""))["jobs"][0]
    assert (job["id"], job["state"], job["verdict"]) == (id, "suspended", "used")

    boinc.status, boinc.results = "", result("t", machine.sleeper())
    job = stream.until(lambda each: each["jobs"][0]["state"] == "running")["jobs"][0]
    assert (job["id"], job["verdict"]) == (id, "used")

    status = "<result_name>t</result_name><exit_status>197</exit_status>"
    boinc.old_results = f"<old_result><project_url>{URL}</project_url>{status}</old_result>"
    boinc.results = ""
    job = stream.until(lambda each: each["jobs"][0]["state"] == "finished")["jobs"][0]
    assert (job["exit_status"], job["detail"]) == (197, "it ran for longer than its project allows")
    assert boinc.requests == {"get_results", "get_cc_status", "get_state", "get_old_results"}
    assert SECRET not in str(stream.seen)


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (b"", "timed out"),
        (b"<boinc_gui_rpc_reply>" + b"x" * (17 << 20), "over 16 MiB"),
        (b"HTTP/1.1 400 " + SECRET.encode() + b"\x03", "not BOINC's"),
        (b"<boinc_gui_rpc_reply><unauthorized/></boinc_gui_rpc_reply>\x03", "password"),
    ],
    ids=["silent", "endless", "foreign", "locked"],
)
def test_a_bad_server_costs_only_its_own_tasks(machine, boinc, raw, words):
    boinc.raw = raw
    snapshot = machine.stream().until(
        lambda each: words in (each["job_sources"][0]["detail"] or "")
    )
    assert (snapshot["job_sources"][0]["state"], len(snapshot["devices"])) == ("failed", 2)
    assert SECRET not in str(snapshot)


@pytest.mark.skipif(not can_unshare("-rn"), reason="needs a network namespace")
def test_with_no_network_there_is_no_client_to_complain_of(machine, driver):
    machine.env["ACCMON_BOINC_PORT"] = ""
    assert "BOINC" not in machine.accmon("--once", before=["unshare", "-rn"]).stdout


def test_doctor_says_why_gpu_work_waits(machine, boinc):
    def finding():
        return next(each for each in machine.json("doctor")["checks"] if each["id"] == "boinc")

    assert finding()["status"] == "pass"
    boinc.status = "<gpu_suspend_reason>1</gpu_suspend_reason>"
    assert "on battery" in finding()["summary"]
    boinc.raw = b"nonsense\x03"
    assert finding()["status"] == "warn"
