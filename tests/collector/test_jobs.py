"""Which job a process belongs to, with real process trees."""

import json
import shutil
import subprocess
import sys

import pytest

from accmon.system import job_ids
from tests.machine import SLEEP, descendants
from tests.recording.test_compatibility import (
    released,  # noqa: F401
    released_source,  # noqa: F401
)
from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for

ID = "2403ccfe427f" + "0" * 52
POD = "7fda01c4-0ece-403d-88b4-c371d66d132a"
LAUNCH_TWO = f"""
import os, subprocess, sys, time
for rank in "01":
    env = os.environ | ({{"LOCAL_RANK": rank}} if "ranked" in sys.argv else {{}})
    subprocess.Popen([sys.executable, "-c", {SLEEP!r}, "worker"], env=env, start_new_session=True)
time.sleep(600)
"""


def workers_of(process, count, word="worker"):
    def found():
        workers = descendants(process.pid, lambda each: each.cmdline()[-1:] == [word])
        return [each.pid for each in workers] if len(workers) == count else None

    return wait_for(found, "the workers")


def jobs_of(machine, *pids):
    machine.gpus().run(0, *((pid, GIB, 10) for pid in pids))
    snapshot = machine.snapshot()
    jobs = {job["id"]: job for job in snapshot["jobs"]}
    assert {each["job"] for each in snapshot["processes"]} == set(jobs)
    return list(jobs.values())


def in_cgroup(machine, text, pid=None):
    pid = pid or machine.sleeper()
    machine.write(f"/proc/{pid}/cgroup", text + "\n")
    return pid


@pytest.mark.parametrize(
    ("script", "arguments", "names"),
    [
        ("torchrun", ["train.py"], ["torchrun train.py"]),
        ("launch.py", [], ["launch.py"]),
        ("mine.py", ["ranked"], ["mine.py"]),
        ("sweep.py", [], ["python", "python"]),
    ],
)
def test_workers_are_joined_only_on_evidence(machine, script, arguments, names):
    launcher = machine.spawn(sys.executable, machine.write(script, LAUNCH_TWO), *arguments)
    jobs = jobs_of(machine, *workers_of(launcher, 2))
    assert [job["name"].rstrip("3") for job in jobs] == names
    assert {job["kind"] for job in jobs} == {"process"}


def test_commands_from_one_shell_stay_apart(machine):
    shell = machine.spawn("bash", "-c", "sleep 601 & sleep 601 & wait")
    assert [job["name"] for job in jobs_of(machine, *workers_of(shell, 2, "601"))] == ["sleep"] * 2


def test_forks_belong_to_their_parent(machine):
    script = machine.write("serve.py", f"import os\nif os.fork(): os.fork()\n{SLEEP}")
    parent = machine.spawn(sys.executable, script, "worker")
    (job,) = jobs_of(machine, *workers_of(parent, 2))
    assert (job["name"], job["pid"]) == ("serve.py", parent.pid)


@pytest.mark.parametrize("slow", ["the launcher", "a worker"])
def test_a_command_line_that_comes_late_still_names_the_job(machine, driver, slow):
    launcher = machine.spawn(sys.executable, machine.write("torchrun", LAUNCH_TWO), "train.py")
    alone = machine.spawn(sys.executable, machine.write("eval.py", SLEEP))
    driver.run(0, *((pid, GIB, 10) for pid in (*workers_of(launcher, 2), alone.pid)))
    gate, pid = machine.directory / "gate", launcher.pid if slow == "the launcher" else alone.pid
    machine.preload("slow_proc.c", PROC_GATE=gate, PROC_FILE=f"/proc/{pid}/cmdline")

    def names(snapshot):
        return sorted(job["name"] for job in snapshot["jobs"])

    stream = machine.stream()
    assert "python" in names(stream.next())
    gate.touch()
    stream.until(lambda each: names(each) == ["eval.py", "torchrun train.py"])


def test_a_jobs_id_is_what_recordings_of_earlier_releases_hold(monkeypatch):
    monkeypatch.setattr(job_ids.system, "boot_id", lambda: 0x5EED1234)
    assert job_ids.opaque_key(4242, 987654) == "d8e9f903b0a0"
    monkeypatch.setattr(job_ids.system, "boot_id", lambda: 0)
    assert job_ids.opaque_key(1, 0) == "9412fb907f06"


def script(machine, name, code):
    """Run as ./name, it has that for its process name."""
    path = machine.write(name, f"#!{sys.executable} -S\nimport os, time\n{code}\ntime.sleep(600)")
    path.chmod(0o755)
    return path


def spawning(*titles):
    return f"for title in {titles}: os.posix_spawn('/bin/sleep', [title, '601'], {{}})"


def names_of(machine, *pids):
    return sorted(job["name"] for job in jobs_of(machine, *pids))


