"""`accmon run --gpus`: claims, and the queue for them."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from accmon.model.device import Device
from accmon.run.queue import DeviceQueues
from accmon.system import claims
from tests.collector.test_schedulers import start as start_batch_job
from tests.machine import ACCMON, descendants, is_gone, line_with
from tests.run.test_run import after, wait_for_ticks
from tests.standins.node import HAS_NAMESPACES, Node
from tests.standins.nvml import GIB, uuid
from tests.terminal import PATIENCE, wait_for

needs_root = pytest.mark.skipif(not HAS_NAMESPACES, reason="other users and namespaces need root")
SAY = "echo $$ $CUDA_VISIBLE_DEVICES"


def line_of(pipe):
    assert select.select([pipe], [], [], PATIENCE)[0], "no line came"
    return pipe.readline().decode()


class Run:
    """Its command says what it got, and lasts until `finish`."""

    def __init__(self, machine, *options, script=f"{SAY}; read line", **more):
        words = "run", "--gpus", *options, "--", "bash", "-c", script
        self.process = machine.start(*words, stdin=subprocess.PIPE, bufsize=0, **more)

    def waits(self):
        self.reason = line_with("waiting for", self.process)
        return self

    def starts(self):
        pid, self.gpus = line_of(self.process.stdout).split()
        self.pid = int(pid)
        return self

    @property
    def has_output(self):
        return bool(select.select([self.process.stdout], [], [], 0)[0])

    def finish(self):
        self.process.stdin.write(b"\n")
        assert self.process.wait(PATIENCE) == 0


def availabilities(snapshot):
    return [each["availability"] for each in snapshot["devices"]]


def test_of_several_at_once_each_gpu_goes_to_one(machine):
    machine.gpus(3)
    runs = [Run(machine, 1) for _ in range(4)]
    lines = [line_of(each.process.stdout).split()[1:] for each in runs]
    assert sorted(lines) == [[], ["0"], ["1"], ["2"]]
    refused = runs[lines.index([])].process
    assert refused.wait(PATIENCE) == 1 and b"GPU 0-2: reserved" in refused.stderr.read()


def test_a_large_request_is_not_overtaken_and_waiters_leave_the_driver_alone(machine, driver):
    first = Run(machine, 1).starts()
    large = Run(machine, 2, "--wait").waits()
    small = Run(machine, 1, "--wait").waits()
    assert "GPU 1: kept for an earlier request" in small.reason and "2nd in line" in small.reason
    for each in (large, small):
        wait_for(lambda each=each: not descendants(each.process.pid), "its collector to end")
    assert "kept for an earlier" in machine.accmon("free", status=1).stderr
    first.finish()
    assert large.starts().gpus == "0,1" and not small.has_output
    line_with("got GPU 0-1 after", large.process)
    large.finish()
    assert small.starts().gpus == "0"


def test_a_waiter_whose_driver_is_slow_to_start_says_so_and_is_not_overtaken(machine, tmp_path):
    (tmp_path / "slow").mkdir()
    slow = machine.gpus(1, directory=tmp_path / "slow")
    slow.fault(None, "nvmlInitWithFlags", "sleep 2000")
    machine.gpus(1)
    first = Run(machine, 1, "--wait", env=slow.env)
    line_with("Waiting for the NVIDIA driver", first.process)
    second = Run(machine, 1, "--wait")
    first.starts().finish()
    assert second.starts().gpus == "0"


@pytest.mark.parametrize("options", [(), ("--wait",)])
def test_a_run_outlasts_the_samples_of_a_job_that_has_just_ended(machine, tmp_path, options):
    (tmp_path / "early").mkdir()
    early = machine.gpus(1, directory=tmp_path / "early")
    early.set(0, shares=["4000000:5"], util=(5, 0))
    early.start_log()
    machine.gpus(1)
    patient = after(
        "from accmon.run import chooser, gaps\n"
        "chooser._UNKNOWN_SECONDS, gaps._LONGEST_GAP_SECONDS = 600, 0"
    )
    first = Run(machine, 1, *options, env=early.env, before=patient)
    wait_for_ticks(early, 2)
    if options:
        assert "2nd in line" in Run(machine, 1, "--wait").waits().reason
    assert not first.has_output
    early.run(0)
    assert first.starts().gpus == "0"


def test_a_waiter_holds_up_only_its_own_gpus_and_gets_one_that_a_stranger_leaves(machine, driver):
    driver.run(0, (machine.sleeper(), 39 * GIB, 0))
    waiter = Run(machine, 1, "--wait", env={"CUDA_VISIBLE_DEVICES": "0"}).waits()
    assert "GPU 0: held" in waiter.reason
    assert Run(machine, 1, "--wait").starts().gpus == "1"
    driver.run(0)
    assert waiter.starts().gpus == "0"


def test_a_wait_that_is_timed_out_or_interrupted_runs_nothing(machine):
    machine.gpus(1).run(0, (machine.sleeper(), GIB, 90))
    interrupted = Run(machine, 1, "--wait").waits().process
    os.killpg(interrupted.pid, signal.SIGINT)
    assert interrupted.wait(PATIENCE) == -signal.SIGINT and interrupted.stdout.read() == b""
    words = "run", "--gpus", 1, "--wait", "--timeout", "0.5s", "--", "echo", "ran"
    done = machine.accmon(*words, status=1)
    assert done.stdout == "" and "gave up" in done.stderr and "came first" not in done.stderr


def test_a_claim_outlives_accmon_and_closed_descriptors_but_not_its_command(machine):
    machine.gpus(1)
    script = f"""
        setsid sleep 600 <&- >&- 2>&- & echo $! > {machine.directory}/daemon
        for each in {{3..30}}; do eval "exec $each>&-"; done
        {SAY}; read line
    """
    run = Run(machine, 1, script=script).starts()
    machine.on_exit(psutil.Process(int((machine.directory / "daemon").read_text())).kill)
    (holder,) = descendants(run.process.pid, lambda each: each.name() == "gpu-claim")
    assert "accmon" not in " ".join(holder.cmdline())
    run.process.kill()
    holder.terminate()
    assert availabilities(machine.snapshot()) == ["allocated"]
    waiter = Run(machine, 1, "--wait").waits()
    os.kill(run.pid, signal.SIGKILL)
    assert waiter.starts().gpus == "0"
    wait_for(lambda: is_gone(holder.pid), "the holder to end")


@pytest.mark.parametrize(
    ("launch", "is_accmon_killed"),
    [
        ("sleep 601 &", False),
        ("env -i sleep 601 &", False),
        # The worker begins only after accmon has gone, from a shell that ends at once.
        ("(while kill -0 $PPID; do sleep 0.05; done; (sleep 601 &)) &", False),
        ("sleep 601 & kill -KILL $PPID", True),
    ],
)
def test_a_claim_lasts_while_what_the_command_left_running_does(machine, launch, is_accmon_killed):
    machine.gpus(1)
    run = Run(machine, 1, script=f"{SAY}; exec >&- 2>&-; {launch}").starts()
    assert run.process.wait(PATIENCE) == (-signal.SIGKILL if is_accmon_killed else 0)

    def worker():
        found = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "sleep")
        for each in found:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(each.pid) == run.process.pid and each.cmdline()[1:] == ["601"]:
                    return each
        return None

    left = wait_for(worker, "the worker")
    waiter = Run(machine, 1, "--wait").waits()
    assert availabilities(machine.snapshot()) == ["allocated"] and not waiter.has_output
    left.kill()
    assert waiter.starts().gpus == "0"


def test_a_helper_that_ends_just_after_the_command_does_not_hold_up_the_next_run(machine):
    machine.gpus(1)
    script = "(while kill -0 $$; do sleep 0.05; done; sleep 0.1) >&- 2>&- &"
    for _ in range(2):
        done = machine.accmon("run", "--gpus", 1, "--", "bash", "-c", script)
        assert "left processes" not in done.stderr


def test_a_run_that_a_script_left_running_gets_the_scripts_gpu(machine):
    machine.gpus(1)
    inner = f"{ACCMON} run --gpus 1 --wait -- bash -c '{SAY}'"
    script = f"(while kill -0 $PPID 2>&-; do sleep 0.05; done; {inner}; :) &"
    outer = Run(machine, 1, script=script)
    assert outer.process.wait(PATIENCE) == 0 and outer.starts().gpus == "0"
    assert b"cannot tell" in (summary := outer.process.stderr.read())
    assert b"left processes running" in summary
    wait_for(lambda: availabilities(machine.snapshot()) == ["free"], "the claim's end")


def test_a_command_that_cannot_start_leaves_no_claim(machine, driver):
    machine.accmon("run", "--gpus", 2, "--", "no-such-program", status=127)
    assert machine.accmon("free").stdout == "0,1\n"


def test_a_command_that_cannot_start_does_not_wait_for_hours_first(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 90))
    machine.accmon("run", "--gpus", 2, "--wait", "--", "no-such-program", status=127)
    machine.accmon("run", "--gpus", 2, "--wait", "--", machine.write("/train.sh"), status=126)


def test_a_waiter_behind_a_claim_learns_of_a_gpu_that_is_lost_or_mended(machine, driver):
    hurried = {"before": after("from accmon.run import chooser; chooser._RECHECK_SECONDS = 1")}
    Run(machine, 1).starts()
    large = Run(machine, 2, "--wait", **hurried).waits()
    driver.fault(0, "*", 15)
    assert Run(machine, 1, "--wait").starts().gpus == uuid(1)
    large.process.kill()
    driver.add_gpu()
    driver.set(2, compute_mode=2)
    late = Run(machine, 1, "--wait", **hurried).waits()
    driver.set(2, compute_mode=0)
    assert late.starts().gpus == uuid(2)


def test_a_waiter_survives_its_collector_and_steps_aside_while_a_gpu_is_lost(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 90))
    large = Run(machine, 2, "--wait").waits()
    descendants(large.process.pid)[0].kill()
    driver.fault(0, "*", 15)
    small = Run(machine, 1, "--wait")
    assert small.starts().gpus == uuid(1)
    small.finish()
    driver.run(0)
    driver.fault(0, "*", None)
    assert large.starts().gpus == "0,1"


def test_the_command_is_one_job_before_and_after_it_opens_its_gpu(machine, driver):
    report = machine.directory / "report.json"
    workers = "sleep 600 & echo $!; (sleep 600 & echo $!)"
    run = Run(machine, 1, "--report", report, script=f"{SAY}; {workers}; read line").starts()
    child, orphan = (int(line_of(run.process.stdout)) for _ in range(2))
    stream = machine.stream()
    before = stream.until(lambda each: each["jobs"])
    assert availabilities(before) == ["allocated", "free"]
    driver.run(0, (child, GIB, 50), (orphan, GIB, 40))
    after = stream.until(
        lambda each: availabilities(each) == ["busy", "free"] and each["processes"]
    )
    (job,) = after["jobs"]
    assert [each["id"] for each in before["jobs"]] == [job["id"]]
    assert (job["pid"], job["assigned_devices"]) == (run.pid, [uuid(0)])
    assert (job["devices"], job["detail"], job["findings"]) == ([uuid(0)], None, [])
    # Memory to spare is no reason to share what another command has claimed.
    assert machine.accmon("free", "--memory", "1G").stdout == "1\n"
    run.finish()
    assert json.loads(report.read_text())["assigned_devices"] == [uuid(0)]


def test_a_container_is_not_listed_twice_nor_its_client_said_to_do_nothing(machine, driver):
    def enter_container(pid, digit):
        machine.write(f"/proc/{pid}/cgroup", f"0::/system.slice/docker-{digit * 64}.scope\n")

    inside, worker = Run(machine, 1).starts(), machine.sleeper()
    Run(machine, 1).starts()
    enter_container(inside.pid, "a")
    enter_container(worker, "b")
    driver.run(0, (inside.pid, GIB, 50))
    driver.run(1, (worker, GIB, 50))
    jobs = machine.snapshot()["jobs"]
    assert [(job["kind"], job["assigned_devices"], job["verdict"]) for job in jobs] == [
        ("container", [uuid(0)], "used"),
        ("container", None, "used"),
        ("process", [uuid(1)], "unknown"),
    ]


def test_a_script_queues_its_own_work_on_the_gpus_that_it_was_given(machine):
    machine.gpus(3)
    inner = f"{ACCMON} run --gpus 1 --wait -- sh -c '{SAY}; exec sleep 600'"
    outer = Run(machine, 2, script=f"unset CUDA_VISIBLE_DEVICES; {inner} & {inner} & read line")
    assert {outer.starts().gpus, outer.starts().gpus} == {"0", "1"}
    assert len(machine.snapshot()["jobs"]) == 1
    outer.finish()
    assert machine.accmon("free").stdout == "2\n"


@needs_root
def test_a_claim_holds_for_other_users_and_in_containers(machine):
    machine.gpus(3)
    # As Docker does: new namespaces but for the user's, and a /dev/zero of its own.
    zero = machine.directory / "zero"
    zero.touch()
    mount = f'mount --bind {zero} /dev/zero; "$@"; :'
    docker = "unshare", "-mnpf", "--kill-child", "--mount-proc", "sh", "-ec", mount, "sh"
    # The capability only lets it read this checkout, wherever that is.
    caps = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    stranger = "setpriv", "--reuid=4242", "--regid=4242", "--clear-groups", *caps
    places = docker, stranger, ("unshare", "-Urn")
    runs = [Run(machine, 1, before=places[0]).starts()]
    runs.append(Run(machine, 1, before=places[1]).starts())
    assert [each.gpus for each in runs] == ["0", "1"]
    jobs = {job["assigned_devices"][0]: job for job in machine.snapshot()["jobs"]}
    assert (jobs[uuid(0)]["pid"], jobs[uuid(0)]["verdict"]) == (None, "unknown")
    assert (jobs[uuid(1)]["pid"], jobs[uuid(1)]["user"]) == (runs[1].pid, "4242")
    assert machine.accmon("free", before=docker).stdout == "2\n"
    assert machine.accmon("free", "--device", "1,2", before=places[2]).stdout == "2\n"


@needs_root
def test_in_a_batch_job_only_its_own_gpus_are_chosen(machine):
    machine.gpus(4)
    node, out = Node(machine), machine.directory / "out"
    start_batch_job(node, "slurmstepd: [8.batch]", 601, SLURM_JOB_ID=8, SLURM_JOB_GPUS=0)

    def in_job(number, variables):
        script = f"env SLURM_JOB_ID={number} {variables} sh -c '{ACCMON} free; :' > {out} 2>&1; :"
        title = f"slurmstepd: [{number}.batch]"
        node.run("bash", "-c", 'exec -a "$0" bash -c "$1"', title, script)
        return out.read_text()

    assert in_job(9, "SLURM_JOB_GPUS=1,3") == "1,3\n"
    assert "not seen to be given to job 10" in in_job(10, "")
    assert node.run(ACCMON, "free") == "1,2,3"


def test_a_stopped_waiter_loses_its_turn_and_has_it_again_when_resumed(monkeypatch, tmp_path):
    # The queues of a machine that no other test has.
    monkeypatch.setattr(claims, "ROOT", str(tmp_path))
    monkeypatch.setattr(claims.time, "time", lambda: now)
    gpu, now = uuid(0), 1000.0

    def waiting_before(ticket):
        with closing(DeviceQueues(ticket)) as queues:
            return queues.waiting_before(gpu, 0, 9)

    with closing(DeviceQueues(5)) as stopped:
        stopped.stand_in_line([gpu], 0)
        assert [waiting_before(ticket) for ticket in (4, 6, None)] == [0, 1, 1]
        now += 3.9
        assert waiting_before(6) == 1
        now += 4.2
        assert waiting_before(6) == 0
        stopped.stand_in_line([gpu], 0)
        assert waiting_before(6) == 1


def test_the_layout_is_that_of_every_released_accmon(monkeypatch):
    monkeypatch.setattr(claims, "ROOT", "")
    monkeypatch.setattr(claims.time, "time", lambda: 1000.0)

    def areas(id):
        taken, searched = claims.claim_areas(Device(id, "gpu", 0, "", "0000:2f:00.0"))
        return [[area.start >> 40 for area in each] for each in (taken, searched)]

    assert areas("GPU-1") == [[0x3399E0, 0x12A066], [0x3399E0, 0x07A400]]
    assert areas("PCI-0000:2f:00.0") == [[0x07A400], [0x07A400, 0x12A066]]
    assert claims.queue_area("GPU-1", 1).start >> 40 == 0x79B231
    assert claims.queue_area(claims.ARRIVING, 0).start >> 40 == 0x5BFE97
    span = claims.span_of(claims.ClaimOwner(0x10, 0x100, 1), range(1 << 40))
    assert span == range(0x1000000020, 0x1000000121)
    assert claims.ticket_of(4242, 12.34) == 78994


def test_of_two_that_have_both_seen_a_gpu_free_one_claims_it_asleep_or_awake(machine):
    script = """if True:
        from accmon.model.snapshot import Device
        from accmon.run.queue import Claim
        for bus, ids in enumerate(["UU", "UP", "PU", "PP"]):
            names = {"U": f"GPU-x{'x' * bus}", "P": f"PCI-0{bus}:00.0"}
            gpus = [Device(names[id], "gpu", 0, "", f"0{bus}:00.0") for id in ids]
            print(*(Claim([gpu], 0, {}).take({}) for gpu in gpus), flush=True)
    """
    done = subprocess.run([sys.executable, "-c", script], env=machine.env, capture_output=True)
    assert done.stdout == b"True False\n" * 4, done
