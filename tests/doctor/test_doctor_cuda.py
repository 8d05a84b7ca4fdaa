"""The doctor tries CUDA, on a stand-in libcuda. Each cause stands beside its healthy twin."""

import ctypes.util
import re
import sys
from pathlib import Path

import pytest

from tests.doctor.examination import CARDS, bare_metal, examine, put_first
from tests.machine import descendants, is_gone
from tests.standins.cuda import build_libcuda
from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for

VISIBLE = "CUDA_VISIBLE_DEVICES"
MIG_UUID = "MIG-5eed0000-0000-4000-8000-0000000000aa"


@pytest.fixture
def driver(machine):
    return bare_metal(machine)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("", f"an empty {VISIBLE} hides every GPU"),
        ("-1", f"{VISIBLE}=-1 hides every GPU"),
        ("2", "'2' names none. Run `unset"),
        ("0,0", "names 0 twice"),
    ],
)
def test_the_variable_hides_the_gpus(machine, driver, value, words):
    examine(machine, env={VISIBLE: value}).cannot_start("cuda-start", words)


def test_the_variable_chooses_gpus_by_cudas_order_and_not_nvmls(machine, driver):
    examine(machine, env={VISIBLE: "1"}).is_healthy("GPU 1")
    driver.set(None, {"cuda.order": (1, 0)})
    examine(machine, env={VISIBLE: "1"}).is_healthy("GPU 0")
    examine(machine, env={VISIBLE: uuid(1)}).is_healthy("GPU 1")
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in examine(machine).is_healthy().said("cuda-start")


def test_a_bad_entry_loses_gpus_silently(machine, driver):
    found = examine(machine, env={VISIBLE: "0,9,1"})
    assert (found.can_start, found.alarms) == (True, {"cuda-start": "warn"})
    assert "gives only 1 GPU, since CUDA stops reading at '9'" in found.said("cuda-start")


def test_the_answer_is_about_the_chosen_device(machine, driver):
    driver.set(None, {"cuda.order": [0]})
    assert "GPU 1: listed by the driver, but CUDA does not" in examine(machine).said("cuda-start")
    examine(machine, "--device", 0).is_healthy("GPU 0")
    driver.set(None, {"cuda.order": None})
    examine(machine, "--device", 0, env={VISIBLE: "1"}).cannot_start(
        "cuda-start", "GPU 0: hidden by"
    )


@pytest.mark.parametrize(
    ("variable", "words"), [("SLURM_JOB_ID", "--gres=gpu:1"), ("FLUX_JOB_ID", "Ask the scheduler")]
)
def test_a_batch_job_that_asked_for_no_gpu(machine, driver, variable, words):
    found = examine(machine, env={VISIBLE: "", variable: "7"})
    assert "unset" not in found.cannot_start("cuda-start", words).answer


def test_999_is_told_apart_by_the_uvm_node(machine, driver):
    node = machine.root / "dev/nvidia-uvm"
    driver.set(None, {"cuda.init": 999})
    found = examine(machine).cannot_start("cuda-start", "suspend", "rmmod nvidia_uvm")
    assert "999 (CUDA_ERROR_UNKNOWN)" in found.said("cuda-start")
    node.unlink()
    examine(machine).cannot_start("cuda-start", "/dev/nvidia-uvm is missing", "nvidia-modprobe -u")
    driver.set(None, {"cuda.init": 0, "cuda.makes": node})
    examine(machine).is_healthy()
    assert node.exists()


def test_nvml_without_libcuda(machine, driver):
    machine.enter_container()
    examine(machine).is_healthy()
    # A real libcuda on this machine would otherwise be found.
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a libcuda of its own")
    machine.env |= driver.env
    examine(machine).cannot_start("cuda-start", "lacks the `compute` capability", "compute,utility")


def test_libcuda_without_nvml(machine, driver):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has an NVML of its own")
    machine.enter_container()
    found = examine(machine, env={"LD_LIBRARY_PATH": build_libcuda()})
    assert (found.can_start, found.status("driver")) == (True, "warn")
    assert "`utility`" in found.said("driver")


def test_the_toolkits_stub(machine, driver):
    folder = put_first(machine, "/usr/local/cuda/lib64/stubs/libcuda.so", "-DSTUB")
    take_off = f"Take ~/{folder.relative_to(machine.directory)} off LD_LIBRARY_PATH"
    found = examine(machine).cannot_start("cuda-start", "toolkit's stub", take_off)
    assert "cuInit returned 34." in found.said("cuda-start")


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 2080 Ti", "Tesla T4"])
def test_cuda_compat_works_on_data_centre_cards_only(machine, name):
    driver = bare_metal(machine, 1, branch=470)
    driver.set(0, name=name, capability=(7, 5))
    driver.set(cuda=12010)
    put_first(machine, "/usr/local/cuda/compat/libcuda.so.530.30.02", "-DCOMPAT")
    machine.env["CUDA_VERSION"] = "12.1.0"
    found = examine(machine)
    if "GeForce" in name:
        found.cannot_start("cuda-start", "the compat library", "libcuda.so.530.30.02", name)
        assert "470.256.02 supports CUDA 11.4" in found.said("cuda-version")
    else:
        assert "forward compatibility" in found.is_healthy("GPU 0").said("cuda-version")


