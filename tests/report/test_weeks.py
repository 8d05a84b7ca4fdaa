"""The figures of weeks that mislead a careless report, in its text and on its page alike."""

import html
import json
import random
import re
from contextlib import closing
from itertools import groupby

import pytest
from msgspec.structs import replace

from accmon.accounts.periods import length, union, without
from accmon.model.filters import Filters
from accmon.recording import blobs, chunks
from accmon.recording.opening import scratch_recording
from accmon.report.contents import UsageReport
from accmon.report.data import as_json
from accmon.report.html import as_html
from accmon.report.merge import combine, spans_of
from accmon.report.price import Price
from accmon.report.summary import summarize
from accmon.report.text import as_text
from tests.browser import CHROMIUM, chromium
from tests.machine import REPOSITORY
from tests.report import weeks
from tests.report.test_report_page import heights
from tests.report.weeks import HOUR, Run, desktop, week
from tests.snapshots import GIB, START


@pytest.fixture(autouse=True)
def without_replays_graphs(monkeypatch):
    """They take half the time of storing a week, and no report reads them."""
    monkeypatch.setattr(chunks, "percentages", lambda *_: ())


class Shown:
    """A week's report, through a recording's stored accounts."""

    def __init__(self, snapshots, asked=None, **filters):
        hosts = {host: iter(list(own)) for host, own in groupby(snapshots, lambda s: s.host.name)}
        with closing(scratch_recording("week", hosts, 12)) as recording:
            spans = spans_of([recording], list(hosts))
            covered = START, max(each.last for each in spans)
            records = combine(spans, *covered, print)
            self.report = UsageReport(records, covered, Filters(**filters), Price(0.25, "$"), asked)
            self.markup = as_html(self.report, False)
        self.summary, self.json = summarize(self.report), as_json(self.report)
        self.text = " ".join(as_text(self.report, None).split())
        body = self.markup.partition("<body>")[2]
        self.page = " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    def says(self, words):
        """In the text, and on the page."""
        return [words in self.text, words in self.page]

    def hours(self):
        """Held and unused, by owner and in order."""
        uses = self.summary.owners.items()
        return [(o.name, round(u.held / HOUR, 1), round(u.unused / HOUR, 1)) for o, u in uses]

    def dead_links(self):
        """Rows that lead nowhere, and links to nothing."""
        ids = set(re.findall(r' id="([^"]*)"', self.markup))
        lost = set(re.findall(r' href="#([^"]*)"', self.markup)) - ids
        return [*lost, *re.findall(r'<a class="row">[^<]*', self.markup)]


BOTH, NEITHER = [True, True], [False, False]


def test_a_sweep_of_small_runs_is_one_row_and_its_user_leads():
    shown = Shown(weeks.sweeps())
    assert shown.hours() == [("ml02", 240, 216), ("ml03", 100, 58), ("ml01", 168, 8.4)]
    worst = [(each.name, len(each.use.jobs)) for each in shown.summary.worst]
    assert worst == [("sweep.py", 160), ("big.py", 1)]
    assert shown.says("The list leaves out 8.40 unused hours, of 1 other job.") == BOTH
    assert "ml02 160 240 h 216 h 24.0 $6.00" in shown.text
    assert "ml02 160 jobs 240 216 24.0 $6.00" in shown.page
    assert shown.summary.capacity.all_taken == 49.5 * HOUR


def test_a_desktop_holds_nothing():
    shown = Shown(weeks.xorg())
    assert (shown.hours(), shown.says("Xorg")) == ([("ml01", 100, 50)], NEITHER)
    assert [each["device_seconds_held"] for each in shown.json["jobs"]] == [0, 100 * HOUR]


@pytest.mark.parametrize("more", [{"type": "C"}, {"device_memory_bytes": 3 * GIB}])
def test_one_that_computes_or_is_large_is_no_desktop(more):
    assert Shown(week([desktop("root", (0,), **more)], hours=5)).hours() == [("root", 5, 5)]


def test_a_users_own_desktop_takes_none_of_their_jobs_hours():
    runs = [Run(name, "ml01", (0,), 30, 0, 10) for name in ("a.py", "b.py")]
    shown = Shown(week([desktop("ml01", (0,)), *runs], hours=24))
    assert shown.hours() == [("ml01", 10, 4)]
    (user,) = shown.json["users"]
    assert (user["device_seconds_held"], user["device_seconds_busy"]) == (10 * HOUR, 6 * HOUR)


