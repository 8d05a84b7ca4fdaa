"""`accmon doctor --python`: the frameworks compute on each device.

With ACCMON_TEST_PYTHON naming an interpreter that has CPU builds of torch and jax, they are tried.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from accmon.doctor import frameworks
from tests.doctor.examination import Venv, bare_metal, examine, prose
from tests.machine import descendants, is_gone
from tests.standins.nvml import uuid
from tests.standins.sshd import write_script
from tests.terminal import wait_for

REAL_PYTHON = os.environ.get("ACCMON_TEST_PYTHON")


@pytest.fixture
def python(tmp_path):
    """An interpreter whose torch is a source build, of which the files tell nothing."""
    base = Path(sys.executable).resolve()
    venv = Venv(tmp_path / "mine", f"home = {base.parent}\n").torch("2.8.0+cu128", "12.8")
    venv.write("torch/__init__.py", (Path(__file__).parents[1] / "standins/torch.py").read_text())
    own = venv.prefix / "lib" / "python{}.{}".format(*sys.version_info)
    if not own.exists():
        own.symlink_to(venv.packages.parent)
    (venv.prefix / "bin").mkdir()
    (venv.prefix / "bin/python").symlink_to(base)
    return venv.prefix / "bin/python"


def test_each_devices_real_error_is_explained(machine, python):
    machine.gpus(6, branch=610).set(None, {"cuda.order": (5, 1, 2, 3, 4, 0)})
    faults = {
        "cuda:1": "CUDA error: no kernel image is available for execution on the device\nAdvice",
        "cuda:2": "CUDA error: out of memory",
        "cuda:3": 1,
        "cuda:4": "Something \x1b[2Jnew",
        "cuda:5": "segv",
    }
    # The working folder is no place to import from.
    (machine.directory / "json.py").write_text("raise SystemExit")
    found = examine(machine, "--python", python, env={"FAKE_TORCH": json.dumps(faults)})
    assert found.answer.startswith("A job can start here, on GPU 5.")
    for words in (
        "In ~/mine (named by --python)",
        'fails on GPU 1: it has no code for this GPU. It says "RuntimeError: CUDA error: no kernel',
        "fails on GPU 2: the device has no memory to spare",
        'fails on GPU 3: "it gave 15.0, and not 14.0"',
        r'fails on GPU 4: "RuntimeError: Something \x1b[2Jnew"',
        'fails on GPU 0: "it crashed with SIGSEGV',
    ):
        assert words in found.said("framework")


def test_only_this_option_computes_and_only_on_the_chosen_devices(machine, python):
    bare_metal(machine, branch=610)
    log = machine.directory / "computed"
    env = {"FAKE_TORCH_LOG": log, "VIRTUAL_ENV": python.parent.parent}
    assert (examine(machine, env=env).status("framework"), log.exists()) == ("skip", False)
    found = examine(machine, "--python", python.parent.parent, "--device", 1, env=env)
    assert "computed on GPU 1" in found.is_healthy("GPU 1").said("framework")
    assert log.read_text() == f"cuda:0 {uuid(1)}\n"


def test_a_framework_that_does_not_import(machine, python):
    bare_metal(machine, branch=610)
    error = "cuDNN version incompatibility: PyTorch was compiled against (9, 1, 0)"
    found = examine(machine, "--python", python, env={"FAKE_TORCH": json.dumps({"import": error})})
    found.cannot_start("framework", "a cuDNN that it was not built for", "off LD_LIBRARY_PATH")


def test_a_framework_that_hangs_is_ended_and_proves_no_fault(python):
    variables = {"FAKE_TORCH": json.dumps({"cpu": "hang"})}
    tried = next(frameworks.run_trials(str(python), "cpu", variables, time.monotonic() + 2))
    result = frameworks.as_a_whole(tried, "CPU device", (), "")
    assert result.status == "skip" and "proves no fault" in result.summary


def test_no_secret_is_quoted(machine, python):
    machine.gpus(4, branch=610)
    url = "https://me:hunter2hunter2@hub.example/model"
    faults = {
        "cuda:0": f"401 for {url} at last",
        "cuda:1": "out of memory, with HF_TOKEN=hunter2",
        # Each of these is cut short between the password and its @.
        "cuda:2": f"{'x' * 265} {url}",
        "cuda:3": f"https://me:{'hunter2' * 400}@hub.example",
    }
    machine.env["FAKE_TORCH"] = json.dumps(faults)
    for form in ((), ("--json",)):
        text = prose(machine.accmon("doctor", "--python", python, *form, status=1))
        assert ("hunter2" in text, "401 for https://me:***@hub.example" in text) == (False, True)
    wrapper = write_script(machine.directory / "bin/wrapper", f"echo {'x' * 280} {url} >&2")
    found = examine(machine, "--python", wrapper)
    assert ("hunter2" in str(found.entries), "https://me:***" in found.answer) == (False, True)


def hanging_behind(machine, python, launch):
    """A wrapper that starts a torch that hangs, and a function that waits for that one's pid."""
    pid_file = machine.directory / "pid"
    source = f"import os, time; os.symlink(str(os.getpid()), {str(pid_file)!r}); time.sleep(100)"
    Venv(python.parent.parent, None).write("torch/__init__.py", source)
    wrapper = write_script(machine.directory / "bin/wrapper", f'{launch} {python} "$@"; :')

    def pid():
        wait_for(pid_file.is_symlink, "torch to start")
        return int(os.readlink(pid_file))

    return wrapper, pid


