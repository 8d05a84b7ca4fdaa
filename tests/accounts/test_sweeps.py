"""Jobs of one name are told apart by their arguments, and each device of a job has its figures."""

import json
import random
import zlib
from copy import copy

import pytest
from msgspec.structs import replace

from accmon.accounts.profile import Profile
from accmon.formatting.commands import differences, short_command
from accmon.model.device import Instance
from accmon.recording import blobs
from accmon.run.summary import device_lines, summary
from tests.snapshots import GIB, START, fold, gpu, process, snapshot, task, write_recording


@pytest.mark.parametrize(
    ("command", "short"),
    [
        ("/home/a/envs/x/bin/python3.11 -u train.py /d/e", "python3.11 -u train.py /d/e"),
        ("/opt/c/bin/python /opt/c/bin/torchrun a.py", "python torchrun a.py"),
        ("/v/bin/python -u /v/lib/site-packages/ray/w.py", "python -u ray/w.py"),
        ("./venv/bin/python /home/a/train.py", "python /home/a/train.py"),
        ("/usr/bin/python3", "python3"),
        ("/opt/pythonic/server --x", "/opt/pythonic/server --x"),
        ("/opt/bin/python-wrapper a", "/opt/bin/python-wrapper a"),
        ("vllm serve /usr/bin/python", "vllm serve /usr/bin/python"),
    ],
)
def test_an_interpreter_loses_its_path(command, short):
    assert short_command(command) == short


@pytest.mark.parametrize(
    "expected",
    [
        {"--lr 0.1 --bs 8": "--lr 0.1", "--lr 0.2 --bs 8": "--lr 0.2", "--bs 8": ""},
        {"--lr=1 --seed 1": "--lr=1 --seed 1", "--lr=1 --seed 2": "--lr=1 --seed 2"}
        | {"--lr=2 --seed 1": "--lr=2"},
        {"db=a lr=1": "lr=1", "lr=2 db=a": "lr=2"},
        {"--lr 1 --out r/1": "--lr 1", "--lr 2 --out r/2": "--lr 2"},
        {"--master_port 1 --lr 1": "--lr 1", "--master_port 2 --lr 2": "--lr 2"},
        {"--amp": "--amp", "": ""},
        {"--shift -1": "--shift -1", "--shift -2": "--shift -2"},
        {"--dims 8 16": "--dims 8 16", "--dims 8 32": "--dims 8 32"},
        {"--set a --set b": "--set b", "--set a --set c": "--set c"},
        {"conf/x/small.yaml": "small.yaml", "conf/x/large.yaml": "large.yaml"},
        {"-c a/c.yaml": "-c a/c.yaml", "-c b/c.yaml": "-c b/c.yaml"},
    ],
)
def test_only_the_arguments_that_differ_are_kept(expected):
    commands = {f"python -u train.py {arguments}": words for arguments, words in expected.items()}
    assert differences(commands) == commands


def test_any_two_runs_of_a_sweep_get_different_words():
    chance = random.Random(1)
    for _ in range(300):
        names = chance.sample(["--lr ", "--seed=", "db.size=", "-c ", "--port "], 3)
        values = ["1", "2", "a/x", "b/x", "y" * 30]
        commands = {
            "python t.py "
            + " ".join(n + chance.choice(values) for n in names if chance.random() < 0.9)
            for _ in range(chance.randint(2, 12))
        }
        assert len(set(differences(commands).values())) == len(commands), commands


def sweep(seconds):
    for second in range(seconds):
        rows = [
            process(
                f"j{n}",
                50,
                n,
                user="ml01",
                command=f"/v/bin/python train.py --bs 8 --lr 0.{n}<b>00000000001",
            )
            for n in (1, 2, 3)
        ]
        whole = snapshot(second, [gpu(n, 50) for n in (1, 2, 3)], rows)
        yield replace(whole, jobs=tuple(replace(job, name="train.py") for job in whole.jobs))


