"""`accmon report --html`."""

import html
import json
import os
import re
import subprocess
import sys

import pytest
from msgspec.structs import replace

from accmon.cli.main import main
from accmon.model.device import Xid
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.recording import chunks
from tests.browser import CHROMIUM, chromium
from tests.snapshots import START, gpu, process, snapshot, task, write_lines, write_recording
from tests.week import repeat

HOSTILE = '"><img src=x onerror=alert(1)>{{7*7}}'


def every(step, until, devices, rows, **more):
    return [
        snapshot(n, devices, rows, interval_seconds=step, **more) for n in range(0, until, step)
    ]


def page_of(path, *options):
    page = path.with_suffix(".html")
    assert main(["report", str(path), "--html", str(page), *options]) == 0
    return page


def heights(markup):
    """For each graph, the percentage that it draws in each column. None is a gap."""
    graphs = []
    for columns, path in re.findall(
        r'"0 0 (\d+) 100"[^>]*>\s*<path[^>]*>\s*<path.*?d="(.*?)"', markup
    ):
        values = [None] * int(columns)
        for start, steps in re.findall(r"M(\d+) 100(.*?)V100z", path):
            run = [
                100 - int(y) for y, n in re.findall(r"V(\d+)h(\d+)", steps) for _ in range(int(n))
            ]
            values[int(start) : int(start) + len(run)] = run
        graphs.append(values)
    return graphs


@pytest.fixture
def small(tmp_path):
    return write_lines(tmp_path / "a.jsonl", every(1, 5, [gpu(0, 50)], [process("train", 50)]))


def test_graphs_show_means_and_leave_a_gap_empty(tmp_path):
    device = gpu(0, 100, utilization_mean_percent=40, utilization_peak_percent=100)
    ticks = every(10, 3001, [device], [process("train", 40, utilization_peak_percent=100)])
    path = write_recording(tmp_path / "a.db", ticks[:101] + ticks[200:])
    timeline, load, memory = heights(page_of(path).read_text())
    for graph, level in (timeline, 40), (load, 40), (memory, 100):
        third = len(graph) // 3
        assert set(graph[2 : third - 4]) == set(graph[-third + 4 :]) == {level}
        assert set(graph[third + 4 : -third - 4]) == {None}


def test_a_jobs_graph_has_none_of_its_neighbours_load(tmp_path):
    ticks = every(10, 2001, [gpu(0, 90)], [process("light", 20), process("heavy", 70)])
    timeline, heavy, _, light, _ = heights(page_of(write_lines(tmp_path / "a", ticks)).read_text())
    assert (set(timeline), set(light), set(heavy)) == ({90}, {20}, {70})


def test_a_finding_is_in_the_summary_and_with_its_job_once_in_overlapping_files(tmp_path):
    ticks = every(30, 1800, [gpu(0, 0)], [process("notebook", 0)])
    first, second = write_lines(tmp_path / "a", ticks[:45]), write_lines(tmp_path / "b", ticks[10:])
    summary, jobs = page_of(first, str(second)).read_text().split('<section id="jobs">')
    assert [part.count('<b class="tag">idle</b>') for part in (summary, jobs)] == [1, 1]


def test_a_short_job_in_a_long_report_is_drawn_from_the_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SNAPSHOTS", 2)
    monkeypatch.setattr(chunks, "ROLLUP_CHUNKS", 5)

    def tick(second):
        load = 20 if second < 10_260 else 80
        rows = [process("short", load), process("neighbour", 0)] if 10_000 < second < 10_500 else []
        return snapshot(second, [gpu(0, load)], rows, interval_seconds=60)

    path = write_lines(tmp_path / "a", map(tick, range(0, 18_000, 60)))
    timeline, _, _, load, _ = heights(page_of(path).read_text())
    assert None not in timeline
    assert (load[0], load[-1]) == (20, 80)


def test_a_week_of_thousands_of_short_jobs_is_under_3_mb(tmp_path, capsys):
    def tick(second):
        rows = [process(f"sweep-{second // 900}-{n}.py", second % 97, n) for n in range(8)]
        return snapshot(second, [gpu(n, second % 97) for n in range(8)], rows, interval_seconds=900)

    path = write_recording(tmp_path / "a.db", map(tick, range(0, 6 * 3600, 900)))
    page = page_of(repeat(path, 6 * 3600, 28), "--price", "€0.25")
    assert int(re.search(r"· (\d+) jobs", page.read_text())[1]) > 4000
    assert "Not listed: the" in page.read_text()
    assert page.stat().st_size < 3_000_000
    assert main(["report", str(path)]) == 0
    assert "smaller jobs not shown; try --user, or --csv for all" in capsys.readouterr().out


def titles(page):
    return sorted(re.findall(r"<h3>(.*)</h3>", page.read_text()))


def test_the_page_numbers_namesakes_and_has_their_arguments_only_on_request(tmp_path):
    def tick(second):
        rows = [
            process(f"j{n}", 0, user=user, command=f"python train.py -p private{n}")
            for n, user in enumerate(["ml01", "ml01", "ml02"])
            if second >= 60 - 30 * n
        ]
        whole = snapshot(second, [gpu()], rows, interval_seconds=30)
        return replace(whole, jobs=tuple(replace(job, name="train.py") for job in whole.jobs))

    path = write_lines(tmp_path / "a", map(tick, range(0, 1800, 30)))
    page = page_of(path)
    assert titles(page) == ["train.py", "train.py #1", "train.py #2"]
    assert ("idle" in page.read_text(), "private" in page.read_text()) == (True, False)
    told = ["train.py", "train.py -p private0", "train.py -p private1"]
    assert titles(page_of(path, "--arguments")) == told