def test_a_script_with_a_name_like_a_terminals_keeps_its_forks(machine):
    names, pids = ["codegen", "determinism.py", "init_weights.py", "long_term"], []
    for name in names:
        parent = machine.spawn(script(machine, name, "if os.fork(): os.fork()"), "worker")
        pids += workers_of(parent, 2)
    assert names_of(machine, *pids) == names


def test_two_servers_from_one_script_are_a_job_each(machine):
    workers = spawning("VLLM::Worker_TP0", "VLLM::Worker_TP1")
    module = script(machine, "vllm.entrypoints.openai.api_server", workers)
    servers = f"for m in 'ab': os.posix_spawn('{module}', ['-', '--model=/models/chat-' + m], {{}})"
    pids = workers_of(machine.spawn(script(machine, "launch_all.py", servers)), 4, "601")
    assert names_of(machine, *pids) == ["vllm chat-a", "vllm chat-b"]


def test_titled_workers_belong_to_their_parent_but_for_rays(machine):
    pids = []
    for name, code in (
        ("offline.py", spawning("sglang::scheduler_TP0", "sglang::scheduler_TP1")),
        ("driver.py", spawning("ray::One", "ray::Two")),
    ):
        pids += workers_of(machine.spawn(script(machine, name, code)), 2, "601")
    assert names_of(machine, *pids) == ["offline.py", "ray::One", "ray::Two"]


def test_a_terminal_that_is_on_the_gpu_leads_no_command(machine):
    terminal = machine.spawn(script(machine, "gnome-terminal-server", spawning("first", "second")))
    pids = *workers_of(terminal, 2, "601"), terminal.pid
    assert names_of(machine, *pids) == ["first", "gnome-terminal-server", "second"]


def test_a_kernel_is_named_by_its_notebook_or_else_its_id(machine):
    kernel, pids = script(machine, "ipykernel_launcher", ""), []
    for id, path in (("0a1b2c3d-4e", "/home/me/eda.ipynb"), ("9f8e7d6c-5b", "")):
        env = {"JPY_SESSION_NAME": path}
        pids.append(machine.spawn(kernel, "-f", f"/run/kernel-{id}.json", env=env).pid)
    assert names_of(machine, *pids) == ["eda.ipynb", "kernel 9f8e7d6c"]


def test_ids_are_those_of_the_released_version(machine, released):  # noqa: F811
    launcher = machine.spawn(sys.executable, machine.write("torchrun", LAUNCH_TWO), "train.py")
    server = machine.spawn(sys.executable, machine.write("vllm", LAUNCH_TWO), "serve", "chat")
    array = {"SLURM_JOB_ID": "42", "SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "7"}
    pids = [
        *workers_of(launcher, 2),
        *workers_of(server, 2),
        machine.sleeper("-f", "kernel-0a1b.json"),
        machine.spawn(sys.executable, machine.write("FahCore_24", SLEEP), "-dir", "unit").pid,
        in_cgroup(machine, "5:devices:/slurm/uid_0/job_42", machine.sleeper(env=array)),
        in_cgroup(machine, "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0"),
        in_cgroup(machine, f"0::/system.slice/docker-{ID}.scope"),
        in_cgroup(machine, f"0::/kubepods/burstable/pod{POD}/{ID}"),
    ]
    ids = {job["id"] for job in jobs_of(machine, *pids)}
    old = subprocess.check_output([released, "--once", "--json"], env=machine.env)
    assert ids == {job["id"] for job in json.loads(old)["jobs"]}
    assert len(ids) == 8


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        ("5:devices:/slurm/uid_1000/job_4242/step_batch/task_0\n0::/", ("slurm:4242", "4242")),
        (
            "0::/system.slice/slurmstepd.scope/job_23350/step_0/user/task_0",
            ("slurm:23350", "23350"),
        ),
        (
            f"8:memory:/docker/{ID}\n0::/system.slice/containerd.service",
            (f"container:{ID[:12]}", ID[:12]),
        ),
        (f"0::/kubepods/burstable/pod{POD}/{ID}", (f"pod:{POD}", POD[:8])),
    ],
)
def test_the_cgroup_names_the_job(machine, cgroup, expected):
    (job,) = jobs_of(machine, in_cgroup(machine, cgroup), in_cgroup(machine, cgroup))
    assert (job["id"], job["name"], job["kind"]) == (*expected, expected[0].partition(":")[0])


def test_slurms_form_without_a_number_takes_it_from_the_step_daemon_or_the_environment(machine):
    cgroup = "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV50{}/step_0"
    daemon = machine.spawn("bash", "-c", "exec -a 'slurmstepd: [777.batch]' bash -c 'sleep 601; :'")
    pids = [
        in_cgroup(machine, cgroup.format(0), workers_of(daemon, 1, "601")[0]),
        in_cgroup(machine, cgroup.format(1), machine.sleeper(env={"SLURM_JOB_ID": "888"})),
        in_cgroup(machine, cgroup.format(2)),
    ]
    assert [job["name"] for job in jobs_of(machine, *pids)] == ["777", "888", "sEKNKTV3WPV502"]


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (f"/var/lib/docker/containers/{ID}/config.v2.json", {"Name": "/trainer"}),
        (
            "../.local/share/containers/storage/overlay-containers/containers.json",
            [7, {"id": ID, "names": ["trainer"]}],
        ),
    ],
)
def test_a_container_is_named_where_its_files_can_be_read(machine, path, content):
    machine.write(path, json.dumps(content))
    (job,) = jobs_of(machine, in_cgroup(machine, f"0::/user.slice/libpod-{ID}.scope/container"))
    assert job["name"] == "trainer"


