"""The overview of 256 hosts, each through its own ssh connection to a real sshd on loopback."""

import re
import sys
import time
from contextlib import closing
from statistics import median

import psutil

from tests.benchmark.peers import SIZE, drain, running_cost
from tests.benchmark.workload import BIN, busy_machine, capture, print_table, tree
from tests.standins.sshd import SSHD, Sshd
from tests.terminal import Terminal

HOSTS, SECONDS, SECONDS_TO_CONNECT = 256, 12, 180
# So many collectors would compete with the view for this machine, so the far end only repeats one.
FAR_END = """
import itertools, sys, time
interval = sys.argv[sys.argv.index("--interval") + 1]
for line in itertools.cycle(open(sys.argv[1])):
    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(t := time.time())) + f"{t % 1:.3f}Z"[1:]
    line = line.replace('"interval_seconds":1.0', f'"interval_seconds":{interval}')
    head, _, rest = line.partition('"time":"')
    print(f'{head}"time":"{now}{rest[24:]}', end="", flush=True)
    time.sleep(float(interval))
"""


def answer_time(terminal, key, expected):
    drain(terminal, 0.37)
    seen, began = len(terminal.received), time.perf_counter()
    terminal.send(key)
    while expected not in terminal.received[seen:]:
        terminal.pump(0.01)
    return 1000 * (time.perf_counter() - began)


def key_times(terminal, tab, name):
    """To the help and back, so that the answer is a whole page and cannot be a tick's."""
    terminal.send(tab)
    drain(terminal, 1)
    keys = [("?", b"Everywhere"), ("?", name)] * 15
    return [answer_time(terminal, *each) for each in keys]


def most_hosts_up(terminal):
    most, deadline = 0, time.monotonic() + SECONDS_TO_CONNECT
    while most < HOSTS and time.monotonic() < deadline:
        drain(terminal, 1)
        if found := re.search(rf"(\d+) of {HOSTS} hosts up", terminal.text):
            most = max(most, int(found[1]))
    return most


def measure(command, machine, options):
    with closing(Terminal(command, machine, SIZE)) as terminal:
        if (most := most_hosts_up(terminal)) < HOSTS:
            yield [f"{options} At most {most} hosts were up at once".strip(), *[""] * 5]
            return
        terminal.stop_emulating()
        for title, tab, name in (("Hosts", "1", b"FREE"), ("Jobs", "2", b"VERDICT")):
            times = key_times(terminal, tab, name)
            own, memory, _ = running_cost(terminal, SECONDS, lambda pid: [psutil.Process(pid)])
            whole, *_ = running_cost(terminal, SECONDS, tree)
            figures = own / 10, whole / 10, memory, median(times), max(times)
            yield [f"{title} {options}".strip(), *(f"{each:.0f}" for each in figures)]


def run(directory):
    if not SSHD:
        print("sshd is not installed.")
        return
    with busy_machine(directory) as machine, closing(Sshd(directory / "ssh", {})) as sshd:
        (directory / "lines").write_bytes(b"\n".join([*capture(machine, 12)[2:], b""]))
        (directory / "far.py").write_text(FAR_END)
        far_end = f"{sys.executable} -S {directory}/far.py {directory}/lines"
        command = [BIN / "accmon", "--host", f"gpu[1-{HOSTS}]", "--remote-command", far_end]
        machine["PATH"] = f"{sshd.bin}:{machine['PATH']}"
        rows = [
            row
            for options in ([], ["--interval", "1"])
            for row in measure([*command, *options], machine, " ".join(options))
        ]
    header = "Tab,accmon: % of a core,With its ssh clients,PSS in MiB,Key: median ms,Slowest key"
    print_table(header.split(","), rows)
