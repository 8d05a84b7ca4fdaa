"""The hardware checks, on stand-ins that tell the truth and on stand-ins that lie.

The tests marked `kit_proof` take about a quarter of an hour: `pytest -m kit_proof`.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.hardware import pack
from tests.hardware.findings import Finding
from tests.hardware.nvidia import cuda, smi
from tests.hardware.nvidia.checks import CHECKS, fields, job_figures, overhead, samples, why
from tests.hardware.nvidia.checks.job_runs import JobRun
from tests.hardware.nvidia.neighbours import sign_of_others
from tests.hardware.report import Report
from tests.hardware.runner import run_check
from tests.machine import REPOSITORY, Machine, can_unshare, descendants, is_gone
from tests.standins.gpu_machine import GpuMachine, cuda_header
from tests.standins.nvml import GIB, MIB, uuid
from tests.standins.sshd import write_script
from tests.terminal import wait_for

SECRET = "hunter2-token"
KIT = sys.executable, "-m", "tests.hardware"
# Unlike one in a home folder, any user can run it.
SYSTEM_PYTHON = shutil.which("python3", path=os.defpath)


def proof(test):
    unasked = "'kit_proof' not in config.option.markexpr"
    return pytest.mark.kit_proof(pytest.mark.skipif(unasked, reason="needs -m kit_proof")(test))


@pytest.fixture
def gpus(machine):
    return GpuMachine(machine)


class Run:
    """A finished run of the kit. `statuses` has each finding's, by name."""

    def __init__(self, machine, *options, kit=KIT, env=None):
        path = machine.directory / "report.txt"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        folder = REPOSITORY if kit == KIT else machine.directory
        process = machine.spawn(*kit, "--report", path, *options, env=env, cwd=folder, **pipes)
        self.output = process.communicate(timeout=960)[0]
        print(self.output)
        self.status, self.report = process.returncode, path.read_text()
        assert "Traceback" not in self.output + self.report
        self.statuses = {
            name: status.lower()
            for status, name in re.findall(r"^(pass|FAIL|skip)  (\S+)", self.report, re.MULTILINE)
        }

    def named(self, status):
        return {name for name, each in self.statuses.items() if each == status}


def quickly(machine, checks, *options, **more):
    return Run(machine, "--only", checks, "--time-scale", 0.1, *options, **more)


def kit_processes(*words):
    """The pids of this test's processes that have all these words on their command line."""
    found = descendants(os.getpid(), lambda each: set(words) <= set(each.cmdline()))
    return [each.pid for each in found]


def test_true_readings_pass_and_the_gpu_is_chosen_by_uuid(machine, gpus):
    # CUDA offers only its device 0, which is NVML's GPU 1.
    run = quickly(
        machine, "readings.idle,topology,processes,doctor", env={"FAKE_CUDA_VISIBLE": "1"}
    )
    assert "GPU 1 of 2" in run.report
    assert run.status == 0
    assert run.named("pass") >= {
        *("readings.idle.gpus", "readings.idle.fixed", "readings.idle.moving"),
        *("topology.matrix", "topology.cpu_affinity", "processes.pids", "processes.memory_mib"),
        *("doctor.starts", "doctor.empty", "doctor.negative", "doctor.repeat"),
    }
    assert '"power.draw":"250.00"' in run.report and '"power_watts":250' in run.report


def contradict_everything(state):
    texts = {"Enabled": "Disabled", "Disabled": "Enabled", "No": "Yes", "[N/A]": "30"}
    for gpu in state["gpus"]:
        for name, value in gpu["fields"].items():
            if isinstance(value, int) or name in ("power.draw", "enforced.power.limit"):
                gpu["fields"][name] = round(float(value)) + 100
            elif name != "uuid":
                gpu["fields"][name] = texts.get(value, f"{value}4")
    state["topology"] = [[" X ", "NV4", "8-15", "1"], ["NV4", " X ", "8-15", "1"]]


