"""`why` on real PyTorch programs, with the stand-in for the device. It takes about 7 minutes.

    ACCMON_TEST_TORCH=/path/to/python pytest -s tests/why/test_pytorch.py

That Python needs PyTorch, of which the CPU build will do. Run it on a quiet machine, and as root
with cgroups of version 1 for the two programs that are held back by a cgroup.
"""

import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.run.test_run import after
from tests.standins.nvml import GIB
from tests.terminal import wait_for

PYTHON = os.environ.get("ACCMON_TEST_TORCH")
PROGRAMS = Path(__file__).with_name("programs.py")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs ACCMON_TEST_TORCH")

# What limits each, and words of the advice that it must get. None is a cause that has no name.
TRUTHS = {
    "no_workers": ("input", "num_workers"),
    "busy_worker": ("input", "more loader workers"),
    "spawned_worker": ("input", "more loader workers"),
    "short_epochs": ("input", "more loader workers"),
    "slow_storage": ("input", "disk"),
    "one_core": ("cpu", "more cores (it may use 1)"),
    "quota": ("cpu", "CPU limit"),
    "python_heavy": ("cpu", "busiest lines"),
    "healthy": ("compute", None),
    "healthy_with_workers": ("compute", None),
    "stuck_rank": ("waiting", "rank 1"),
    "saving": (None, None),
    "rewards": (None, None),
    "sleeping": (None, None),
}
# As under ptrace_scope=1.
REFUSED = after("from accmon.system.linux import scheduling as s; s.may_read_memory = lambda _: 0")


@pytest.fixture(scope="module")
def tally():
    counts = Counter()
    yield counts
    for (stacks, outcome), count in sorted(counts.items()):
        print(f"\n{stacks}: {count} {outcome}", end="")


def line_of(name):
    """A program with no line of its own waits for its loader."""
    lines = enumerate(PROGRAMS.read_text().splitlines(), 1)
    marked = {each: at for at, line in lines for each in line.partition("# here:")[2].split()}
    return marked.get(name, marked["loader"])


def command_for(name):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    return [PYTHON, *(torchrun if name == "stuck_rank" else ()), PROGRAMS, name]


def in_cgroup(machine, controller, file, value):
    """The words that start a command in a cgroup whose parent has the limit."""
    parent = Path("/sys/fs/cgroup", controller, f"accmon-test-{os.getpid()}")
    if not os.access(parent.parent / "tasks", os.W_OK):
        pytest.skip(f"needs to write to {parent.parent}")
    leaf = parent / "leaf"
    leaf.mkdir(parents=True)

    def remove():
        wait_for(lambda: not (leaf / "tasks").read_text(), "an empty cgroup")
        leaf.rmdir()
        parent.rmdir()

    machine.on_exit(remove)
    # In version 1, a limit on a disk holds only for the cgroup that has it.
    (leaf if controller == "blkio" else parent).joinpath(file).write_text(value)
    machine.link("/sys/fs/cgroup", "/sys/fs/cgroup")
    return ["sh", "-c", f'echo $$ > {leaf}/tasks; exec "$@"', "sh"]


def held_back(machine, name):
    if name == "quota":
        return in_cgroup(machine, "cpu", "cpu.cfs_quota_us", "50000")
    if name == "slow_storage":
        disk = os.stat(machine.directory).st_dev
        limit = f"{os.major(disk)}:{os.minor(disk)} {100 << 20}"
        return in_cgroup(machine, "blkio", "blkio.throttle.read_bps_device", limit)
    return ["taskset", "-c", min(os.sched_getaffinity(0))] if name == "one_core" else []


def put_on_devices(machine, driver, output, ranks):
    """Each as busy as it says. What it does there is taken for a matrix product."""
    for index in range(ranks):
        pid, percent = map(int, output.readline().split())
        machine.link(f"/proc/{pid}/cgroup", f"/proc/{pid}/cgroup")
        units = [round(percent * share) for share in (0.95, 0.6, 0.2, 0.3, 0.05, 0)]
        driver.run(index, (pid, GIB, percent), gpm=units, power=(62 + 3 * percent) * 1000)
    return pid


@pytest.mark.parametrize("name", TRUTHS)
def test_no_program_is_named_wrongly(machine, tally, name):
    driver = machine.gpus(3)
    words = *held_back(machine, name), *command_for(name)
    program = machine.spawn(*words, stdout=subprocess.PIPE, cwd=machine.directory)
    pid = put_on_devices(machine, driver, program.stdout, 3 if name == "stuck_rank" else 1)
    limit, advice = TRUTHS[name]
    found = {}
    for stacks, before in ("with stacks", ()), ("without", REFUSED):
        (job,) = machine.json("why", pid, before=before)["jobs"]
        is_right = job["limit"] == limit and (advice or "") in (job["advice"] or "")
        outcome = "right" if is_right else "unknown" if job["limit"] == "unknown" else "wrong"
        tally[stacks, outcome] += 1
        found[stacks] = job, outcome
        print(f"\n{name}, {stacks}: {outcome}: {job['limit']}: {job['summary']}; {job['advice']}")
        print(f"    {job['evidence']}")
    job, outcome = found["with stacks"]
    assert outcome == ("right" if limit else "unknown"), job
    assert found["without"][1] != "wrong", found["without"]
    of_ranks = [each for each in job["places"] if pid in each["pids"] or name == "stuck_rank"]
    assert (of_ranks[0]["file"], of_ranks[0]["line"]) == (str(PROGRAMS), line_of(name))


def test_every_rank_of_a_command_is_read(machine):
    driver = machine.gpus(3)
    machine.write("/proc/sys/kernel/yama/ptrace_scope", "1\n")
    process = machine.start("why", "--json", "--", *command_for("stuck_rank"))
    ranks = [int(process.stdout.readline().split()[0]) for _ in range(3)]
    for index, pid in enumerate(ranks):
        # A rank that waits in NCCL reads as busy.
        driver.run(index, (pid, GIB, 100))
    began = time.monotonic()
    while b"Where" not in (line := process.stderr.readline()):
        assert line, "accmon ended"
    print(f"\nafter {time.monotonic() - began:.0f} s: {line.decode()}")
    waiting = f"2 ranks wait in all_reduce at tests/why/programs.py:{line_of('stuck_rank')}"
    assert f"{waiting}; rank 1 is at" in line.decode()
    process.terminate()
    (job,) = json.loads(process.communicate(timeout=60)[0])["jobs"]
    assert job["limit"] == "waiting"
    assert {pid for place in job["places"] for pid in place["pids"]} == set(ranks)