def test_a_report_tells_a_sweep_apart_and_its_json_keeps_the_name(machine):
    path = write_recording(machine.directory / "a.db", sweep(200))
    text = machine.accmon("report", path).stdout
    page = machine.accmon("report", path, "--html", "-", "--arguments").stdout
    terminal = machine.terminal("report", path, size=(80, 50))
    assert terminal.exit_status() == 0
    narrow = terminal.received.decode()
    for n in (1, 2, 3):
        assert f"train.py --lr 0.{n}<b>" in text
        assert narrow.count(f"train.py --lr 0.{n}<b>") == 1
        assert f"train.py --lr 0.{n}&lt;b&gt;00000000001</h3>" in page
    assert [job["name"] for job in machine.json("report", path)["jobs"]] == ["train.py"] * 3


def uneven(seconds):
    """GPU 0 works throughout, GPU 1 is opened halfway, and GPU 2 is only given."""
    job = task("a", assigned_devices=("GPU-0", "GPU-1", "GPU-2"))
    for second in seconds:
        late = [process("a", 40, 1, device_memory_bytes=2 * GIB)] if second > 50 else []
        rows = [process("a", 90, 0, device_memory_bytes=(30 if second == 20 else 9) * GIB), *late]
        devices = gpu(0, 90), gpu(1, 40 if late else 0, memory_total_bytes=16 * GIB), gpu(2)
        yield snapshot(second, devices, rows, [job])


def lines_of(accounts):
    return [
        f"{label} {' '.join(text.split())}"
        for label, text in device_lines(accounts.jobs["a"], accounts)
    ]


def test_each_device_is_shown_against_its_own_capacity_also_after_storing_and_merging():
    expected = [
        "GPU 0 mean 90%, peak 90%, peak memory 30.0 GiB of 40.0 GiB (75%)",
        "GPU 1 mean 20%, peak 40%, peak memory 2.0 GiB of 16.0 GiB (12%)",
        "GPU 2 given to it, and not seen in use",
    ]
    assert lines_of(fold(uneven(range(101)))) == expected
    first, second = (
        blobs.load_accounts(blobs.dump_accounts(fold(uneven(part))))
        for part in (range(31), range(30, 101))
    )
    before = copy(first.jobs["a"])
    first.merge(second)
    assert lines_of(first) == expected
    assert before.on_devices["GPU-1"].opened is False


def test_an_account_that_an_older_accmon_began_has_no_figures_for_each_device():
    (row,) = json.loads(zlib.decompress(blobs.dump_jobs(fold(uneven(range(31))).jobs.values())))
    cut = row[: row.index(next(each for each in row[1:] if isinstance(each, dict)))]
    for go_on in (
        lambda accounts: accounts.merge(fold(uneven(range(30, 60)))),
        lambda accounts: [accounts.add(each) for each in uneven([31, 32])],
    ):
        accounts = fold(uneven([30]))
        (accounts.jobs["a"],) = blobs.load_jobs(zlib.compress(json.dumps([cut]).encode()))
        go_on(accounts)
        assert (lines_of(accounts), accounts.jobs["a"].peak_memory_bytes) == ([], 30 * GIB)


def test_an_unknown_share_is_not_0_and_a_mig_instance_is_the_capacity():
    instances = tuple(Instance(f"MIG-{n}", "1g", n, 0, memory_total_bytes=5 * GIB) for n in (1, 2))
    devices = gpu(0, 80), gpu(1, None, mig_enabled=True, instances=instances)
    rows = process("a", 80, 0, device_memory_bytes=None), process("a", None, 1, instance="MIG-2")
    assert lines_of(fold(snapshot(second, devices, rows) for second in range(5))) == [
        "GPU 0 mean 80%, peak 80%, peak memory –",
        "GPU 1 mean –, peak –, peak memory 1.0 GiB of 5.0 GiB (20%)",
    ]


@pytest.mark.parametrize(
    ("reason", "line"),
    [
        ("power limit", "power limit reached for 4s"),
        ("reliability limit", "power limit reached for 4s"),
        ("thermal limit", "throttled 4s"),
    ],
)
def test_the_summary_calls_a_job_throttled_only_for_more_than_its_power_limit(reason, line):
    devices = [gpu(0, 99, throttle_reasons=(reason,))]
    accounts = fold(snapshot(second, devices, [process("a", 99)]) for second in range(5))
    text = " ".join(summary(accounts.jobs["a"], accounts, Profile(), START, None).split())
    assert (line in text, "throttled" in text) == (True, reason == "thermal limit")
    assert "GPU 0 mean 99%, peak 99%, peak memory 1.0 GiB of 40.0 GiB (2%)" in text