def test_podmans_monitor_names_its_container(machine):
    conmon = shutil.copy(shutil.which("sh"), machine.directory / "conmon")
    monitor = machine.spawn(conmon, "-c", "sleep 601; :", "-u", ID, "-n", "trainer")
    pid = in_cgroup(machine, f"0::/libpod-{ID}.scope", workers_of(monitor, 1, "601")[0])
    assert jobs_of(machine, pid)[0]["name"] == "trainer"


def test_a_pod_is_named_by_its_log_directory(machine):
    machine.write(f"/var/log/pods/research_llm-0_{POD}/main/0.log")
    cgroup = (
        f"0::/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice/cri-containerd-{ID}.scope"
    )
    (job,) = jobs_of(machine, in_cgroup(machine, cgroup))
    assert (job["name"], job["project"]) == ("llm-0", "research")


def test_inside_a_container_its_processes_are_jobs_of_their_own(machine):
    in_cgroup(machine, f"8:memory:/docker/{ID}", "self")
    assert jobs_of(machine, in_cgroup(machine, f"8:memory:/docker/{ID}"))[0]["kind"] == "process"


def test_a_folding_at_home_unit(machine):
    core = machine.write("FahCore_24", SLEEP)
    arguments = "-dir", "Xy3unit", "-gpu-uuid", uuid(1).removeprefix("GPU-")
    (job,) = jobs_of(machine, machine.spawn(sys.executable, core, *arguments).pid)
    assert (job["id"], job["kind"], job["application"]) == ("fah:Xy3unit", "fah", "FahCore_24")
    assert job["detail"] == "was given GPU 1, but runs on GPU 0"
    # An AMD or Intel GPU's UUID, as its OpenCL gives it.
    arguments = "-dir", "other", "-gpu-uuid", "8680a056-0800-0000-0300-000000000000"
    (job,) = jobs_of(machine, machine.spawn(sys.executable, core, *arguments).pid)
    assert (job["assigned_devices"], job["detail"]) == (None, None)


def test_one_snapshot_judges_a_job_by_the_last_few_seconds(machine, driver):
    recent, long_ago = machine.sleeper(), machine.sleeper()
    driver.run(0, (recent, GIB, 0), (long_ago, GIB, 0))
    driver.burst(0, long_ago, 60, began_ago=8, ended_ago=6)
    driver.burst(0, recent, 60, began_ago=2, ended_ago=1.4)
    snapshot = machine.snapshot()
    assert [each["utilization_percent"] for each in snapshot["processes"]] == [0, 0]
    assert [each["verdict"] for each in snapshot["jobs"]] == ["used", "idle"]


def test_a_verdict_holds_for_the_whole_time_watched(machine, driver):
    pid = machine.sleeper()
    driver.run(0, (pid, GIB, 50))
    stream = machine.stream()
    stream.next()
    driver.run(0, (pid, GIB, 0))
    assert (
        stream.until(lambda each: not each["processes"][0]["utilization_percent"])["jobs"][0][
            "verdict"
        ]
        == "used"
    )


def test_a_sample_that_names_a_thread_counts_for_its_process(machine, driver):
    code = (
        "import threading, time; t = threading.Thread(target=time.sleep, args=(600,)); "
        "t.start(); print(t.native_id, flush=True)"
    )
    process = machine.spawn(sys.executable, "-c", code, stdout=subprocess.PIPE)
    driver.run(
        0,
        (process.pid, GIB, 0),
        shares=[f"{int(process.stdout.readline())}:45", f"{process.pid}:250"],
    )
    assert machine.snapshot()["processes"][0]["utilization_percent"] == 45


def test_a_busy_gpu_with_no_sample_at_all_does_not_make_its_processes_idle(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 0), (machine.sleeper(), GIB, 0), util=(95, 0))
    assert [each["verdict"] for each in machine.snapshot()["jobs"]] == ["unknown"] * 2


def test_a_claimed_job_has_its_scripts_name_and_not_its_wrappers(machine, driver):
    train = machine.write("train.py", SLEEP)
    run = machine.start("run", "--gpus", "1", "timeout", "60", sys.executable, train, "worker")
    wait_for(lambda: descendants(run.pid, lambda each: each.name() == "timeout"), "the command")
    assert [job["name"] for job in machine.snapshot()["jobs"]] == ["train.py"]
