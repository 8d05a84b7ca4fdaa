"""The files of remembered runs."""

import os
import stat
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from accmon import system
from accmon.model.job_report import JobReport
from accmon.model.snapshot import Job
from accmon.run.tracker import TrackedJob
from accmon.system import remembered
from tests.machine import REPOSITORY
from tests.snapshots import START


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "state_folder", lambda: str(tmp_path))
    return tmp_path / "runs"


def remember(number, command="python train.py", state="finished"):
    """As a run of its own, whose accmon has gone."""
    job = Job(f"process:{number}", "process", str(number), state=state, command=command)
    report = JobReport(**TrackedJob.never_watched(job, START + number, 1).record())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remembered, "id_of", lambda _: job.id)
        remembered.remember(report)


def numbers():
    return [int(run.job.name) for run in remembered.runs()]


def test_the_newest_runs_are_kept_in_private_files_of_bounded_size(folder, monkeypatch):
    monkeypatch.setattr(remembered, "_FULL_BYTES", 10_000)
    reader, followed = remembered.Reader(), []
    for number in range(100):
        remember(number)
        followed += [int(run.job.name) for run in reader.new_runs()]
    assert followed == list(range(100))
    assert 9 <= len(numbers()) <= 24
    assert numbers() == list(range(100 - len(numbers()), 100))
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


def test_runs_that_end_at_once_lose_nothing(folder):
    code = f"""
import sys
from accmon import system
from accmon.system import remembered
from tests.system.test_remembered import remember
system.state_folder = lambda: {str(folder.parent)!r}
print(flush=True), sys.stdin.read()
for number in range(int(sys.argv[1]), 600, 2):
    remember(number)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": REPOSITORY}
    with (
        subprocess.Popen([sys.executable, "-c", code, "0"], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", code, "1"], **pipes) as other,
    ):
        assert one.stdout.readline() == other.stdout.readline() == b"\n"
        one.stdin.close(), other.stdin.close()
        assert one.wait() == other.wait() == 0
    assert len(list(folder.iterdir())) == 2
    assert numbers() == list(range(600))


def test_each_host_of_a_shared_home_has_its_own_until_they_are_old(folder, monkeypatch):
    for number, host in enumerate(("gone", "gpu.1", "gpu")):
        monkeypatch.setattr(system, "host_name", lambda host=host: host)
        remember(number)
        if host == "gone":
            os.utime(folder / "gone.0.jsonl", (0, 0))
    assert numbers() == [2]
    assert sorted(os.listdir(folder)) == ["gpu.0.jsonl", "gpu.1.0.jsonl"]


def test_a_run_that_is_gone_without_a_word_has_ended_with_no_status():
    remember(1, state="running")
    (run,) = remembered.runs()
    assert (run.job.state, run.job.exit_status) == ("finished", None)
    assert "its end was not seen" in run.job.detail
    # This process lives, and so does its run.
    remembered.remember(replace(run.job, state="running", name="2"))
    assert {each.job.name: each.job.state for each in remembered.runs()}["2"] == "running"


@pytest.mark.skipif(system.own_user_id() != 0, reason="needs root")
def test_root_leaves_another_users_home_alone(folder):
    os.chown(folder.parent, 1234, 1234)
    with pytest.raises(PermissionError, match="another user's"):
        remember(1)
    assert not folder.exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.integers(1, 900), st.binary(max_size=30), st.text(st.characters(), max_size=30))
def test_a_line_that_a_full_disk_cut_short_spoils_no_other(folder, lost, junk, command):
    remember(1, command)
    remember(2)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-lost] + b"\0" + junk)
    remember(3)
    assert numbers() == [1, 3]
    assert remembered.runs()[0].job.command == command
    path.unlink()