def test_each_reading_fails_when_contradicted_and_the_run_goes_on(machine, gpus):
    gpus.smi_lie = contradict_everything
    gpus.step()
    run = quickly(machine, "readings.idle,topology,kernel", env={"FAKE_CUDA_FAULT": "cuInit 803"})
    # The stand-in nvidia-smi is too old for the first, and accmon may not give the second.
    keys = {each.key for each in fields.FIELDS} - {"recovery_action", "memory_free_bytes"}
    assert run.named("fail") >= {
        *(f"readings.idle.{key}" for key in keys),
        *("readings.idle.gpus", "topology.matrix", "topology.cpu_affinity"),
        *("topology.numa_affinity", "kernel"),
    }
    assert run.status == 1 and "cuInit returned 803" in run.report


def test_beside_a_neighbour_nothing_uncertain_is_judged_and_nothing_private_is_kept(machine, gpus):
    pid = machine.sleeper("--password", SECRET)
    gpus.neighbours = [(pid, 38 * GIB, 70)]
    gpus.nvml_lie = lambda processes, keys: (processes, keys | {"temperature": 90})
    gpus.step()
    checks = "readings.idle,kernel,energy,overhead"
    run = quickly(machine, checks, "--gpu", 0, env={"API_TOKEN": SECRET})
    assert run.named("pass") == {"readings.idle.gpus", "readings.idle.fixed"}
    assert run.named("skip") >= {"readings.idle.temperature_celsius", "energy", "overhead"}
    assert run.status == 0 and "another job is on the GPU, and only 1448 MiB are free" in run.report
    assert SECRET not in run.report and not list((machine.directory / "cuda").iterdir())


def test_a_busy_job_is_judged_by_what_it_did(machine, gpus):
    run = Run(machine, "--only", "job.spin", "--time-scale", 0.25)
    assert run.statuses["job.spin.verdict"] == "pass"
    assert re.search(r"spin job: ready after .* busy for [1-9]", run.report)


def test_a_process_that_the_driver_hides_from_accmon_fails(machine, gpus):
    gpus.nvml_lie = lambda processes, keys: ([], keys)
    run = quickly(machine, "processes")
    assert run.statuses["processes.pids"] == "fail"


def test_an_interrupted_run_ends_its_load_and_writes_its_report(machine, gpus):
    path = machine.directory / "report.txt"
    kit = machine.spawn(*KIT, "--only", "samples,energy", "--report", path, cwd=REPOSITORY)
    wait_for(lambda: list((machine.directory / "cuda").iterdir()), "a load")
    children = descendants(kit.pid)
    kit.send_signal(signal.SIGINT)
    assert kit.wait(30) == 1
    assert len(children) >= 2 and all(is_gone(each.pid) for each in children)
    assert "interrupted before samples, energy" in path.read_text()


def test_a_machine_without_a_gpu_is_no_pass(machine):
    run = Run(machine, env={"PATH": str(machine.directory)})
    assert (run.status, run.statuses) == (3, {"setup": "skip"})


def test_a_check_that_breaks_is_a_failure_and_keeps_what_it_found(tmp_path):
    def check():
        yield Finding("first", "pass", "")
        raise KeyError("verdict")

    report = Report(tmp_path / "report.txt")
    run_check("x", check, report, SimpleNamespace(begin_check=lambda: None, end_check=lambda: None))
    report.write()
    text = report.path.read_text()
    assert "pass  x.first" in text and re.search(r"FAIL  x +the check broke: KeyError", text)
    assert "hardware/runner.py" in text and str(REPOSITORY) not in text


def a_run(mode="spin", load=100, pmon=(99,) * 8, is_listed=True, **account):
    """A job that was busy for 12 s, and the account that a right accmon gives of it."""
    right = {
        "verdict": "used",
        "exit_status": 0,
        "devices": [uuid(0)],
        "duration_seconds": 13,
        "watched_seconds": 12.5,
        "first_use_seconds": 1.4,
        "utilization_mean_percent": 90,
        "utilization_peak_percent": 100,
        "active_percent": 92,
        "device_memory_peak_bytes": 500 * MIB,
        "energy_joules": 3600,
    }
    readings = [{"utilization": load, "watts": 300}]
    return JobRun(mode, right | account, 0, 1, 1, 13, 13.1, 12, is_listed, 500, [*pmon], readings)


def statuses_of(run):
    findings = [job_figures.verdict(run), *job_figures.general(run, uuid(0))]
    findings += [*job_figures.alone(run), job_figures.against_pmon(run)]
    return {each.name: each.status for each in findings}


