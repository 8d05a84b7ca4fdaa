"""`accmon report` over the files of `accmon run --report`."""

import json
import random

import pytest

from accmon.cli.main import main
from accmon.model.times import instant
from accmon.model.wire import encode
from tests.report.weeks import HOUR, Run, week
from tests.snapshots import START, fold, write_lines

TICKS = list(week([Run("train.py", "ml01", (0, 1), 75, 0, 2)], hours=4))


def run_file(number=0, **more):
    (account,) = fold(TICKS).jobs.values()
    keys = {"id": f"node-{number}", "state": "finished", "exit_status": 0}
    keys["name"] = f"python src/train.py --key 'private {number}'"
    return encode({"schema": 1} | account.summary() | keys | more) + "\n"


@pytest.fixture
def report(tmp_path, capfd):
    def run(*texts, words=(), status=0):
        paths = [tmp_path / f"{n}.json" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["report", *map(str, (*paths, *words))]) == status
        printed = capfd.readouterr()
        return printed.err if status else printed.out

    return run


def test_the_files_of_real_runs_lead_with_the_failure(machine, driver):
    paths = [machine.directory / f"{status}.json" for status in (0, 3)]
    for status, path in zip((0, 3), paths, strict=True):
        words = "--name", f"try number {status}", "--", "sh", "-c", f"exit {status}"
        machine.accmon("run", "--report", path, *words, status=status)
    text = " ".join(machine.accmon("report", *paths).stdout.split())
    assert text.startswith("accmon report 2 runs")
    assert "1 of 2 finished jobs failed. failed (exit 3) try number 3" in text


def test_a_run_keeps_its_figures(report):
    written = json.loads(run_file(limit="input"))
    (job,) = json.loads(report(json.dumps(written), words=["--json"]))["jobs"]
    differing = {key for key, value in written.items() if job.get(key) != value}
    assert (differing - {"missing"}, job["name"], job["host"]) == (
        {"schema", "name"},
        "train.py",
        None,
    )


def test_the_text_tells_runs_apart_and_the_page_holds_no_argument(report):
    files = run_file(0, limit="input"), run_file(1, exit_status=1, devices=["GPU-2", "GPU-3"])
    text, page = report(*files), report(*files, words=["--html", "-"])
    assert "Unused: 2.00 of the 8.00 device-hours" in text
    assert "train.py --key 'private 1'" in text
    assert ("train.py #2" in page, "private" in page) == (True, False)
    assert "Most often it was waiting for its data." in page


@pytest.mark.parametrize(
    "command", ["sh -c 'curl https://a.example/private'", "sh -c 'curl https://a.example/private…"]
)
def test_nothing_in_a_quoted_argument_names_a_run_on_the_page(report, command):
    assert "private" not in report(run_file(name=command), words=["--html", "-"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda texts: ["".join(texts)],
        lambda texts: [json.dumps(json.loads(each), indent=2, sort_keys=True) for each in texts],
        lambda texts: [each.replace("\n", "\r\n").encode("utf-16") for each in texts],
        lambda texts: [b"".join(each.encode("utf-8-sig") for each in texts), texts[0]],
    ],
)
def test_they_read_the_same_however_they_were_saved(report, saved):
    texts = [run_file(0), run_file(1)]
    assert report(*saved(texts)) == report(*texts)


def test_a_run_that_was_recorded_too_counts_once_and_gives_its_outcome(report, tmp_path):
    recording = write_lines(tmp_path / "lines", TICKS)
    found = json.loads(report(run_file(exit_status=1), words=[recording, "--json"]))
    jobs = [(job["host"], job["exit_status"], job["device_seconds_held"]) for job in found["jobs"]]
    assert jobs == [("node", 1, 4 * HOUR)]


def test_runs_outside_the_time_asked_for_are_left_out(report):
    later = "--since", instant(START + 3 * HOUR)
    assert "has no readings in that time. It covers" in report(run_file(), words=later, status=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (run_file() + run_file()[:99], "report 2 in it cannot be read"),
        (run_file(energy_joules=-1), "energy_joules is -1"),
        (run_file(first_seen="noon"), "noon"),
        (run_file(schema=2), "a newer accmon"),
    ],
    ids=range(4),
)
def test_a_damaged_one_is_refused_with_the_cause(report, text, cause):
    assert cause in report(text, status=1)


def test_any_value_in_any_key_is_read_or_refused(tmp_path, capsys):
    chance, keys, path = random.Random(1), json.loads(run_file()), tmp_path / "a.json"
    values = None, 0, -1, 1e300, float("nan"), "", "'", "\x1b", [], ["x"], {}, True, instant(0)
    statuses = set()
    for _ in range(100):
        path.write_text(json.dumps(keys | {chance.choice(list(keys)): chance.choice(values)}))
        statuses.add(main(["report", str(path)]))
    assert (statuses, "\x1b" in capsys.readouterr().out) == ({0, 1}, False)
