"""Today's command with the recordings of accmon 0.1.

Never write the fixtures again: they stand for the files that users have. format-1-faults.db is
the released `accmon record` on the stand-in driver, and each JSON file is its `report --json`.
"""

import json
import shlex
import shutil

import pytest

from tests.machine import ACCMON
from tests.recording.test_record import record, snapshots_in
from tests.releases import command_of, source_of
from tests.snapshots import FIXTURES
from tests.standins.nvml import GIB
from tests.standins.sshd import write_script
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


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("format-1")


@pytest.fixture
def shared(machine, shared_folder, monkeypatch):
    """The recordings by name, for tests that only read. Each is converted once for all of them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_folder))
    machine.env["XDG_CACHE_HOME"] = str(shared_folder)
    paths = {name: shared_folder / f"{name}.db" for name in RECORDINGS}
    for path in paths.values():
        if not path.exists():
            shutil.copy(FIXTURES / path.name, path)
    return paths


def released_report(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def start_slurm_job(machine, driver):
    pid = machine.sleeper()
    machine.write(f"/proc/{pid}/cgroup", "0::/system.slice/slurmstepd.scope/job_4242/step_0\n")
    driver.run(0, (pid, 3 * GIB, 60))
    return pid


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_reports_what_it_did(machine, shared, name):
    assert_holds(machine.json("report", shared[name]), released_report(name))


def test_a_recording_has_all_its_snapshots(shared):
    expected = {"node": 3700, "den": 70, "tpu-vm-0": 70}
    assert {host: len(snapshots_in(shared["format-1"], host)) for host in expected} == expected


@pytest.mark.parametrize("cut", CUTS, ids=lambda cut: f"{cut['recording']} {cut['cuts']}")
def test_a_stretch_of_a_recording_reports_what_it_did(machine, shared, cut):
    found = machine.json("report", shared[cut["recording"]], *cut["options"])
    assert_holds(found, cut["report"])


@pytest.mark.parametrize(
    ("name", "at_first", "at_last"),
    [
        ("format-1", ["Test GPU", "steady", "short0"], ["17:02:39", "short37"]),
        ("format-1-faults", ["3g.20gb", "doomed"], ["3g.20gb", "lost", "evaluate"]),
    ],
    ids=RECORDINGS,
)
def test_a_recording_replays_from_its_first_chunk_to_its_tail(
    machine, shared, name, at_first, at_last
):
    terminal = machine.terminal("replay", shared[name], "--host", "node", size=(140, 60))
    assert at_last[-1] not in terminal.wait_for(*at_first)
    # Paused, so that only the seek can bring the end.
    terminal.send(" G")
    terminal.wait_for(*at_last)
    terminal.send("q")
    assert terminal.exit_status() == 0


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_appended_to_and_its_past_stays(machine, driver, name):
    path, old = shutil.copy(FIXTURES / f"{name}.db", machine.directory), released_report(name)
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