@pytest.mark.parametrize(
    ("job", "title"),
    [
        (Job("a", "process", "vllm private-model?sig=1"), "vllm"),
        (Job("a", "process", "train -p private"), "train"),
        (Job("a", "process", "print('private')"), "print"),
        (Job("a", "process", "papermill private a.ipynb"), "papermill"),
        (Job("a", "process", "'private'"), "job"),
        (Job("a", "lsf", "7", application="./bin/train -p private"), "7 train"),
        (Job("a", "slurm", "7", application="first try"), "7 first try"),
        (Job("a", "container", "vllm private-model"), "vllm"),
        (
            Job("a", "process", "second try, lr 0.1", application="second try, lr 0.1"),
            "second try, lr 0.1",
        ),
        (Job("a", "process", "torchrun train.py"), "torchrun train.py"),
        (Job("k", "process", "My analysis (2).ipynb"), "My analysis (2).ipynb"),
    ],
)
def test_a_jobs_name_brings_no_argument_to_the_page(tmp_path, job, title):
    rows = [process(job.id, 50, command="python -m ipykernel" if job.id == "k" else "x")]
    path = write_lines(tmp_path / "a", every(1, 3, [gpu(0, 50)], rows, tasks=[job]))
    page = page_of(path)
    assert (titles(page), "private" in page.read_text()) == ([title], False)
    assert ("private" in page_of(path, "--arguments").read_text()) == ("private" in repr(job))


def test_a_secret_in_an_earlier_releases_accounts_is_hidden_as_it_is_read(tmp_path, capsys):
    rows = [process(f"j{n}", 50, user="ml01", command=f"a --token hunter{n} {n}") for n in (1, 2)]
    jobs = [Job(f"j{n}", "process", "a", user="ml01") for n in (1, 2)]
    path = write_recording(tmp_path / "a.db", every(1, 70, [gpu(0, 50)], rows, tasks=jobs))
    assert main(["report", str(path)]) == 0
    assert "hunter" not in capsys.readouterr().out + page_of(path, "--arguments").read_text()


def test_a_failed_write_leaves_the_old_page_and_nothing_else(machine, small):
    old = page_of(small).read_bytes()
    page = machine.write("/out/page.html", old)
    # The limit would cut Python's own cache files short too.
    machine.env["PYTHONDONTWRITEBYTECODE"] = "1"
    done = machine.accmon(
        "report", small, "--html", page, before=["prlimit", "--fsize=4000"], status=1
    )
    assert f"cannot write the page to {page}" in done.stderr
    assert (os.listdir(page.parent), page.read_bytes()) == (["page.html"], old)


def test_the_page_keeps_the_link_and_the_mode_of_what_it_replaces(tmp_path, small):
    target = tmp_path / "private.html"
    target.touch(0o600)
    small.with_suffix(".html").symlink_to(target)
    assert page_of(small).is_symlink()
    assert (target.stat().st_mode & 0o777, "train" in target.read_text()) == (0o600, True)


def test_only_the_page_imports_jinja(small):
    script = "import sys; from accmon.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, "report", small], text=True)
    assert "accmon.report.text" in modules
    assert "jinja2" not in modules


# The page may hold no script, so a second page frames it at a phone's width and measures it.
PHONE = """<!DOCTYPE html><iframe src="a.html" width="360" height="740"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (what) => [...page.querySelectorAll(what)];
  document.querySelector("pre").textContent = JSON.stringify({
    active: all("img, script, link, [src], [onerror], a[href]:not([href^='#'])").length,
    broken_links: all("a[href]").filter((a) => !page.querySelector(a.hash)).length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    width: page.documentElement.scrollWidth,
    background: frames[0].getComputedStyle(page.body).backgroundColor,
    titles: all("h1, h3").map((each) => each.textContent),
    drawn: all(".timeline .area").map((each) => each.getBoundingClientRect().width > 300),
  });
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_dark_phones_browser_it_fits_and_outside_text_stays_text(tmp_path):
    name = HOSTILE + "w" * 30 + "\x1b\udc80"
    device = replace(gpu(0, 50, xids=(Xid(instant(START), 48, HOSTILE),)), name=HOSTILE)
    rows, tasks = [process("a", 50, user=HOSTILE)], [replace(task("a"), name=name, project=HOSTILE)]
    ticks = every(5, 300, [device], rows, tasks=tasks, host=HOSTILE)
    page_of(write_lines(tmp_path / "a", ticks), "--price", "0.25")
    (phone := tmp_path / "phone.html").write_text(PHONE)
    options = "--dump-dom", "--allow-file-access-from-files", "--force-dark-mode"
    dom = chromium(phone, tmp_path / "profile", *options, "--blink-settings=preferredColorScheme=0")
    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1])) == {
        "active": 0,
        "broken_links": 0,
        "fetched": 0,
        "width": 360,
        "background": "rgb(18, 22, 29)",
        "titles": [HOSTILE, HOSTILE + "w" * 30 + "\\x1b\\udc80"],
        "drawn": [True],
    }