def test_a_filter_on_devices_narrows_hours_and_cost():
    shown = Shown(weeks.four_gpus(), devices=("0",))
    assert shown.hours() == [("ml01", 168, 134.4)]
    (job,), (user,) = shown.json["jobs"], shown.json["users"]
    assert job["device_seconds_held"] == user["device_seconds_held"] == 168 * HOUR
    assert (job["cost"], user["cost"], job["utilization_mean_percent"]) == (4.2, 4.2, 20)
    assert shown.says("$16.80") == shown.says("leaves out") == NEITHER
    assert ("MOST WASTED" in shown.text, "Most wasted" in shown.page) == (True, True)


def test_a_job_that_moves_between_devices_holds_one_at_a_time():
    def with_one_id(each):
        rows = tuple(replace(row, job="j") for row in each.processes)
        return replace(each, processes=rows, jobs=tuple(replace(j, id="j") for j in each.jobs))

    runs = Run("a.py", "ml01", (0,), 50, 0, 30), Run("a.py", "ml01", (1,), 50, 30, 48)
    ticks = list(map(with_one_id, week(runs, 2, hours=48)))
    shown = Shown(ticks)
    assert (shown.hours(), shown.summary.capacity.all_taken) == ([("ml01", 48, 24)], 0)
    assert Shown(ticks, devices=("1",)).hours() == [("ml01", 18, 9)]


def test_a_lab_learns_how_much_of_all_its_hours_were_held():
    shown = Shown(weeks.lab())
    assert "Held: 1344 of all 7392 GPU-hours (18%). All GPUs taken: never." in shown.text
    assert "1344 GPU-hours 18% of all 7392" in shown.page
    hosts = [(each.name, each.capacity.all_taken / HOUR) for each in shown.summary.hosts]
    assert hosts == [(f"gpu{n}", 168 if n in (2, 10) else 0) for n in range(1, 12)]
    assert (shown.says("gpu10 GPU 3"), shown.dead_links()) == (BOTH, [])


def test_each_host_with_time_missing_is_named():
    shown = Shown(weeks.outages())
    assert shown.says("down gave no readings at all: ssh: connection timed out.") == BOTH
    assert (
        shown.says("silent has given no readings since Sat 16 May 04:00 (4d 12h missing)") == BOTH
    )
    assert [each.host for each in shown.summary.absences] == ["down", "silent"]
    verdicts = {job.title: job.verdict for job in shown.report.jobs}
    assert verdicts == {"fine.py": "uses the GPU", "lost.py": "used the GPU, no news"}


def test_a_lost_gpu_is_named_and_is_not_free():
    def device(hour, each):
        return (
            replace(each, state="lost", utilization_percent=None)
            if each.index and hour > 23
            else each
        )

    shown = Shown(week([Run("a.py", "ml01", (0,), 90)], 2, hours=48, device=device))
    assert shown.says("node GPU 1 has given no readings since Thu 14 May 15:00") == BOTH
    assert shown.summary.capacity.all_taken == 25 * HOUR


@pytest.mark.parametrize(("end", "is_said"), [(9, BOTH), (2.05, NEITHER)])
def test_a_recorder_that_stopped_in_the_time_asked_for_is_said(end, is_said):
    shown = Shown(week([Run("a.py", "ml01", (0,), 90)], hours=2), (START, START + end * HOUR))
    assert shown.says("Nothing was recorded after Wed 13 May 18:00.") == is_said
    assert shown.says("no news") == is_said


def test_a_finding_that_is_over_comes_last_in_the_past_tense_with_no_advice():
    shown = Shown(weeks.rested())
    assert [(each.job.title, each.stands) for each in shown.summary.findings] == [
        ("idle.py", True),
        ("rested.py", False),
    ]
    past = "Held memory on GPU 0-1, and did no work, from Wed 13 May 18:00 until Thu 14 May 12:00."
    assert (shown.says(past), shown.text.count("End it")) == (BOTH, 1)
    assert shown.says("Holds 20.0 GiB") == NEITHER


@pytest.mark.parametrize("has_capped_seconds", [True, False])
def test_a_power_cap_is_no_throttling_and_heat_is(monkeypatch, has_capped_seconds):
    if not has_capped_seconds:
        whole = blobs._device_row
        monkeypatch.setattr(blobs, "_device_row", lambda account: whole(account)[:16])
    ticks = list(weeks.capped())
    healthy, hot = Shown(ticks, devices=("0-2",)), Shown(ticks, devices=("3",))
    assert "throttl" not in (healthy.text + healthy.page).lower()
    assert ("THROTTLED" in hot.text, "throttled" in hot.page) == (True, True)


