"""What a report leads with, and what it says that the energy cost."""

import csv
import json

import pytest

from accmon.cli.main import main
from accmon.errors import UsageError
from accmon.formatting.text import width
from accmon.model.filters import Filters
from accmon.model.snapshot import Finding
from accmon.model.times import instant
from accmon.report.contents import UsageReport
from accmon.report.merge import HostRecord
from accmon.report.price import parse_price
from accmon.report.summary import summarize
from accmon.report.text import as_text
from tests.snapshots import START, fold, gpu, process, snapshot, task, write_lines


def an_hour(devices, rows, tasks=()):
    return [snapshot(n, devices, rows, tasks, interval_seconds=300) for n in range(0, 3601, 300)]


def report_of(*hosts, price=None):
    names = (f"gpu-node-{number}.example.org" for number in range(len(hosts)))
    records = [
        HostRecord(name, fold(each), [], []) for name, each in zip(names, hosts, strict=True)
    ]
    return UsageReport(records, (START, START + 3600), Filters(), price and parse_price(price))


LAB = an_hour(
    [*(gpu(n, 50, power_watts=250) for n in range(4)), gpu(4, 90, power_watts=None), gpu(5)],
    [*(process("half", 50, n) for n in range(4)), process("full", 90, 4), process("none", 0, 5)],
    [task("full", user="full-user", devices=("GPU-4",))],
)


@pytest.mark.parametrize(
    ("typed", "cost"),
    [
        ("0.25", "2.50"),
        (" 0,25 ", "2.50"),
        (".25", "2.50"),
        ("0", "0.00"),
        ("0,125", "1.25"),
        ("$0.25", "$2.50"),
        ("R$ 0,25", "R$2.50"),
        ("0,25\N{NO-BREAK SPACE}€", "2.50 €"),
        ("0.25€/kWh", "2.50 €"),
        ("CHF0.25 per kWh", "CHF 2.50"),
        ("kr. 2,5", "kr. 25.00"),
        ("31円", "310.00 円"),
    ],
)
def test_a_price_is_taken_as_people_type_it(typed, cost):
    assert parse_price(typed).cost_text(10 * 3.6e6) == cost


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "not a price"),
        ("nan", "not a price"),
        ("1e400", "not a price"),
        ("$0.25€", "not a price"),
        ("€-0.25", "negative"),
        ("25p", "hundredths"),
        ("25 ct/kWh", "hundredths"),
        ("25%", "not a currency"),
        ("90/MWh", "not a price"),
        ("1,444", "write 1444 or 1,4440"),
        ("1.444,70", "more than one separator"),
        ("-bash.25", "single quotes"),
    ],
)
def test_any_other_price_is_refused_with_the_cause(typed, cause):
    with pytest.raises(UsageError, match=cause):
        parse_price(typed)


def test_whatever_has_energy_has_a_cost_that_is_unknown_where_energy_is(tmp_path, capsys):
    def printed(*options):
        assert main(["report", str(write_lines(tmp_path / "a", LAB)), *options]) == 0
        return capsys.readouterr().out

    found = json.loads(printed("--json", "--price", "0,30 €"))
    costs = {
        key: {each["name"]: each["cost"] for each in found[key]}
        for key in ("jobs", "users", "projects")
    }
    assert costs == {
        "jobs": {"half": 0.3, "full": None, "none": 0.03},
        "users": {"half-user": 0.3, "full-user": None, "none-user": 0.03},
        "projects": {"Demo": None},
    }
    assert [each["cost"] for each in found["devices"]] == [0.075] * 4 + [None, 0.03]
    assert {each["cost"] for each in json.loads(printed("--json"))["jobs"]} == {None}
    users = csv.DictReader(printed("--csv", "--table", "users", "--price", "0.3").splitlines())
    assert {row["name"]: (row["device_seconds_busy"], row["cost"]) for row in users} == {
        "half-user": ("7200.0", "0.3"),
        "full-user": ("3240.0", ""),
        "none-user": ("0.0", "0.03"),
    }


def test_the_text_leads_with_the_waste_and_the_findings():
    report = report_of(LAB, price="$0.30")
    (idle,) = (row.account for row in report.jobs if row.account.job.id == "none")
    idle.findings = (Finding("idle", instant(START), ("GPU-5",), "It has done no work.\x1b[2J"),)
    _, _, totals, _, worst, findings, *_ = as_text(report, None).split("\n\n")
    assert "3.10 of the 6.00 GPU-hours that jobs held (52%)" in totals
    assert "Energy of 5 of 6 GPUs: 1.10 kWh. Cost: $0.33" in totals
    assert [line.split()[0] for line in worst.splitlines()[1:-1]] == ["half", "none"]
    assert "idle: none (none-user, GPU 5)" in findings
    assert "It has done no work.\\x1b[2J" in findings


def test_the_text_fits_80_columns_with_its_figures_whole():
    long = an_hour([gpu(0, 10)], [process("訓練" * 40, 10, user="a.very.long.user.name")])
    text = as_text(report_of(LAB, long, price="CHF 0.30"), 80)
    assert max(map(width, text.splitlines())) <= 80
    (job,) = (line for line in text.split("\n\n")[-1].splitlines() if "half" in line)
    assert "used the GPU" in job or "uses the GPU" in job
    assert text.count("CHF 0.07") == 4


def test_a_job_of_unknown_load_is_not_called_waste():
    rows = [process("one", None), process("other", None), process("known", 100, device=1)]
    summary = summarize(report_of(an_hour([gpu(0, 90), gpu(1, 100)], rows)))
    total = summary.total
    assert (total.held, total.unknown, total.unused, summary.worst) == (7200, 3600, 0, [])
    assert [use.unused for use in summary.owners.values()] == [None, None, 0]


def test_a_users_jobs_that_are_known_only_together_leave_what_their_device_does():
    rows = [process(name, None, user="ml01") for name in "ab"]
    total = summarize(report_of(an_hour([gpu(0, 75)], rows))).total
    assert (total.held, total.unknown, total.unused) == (3600, 0, 900)


def test_what_two_users_leave_of_one_device_is_divided_by_what_each_left():
    summary = summarize(report_of(an_hour([gpu(0, 50)], [process("a", 50), process("b", 0)])))
    parts = {owner.name: (use.held, round(use.unused)) for owner, use in summary.owners.items()}
    assert parts == {"b-user": (3600, 1200), "a-user": (3600, 600)}
    assert (summary.total.held, summary.total.unused) == (3600, pytest.approx(1800))


def test_two_users_who_keep_one_device_busy_waste_none_of_it():
    summary = summarize(report_of(an_hour([gpu(0, 100)], [process("a", 50), process("b", 50)])))
    assert (summary.total.held, summary.total.unused, summary.worst) == (3600, 0, [])


def test_time_of_unknown_load_is_not_called_unused(machine):
    def tick(second):
        # From then on somebody unseen shares the GPU, and the driver gives no shares.
        is_known = second <= 1800
        device = gpu(0, 50, hidden_processes=not is_known)
        rows = [process("a", 50 if is_known else None, started=None)]
        return snapshot(second, [device], rows, interval_seconds=10)

    path = write_lines(machine.directory / "a.jsonl", map(tick, range(0, 3601, 10)))
    text = " ".join(machine.accmon("report", path).stdout.split())
    assert "0.25 of the 0.50 GPU-hours" in text
    assert "Utilisation is unknown for 0.50 of the held hours" in text
