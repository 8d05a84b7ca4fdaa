"""Batch jobs: under a real Slurm, and under process trees shaped like the other schedulers'."""

import base64
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.collector import cgroups, schedulers, slurm
from tests.collector.stepped import SteppedCollector
from tests.collector.test_jobs import in_cgroup, jobs_of, workers_of
from tests.machine import Stream, is_gone
from tests.standins.node import AS_ANOTHER_USER, HAS_NAMESPACES, HAS_SLURM, Node, start_slurm
from tests.standins.nvml import GIB, uuid
from tests.standins.sshd import write_script
from tests.terminal import wait_for

needs_node = pytest.mark.skipif(not HAS_NAMESPACES, reason="private namespaces need root")
numbers = st.integers(1, 10**9)


def watch(node, *before):
    return Stream(node.machine.start("--json", "--interval", "0.5", before=(*node.enter, *before)))


def once_it_lists(count, stream):
    """On a loaded machine, the first snapshot may not wait for every process to be read."""
    return stream.until(lambda each: len(each["jobs"]) >= count)


def listed(snapshot):
    """By name: the kind, the given name, the indices of the assigned GPUs, and the verdict."""
    index = {each["id"]: each["index"] for each in snapshot["devices"]}
    rows = {
        job["name"]: (
            job["kind"],
            job["application"],
            [index[id] for id in job["assigned_devices"] or ()],
            job["verdict"],
        )
        for job in snapshot["jobs"]
    }
    assert len(rows) == len(snapshot["jobs"])
    return rows


def start(node, daemon, seconds, script=None, **variables):
    """`sleep SECONDS` with those variables, under a daemon of that title and a job script."""
    command = ["sleep", str(seconds)]
    if script:
        command = [str(write_script(node.machine.directory / script, f"sleep {seconds}; :"))]
    job = shlex.join(["env", *(f"{k}={v}" for k, v in variables.items()), *command])
    inner = shlex.quote('eval "$(echo "$JOB" | base64 -d)"; :')
    # The job's variables must not show in the daemon's own environment.
    encoded = base64.b64encode(job.encode()).decode()
    node.spawn("bash", "-c", f"exec -a {shlex.quote(daemon)} bash -c {inner}", env={"JOB": encoded})
    return node.sleeper(seconds)


@needs_node
@pytest.mark.skipif(not HAS_SLURM, reason="Slurm is not installed")
def test_a_real_slurm_as_the_owner_and_as_another_user_see_it(machine):
    driver, node = machine.gpus(4), Node(machine)
    start_slurm(node, gpus=4)

    def submit(name, script, *options):
        options = "--parsable", "-o", "/dev/null", "-D", "/", "-J", name, *options
        return node.run("sbatch", *options, "--wrap", script)

    steps = "srun --overlap sleep 701 & srun --overlap sleep 702 & wait"
    array = submit("fine tune", steps, "--array=7", "--gres=gpu:1")
    workers = node.sleeper(701), node.sleeper(702)
    lazy = submit("lazy", "sleep 703", "--gres=gpu:2")
    node.sleeper(703)
    submit("no gpu", "CUDA_VISIBLE_DEVICES=3 sleep 704")
    node.sleeper(704)
    node.run("salloc", "--no-shell", "--gres=gpu:1", "-J", "empty")
    empty = node.run("squeue", "-h", "-n", "empty", "-o", "%i")
    driver.run(0, *((pid, GIB, 40) for pid in workers))
    on_the_node = {
        f"{array}_7": ("slurm", "fine tune", [0], "used"),
        lazy: ("slurm", "lazy", [1, 2], "never_opened"),
    }
    everything = on_the_node | {empty: ("slurm", "empty", [3], "never_opened")}

    alone = once_it_lists(2, watch(node, "env", "PATH=/nowhere"))
    assert listed(alone) == on_the_node
    assert {each["job"] for each in alone["processes"]} == {f"slurm:{array}"}

    other = watch(node, *AS_ANOTHER_USER)
    other.until(lambda each: listed(each) == everything)
    # The controller is not asked again for a minute, but the node shows that the job is over.
    node.run("scancel", lazy)
    assert len(other.until(lambda each: lazy not in listed(each))["jobs"]) == 2


