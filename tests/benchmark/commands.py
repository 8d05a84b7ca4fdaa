"""Each command and Python function on 1, 8 and 64 GPUs, beside nvitop's counterpart."""

import re
import subprocess
import sys
import time
from functools import partial
from statistics import median
from urllib.request import ProxyHandler, build_opener

from tests.benchmark.peers import LIVE, first_frame, in_turn, live
from tests.benchmark.workload import BIN, busy_machine, capture, print_table

SIZES = (1, 8, 64)
ROUNDS = 7


def _accmon(*words):
    return [BIN / "accmon", *words]


def _python(code):
    return [sys.executable, "-c", code]


def _commands(lines):
    once, choose = [BIN / "nvitop", "--once"], [BIN / "nvisel", "--min-free-memory", "1GiB"]
    collect = "import nvitop\nwith (c := nvitop.ResourceMetricCollector())('a'): c.collect()"
    return {
        "`--once`": (_accmon("--once"), once),
        "`--once --json`": (_accmon("--once", "--json"), once),
        "`--once --csv`": (_accmon("--once", "--csv"), once),
        "`free --memory 1G`": (_accmon("free", "--memory", "1G"), choose),
        "`snapshot()`": (
            _python("import accmon; accmon.snapshot()"),
            _python("import nvitop; nvitop.take_snapshots()"),
        ),
        "`free_devices()`": (
            _python("import accmon; accmon.free_devices(memory='1G')"),
            _python("import nvitop; nvitop.select_devices(min_free_memory='1GiB')"),
        ),
        "`track()`": (_python("import accmon\nwith accmon.track(): pass"), _python(collect)),
        "`run -- true`": (_accmon("run", "--", "true"), None),
        "`run --gpus 1 -- true`": (
            _accmon("run", "--gpus", "1", "--memory", "1G", "--", "true"),
            None,
        ),
        "`queue`": (_accmon("queue"), None),
        "`doctor`": (_accmon("doctor"), None),
        "`topo`": (_accmon("topo"), None),
        "`report` of 10 s": (_accmon("report", lines), None),
    }


def _milliseconds(command, environment):
    began = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    elapsed = 1000 * (time.perf_counter() - began)
    # The stand-in has no CUDA, which fails one of the doctor's checks.
    assert done.returncode == 0 or ("doctor" in command and done.stdout), done.stderr
    return elapsed


def _scrape_milliseconds(environment):
    command = _accmon("serve", "--listen", "127.0.0.1:0")
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        url, times = re.search(r"http://\S+/metrics", server.stderr.readline())[0], []
        while len(times) < ROUNDS:
            time.sleep(1)
            began = time.perf_counter()
            if b"accmon_device_info{" in build_opener(ProxyHandler({})).open(url).read():
                times.append(1000 * (time.perf_counter() - began))
        server.terminate()
    return median(times)


def _cell(own, theirs=None):
    figure = f"{own:.0f}" if own >= 20 else f"{own:.1f}"
    return figure if theirs is None else f"{figure} ({own / theirs:.2f}x)"


def _column(directory, gpus):
    # Three processes a GPU, which is not the workload of `peers`.
    with busy_machine(directory, processes=3 * gpus, gpus=gpus) as machine:
        lines = directory / "lines.jsonl"
        lines.write_bytes(b"\n".join(capture(machine, 10)) + b"\n")
        cells = {}
        for title, pair in _commands(lines).items():
            commands = dict(enumerate(filter(None, pair)))
            times = in_turn(commands, ROUNDS, partial(_milliseconds, environment=machine))
            cells[f"{title}, ms"] = _cell(*times.values())
        cells["A scrape of `serve`, ms"] = _cell(_scrape_milliseconds(machine))
        views = {name: LIVE[name] for name in ("accmon", "nvitop")}
        frames = in_turn(views, ROUNDS, partial(first_frame, environment=machine))
        costs = in_turn(views, 3, partial(live, environment=machine, seconds=8))
    cpu, _, output = zip(*costs.values(), strict=True)
    return cells | {
        "First frame, ms": _cell(*frames.values()),
        "Live CPU, ms a second": _cell(*cpu),
        "Terminal output, kB a second": _cell(*output),
    }


def run(directory, sizes=SIZES):
    columns = []
    for gpus in sizes:
        (own := directory / str(gpus)).mkdir()
        columns.append(_column(own, gpus))
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    print_table(["GPUs", *map(str, sizes)], rows)
