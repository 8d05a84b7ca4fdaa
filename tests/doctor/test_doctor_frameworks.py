"""The doctor holds the user's frameworks against the devices, from their files alone."""

import os
import time

import pytest
from msgspec.structs import replace

from accmon.doctor import environments
from accmon.doctor.results import CheckRequest
from accmon.model.snapshot import Backend
from accmon.vendors.nvidia.checks import software
from accmon.vendors.nvidia.checks.software import CudaFrameworks
from tests.doctor.examination import (
    CU124,
    CU128,
    Venv,
    active_venv,
    bare_metal,
    examine,
    unused_tpus,
)
from tests.snapshots import gpu, snapshot

JAX_12 = "jax_cuda12_plugin-0.6.2", "jax_cuda12_pjrt-0.6.2"
JAX_13 = "jax_cuda13_plugin-0.6.2", "jax_cuda13_pjrt-0.6.2"
RUNTIME_12, RUNTIME_13 = "nvidia_cuda_runtime_cu12-12.8.90", "nvidia_cuda_runtime-13.0.96"
INDEX = "--index-url https://download.pytorch.org/whl/"
DRIVERS = {
    470: ("470.256.02", "11.4"),
    535: ("535.54.03", "12.2"),
    540: ("540.4.0", "12.6"),
    570: ("570.26", "12.8"),
    580: ("580.00", "13.0"),
    610: ("610.57.04", "13.3"),
}


def test_a_cpu_torch_beside_a_gpu(machine):
    bare_metal(machine)
    venv = active_venv(machine).torch("2.8.0+cpu")
    words = "In ~/venv (the active environment), torch 2.8.0+cpu is built for the CPU alone"
    command = f"`~/venv/bin/python3 -m pip install --force-reinstall torch {INDEX}cu126`"
    examine(machine).cannot_start("framework", words, command)
    venv.torch("2.8.0+cu124", "12.4", CU124).jax()
    assert "jax 0.6.2 has no CUDA plugin" in examine(machine).is_healthy().said("framework")


def test_a_build_serves_the_cards_that_it_has_code_for(machine):
    driver = machine.gpus(3, branch=610)
    for index, card in enumerate(
        [("RTX 5090", (12, 0)), ("GTX 1050", (6, 1)), ("RTX 4090", (8, 9))]
    ):
        driver.set(index, name=card[0], capability=card[1])
    venv = active_venv(machine, "uv = 0.8.0\n").torch("2.6.0+cu124", "12.4", CU124)
    found = examine(machine)
    assert found.answer.startswith("A job can start here, on GPU 1-2.")
    assert "no code for GPU 0 (RTX 5090, compute capability 12.0)" in found.said("framework")
    examine(machine, "--device", 0).cannot_start(
        "framework", "uv pip install", "--torch-backend=cu130"
    )
    venv.torch("2.8.0+cu128", "12.8", CU128)
    examine(machine, "--device", 1).cannot_start("framework", "GTX 1050", "--torch-backend=cu126")


def test_jax_on_a_tpu_host_needs_libtpu(machine):
    address = unused_tpus(machine)
    active_venv(machine).jax()
    examine(machine, *address).cannot_start("framework", "has no libtpu", "'jax[tpu]'")
    library = machine.write("/lib/libtpu.so")
    examine(machine, *address, env={"TPU_LIBRARY_PATH": library}).is_healthy("TPU 0-3")


def test_files_that_cannot_be_read_or_parsed_are_not_checked(machine):
    bare_metal(machine)
    venv = active_venv(machine).torch("2.8.0").wheels("tensorflow-2.19.0")
    venv.write("torch/version.py", b"\xff\x00cuda = os.getenv(")
    (venv.packages / "tensorflow/python/platform/build_info.py").mkdir(parents=True)
    found = examine(machine)
    assert (found.status("framework"), found.alarms) == ("skip", {})
    for words in ("version.py does not say", "Is a directory", "--python ~/venv/bin/python3"):
        assert words in found.said("framework")


# The many layouts of files are put to the checks directly.