@pytest.mark.parametrize(
    ("name", "launch"),
    [
        *((name, "") for name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGKILL")),
        # These take it out of the wrapper's process group.
        ("SIGTERM", "timeout 100"),
        ("SIGKILL", "setsid -w"),
    ],
)
def test_the_framework_ends_with_the_doctor(machine, python, name, launch):
    wrapper, started = hanging_behind(machine, python, launch)
    doctor = machine.start("doctor", "--python", wrapper)
    pid, family = started(), descendants(doctor.pid)
    assert pid in (each.pid for each in family)
    os.killpg(doctor.pid, signal.Signals[name])
    wait_for(lambda: all(is_gone(each.pid) for each in family), "everything to end")


@pytest.mark.parametrize("launch", ["", "timeout 100"])
def test_the_framework_ends_at_the_deadline(machine, python, launch):
    wrapper, started = hanging_behind(machine, python, launch)
    tried = next(frameworks.run_trials(str(wrapper), "cpu", {}, time.monotonic() + 2))
    assert "did not finish" in tried.interruption
    wait_for(lambda: is_gone(started()), "torch to end")


def test_the_views_try_of_cuda_ends_with_the_view(machine):
    bare_metal(machine).set(None, {"cuda.init": "hang"})
    terminal = machine.terminal()
    terminal.click("Doctor")
    terminal.wait_for("Press t to try")
    terminal.send("t")

    def trying():
        terminal.pump()
        return descendants(terminal.process.pid, lambda each: "cuda_child" in str(each.cmdline()))

    child = wait_for(trying, "the try")[0]
    terminal.send("q")
    assert terminal.exit_status() == 0
    wait_for(lambda: is_gone(child.pid), "the try to end")


def test_what_is_no_python(machine):
    bare_metal(machine)
    assert "no program" in machine.accmon("doctor", "--python", "/absent", status=2).stderr
    other = write_script(machine.directory / "bin/perl", "echo syntax error >&2; exit 255")
    found = examine(machine, "--python", other)
    assert (found.can_start, found.status("framework")) == (None, "skip")
    assert "syntax error" in found.answer


@pytest.mark.skipif(not REAL_PYTHON, reason="ACCMON_TEST_PYTHON is not set")
@pytest.mark.parametrize("device", ["none", "gpu"])
def test_real_cpu_builds_of_torch_and_jax(machine, device):
    options = "--python", REAL_PYTHON
    if device == "none":
        assert examine(machine, *options).said("framework").count("computed on 1 CPU device") == 2
    else:
        bare_metal(machine)
        found = examine(machine, *options).cannot_start("framework", "built for the CPU alone")
        assert "has no CUDA plugin" in found.said("framework")
        assert found.said("framework").count("When tried") == 2