def test_a_tpu_with_no_job_and_a_sleeping_gpu_are_idle():
    shown = Shown(weeks.dormant())
    for graph in heights(shown.markup)[:2]:
        assert [level for level, _ in groupby(graph)] == [0, 70, 0]
    assert [each["utilization_mean_percent"] for each in shown.json["devices"]] == [10, 10]
    assert shown.summary.absences == []


def test_a_tpu_whose_job_gives_no_utilisation_is_not_idle():
    def device(hour, each):
        state = "no_job" if hour < 12 else "unreachable"
        return replace(each, kind="tpu", utilization_percent=None, runtime_state=state)

    shown = Shown(week([Run("a.py", "ml01", (0,), None, 11)], 1, hours=48, device=device))
    assert shown.json["devices"][0]["utilization_mean_percent"] is None
    assert [level for level, _ in groupby(heights(shown.markup)[0])] == [0, None]


def test_like_events_are_one_row_after_the_grave_ones():
    shown = Shown(weeks.hot())
    rows = [(each.events[0].kind, len(each.events)) for each in shown.summary.events]
    assert rows == [("xid", 1), ("gap", 1), ("hot", 249)]
    assert (
        shown.says("GPU 1: Xid 79") == shown.says("GPU 0-3: hot, at 88°C (the last of 249") == BOTH
    )
    assert shown.says("for 5h, from Wed 13 May 18:00 until Wed 13 May 23:00") == BOTH


def test_whatever_the_summary_names_can_be_opened(monkeypatch):
    monkeypatch.setattr("accmon.report.html._MOST_LISTED", 20)
    shown = Shown(weeks.idlers())
    assert ([each.name for each in shown.summary.worst], shown.dead_links()) == (["large.py"], [])
    assert shown.says("The list leaves out 440 unused hours, of 220 other jobs.") == BOTH
    assert "Not listed: the 201 smallest" in shown.page


def test_a_volunteer_sees_the_failure_first_and_one_table_with_no_row_of_zeros():
    shown = Shown(weeks.night())
    assert shown.hours() == [("GPUGRID", 9, 3.6), ("Einstein@Home", 8, 0.4)]
    for each in shown.text, shown.page:
        assert (
            0
            < each.index("1 of 9 finished jobs failed.")
            < each.index("failed (exit 195)")
            < each.index("Held")
        )
    assert shown.says("PrimeGrid") == shown.says("boinc") == NEITHER
    assert "\x1b[31mfailed (exit 195)" in as_text(shown.report, 80, styled=True)
    assert '<b class="bad">failed (exit 195)</b>' in shown.markup


@pytest.mark.parametrize(
    ("end", "words"), [(9, "No job was seen to finish"), (1, "1 job ended with an unknown status.")]
)
def test_a_volunteer_is_told_when_there_is_no_outcome_yet(end, words):
    shown = Shown(week([Run("e1a9", "boinc", (0,), 60, 0, end, project="GPUGRID")], hours=3))
    assert shown.says(words) == BOTH


def test_an_unknown_status_is_neither_success_nor_failure_and_a_waiter_holds_nothing():
    waits = {"state": "waiting", "queue_position": 1}
    runs = [
        Run("fine.py", "ml01", (0,), 90, 0, 1, 0),
        Run("unseen.py", "ml01", (1,), 90, 0, 1),
        Run("killed.py", "ml01", (2,), 90, 0, 1, 137, job={"exit_signal": "SIGKILL"}),
        Run("waits.py", "ml02", (), 0, job=waits),
    ]
    shown = Shown(week(runs, hours=4))
    assert shown.says("1 of 2 finished jobs failed. 1 more ended with an unknown status.") == BOTH
    assert shown.says("killed (SIGKILL) killed.py") == shown.says("1 job waited for a GPU") == BOTH
    assert shown.hours() == [("ml01", 3, 0.3), ("ml02", 0, 0)]
    assert Shown(week(runs[1:2], hours=4)).says("failed") == NEITHER


def test_with_a_user_there_are_only_that_users_devices():
    runs = Run("sweep.py", "ml02", (0,), 10), Run("big.py", "ml03", (2,), 42, 0, 100)
    shown = Shown(week(runs, step=4), users=("ml03",))
    assert (shown.says("GPU 2"), shown.says("GPU 0"), shown.says("of all")) == (
        BOTH,
        NEITHER,
        NEITHER,
    )
    assert shown.hours() == [("ml03", 100, 58)]


