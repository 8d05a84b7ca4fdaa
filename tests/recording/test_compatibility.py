"""Today's command with the released one's recordings, and with the released one over ssh.

Never write the fixtures again: they stand for the files that users have. format-1-faults.db is
the released `accmon record` on the stand-in driver, and each JSON file is its `report --json`.
"""

import json
import shlex
import shutil
import subprocess

import pytest

from tests.machine import ACCMON, Stream
from tests.recording.test_record import record
from tests.releases import command_of, source_of
from tests.snapshots import FIXTURES
from tests.standins.nvml import GIB, PROMPT, uuid
from tests.standins.sshd import SSHD, Sshd, write_script
from tests.terminal import wait_for

RELEASED = "9127bd0"
RECORDINGS = "format-1", "format-1-faults"
# Stretches that begin or end inside a rollup, a chunk or the tail.
CUTS = json.loads((FIXTURES / "format-1-cuts.json").read_text())


def differences(found, expected, path=""):
    """Later releases may add keys. They must keep these, and an integer stays one."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            yield from differences(found.get(key, "<absent>"), value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for n, value in enumerate(expected):
            yield from differences(found[n], value, f"{path}[{n}]")
    elif found != expected or (isinstance(expected, int) and type(found) is not type(expected)):
        yield f"{path} is {found!r}, and was {expected!r}"


def assert_holds(found, expected):
    assert list(differences(found, expected)) == []


def copy_of(machine, name):
    return shutil.copy(FIXTURES / f"{name}.db", machine.directory)


def released_report(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def start_slurm_job(machine, driver):
    pid = machine.sleeper()
    machine.write(f"/proc/{pid}/cgroup", "0::/system.slice/slurmstepd.scope/job_4242/step_0\n")
    driver.run(0, (pid, 3 * GIB, 60))
    return pid


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_reports_what_it_did(machine, name):
    assert_holds(machine.json("report", copy_of(machine, name)), released_report(name))


@pytest.mark.parametrize("cut", CUTS, ids=lambda cut: f"{cut['recording']} {cut['cuts']}")
def test_a_stretch_of_a_recording_reports_what_it_did(machine, cut):
    found = machine.json("report", copy_of(machine, cut["recording"]), *cut["options"])
    assert_holds(found, cut["report"])


@pytest.mark.parametrize(
    ("name", "at_first", "at_last"),
    [
        ("format-1", ["Test GPU", "steady", "short0"], ["17:02:39", "short37"]),
        ("format-1-faults", ["3g.20gb", "doomed"], ["3g.20gb", "lost", "evaluate"]),
    ],
    ids=RECORDINGS,
)
def test_a_recording_replays_from_its_first_chunk_to_its_tail(machine, name, at_first, at_last):
    terminal = machine.terminal("replay", copy_of(machine, name), "--host", "node", size=(140, 60))
    assert at_last[-1] not in terminal.wait_for(*at_first)
    # Paused, so that only the seek can bring the end.
    terminal.send(" G")
    terminal.wait_for(*at_last)
    terminal.send("q")
    assert terminal.exit_status() == 0


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_appended_to_and_its_past_stays(machine, driver, name):
    path, old = copy_of(machine, name), released_report(name)
    start_slurm_job(machine, driver)
    # This machine must go by the recording's host name, for new accounts to meet the old ones.
    ssh = write_script(machine.directory / "bin/ssh", 'for last; do :; done; exec sh -c "$last"')
    machine.env["PATH"] = f"{ssh.parent}:{machine.env['PATH']}"
    as_node = "--host", "node", "--remote-command", shlex.quote(str(ACCMON))
    recorder = record(machine, path, "--keep", "36500d", *as_node)
    wait_for(lambda: machine.json("report", path)["until"] > old["until"], "a new snapshot")
    recorder.terminate()
    assert recorder.wait() == 0

    assert_holds(machine.json("report", path, "--until", old["until"]), old)
    jobs = {job["id"]: job for job in machine.json("report", path)["jobs"]}
    assert jobs["slurm:4242"]["last_seen"] > old["until"]
    for job in old["jobs"]:
        # A job that was running has since ended or, as the Slurm job has, gone on.
        lasting = job if job["state"] == "finished" else {"first_seen": job["first_seen"]}
        assert_holds(jobs[job["id"]], lasting)


@pytest.fixture(scope="module")
def released_source():
    return source_of(RELEASED)


@pytest.fixture
def released(machine, released_source):
    return command_of(machine, released_source)


@pytest.mark.skipif(not SSHD, reason="sshd is not installed")
@pytest.mark.parametrize("released_end", ["client", "host"])
def test_the_released_version_and_this_one_work_together(machine, driver, released, released_end):
    client, host = (released, ACCMON) if released_end == "client" else (ACCMON, released)
    pid = start_slurm_job(machine, driver)
    # The released version takes the host's clock for the driver's.
    driver.set(None, PROMPT)
    driver.set(0, power=62_500, throttle=0x4)
    driver.set(1, mig=(1, 1), util=None)
    driver.set("1/0", uuid="MIG-0", name="MIG 1g.5gb", instance=(2, 0), memory=(GIB, 5 * GIB, 0))
    sshd = Sshd(machine.directory / "ssh", machine.env)
    machine.on_exit(sshd.close)
    write_script(sshd.home / ".local/bin/accmon", f'exec {shlex.quote(str(host))} "$@"')
    machine.env["PATH"] = f"{sshd.bin}:{machine.env['PATH']}"
    machine.without_library()

    options = "--json", "--interval", "0.1", "--host", "far"
    stream = Stream(machine.spawn(client, *options, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
    busy = {
        "id": uuid(0),
        "kind": "gpu",
        "name": "NVIDIA A100-SXM4-40GB",
        "state": "ok",
        "utilization_percent": 60,
        "memory_used_bytes": 3 * GIB,
        "temperature_celsius": 41,
        "power_watts": 62.5,
        "throttle_reasons": ["power limit"],
        "ecc_enabled": True,
        "fan_percent": None,
        "missing": {"fan_percent": "unsupported"},
    }
    split = {"utilization_percent": None, "instances": [{"id": "MIG-0", "memory_used_bytes": GIB}]}
    process = {"pid": pid, "device": uuid(0), "command": "sleep 600", "utilization_percent": 60}
    expected = {
        "host": {"name": "far", "state": "ok", "detail": None},
        "devices": [busy, split],
        "processes": [process],
        "jobs": [{"kind": "slurm", "name": "4242", "devices": [uuid(0)], "verdict": "used"}],
    }
    assert_holds(stream.next(), expected)

    # Later snapshots, with what only a fault brings.
    driver.set(xids="0:79")
    faulty = stream.until(lambda each: each["devices"] and each["devices"][0]["xids"])
    assert_holds(faulty["devices"][0], busy | {"xid_errors": 1, "xids": [{"code": 79}]})
    driver.fault(0, "*", 15)
    lost = stream.until(lambda each: each["devices"] and each["devices"][0]["state"] == "lost")
    assert_holds(lost["devices"], [{"id": uuid(0), "temperature_celsius": None}, split])
    assert {each["host"]["state"] for each in stream.seen} == {"ok"}
