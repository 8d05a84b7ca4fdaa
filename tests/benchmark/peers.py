"""accmon beside nvitop, gpustat and nvtop, in turn, on the same machine."""

import re
import shutil
import subprocess
import time
from statistics import median

from tests.benchmark.workload import BIN, busy_machine, cpu_seconds, print_table, pss_mib, tree
from tests.terminal import Terminal

SIZE = 160, 50
WARM_UP_SECONDS = 4

LIVE = {
    "accmon": [BIN / "accmon"],
    "nvitop": [BIN / "nvitop", "--monitor", "--interval", "1"],
    "gpustat": [BIN / "gpustat", "--interval", "1", "--show-all"],
} | ({"nvtop": ["nvtop", "--delay", "10"]} if shutil.which("nvtop") else {})
ONCE = {
    "accmon": [BIN / "accmon", "--once", "--json"],
    "nvitop": [BIN / "nvitop", "--once"],
    "gpustat": [BIN / "gpustat", "--json"],
}


def one_snapshot(command, environment):
    began = time.perf_counter()
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - began)


def _opened(command, environment):
    """The terminal, and the milliseconds until a GPU was on it."""
    began = time.perf_counter()
    terminal = Terminal(command, environment, SIZE, emulate=False)
    # With many GPUs, nvitop leaves out their names.
    while not re.search(rb"A100|40\.00GiB", terminal.received):
        assert terminal.process.poll() is None, terminal.received
        assert time.perf_counter() < began + 60, "no GPU was drawn"
        terminal.pump(0.01)
    return terminal, 1000 * (time.perf_counter() - began)


def first_frame(command, environment):
    terminal, milliseconds = _opened(command, environment)
    terminal.close()
    return milliseconds


def drain(terminal, seconds):
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        terminal.pump(left)


def running_cost(terminal, seconds, processes=tree):
    """CPU in ms a second, PSS in MiB, and output in kB a second."""
    members = processes(terminal.process.pid)
    cpu, sent = cpu_seconds(members), len(terminal.received)
    drain(terminal, seconds)
    cpu, sent = cpu_seconds(members) - cpu, len(terminal.received) - sent
    return 1000 * cpu / seconds, pss_mib(members), sent / seconds / 1000


def live(command, environment, seconds, warm_up=WARM_UP_SECONDS):
    terminal = Terminal(command, environment, SIZE, emulate=False)
    try:
        drain(terminal, warm_up)
        return running_cost(terminal, seconds)
    finally:
        terminal.close()


def driver_calls(command, environment, log, seconds=30):
    """A second. The time is a multiple of the period of every reading."""
    terminal = Terminal(command, environment, SIZE, emulate=False)
    try:
        drain(terminal, WARM_UP_SECONDS)
        log.write_text("")
        drain(terminal, seconds)
        return log.read_text().count("\n") / seconds
    finally:
        terminal.close()


def most_threads(command, environment, seconds=20):
    """Over all of accmon's processes, so without the command's own one."""
    terminal, most = Terminal(command, environment, SIZE, emulate=False), 0
    try:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            most = max(most, sum(each.num_threads() for each in tree(terminal.process.pid)) - 1)
            drain(terminal, 0.005)
        return most
    finally:
        terminal.close()


def in_turn(commands, rounds, measure):
    """Each tool's median. They take turns, so that a noisy minute costs them all alike."""
    results = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            results[name].append(measure(command))
    return {
        name: tuple(map(median, zip(*each, strict=True)))
        if isinstance(each[0], tuple)
        else median(each)
        for name, each in results.items()
    }


def run(directory, rounds=3, seconds=10):
    unattended = {
        "record": [BIN / "accmon", "record", directory / "benchmark.db"],
        "run": [BIN / "accmon", "run", "--", "sleep", str(WARM_UP_SECONDS + 64)],
    }
    with busy_machine(directory) as machine:
        in_turn(ONCE, 1, lambda command: one_snapshot(command, machine))
        once = in_turn(ONCE, 41, lambda command: one_snapshot(command, machine))
        frames = in_turn(LIVE, 11, lambda command: first_frame(command, machine))
        costs = in_turn(LIVE, rounds, lambda command: live(command, machine, seconds))
        # The recorder's work comes round once a minute, so these are watched for a whole one.
        costs |= in_turn(unattended, 1, lambda command: live(command, machine, 60))
        threads = most_threads([BIN / "accmon", "run", "--", "sleep", "21"], machine)
    log = directory / "calls"
    with busy_machine(directory, log=log) as machine:
        calls = in_turn(LIVE, 1, lambda command: driver_calls(command, machine, log))
    with busy_machine(directory, processes=320) as machine:
        crowded = in_turn(LIVE, rounds, lambda command: live(command, machine, seconds))

    def row(title, figures, target):
        cells = (f"{figures[name]:.1f}" if name in figures else "" for name in LIVE)
        return [title, *cells, f"{figures['accmon'] / figures['nvitop']:.2f}x", target]

    def nth(results, position):
        return {name: each[position] for name, each in results.items()}

    rows = [
        row("Driver calls a second", calls, "0.75x"),
        row("One snapshot, ms", once, "1x"),
        row("Live CPU, ms a second", nth(costs, 0), "0.6x"),
        row("The same with 320 processes", nth(crowded, 0), "0.3x"),
        row("First frame with data, ms", frames, "3.5x"),
        row("Memory (PSS), MiB", nth(costs, 1), "60 MiB"),
        row("Terminal output, kB a second", nth(costs, 2), "4 kB"),
    ]
    for name in unattended:
        figures = {"accmon": costs[name][0], "nvitop": costs["nvitop"][0]}
        rows.append(row(f"`{name}`, CPU ms a second", figures, "0.35x"))
    print_table(["", *LIVE, "accmon / nvitop", "Limit"], rows)
    print(f"\n`run` has at most {threads} threads and processes; the limit is 10.")