@pytest.fixture
def venv(tmp_path, monkeypatch):
    for name in os.environ:
        if name.startswith(("CUDA", "CONDA", "NVIDIA", "JAX", "PYTHON", "UV", "LD_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr("accmon.system.files.ROOT", str(tmp_path / "root"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    monkeypatch.chdir(tmp_path)
    return Venv(tmp_path / "venv")


def judge(check, capability="8.0", branch=570):
    taken = snapshot(0, [gpu(0, compute_capability=capability)])
    taken = replace(taken, backends=(Backend("nvidia", "ok", None, *DRIVERS[branch]),))
    results = list(check(taken, CheckRequest(deadline=time.monotonic() + 9, devices=("GPU-0",))))
    text = " ".join(f"{each.summary} {each.fix}" for each in results)
    return " ".join(each.status + ("!" if each.effect == "stops" else "") for each in results), text


def conda_torch(venv):
    venv.torch("2.8.0", "12.9").conda("pytorch-2.8.0-cuda129_mkl_py311_h1_300")
    venv.write("../../libtorch_python.so", f"{CU124}\0")


def cupy_from_source(venv):
    venv.wheels("cupy-14.0.0").write("cupy/.data/_wheel.json", '{"cuda": "12.x"}')


def old_tensorflow(venv):
    targets = ["sm_60", "sm_80", "compute_90"]
    venv.tensorflow(
        RUNTIME_12, is_cuda_build=True, cuda_version="12.5.1", cuda_compute_capabilities=targets
    )


@pytest.mark.parametrize(
    ("install", "capability", "expected", "words"),
    [
        (lambda v: v.torch("2.8.0+rocm6.4", hip="6.4"), "8.0", "warn!", "built for AMD's GPUs"),
        (lambda v: v.torch("2.8.0a0", "12.8"), "8.0", "skip", "--python"),
        (lambda v: v.wheels("torch-2.9.0a0"), "8.0", "skip", "editable"),
        (lambda v: v.torch("1.7.1", "10.2", "sm_37 sm_75 compute_37"), "8.6", "warn!", "no code"),
        (lambda v: v.torch("2.8.0", "12.8", "sm_80 compute_80"), "9.0", "note", "only PTX"),
        (lambda v: v.torch("2.6.0", "12.4", "sm_90 compute_90"), "12.0", "warn", "predate"),
        (lambda v: v.torch("2.8.0", "12.8", CU128), "8.7", "warn!", "JetPack"),
        (lambda v: v.torch("2.8.0", "12.8", CU128), None, "skip", "architecture is unknown"),
        (conda_torch, "8.6", "pass", "has code"),
        (conda_torch, "12.0", "warn!", "conda-forge pytorch-gpu 'cuda-version=12.*'"),
        (lambda v: v.jax(), "8.0", "warn!", "'jax[cuda12]'"),
        (lambda v: v.jax(*JAX_12), "8.0", "pass", "for CUDA 12"),
        (lambda v: v.jax(JAX_12[0]), "8.0", "warn!", "lacks jax-cuda12-pjrt"),
        (lambda v: v.jax(*JAX_12, version="0.7.0"), "8.0", "warn!", "plugin of version 0.6.2"),
        (lambda v: v.jax(*JAX_13), "7.0", "warn!", "needs compute capability 7.5"),
        (lambda v: v.jax(version="0.4.7+cuda11.cudnn86"), "8.0", "pass", "for CUDA 11"),
        (lambda v: v.jax().conda("jaxlib-0.6.2-cuda129_py311_0"), "8.0", "pass", "for CUDA 12"),
        (lambda v: v.jax().conda("jaxlib-0.6.2-cpu_py311_0"), "8.0", "warn!", "conda install"),
        (lambda v: v.jax(*JAX_12).torch("2.8.0+cpu"), "8.0", "note pass", "CPU alone"),
        (lambda v: v.jax(*JAX_12).torch("2.6.0", "12.4", CU124), "12.0", "warn pass", "no code"),
        (lambda v: v.tensorflow(is_cuda_build=False), "8.0", "warn!", "CPU alone"),
        (lambda v: v.tensorflow(is_cuda_build=True), "8.0", "warn!", "'tensorflow[and-cuda]'"),
        (lambda v: v.tensorflow(RUNTIME_12, is_cuda_build=True), "8.0", "skip", "no list"),
        (old_tensorflow, "9.0", "pass", "has code"),
        (old_tensorflow, "5.2", "warn!", "no code"),
        (lambda v: v.wheels("cupy_cuda12x-13.3.0"), "8.0", "pass", "cupy 13.3.0 for CUDA 12"),
        (lambda v: v.wheels("cupy_rocm_7_0-14.2.0"), "8.0", "warn!", "cupy-cuda12x"),
        (cupy_from_source, "8.0", "pass", "for CUDA 12"),
        (lambda v: v.wheels("torchvision-0.23.0", "jaxtyping-0.3"), "8.0", "skip", "None of torch"),
    ],
)
def test_each_kind_of_install(venv, install, capability, expected, words):
    install(venv)
    statuses, text = judge(CudaFrameworks.run, capability)
    assert (statuses, words in text) == (expected, True), text


@pytest.mark.parametrize(
    ("branch", "capability", "words"),
    [
        (570, "8.0", "cu126`."),
        (535, "9.0", "cu126`."),
        (570, "12.0", "cu128`. Those builds end with torch 2.11. Later ones need driver 580.65.06"),
        (610, "12.0", "cu130`. None"),
        (610, "6.1", "cu126`. Those builds end with torch 2.14. None"),
        (470, "8.0", "cu118`."),
        (470, "12.0", "cu130`. None"),
    ],
)
def test_the_torch_that_is_advised_is_the_latest_to_run_here(venv, branch, capability, words):
    venv.torch("2.8.0+cpu")
    text = judge(CudaFrameworks.run, capability, branch)[1]
    assert f"torch {INDEX}{words}" in f"{text} None"
    assert ("First update to driver 580" in text) == ((branch, capability) == (470, "12.0"))


@pytest.mark.parametrize("installer", ["pip", "uv", "conda"])
def test_what_is_compiled_against_torch_is_installed_with_it(venv, installer):
    def advice():
        return judge(CudaFrameworks.run, branch=610)[1]

    Venv(venv.prefix, "uv = 0.9.0" * (installer == "uv")).torch("2.8.0+cpu")
    if installer == "conda":
        venv.conda("pytorch-2.8.0-cpu_mkl_py311_h1_100")
    start, end = {
        "pip": ("--force-reinstall torch", f"{INDEX}cu130`"),
        "uv": ("--reinstall torch", "--torch-backend=cu130`"),
        "conda": ("conda-forge pytorch-gpu", "'cuda-version=13.*'`"),
    }[installer]
    assert f"{start} {end}" in advice()
    venv.wheels("torchvision-0.23.0+cpu", "torchmetrics-1.8.0")
    assert f"{start} torchvision {end}" in advice()
    venv.wheels("torchaudio-2.8.0")
    assert f"{start} torchvision torchaudio {end}" in advice()


@pytest.mark.parametrize("way", ["LD_LIBRARY_PATH", "ld.so.conf.d", "ld.so.cache", "shadowed"])
def test_only_a_newer_drivers_libcuda_outweighs_what_nvml_says(venv, tmp_path, monkeypatch, way):
    def libcuda(folder, version):
        (root / folder).mkdir(parents=True)
        (root / folder / f"libcuda.so.{version}").touch()
        (root / folder / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
        return str(root / folder)

    root = tmp_path / "root"
    venv.wheels(RUNTIME_12)
    monkeypatch.setitem(DRIVERS, 470, ("470.256.02", "12.8"))
    own, newer = libcuda("own", "470.256.02"), libcuda("newer", "570.26")
    (root / "etc/ld.so.conf.d").mkdir(parents=True)
    if way == "ld.so.conf.d":
        (root / "etc/ld.so.conf.d/00-compat.conf").write_text("/newer\n")
    elif way == "ld.so.cache":
        (root / "etc/ld.so.cache").write_bytes(b"glibc\0/lib/libc.so.6\0/newer/libcuda.so.1\0")
    else:
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{own}:{newer}" if way == "shadowed" else newer)
    status, text = judge(software.cuda_version, branch=470)
    assert (status, "forward compat" in text) == (
        ("pass", False) if way == "shadowed" else ("note", True)
    )


def test_jax_on_the_cpu_by_choice_is_no_fault(venv, monkeypatch):
    venv.jax()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert judge(CudaFrameworks.run)[0] == "note"


@pytest.mark.parametrize(
    ("install", "branch", "capability", "expected", "words"),
    [
        (lambda v: v.wheels(RUNTIME_12), 535, "8.0", ("note", "pass"), "minor-version"),
        (lambda v: v.wheels(RUNTIME_12), 470, "8.0", ("fail!", "pass"), "570.26"),
        (lambda v: v.wheels(RUNTIME_13), 610, "7.0", ("pass", "fail!"), "dropped Maxwell, Pascal"),
        (lambda v: v.wheels(RUNTIME_13), 610, "7.5", ("pass", "pass"), "CUDA 13.0"),
        (lambda v: v.wheels("cupy_cuda12x-13.3.0"), 570, "3.7", ("pass", "fail!"), "Kepler"),
        (lambda v: v.wheels("cupy_cuda12x-13.3.0"), 570, "12.0", ("pass", "pass"), "CUDA 12 "),
        (lambda v: v.torch("2.9.0", "13.0"), 570, "8.0", ("fail!", "pass"), "whl/cu126"),
        # The drivers of Jetson's Orin and Thor have numbers of their own.
        (lambda v: v.torch("2.8.0", "12.6"), 540, "8.7", ("pass", "pass"), "supports CUDA 12.6"),
        (lambda v: v.torch("2.8.0", "12.9"), 540, "8.7", ("note", "pass"), "driver's CUDA 12.6"),
        (lambda v: v.torch("2.12.0", "13.2"), 580, "11.0", ("note", "pass"), "minor-version"),
        (lambda v: v.torch("2.6.0", "12.4"), 570, "12.0", ("pass", "warn"), "predates"),
        (lambda v: v.torch("1.7.1", "11.0"), 570, "8.9", ("pass", "pass"), "CUDA 11.0"),
        (
            lambda v: v.torch("2.8.0", "12.8").wheels(RUNTIME_13),
            570,
            "8.0",
            ("pass note", "pass pass"),
            "Nothing here points",
        ),
    ],
)
def test_runtimes_are_judged_by_driver_and_architecture(
    venv, install, branch, capability, expected, words
):
    install(venv)
    version, architecture = (
        judge(check, capability, branch)
        for check in (software.cuda_version, software.cuda_architecture)
    )
    assert (version[0], architecture[0]) == expected
    assert words in version[1] + architecture[1]


@pytest.mark.parametrize(
    ("variable", "folder", "expected"),
    [("CUDA_HOME", "", "fail!"), ("LD_LIBRARY_PATH", "lib64", "fail!"), ("UNUSED", "", "note")],
)
def test_a_toolkit_counts_where_something_points_to_it(
    venv, tmp_path, monkeypatch, variable, folder, expected
):
    toolkit = tmp_path / "root/usr/local/cuda"
    (toolkit / "lib64").mkdir(parents=True)
    (toolkit / "lib64/libcudart.so.13.0.96").touch()
    monkeypatch.setenv(variable, str(toolkit / folder))
    assert judge(software.cuda_version)[0] == expected


def test_a_toolkit_whose_version_cannot_be_parsed_is_not_checked(venv, tmp_path, monkeypatch):
    venv.wheels(RUNTIME_12)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (tmp_path / "version.json").write_text('{"cuda": {"version": "12.4.1"}}')
    assert judge(software.cuda_version)[0] == "pass pass"
    (tmp_path / "version.json").write_text('{"cuda": {"ver')
    assert judge(software.cuda_version)[0] == "pass skip"


def test_the_environment_is_the_users(venv, tmp_path, monkeypatch):
    def chosen(**options):
        return os.path.relpath(
            environments.find(CheckRequest(deadline=0, **options)).prefix, tmp_path
        )

    Venv(tmp_path / "project/.venv").jax()
    Venv(tmp_path / "conda", None).jax().write("../../../bin/python").chmod(0o755)
    (tmp_path / "project/src").mkdir()
    assert chosen() == "venv"
    monkeypatch.chdir(tmp_path / "project/src")
    assert chosen() == "project/.venv"
    venv.jax()
    assert chosen() == "venv"
    assert chosen(python=str(tmp_path / "conda/bin/python")) == "conda"
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    assert chosen() == "conda"
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    assert chosen() == "project/.venv"
    monkeypatch.delenv("CONDA_PREFIX")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "conda/bin"))
    assert chosen() == "conda"
