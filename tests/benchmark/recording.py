"""A week of the busy machine, written through the recorder at speed, and then read."""

import asyncio
import random
import subprocess
import time
from contextlib import closing
from itertools import chain
from statistics import median

from msgspec.structs import replace

from accmon.model.times import instant
from accmon.model.wire import decode
from accmon.recording.opening import open_recording
from accmon.sources.replay import ReplaySource
from tests.benchmark.peers import SIZE
from tests.benchmark.workload import BIN, busy_machine, capture, print_table
from tests.snapshots import churn, write_lines, write_recording
from tests.tui.view import view_of
from tests.week import repeat

DAY, CAPTURED, JOB_SECONDS = 86400, 120, 6 * 3600


def repeated(captured, start, seconds):
    """A chunk is compressed alone and is shorter than the capture, so repeats gain nothing."""
    for second in range(seconds):
        lap, position = divmod(second, CAPTURED)
        original, shift = captured[position], start + lap * CAPTURED - captured[0].timestamp
        generation, age = divmod(second, JOB_SECONDS)
        born, suffix = instant(start + second - age - 1), f"/{generation}"
        joules = 390 * CAPTURED * lap
        yield replace(
            original,
            time=instant(original.timestamp + shift),
            devices=tuple(
                replace(d, energy_joules=d.energy_joules + joules) for d in original.devices
            ),
            processes=tuple(
                replace(p, job=p.job + suffix, started=born) for p in original.processes
            ),
            jobs=tuple(replace(j, id=j.id + suffix, started=born) for j in original.jobs),
        )


def report_cost(environment, *arguments, repeats=5):
    """Median seconds, and peak MiB. A child of this large process would inherit its peak."""
    script = (
        "import os, sys; from accmon.cli.main import main; main(sys.argv[1:]); "
        "os.write(2, open('/proc/self/status').read().split('VmHWM:')[1].split()[0].encode())"
    )
    command, times = [BIN / "python", "-c", script, "report", *arguments], []
    for _ in range(repeats):
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        times.append(time.perf_counter() - began)
    return f"{median(times):.2f} s, {int(done.stderr.split()[-1]) >> 10} MiB"


def page_cost(environment, path):
    page = path.with_suffix(".html")
    cost = report_cost(environment, path, "--price", "0.25", "--html", page)
    return f"{cost}, a page of {page.stat().st_size // 1000} kB"


def short_jobs(machine, directory):
    """A week in which each of 8 GPUs has a new job every 20 minutes, as one hour repeated."""
    hour = write_recording(directory / "short.db", churn(3600, 8, 8, 1200))
    path = repeat(hour, 3600, 7 * 24)
    rows = [["`report`", report_cost(machine, path)], ["`report --html`", page_cost(machine, path)]]
    print_table(["", "7 days of short jobs"], rows)


def many_hosts(machine, directory):
    """A file for each host, and all their snapshots as one file of JSON lines."""
    ticks, counts = list(churn(20, 8, 16, 1000)), (10, 100, 1000)

    def of_host(number):
        return [replace(each, host=replace(each.host, name=f"h{number}")) for each in ticks]

    files = [write_recording(directory / f"h{n}.db", of_host(n)) for n in range(max(counts))]
    rows = [["A recording each"], ["One file of JSON lines"]]
    for count in counts:
        in_turn = chain.from_iterable(zip(*map(of_host, range(count)), strict=True))
        lines = write_lines(directory / "hosts.jsonl", in_turn)
        rows[0].append(report_cost(machine, *files[:count], repeats=1))
        rows[1].append(report_cost(machine, lines, repeats=1))
    print_table(["`report` of", *(f"{count} hosts" for count in counts)], rows)


async def seek_times(path):
    """From the request to the finished frame."""
    recording, chance, times = open_recording(str(path), print, print), random.Random(1), []
    with closing(ReplaySource(recording, recording.hosts(), 0)) as source:
        source.playing = False
        async with view_of(source, SIZE) as view:
            await view.until(lambda: view.app.state.host_state)
            for _ in range(100):
                before, began = view.app.state.host_state, time.perf_counter()
                source.seek(chance.uniform(source.start, source.end))
                while view.app.state.host_state is before:
                    await asyncio.sleep(0.001)
                view.app.show_frame()
                times.append(1000 * (time.perf_counter() - began))
    return f"median {median(times):.0f} ms, slowest {max(times):.0f} ms"


def run(directory):
    with busy_machine(directory) as machine:
        captured = list(map(decode, capture(machine, CAPTURED + 5)[5:]))
    paths = {days: directory / f"{days}.db" for days in (1, 7)}
    for days, path in paths.items():
        write_recording(path, repeated(captured, time.time() - days * DAY, days * DAY))
    measures = {
        "Bytes a snapshot": lambda days, path: path.stat().st_size // (days * DAY),
        "`report`, all of it": lambda _, path: report_cost(machine, path),
        "`report --since 20h`": lambda _, path: report_cost(machine, path, "--since", "20h"),
        "`report --html`": lambda _, path: page_cost(machine, path),
        "A seek in `replay`": lambda _, path: asyncio.run(seek_times(path)),
    }
    rows = [[title, *map(measure, paths, paths.values())] for title, measure in measures.items()]
    print_table(["", "1 day", "7 days"], rows)
    short_jobs(machine, directory)
    many_hosts(machine, directory)