def test_a_libcuda_that_is_not_the_kernel_modules(machine, driver):
    driver.set(None, {"cuda.init": 803})
    put_first(machine, "/opt/cuda-compat/libcuda.so.535.54.03")
    words = "belongs to driver 535.54.03, and the kernel runs 550.127.08", "off LD_LIBRARY_PATH"
    examine(machine).cannot_start("cuda-start", "compat library", *words)


def test_the_fabric(machine, driver):
    driver.set(None, {"cuda.init": 802, "0.fabric": (2, 0, 0), "1.fabric": (2, 0, 0)})
    words = "Fabric Manager", '"in progress"', "exactly 550.127.08"
    examine(machine).cannot_start("cuda-start", *words)
    driver.set(None, {"cuda.init": 0, "0.fabric": (3, 0, 1), "1.fabric": (3, 0, 1)})
    examine(machine).is_healthy()


def test_a_fabric_that_is_up_and_unwell(machine):
    driver = machine.gpus(4, branch=610)
    for index, fabric in enumerate([(3, 0, 1), (3, 999, 1), (3, 0, 2), (3, 0, 3)]):
        driver.set(index, fabric=fabric)
    said = examine(machine).said("devices")
    assert re.findall(r"GPU (\d): [^.]* fabric is '(\w+)'", said) == [
        ("1", "failed"),
        ("2", "unhealthy"),
        ("3", "limited"),
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [(805, "CUDA_MPS_PIPE_DIRECTORY"), (4321, "knows no cause"), ("segv", "crashes with SIGSEGV")],
)
def test_other_failures(machine, driver, fault, words):
    driver.set(None, {"cuda.init": fault})
    examine(machine).cannot_start("cuda-start", words)


def test_a_timeout_proves_no_fault(machine, driver):
    driver.set(None, {"cuda.init": "hang"})
    doctor = machine.start("doctor")

    def children():
        return descendants(doctor.pid, lambda each: "cuda_child.py" in str(each.cmdline()))

    (child,) = wait_for(children, "the child that tries CUDA")
    assert "libcuda" not in Path(f"/proc/{doctor.pid}/maps").read_text()
    answer = doctor.communicate(timeout=60)[0].decode().splitlines()[0]
    assert answer.startswith("Whether a job can start here could not be checked. CUDA did not")
    assert doctor.returncode == 0
    wait_for(lambda: is_gone(child.pid), "the child to end")


def test_mig_needs_an_instance(machine):
    driver = bare_metal(machine, 1)
    driver.set(0, mig=(1, 1), util=None)
    found = examine(machine).cannot_start("devices", "no instance", "nvidia-smi mig -cgi")
    assert "MIG mode is on for GPU 0" in found.said("cuda-start")
    driver.set("0/0", uuid=MIG_UUID, name="MIG 1g.5gb", instance=(2, 0), memory=(0, 5 * GIB, 0))
    examine(machine, env={VISIBLE: MIG_UUID}).is_healthy("GPU 0")


def test_a_sleeping_card_is_woken_only_when_asked(machine):
    driver, sign = machine.gpus(1), machine.directory / "cuInit was called"
    machine.pci(CARDS[0], power__runtime_status="suspended", power__control="auto")
    driver.set(None, {"cuda.makes": sign})
    found = examine(machine)
    assert (found.can_start, found.alarms, sign.exists()) == (None, {}, False)
    assert "would wake a sleeping GPU" in found.answer
    examine(machine, "--python", sys.executable).is_healthy("GPU 0")
    assert sign.exists()


def test_the_live_view_tries_only_on_demand(machine, driver):
    sign = machine.directory / "cuInit was called"
    driver.set(None, {"cuda.makes": sign, "cuda.init": 805})
    terminal = machine.terminal()
    terminal.wait_for("Doctor")
    terminal.send("3")
    terminal.wait_for("could not be checked. CUDA has not been tried yet.")
    assert not sign.exists()
    terminal.send("t")
    terminal.wait_for("A job cannot start here. CUDA does not start: the MPS server")
    driver.set(None, {"cuda.init": 0})
    terminal.send("t")
    terminal.wait_for("A job can start here, on GPU 0-1.")