@needs_node
def test_each_scheduler_as_the_owner_and_as_another_user_see_it(machine):
    driver, node = machine.gpus(4), Node(machine)
    ad = machine.write("job.ad", 'ProcId = 3\nJobBatchName = "fold"\nClusterId = 500\n')
    gpu_file = machine.write("gpus", "node2-gpu1\nnode1-gpu3\n")
    on_gpu = [
        start(node, "slurmstepd: [4242.0]", 701, SLURM_ARRAY_JOB_ID=4242, SLURM_ARRAY_TASK_ID=7,
              SLURM_JOB_ID=4242),
        start(node, "pbs_mom", 702, "mom_priv/jobs/200[7].head.SC", PBS_JOBID="200[7].head",
              PBS_JOBNAME="md", CUDA_VISIBLE_DEVICES=uuid(0)),
        start(node, "sbatchd", 703, ".lsbatch/1588194037.300.2", LSB_JOBID=300, LSB_JOBINDEX=2,
              LSB_JOBNAME="serve --api-key SECRET", CUDA_VISIBLE_DEVICES_ORIG=0),
        start(node, "sge_shepherd-400", 704, JOB_ID=400, SGE_TASK_ID="undefined", JOB_NAME="blast"),
        start(node, "condor_starter -f -a slot1_2 submit", 705, _CONDOR_JOB_AD=ad,
              _CONDOR_AssignedGPUs=uuid(0)),
        start(node, "sshd", 706, JOB_ID=9, PBS_JOBID=9, LSB_JOBID=9, SLURM_JOB_ID=9,
              SLURM_JOB_GPUS=1),
    ]  # fmt: skip
    start(node, "slurmstepd: [77.batch]", 707, SLURM_JOB_ID=77, SLURM_JOB_GPUS=2)
    start(node, "slurmstepd: [78.batch]", 708, SLURM_JOB_ID=78, CUDA_VISIBLE_DEVICES=2)
    start(node, "pbs_mom", 709, PBS_JOBID="201.head", PBS_GPUFILE=gpu_file)
    driver.run(0, *((pid, GIB, 10) for pid in on_gpu))

    owner = watch(node)
    assert listed(once_it_lists(8, owner)) == {
        "4242_7": ("slurm", None, [], "used"),
        "200[7]": ("pbs", "md", [0], "used"),
        "300[2]": ("lsf", "serve --api-key ***", [0], "used"),
        "400": ("sge", "blast", [], "used"),
        "500.3": ("condor", "fold", [0], "used"),
        "sleep": ("process", None, [], "used"),
        "77": ("slurm", None, [2], "never_opened"),
        "201": ("pbs", None, [3], "never_opened"),
    }
    later = start(node, "sge_shepherd-401", 710, JOB_ID=401, SGE_TASK_ID=5, SGE_HGR_gpu="gpu1 gpu2")
    found = listed(owner.until(lambda each: "401.5" in listed(each)))
    assert found["401.5"] == ("sge", None, [1, 2], "never_opened")
    node.run("bash", "-c", f"kill {later}")
    owner.until(lambda each: "401.5" not in listed(each))

    other = listed(machine.snapshot(before=(*node.enter, *AS_ANOTHER_USER)))
    assert {name: row[0] for name, row in other.items()} == {
        "4242": "slurm",
        "200[7]": "pbs",
        "300[2]": "lsf",
        "400": "sge",
        "slot1_2": "condor",
        "sleep": "process",
    }


@needs_node
def test_inside_a_confined_job_its_gpus_are_the_only_ones_seen(machine):
    driver, node = machine.gpus(2), Node(machine)
    start(node, "slurmstepd: [1.batch]", 701, SLURM_JOB_ID=1, SLURM_JOB_GPUS="1,5")
    start(node, "slurmstepd: [2.batch]", 702, SLURM_JOB_ID=2, SLURM_JOB_GPUS=0)
    stream = watch(node, "env", "SLURM_JOB_GPUS=1,5")
    assert listed(once_it_lists(1, stream)) == {"1": ("slurm", None, [0, 1], "never_opened")}
    # A process that has left the job's tree may still be its work.
    driver.run(1, (start(node, "detached", 703, SLURM_JOB_ID=1), GIB, 50))
    assert listed(once_it_lists(2, stream))["1"] == ("slurm", None, [0, 1], "unknown")