@pytest.mark.parametrize(
    ("key", "wrong", "finding"),
    [
        ("verdict", "idle", "verdict"),
        ("verdict", "unknown", "verdict"),
        ("exit_status", 1, "exit_status"),
        ("devices", [uuid(1)], "devices"),
        ("duration_seconds", 20, "duration_seconds"),
        ("watched_seconds", 6, "watched_seconds"),
        ("first_use_seconds", 6, "first_use_seconds"),
        ("utilization_mean_percent", 60, "mean_percent"),
        ("utilization_mean_percent", None, "mean_percent"),
        ("utilization_mean_percent", 50, "pmon"),
        ("utilization_peak_percent", 60, "peak_percent"),
        ("active_percent", 50, "active_percent"),
        ("device_memory_peak_bytes", 64 * MIB, "memory_mib"),
        ("energy_joules", 1800, "energy_joules"),
    ],
)
def test_each_figure_of_a_job_can_fail(key, wrong, finding):
    assert set(statuses_of(a_run()).values()) == {"pass"}
    assert statuses_of(a_run(**{key: wrong}))[finding] == "fail"


@pytest.mark.parametrize(
    ("run", "status", "needs_gpu_alone"),
    [
        (a_run(verdict="unknown", load=None), "skip", False),
        (a_run(verdict="unknown", is_listed=False), "skip", False),
        (a_run(verdict="unknown"), "fail", True),
        (a_run(verdict="never_opened", is_listed=False), "fail", False),
        (a_run("hold", verdict="used"), "fail", False),
        (a_run("copy-in", verdict="idle", load=0, pmon=[None]), "skip", False),
        (a_run("copy-in", verdict="idle", load=40, pmon=[None]), "fail", True),
    ],
)
def test_unknown_is_excused_only_by_missing_evidence(run, status, needs_gpu_alone):
    finding = job_figures.verdict(run)
    assert (finding.status, finding.needs_gpu_alone) == (status, needs_gpu_alone)


def test_sample_stamps_may_start_anywhere_but_must_count_microseconds():
    def reply(now, *stamps):
        return {"time": now, "time_of_day": 1e9 + now, "device": [(s, 90) for s in stamps]}

    def status(first, last):
        return samples.clock("clock", reply(50, first), reply(58, last), "device").status

    assert [status(38e6, 46e6), status(38e6, 38e6), status(38e9, 46e9)] == ["pass", "fail", "fail"]
    assert [samples.depth(reply(0, 0, end)).status for end in (12e6, 0.5e6)] == ["pass", "fail"]
    shares = [[99, 100, 98], [99, 0, 98], [None]]
    assert [samples.share(each, True).status for each in shares] == ["pass", "fail", "fail"]


@pytest.mark.parametrize(
    ("unwatched", "watched", "status"),
    [([1000, 1004], 998, "pass"), ([1000, 1004], 950, "fail"), ([950, 1050], 1000, "skip")],
)
def test_overhead_is_judged_only_above_the_noise(unwatched, watched, status):
    assert overhead.judge(unwatched, {"accmon": [watched], "nvitop": [500]}).status == status


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        ({"compute": [7]}, "another job"),
        ({"utilization": 40}, "40% busy"),
        ({"used_bytes": GIB}, "not listed"),
        ({"compute": None, "errors": {"compute": "NVML error 4"}}, "cannot tell"),
    ],
)
def test_a_neighbour_is_noticed_even_when_it_is_not_listed(change, sign):
    empty = {"compute": [], "graphics": [], "utilization": 0, "used_bytes": MIB}
    assert sign_of_others(empty) is None
    assert sign in sign_of_others(empty | change)


def test_pmon_is_read_by_column_name_and_without_commands():
    table = (
        "# gpu        pid  type    sm   mem   enc   dec   command\n"
        "# Idx          #   C/G     %     %     %     %   name\n"
        f"    0       4100     C    61     9     -     -   {SECRET} two\n"
        "    0          -     -     -     -     -     -   -\n"
    )
    rows = smi.parse_table(table)
    assert smi.column(rows, "sm") == [61] and rows[0]["pid"] == "4100"
    assert SECRET not in json.dumps(rows)


