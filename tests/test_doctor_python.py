"""`accmon doctor --python`: the frameworks compute on each device.

With ACCMON_TEST_PYTHON naming an interpreter that has CPU builds of torch and jax, they are tried.
"""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from accmon.frameworks import trial
from tests.doctor import Venv, bare_metal, examine
from tests.standins.nvml import uuid
from tests.standins.sshd import write_script

REAL_PYTHON = os.environ.get("ACCMON_TEST_PYTHON")


@pytest.fixture
def python(tmp_path):
    """An interpreter whose torch is a source build, of which the files tell nothing."""
    base = Path(sys.executable).resolve()
    venv = Venv(tmp_path / "mine", f"home = {base.parent}\n").torch("2.8.0+cu128", "12.8")
    venv.write("torch/__init__.py", (Path(__file__).parent / "standins/torch.py").read_text())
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
    tried = next(trial.run_all(str(python), "cpu", variables, time.monotonic() + 2))
    result = trial.as_a_whole(tried, "CPU device", (), "")
    assert (result.status, "proves no fault" in result.summary) == ("skip", True)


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