def availabilities(snapshot):
    return [each["availability"] for each in snapshot["devices"]]


@needs_node
@pytest.mark.parametrize(("runs_on", "other"), [(2, 3), (0, 1)], ids=["by minor", "by index"])
def test_where_minor_numbers_differ_a_running_job_shows_how_slurm_counts(machine, runs_on, other):
    driver, node = machine.gpus(4), Node(machine)
    for index, minor in enumerate((2, 3, 0, 1)):
        driver.set(index, minor=minor)
    start(node, "slurmstepd: [1.batch]", 701, SLURM_JOB_ID=1, SLURM_JOB_GPUS=1)
    stream = watch(node)
    unsettled = once_it_lists(1, stream)
    assert availabilities(unsettled) == ["free", "unknown", "free", "unknown"]
    assert unsettled["devices"][1]["missing"]["availability"] == "numbering"
    (job,) = unsettled["jobs"]
    assert (job["assigned_devices"], job["missing"]["assigned_devices"]) == (None, "numbering")
    assert machine.accmon("free", "--memory", "1G", before=node.enter).stdout == "0,2\n"

    worker = start(node, "slurmstepd: [2.batch]", 702, SLURM_JOB_ID=2, SLURM_JOB_GPUS=0)
    driver.run(runs_on, (worker, GIB, 0))
    settled = stream.until(lambda each: each["processes"] and len(each["jobs"]) == 2)
    assert listed(settled)["1"][2:] == ([other], "never_opened")
    assert listed(settled)["2"][2:] == ([runs_on], "idle")
    assert {each["detail"] for each in settled["jobs"]} == {None}
    free = sorted({0, 1, 2, 3} - {runs_on, other})
    assert machine.accmon("free", before=node.enter).stdout == f"{free[0]},{free[1]}\n"
    # What was seen still holds when that job has gone.
    driver.run(runs_on)
    node.run("bash", "-c", f"kill {worker}")
    later = stream.until(lambda each: len(each["jobs"]) == 1)
    assert listed(later)["1"][2] == [other]


def test_under_an_opaque_cgroup_a_detached_process_is_of_the_same_numbered_job(machine, driver):
    script = write_script(machine.directory / "job04242/slurm_script", "sleep 601; :")
    (inside,) = workers_of(top := machine.spawn(script), 1, "601")
    detached, alone = machine.sleeper(), machine.sleeper()
    group = "0::/system.slice/slurmstepd.scope/{}/step_batch/user/task_0"
    for pid in (top.pid, inside, detached):
        in_cgroup(machine, group.format("s5K1KKYAYG5D00"), pid)
    in_cgroup(machine, group.format("s5K1KKYAYG5D01"), alone)
    for pids in ([inside, detached], [detached]):
        assert [job["name"] for job in jobs_of(machine, *pids, alone)] == ["4242", "s5K1KKYAYG5D01"]


def test_a_silent_controller_is_asked_once_holds_up_no_tick_and_is_not_left_behind(machine, driver):
    calls = machine.directory / "calls"
    squeue = write_script(machine.directory / "bin/squeue", f"echo $$ >>{calls}; exec sleep 600")
    machine.env["PATH"] = f"{squeue.parent}:{machine.env['PATH']}"
    stream = machine.stream()
    stream.until(lambda _: len(stream.seen) >= 5 and calls.exists() and calls.read_text())
    assert {each["host"]["detail"] for each in stream.seen} == {None}
    stream.process.terminate()
    (pid,) = calls.read_text().split()
    wait_for(lambda: is_gone(int(pid)), "squeue's end")


def test_a_job_that_only_a_failing_controller_knows_of_says_that_its_word_is_old(machine, driver):
    down = machine.directory / "down"
    queue = f"""[ -e {down} ] && exit 1
        for last; do :; done; end=${{last##*:0}}
        for cell in 42 42 ml01 1700000000 gres/gpu=1 - - - - lazy; do printf %s "$cell$end"; done"""
    folder = write_script(machine.directory / "bin/squeue", queue).parent
    write_script(folder / "scontrol", "echo 'JobId=42 \n Nodes=n CPU_IDs=0 GRES=gpu:1(IDX:1)'")
    machine.env["PATH"] = f"{folder}:{machine.env['PATH']}"
    collector = SteppedCollector(machine, interval=10)
    (job,) = once_it_lists(1, collector)["jobs"]
    assert (job["assigned_devices"], job["detail"]) == ([uuid(1)], None)
    down.touch()
    (job,) = collector.until(lambda each: each["jobs"][0]["detail"], seconds=300)["jobs"]
    assert (job["verdict"], job["missing"]["verdict"]) == ("unknown", "timeout")
    down.unlink()
    collector.until(lambda each: not each["jobs"][0]["detail"], seconds=300)