def test_the_cuda_signatures_are_those_of_the_header():
    header = cuda_header().read_text()
    integers = {"int": "i", "CUdevice": "i", "CUresult": "i", "CUdevice_attribute": "i"}
    integers |= {"unsigned int": "I", "size_t": "L", "CUdeviceptr": "L"}
    for name, types in cuda.SIGNATURES.items():
        plain = name.removesuffix("_v2")
        declared = re.search(rf"^CUresult CUDAAPI {plain}\((.*?)\);", header, re.M | re.S)[1]
        parameters = [] if declared == "void" else [each.strip() for each in declared.split(",")]
        expected = [integers.get(each.rpartition(" ")[0], "pointer") for each in parameters]
        expected = ["pointer" if "*" in p else e for p, e in zip(parameters, expected, strict=True)]
        ours = [each._type_ if each._type_ in ("i", "I", "L") else "pointer" for each in types]
        assert ours == expected, name


@pytest.mark.parametrize(
    ("limit", "has_gpm", "status"),
    [
        *(("precision", True, "pass"), ("unknown", True, "fail"), ("compute", True, "fail")),
        *(("unknown", False, "skip"), ("compute", False, "skip"), ("input", False, "fail")),
    ],
)
def test_a_wrong_cause_fails_and_so_does_none_where_the_card_could_tell(limit, has_gpm, status):
    evidence = {"sm_activity_percent": 96} if has_gpm else {}
    job = {"limit": limit, "evidence": evidence, "missing": {}}
    assert why.judge_limit(job, why.Case("precision", ("unknown", "compute"))).status == status


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's ptxas")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86"])
def test_the_kernel_assembles(tmp_path, architecture):
    (tmp_path / "spin.ptx").write_bytes(cuda.PTX)
    command = ["ptxas", "-arch", architecture, "spin.ptx", "-o", "spin.cubin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert b".text.spin" in (tmp_path / "spin.cubin").read_bytes()


def a_wheel(folder, name, needs=(), files=None):
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        metadata = "".join(f"Requires-Dist: {each}\n" for each in needs)
        wheel.writestr(f"{name}-1.dist-info/METADATA", metadata)
        for inner, text in (files or {}).items():
            wheel.writestr(inner, text)
    return path


def test_what_only_an_older_python_needs_is_packed_too(tmp_path):
    needs = ["b", 'old>=2; python_version < "3.11"', 'tool; extra == "dev"']
    wheels = [a_wheel(tmp_path, "a", needs), a_wheel(tmp_path, "b")]
    assert pack.conditional_needs(wheels, "3.10", "x86_64") == {"old>=2"}
    assert pack.conditional_needs(wheels, "3.13", "x86_64") == set()


def test_the_packed_kit_runs_the_accmon_that_it_holds(machine):
    files = {"accmon/__init__.py": "", "accmon/__main__.py": "print('the packed accmon')"}
    wheels = {"{}.{}".format(*sys.version_info): [a_wheel(machine.directory, "accmon", (), files)]}
    path = machine.directory / "kit.pyz"
    pack.write(path, wheels, os.uname().machine)
    env = {"PATH": str(machine.directory), "TMPDIR": str(machine.directory)}
    run = Run(machine, kit=(sys.executable, path), env=env)
    assert run.status == 3 and run.report.startswith("the packed accmon")
    assert not list(machine.directory.glob("accmon-kit-*"))
    pack.write(path, wheels, "riscv64")
    refused = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert refused.returncode == 1 and "on riscv64" in refused.stderr


def shares(change):
    """NVML gives each process the share that `change` makes of its true one."""

    def lie(gpus):
        gpus.nvml_lie = lambda true, keys: ([(p, b, change(s)) for p, b, s in true], keys)

    return lie


def processes(change):
    return lambda gpus: setattr(gpus, "nvml_lie", lambda true, keys: (change(true), keys))


def keys(change):
    return lambda gpus: setattr(gpus, "nvml_lie", lambda true, keys: (true, keys | change(keys)))


def setting(**values):
    return lambda gpus: gpus.driver.set(0, values)


def cuda_fault(fault):
    return lambda gpus: gpus.machine.env.update(FAKE_CUDA_FAULT=fault)


def slowed_by_accmon(gpus):
    gpus.delay_ns = lambda: 1_000_000 if kit_processes("accmon", "--json") else 0


hidden = processes(lambda true: [])
renumbered = processes(lambda true: [(os.getpid(), size, share) for _, size, share in true])
LIES = [
    ("readings.idle", setting(power_limit=300_000), "power_limit_watts"),
    ("topology", lambda gpus: gpus.driver.set(None, {"0.path.1": 30, "1.path.0": 30}), "matrix"),
    ("nvlink", setting(**{"field.138": (0, 10**6)}), "tx_mb"),
    ("doctor", setting(uuid=uuid(7)), ""),
    ("job.never", processes(lambda _: [(p, GIB, 0) for p in kit_processes("never")]), "verdict"),
    ("job.hold", shares(lambda share: 60), "verdict"),
    ("kernel", cuda_fault("skip kernels"), ""),
    ("readings.load", shares(lambda share: share // 2), "utilization_percent"),
    ("processes", processes(lambda true: [(p, b // 2, s) for p, b, s in true]), "memory_mib"),
    ("processes", keys(lambda _: {"graphics": None, "compute": None}), "unaccounted_mib"),
    ("job.spin", shares(lambda share: 0), "verdict"),
    ("job.spin", shares(lambda share: share // 2), "mean_percent"),
    ("job.half", shares(lambda share: 100 if share else 0), "pmon"),
    ("job.copy", shares(lambda share: 0), "verdict"),
    ("job.burst", shares(lambda share: 0), "verdict"),
    ("job.pair", shares(lambda share: 100 - share if share else 0), "spin.pmon"),
    ("job.beside", processes(lambda t: [(p, b, 100 // len(t)) for p, b, _ in t]), "hold.verdict"),
    ("samples", shares(lambda share: share // 2), "share"),
    ("samples", shares(lambda share: share // 2), "utilization_mean_percent"),
    ("samples", lambda gpus: gpus.driver.set(depth=3), "depth"),
    ("samples", setting(sampled_until=time.time_ns() // 1000), "device_clock"),
    ("pcie", keys(lambda true: {"pcie_kib": true["pcie_kib"][::-1]}), "copy-in.rx_gb"),
    ("energy", setting(power=100_000), "joules"),
    ("gpm", keys(lambda _: {"gpm": (100, 0)}), "quarter.sm_activity"),
    ("gpm", keys(lambda _: {"gpm": (100, 40)}), "spin.tensor_activity"),
    ("gpm", keys(lambda true: {"gpm": (*true["gpm"][:2], 50, 0, 5)}), "spin.sm_occupancy"),
    ("why.idle", shares(lambda share: 60), "limit"),
    ("why.small-kernels", keys(lambda _: {"gpm": (95, 60)}), "limit"),
    ("why.transfer", keys(lambda _: {"pcie_kib": (0, 0)}), "limit"),
    ("why.cpu", shares(lambda share: 100 if share else 0), "limit"),
    ("why.overhead", slowed_by_accmon, ""),
    ("why.torch", keys(lambda true: true), "bf16.limit"),
    ("pids.other-user", renumbered, ""),
    ("pids.unprivileged", renumbered, ""),
    ("pids.job-inside", renumbered, ""),
    ("pids.accmon-inside", hidden, ""),
    ("pids.both-inside", hidden, "verdict"),
    ("calls", setting(**{"fault.nvmlDeviceGetFanSpeed": 999}), "errors"),
    ("calls", setting(**{"fault.nvmlDeviceGetFanSpeed": "sleep 1100"}), "time"),
    ("calls", setting(**{"fault.nvmlDeviceGetFanSpeed": "segv"}), ""),
    ("overhead", slowed_by_accmon, ""),
]


def test_every_check_has_a_lie_that_it_must_catch():
    assert {check for check, *_ in LIES} == set(CHECKS)


@pytest.fixture
def open_machine():
    """A machine whose files any user can read, unlike those in pytest's folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        machine = Machine(Path(folder))
        yield machine
        machine.close()


@pytest.fixture(scope="session")
def packed_kit(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "kit.pyz"
    subprocess.run(
        [sys.executable, "-m", "tests.hardware.pack", "--output", path], cwd=REPOSITORY, check=True
    )
    return path


def copying_python(machine):
    """In place of the first PyTorch job it only copies to the GPU, and it fails the others."""
    load = f"{sys.executable} -m tests.hardware.nvidia.load_main copy-in"
    options = '--gpu "$CUDA_VISIBLE_DEVICES" --seconds "$3"'
    script = f'[ "$2" = bf16 ] && PYTHONPATH={REPOSITORY} exec {load} {options}'
    return write_script(machine.directory / "python", script)


@proof
@pytest.mark.parametrize(
    ("check", "lie", "finding"), LIES, ids=[f"{check}-{finding}" for check, _, finding in LIES]
)
def test_a_lie_is_caught(request, open_machine, check, lie, finding):
    kit = KIT
    if check.startswith("pids") and not (os.geteuid() == 0 and can_unshare("-pf")):
        pytest.skip("needs root")
    if check == "pids.unprivileged":
        kit = SYSTEM_PYTHON, request.getfixturevalue("packed_kit")
    gpus = GpuMachine(open_machine)
    lie(gpus)
    gpus.step()
    scale = 1 if check.startswith("job") else 0.3
    options = "--only", check, "--gpu", 0, "--time-scale", scale
    run = Run(open_machine, *options, "--python", copying_python(open_machine), kit=kit)
    assert run.statuses[f"{check}.{finding}".rstrip(".")] == "fail"
    assert run.status == 1


def assert_every_check_ran_and_none_failed(run):
    assert run.status == 0
    # A busy test machine may be too noisy for the first two. The others need PyTorch or real root.
    may_skip = {"overhead", "why.overhead", "why.torch", "pids.other-user", "pids.unprivileged"}
    for check in CHECKS.keys() - may_skip:
        assert any(name.startswith(check) for name in run.named("pass")), check


@proof
def test_the_whole_run_passes_on_true_stand_ins(open_machine):
    GpuMachine(open_machine, branch=610)
    assert_every_check_ran_and_none_failed(Run(open_machine))


@proof
@pytest.mark.parametrize("branch", [450, 470, 535])
def test_old_drivers_are_checked_too(machine, branch):
    GpuMachine(machine, branch)
    run = Run(machine, "--only", "processes,job.spin,samples,calls", "--time-scale", 0.4)
    assert run.status == 0
    assert run.named("pass") >= {"processes.pids", "job.spin.figures", "calls.errors"}


@proof
def test_the_whole_run_fails_nothing_beside_a_busy_neighbour(machine, gpus):
    gpus.neighbours = [(machine.sleeper("--password", SECRET), GIB, 70)]
    run = Run(machine, "--gpu", 0, "--time-scale", 0.4)
    assert run.status == 0 and SECRET not in run.report
    assert run.named("pass") >= {"job.spin.verdict", "job.hold.verdict", "processes.pids"}
    assert run.named("skip") >= {"readings.load.moving", "samples.share", "pcie", "gpm"}


@proof
def test_a_hung_driver_ends_the_run_at_its_limit(machine, gpus):
    gpus.driver.fault(0, "nvmlDeviceGetFanSpeed", "hang")
    run = Run(machine, "--only", "kernel,calls,overhead", "--limit", 8)
    assert run.statuses == {"kernel": "pass", "finished": "fail"}
    assert "out of time before calls, overhead" in run.report


@proof
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_other_users_are_named_rightly(open_machine, packed_kit):
    GpuMachine(open_machine)
    run = quickly(
        open_machine, "pids.other-user,pids.unprivileged", kit=(SYSTEM_PYTHON, packed_kit)
    )
    assert run.statuses == {"pids.other-user": "pass", "pids.unprivileged": "pass"}


@proof
def test_a_neighbour_who_comes_and_goes_within_a_check_is_noticed(machine, gpus):
    pid = machine.sleeper()
    gpus.nvml_lie = lambda true, keys: ([*true, (pid, GIB, 0)] if true else [], keys)
    run = quickly(machine, "energy")
    assert run.statuses == {"energy.joules": "skip"} and "another job came" in run.report


@proof
@pytest.mark.parametrize("python", os.environ.get("KIT_PYTHONS", sys.executable).split(os.pathsep))
def test_the_packed_kit_runs_offline(open_machine, packed_kit, python):
    if not can_unshare("-rn"):
        pytest.skip("needs a network namespace")
    GpuMachine(open_machine)
    run = Run(open_machine, "--time-scale", 0.4, kit=("unshare", "-rn", python, packed_kit))
    assert_every_check_ran_and_none_failed(run)
