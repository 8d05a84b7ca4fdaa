"""What `accmon why` costs a job, and how soon it answers: `python -m tests.why.cost [ROUNDS]`.

The job is the worst case: it keeps every core busy, so all that `why` takes is taken from it.
Windows with and without `why` alternate. Run it on a quiet machine.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.machine import Machine
from tests.standins.nvml import GIB, PROMPT

WINDOW_SECONDS = 10
# For each line of its input, it prints how many steps its workers have made.
JOB = """
import multiprocessing, os, sys
def work(steps):
    while True:
        sum(each * each for each in range(20_000))
        steps.value += 1
context = multiprocessing.get_context("fork")
counters = [context.RawValue("q") for _ in os.sched_getaffinity(0)]
for counter in counters:
    context.Process(target=work, args=[counter]).start()
for _ in sys.stdin:
    print(sum(each.value for each in counters), flush=True)
"""


def timed(job, action):
    """The job's steps a second meanwhile, the seconds, and those of CPU time of our children."""

    def counts():
        job.stdin.write(b"\n")
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return int(job.stdout.readline()), time.monotonic(), usage.ru_utime + usage.ru_stime

    before = counts()
    action()
    steps, seconds, cpu = (after - each for each, after in zip(before, counts(), strict=True))
    return steps / seconds, seconds, cpu


def measure(machine, rounds):
    script = machine.write("/job.py", JOB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    job = machine.spawn(sys.executable, script, **pipes)
    driver = machine.gpus(1)
    driver.set(None, PROMPT)
    driver.run(0, (job.pid, GIB, 20))

    def why():
        assert machine.json("why", job.pid)["jobs"][0]["places"], "no stacks were read"

    why()
    pairs = [
        (timed(job, lambda: time.sleep(WINDOW_SECONDS)), timed(job, why)) for _ in range(rounds)
    ]
    cores = len(os.sched_getaffinity(0))
    figures = {
        "seconds beyond the window, its start included": [w[1] - WINDOW_SECONDS for _, w in pairs],
        "seconds of CPU time, with py-spy and the collector": [w[2] for _, w in pairs],
        f"percent of the {cores} cores": [100 * w[2] / w[1] / cores for _, w in pairs],
        "percent by which the job slowed": [100 * (1 - w[0] / alone[0]) for alone, w in pairs],
    }
    for name, values in figures.items():
        print(f"{statistics.median(values):5.2f} ({min(values):.2f} to {max(values):.2f})  {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Machine(Path(folder))) as machine:
        measure(machine, int(sys.argv[1]) if sys.argv[1:] else 7)