@given(numbers, st.none() | numbers, st.sampled_from(range(5)))
def test_the_other_schedulers_cgroups(number, task, form):
    brackets, dotted = (f"[{task}]", f".{task}") if task else ("", "")
    kind, path = [
        ("pbs", f"/pbs_jobs.service/jobid/{number}{brackets}.head"),
        ("pbs", f"/torque/{number}{brackets}.head.example"),
        ("lsf", f"/lsf/cluster1/job.{number}{brackets}.1234.1588194037"),
        ("sge", f"/ocs.slice/ocs-jobs.slice/ocs.{number}{dotted}.scope"),
        ("condor", "/htcondor/condor_var_lib_condor_execute_slot1_2@node1"),
    ][form]
    expected = ("slot1_2", None) if kind == "condor" else (str(number), task and str(task))
    assert cgroups.parse(f"4:memory:{path}\n0::/").batch == cgroups.BatchGroup(kind, *expected)


def test_a_part_of_a_heterogeneous_job_is_named_as_squeue_shows_it():
    variables = {"SLURM_HET_SIZE": "2", "SLURM_JOB_ID_HET_GROUP_0": "3", "SLURM_JOB_ID": "3"}
    assert [schedulers.slurm_name(raw, variables) for raw in "345"] == ["3+0", "3+1", "5"]


@given(st.dictionaries(numbers, st.text("ab |\n=7_", min_size=1), max_size=5))
def test_no_name_can_pass_for_another_job_in_the_queue(names):
    rows = ([n, f"{n}_1", "ml01", 1700000000, "gres/gpu=1", *["N/A"] * 4, names[n]] for n in names)
    text = "".join("".join(f"{cell}<end>" for cell in row) + "\n" for row in rows)
    found = slurm.parse_queue(text, "<end>")
    assert {id: (each.job.name, each.job.application) for id, each in found.items()} == {
        f"slurm:{n}": (f"{n}_1", name) for n, name in names.items()
    }


@given(st.sets(st.integers(0, 15), min_size=1), st.integers(1, 12))
def test_a_jobs_gpus_are_those_of_this_node(gpus, node):
    own = f"GRES=gpu:a100:{len(gpus)}(IDX:{','.join(map(str, gpus))}),shard:1(IDX:20)"
    text = (
        "JobId=43 ArrayJobId=42\n     Nodes=gpu01 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:30)\n\n"
        "JobId=42 ArrayJobId=42\n     Nodes=gpu[1-9],big[01-2048] CPU_IDs=0 GRES=gpu:2(IDX:16-17)\n"
        f"     Nodes=a1,gpu[01-04,05,06-12] CPU_IDs=0-3 Mem=0 {own}\n"
    )
    assert slurm.parse_gpus(text, "42", f"gpu{node:02}") == tuple(map(str, sorted(gpus)))
    assert slurm.parse_gpus(text, "42", "big07") == ("16", "17")
    assert slurm.parse_gpus(text, "42", "gpu13") == ()


@given(st.text(), st.text("gpu[]-,019", max_size=30))
def test_other_text_gives_no_job_and_no_gpu(junk, nodes):
    assert slurm.parse_queue(junk, "<end>") == {}
    assert slurm.parse_gpus(junk, "42", "node1") == ()
    row = f" Nodes={nodes} CPU_IDs=0 GRES=gpu:1(IDX:0)\n"
    assert slurm.parse_gpus(f"JobId=42 \n{row}{row}", "42", "node1") == ()
    assert schedulers.job_ad(f"Env = {junk!r}\nClusterId = 1\nProcId = 0") == ("1.0", None)
    assert len(schedulers.gpus_in(junk + ",1" * 300)) <= schedulers.MAX_GPUS