# The page may hold no script, so a second page frames it at a phone's width and taps on a user.
PHONE = """<!DOCTYPE html><iframe src="a.html" width="390" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (what) => [...page.querySelectorAll(what)];
  const seen = (what) => all(what).filter((each) => each.checkVisibility());
  const height = page.documentElement.scrollHeight;
  all("#owners a").find((each) => each.textContent.includes("ml07")).click();
  const open = seen("#jobs > details > div");
  const least = (what) => Math.min(...seen(what).map((a) => a.getBoundingClientRect().height));
  document.querySelector("pre").textContent = JSON.stringify({
    height,
    width: page.documentElement.scrollWidth,
    open: open.map((each) => each.previousElementSibling.textContent),
    jobs: seen("article").map((each) => each.innerText),
    taps: [least("nav a, a.row, summary"), least("a[href]")],
    colours: new Set(all("#owners .row .dot").map((i) => getComputedStyle(i).background)).size,
  });
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_on_a_phone_a_users_name_leads_to_that_users_jobs(tmp_path):
    (tmp_path / "a.html").write_text(Shown(weeks.crowd()).markup)
    (phone := tmp_path / "phone.html").write_text(PHONE)
    dom = chromium(phone, tmp_path / "profile", "--dump-dom", "--allow-file-access-from-files")
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))
    assert (found["width"], found["open"], found["colours"]) == (390, ["ml07 15 jobs"], 20)
    assert found["height"] < 7000
    assert found["taps"][0] >= 44
    assert found["taps"][1] >= 24
    moment = r"\w+ \d+ May \d\d:\d\d"
    job = rf"_\d\.py #\d\s*used the GPU, (ended|exit 0)\s+{moment} to {moment} · GPU \d"
    assert [bool(re.search(job, each)) for each in found["jobs"]] == [True] * 15


@pytest.mark.parametrize("seed", range(5))
def test_the_hours_of_any_jobs_are_those_of_their_ticks(seed):
    chance, runs = random.Random(seed), []
    for number in range(12):
        start, gpus = chance.randrange(40), chance.sample(range(3), chance.randint(1, 2))
        end, user = start + chance.randint(1, 20), f"ml0{chance.randrange(3)}"
        runs.append(Run(f"{number}.py", user, gpus, chance.randrange(15), start, end))
    ticks = list(week(runs, 3, hours=48))
    taken = [{row.device for row in each.processes} for each in ticks[1:]]
    busy = sum(device.utilization_percent for each in ticks[1:] for device in each.devices) / 100
    summary = Shown(ticks).summary
    assert summary.total.held == pytest.approx(sum(map(len, taken)) * HOUR)
    assert summary.total.unused == pytest.approx(summary.total.held - busy * HOUR)
    assert summary.capacity.all_taken == pytest.approx(
        [len(each) for each in taken].count(3) * HOUR
    )


@pytest.mark.parametrize("seed", range(5))
def test_periods_behave_as_sets_of_moments(seed):
    chance = random.Random(seed)
    for _ in range(100):
        one, other = (
            [(at := chance.randrange(30), at + chance.randrange(9)) for _ in range(4)] for _ in "ab"
        )
        ones, others = ({n for period in each for n in range(*period)} for each in (one, other))
        left = without(union(one), union(other))
        assert ({n for period in left for n in range(*period)}, length(left)) == (
            ones - others,
            len(ones - others),
        )


def test_the_demo_is_a_week_that_is_marked_as_simulated_and_is_the_manuals_sample(machine):
    text = machine.accmon("report", "--demo", "--price", "0.25").stdout
    assert text.startswith("accmon report  SIMULATED  2 hosts")
    manual = (REPOSITORY / "docs/recording.md").read_text()
    sample = manual.partition("$ accmon report --demo --price 0.25\n")[2].partition("…")[0]
    # The week ends now, so its dates move.
    moment = r"(\w{3} \d\d \w{3}|[\d-]{10}) [\d:]{5,8}"
    assert "MOST WASTED" in sample
    assert re.sub(moment, "", text).startswith(re.sub(moment, "", sample))
    assert "takes no FILE" in machine.accmon("report", "--demo", "a.db", status=2).stderr
    machine.terminal("replay", "--demo").wait_for("SIMULATED", "node7", "node8")
