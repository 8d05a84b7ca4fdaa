"""The caller's finished runs in `accmon queue`, and waiters in the other outputs."""

import json
import time

import pytest
from msgspec.structs import asdict, replace

from accmon.model.job_report import JobReport
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.output.lines import BAD, as_text
from accmon.run import listing
from accmon.run.listing import ListedRun
from accmon.run.listing_text import as_lines
from accmon.system import remembered
from tests.every_output import every_output
from tests.snapshots import gpu, snapshot
from tests.standins.nvml import GIB

DAY = 86_400


def report(started, status, **more):
    job = Job(f"process:{started}", "process", "train.py", state="finished", exit_status=status)
    times = dict.fromkeys(("started", "first_seen", "last_seen"), instant(started))
    return JobReport(**listing._NO_FIGURES | asdict(job) | times | {"duration_seconds": 90} | more)


def test_a_sweep_is_compared_at_a_glance(utc):
    figures = {"utilization_mean_percent": 72, "device_memory_peak_bytes": 31 * GIB}
    command = "python train.py --epochs 3 --lr {}".format
    runs = [
        ListedRun(report(DAY, 0, command=command("1e-3"), **figures), ended=DAY + 90),
        ListedRun(
            report(DAY, 1, detail="it ran out of\x1b memory", command=command(2)), ended=DAY + 90
        ),
        ListedRun(report(DAY, None, command=command(3))),
    ]
    lines = as_lines(runs, 0, None)
    _, _, title, _, good, bad, cause, unseen = (
        each.split() for each in as_text(lines).splitlines()
    )
    assert " ".join(title).endswith("1 failed, 1 succeeded, 1 with no known status")
    assert (
        " ".join(good) == "exit 0 Jan 02 00:00 Jan 02 00:01 1m 30s 72% 31.0 GiB train.py --lr 1e-3"
    )
    assert bad[:3] == ["failed", "(exit", "1)"] and lines[5][1].startswith(BAD * 15)
    assert cause[-1] == "memory" and "\x1b" not in as_text(lines)
    assert " ".join(unseen) == "ended Jan 02 00:00 – – – – train.py --lr 3"
    narrow = as_text(as_lines(runs, 0, 60))
    assert max(map(len, narrow.splitlines())) <= 60 and "--lr 1e-3" in narrow


@pytest.mark.parametrize(
    "told",
    [
        {"python train.py --lr 1": "--lr 1", "timeout 99 python train.py --lr 2": "--lr 2"},
        {"env SEED=1 python train.py": "SEED=1", "env SEED=2 python train.py": "SEED=2"},
    ],
)
def test_a_wrapper_is_among_the_arguments_only_if_nothing_else_differs(told):
    lines = as_lines([ListedRun(report(DAY, 0, command=command)) for command in told], 0, None)
    rows = as_text(lines).splitlines()[-2:]
    assert [row.partition("train.py  ")[2] for row in rows] == list(told.values())


def test_the_last_days_worth_of_runs_is_listed_unless_since_says_otherwise(machine, monkeypatch):
    machine.env["XDG_STATE_HOME"] = str(machine.directory)
    monkeypatch.setenv("XDG_STATE_HOME", str(machine.directory))
    for days in (9, 3.5, 3):
        monkeypatch.setattr(remembered, "id_of", lambda _, days=days: str(days))
        remembered.remember(report(time.time() - days * DAY, 0, command=f"train.py --days {days}"))
    text = machine.accmon("queue").stdout
    assert "2 succeeded" in text and "1 run ended earlier" in text and "--days 9" not in text
    jobs = machine.json("queue", "--since", "80h")["jobs"]
    assert [job["command"] for job in jobs] == ["train.py --days 3"]
    assert set(jobs[0]) == {*JobReport.__struct_fields__, "command"}


def test_a_waiter_keeps_a_gpu_but_is_in_no_figure():
    device = gpu(0)
    waiter = Job("process:w", "process", "patient", user="ml02", state="waiting", queue_position=1)
    waiter = replace(waiter, assigned_devices=(device.id,))
    outputs = every_output([snapshot(second, [device], tasks=[waiter]) for second in range(30)])
    assert "allocated" in outputs["csv"] and "ml02" in outputs["text"]
    (job,) = json.loads(outputs["report"].splitlines()[-1])["jobs"]
    assert (job["state"], job["verdict"]) == ("waiting", "unknown")
    assert not job["device_seconds_held"]
    (series,) = (line for line in outputs["metrics"].splitlines() if "patient" in line)
    assert series.startswith("accmon_job_queue_position{") and series.endswith(" 1.0")
