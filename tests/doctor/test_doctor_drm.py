"""The doctor on hosts with AMD's or Intel's GPUs."""

import json
import shutil

import pytest

from tests.doctor.examination import Venv, active_venv, examine
from tests.doctor.test_doctor_python import python  # noqa: F401
from tests.drm import AS_STRANGER, empty_tree, needs_root
from tests.standins.drm import radeon_metrics

tree = pytest.fixture(empty_tree)
ROCM_TARGETS = "gfx90a:xnack- gfx942 gfx1030 gfx1100"


def rocm_torch(machine, targets=ROCM_TARGETS):
    active_venv(machine).torch("2.8.0+rocm6.4", targets=targets, hip="6.4")


def test_a_healthy_host_hears_nothing_of_nvidia(machine, tree):
    tree.radeon(), tree.arc("xe")
    rocm_torch(machine)
    machine.enter_container()
    found = examine(machine, "--vendor", "amd", "--pid", machine.sleeper()).is_healthy("GPU 0")
    assert "has code for GPU 0 (AMD Radeon RX 7900 XTX, gfx1100)" in found.said("framework")
    machine.without_library()
    said = json.dumps(found.entries + examine(machine).entries)
    assert "NVIDIA" not in said and "CUDA" not in said


def test_a_card_without_a_driver(machine, tree):
    machine.without_library()
    machine.pci("0000:03:00.0", "0x1002", None, **{"class": "0x120000"})
    machine.pci("0000:04:00.0", "0x8086", "vfio-pci")
    found = examine(machine).cannot_start(
        "bus", "AMD GPU at 0000:03:00.0 has no driver", "nomodeset"
    )
    assert "set aside for a virtual machine" in found.said("bus")
    assert "NVIDIA" not in found.answer


def test_a_container_that_lacks_the_nodes(machine, tree):
    tree.radeon(), tree.arc("i915")
    machine.enter_container()
    (machine.root / "dev/kfd").unlink()
    found = examine(machine)
    assert found.answer.startswith("A job can start here, on GPU 1.")
    assert "/dev/kfd is missing" in found.said("device-nodes")
    shutil.rmtree(machine.root / "dev/dri")
    examine(machine).cannot_start(
        "device-nodes", "--device /dev/kfd --device /dev/dri", "--group-add"
    )


@needs_root
def test_a_user_outside_the_nodes_group(machine, tree):
    node = machine.root / "dev/dri" / tree.radeon().render_node
    shutil.chown(node, 0, 993)
    node.chmod(0o660)
    machine.write("/etc/group", "video:x:44:\nrender:x:993:\n")
    examine(machine, before=AS_STRANGER).cannot_start("device-nodes", "usermod -aG render", "BOINC")


def test_a_build_without_the_gpus_target_and_the_override(machine, tree):
    tree.radeon(target=100301)
    rocm_torch(machine)
    examine(machine).cannot_start("framework", "no code for GPU 0", "gfx1031", "=10.3.0")
    found = examine(machine, env={"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}).is_healthy("GPU 0")
    assert found.status("gfx-override") == "note"
    examine(machine, env={"HSA_OVERRIDE_GFX_VERSION_1": "11.0.0"}).cannot_start(
        "gfx-override", "crashes"
    )
    examine(machine, env={"HSA_OVERRIDE_GFX_VERSION": "gfx1030"}).cannot_start(
        "gfx-override", "form"
    )


def test_a_cuda_build_cannot_use_either_vendors_gpu(machine, tree):
    tree.radeon(), tree.arc("xe")
    active_venv(machine).torch("2.8.0+cu128", "12.8", "sm_80 sm_90").wheels("torchvision-0.23.0")
    words = "is built for NVIDIA's GPUs", "torch and torchvision", "ROCm", "XPU"
    examine(machine).cannot_start("framework", *words)


def test_jax_uses_an_arc_through_its_oneapi_plugin(machine, tree):
    tree.arc("xe")
    venv = active_venv(machine).jax()
    examine(machine).cannot_start("framework", "CPU alone", "'jax[oneapi]'")
    venv.wheels("jax_oneapi_plugin-0.6.2", "jax_oneapi_pjrt-0.6.2")
    for choice, status in (("", "pass"), ("oneapi", "pass"), ("gpu", "pass"), ("cpu", "note")):
        found = examine(machine, env={"JAX_PLATFORMS": choice}).is_healthy("GPU 0")
        assert found.status("framework") == status


FAKE_JAX = """
__version__ = "0.6.2"
class Row(list):
    def __mul__(self, other): return Row(a * b for a, b in zip(self, other))
    def sum(self): return sum(self)
def device_put(values, device): return Row(values)
def local_devices(backend): return {BACKEND: [0]}[backend]
"""


@pytest.mark.parametrize(
    ("plugin", "backend"),
    [("jax_oneapi_plugin-0.6.2", "oneapi"), ("intel_extension_for_openxla-0.6.0", "sycl")],
)
def test_python_asks_jax_for_intels_gpus(machine, tree, python, plugin, backend):  # noqa: F811
    tree.arc("xe")
    venv = Venv(python.parent.parent, None).jax(plugin)
    venv.write("jax/__init__.py", f"BACKEND = {backend!r}{FAKE_JAX}")
    venv.write(f"{plugin.partition('-')[0]}/__init__.py")
    venv.write("numpy.py", "def array(values, type): return values")
    assert "jax 0.6.2 computed on 1 device" in examine(machine, "--python", python).said(
        "framework"
    )


def test_memory_that_rocm_keeps_for_a_process_that_has_ended(machine, tree):
    card, ended = tree.radeon(), machine.spawn("true")
    ended.wait()
    tree.kfd_process(ended.pid, {card.gpu_ids[0]: 4 << 30})
    found = examine(machine)
    assert found.alarms == {"unowned-memory": "warn"}
    assert f"pid {ended.pid}, which no longer exists" in found.said("unowned-memory")


@pytest.mark.parametrize(
    ("variables", "can_start", "words"),
    [
        ({}, True, "first device is the integrated GPU"),
        ({"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"}, False, "counts only the GPUs"),
        ({"ROCR_VISIBLE_DEVICES": ""}, False, "an empty ROCR_VISIBLE_DEVICES"),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "1"}, False, "an empty HIP_VISIBLE"),
        ({"CUDA_VISIBLE_DEVICES": ""}, False, "an empty CUDA_VISIBLE_DEVICES"),
        ({"CUDA_VISIBLE_DEVICES": "1,1,0"}, True, "stops reading at '1'"),
    ],
)
def test_rocms_variables(machine, tree, variables, can_start, words):
    tree.apu(), tree.radeon()
    found = examine(machine, env=variables)
    assert (found.can_start, "visibility" in found.alarms) == (can_start, True)
    assert words in found.said("visibility")


def test_level_zeros_mask(machine, tree):
    tree.arc("xe")
    examine(machine, env={"ZE_AFFINITY_MASK": "1"}).cannot_start(
        "visibility", "unset ZE_AFFINITY_MASK"
    )


def test_real_heat_and_a_narrow_link(machine, tree):
    tree.radeon().set({"gpu_metrics": radeon_metrics(junction=108, throttle_bits=1 << 36, lanes=2)})
    assert examine(machine).alarms == {"slowdown": "warn", "pcie": "warn"}


def test_python_has_torch_compute_through_rocm(machine, tree, python):  # noqa: F811
    tree.radeon()
    source = next(python.parent.parent.glob("lib/*/site-packages/torch/__init__.py"))
    rocm = "version.hip, cuda.init, cuda.device_count = '6.4', int, lambda: 1"
    source.write_text(f"{source.read_text()}\n{rocm}")
    (source.parent / "version.py").write_text("cuda = None\nhip = '6.4'")
    assert "computed on 1 device" in examine(machine, "--python", python).said("framework")
    fault = {"FAKE_TORCH": json.dumps({"cuda:0": "HIP error: invalid device function"})}
    examine(machine, "--python", python, env=fault).cannot_start(
        "framework", "no code for this GPU"
    )


def test_python_has_the_last_word_on_what_is_installed(machine, tree, python):  # noqa: F811
    tree.radeon()
    venv = Venv(python.parent.parent, None)
    # As an uninstall leaves it.
    (venv.packages / "tensorflow").mkdir()
    from_files = examine(machine, env={"VIRTUAL_ENV": venv.prefix}).said("framework")
    assert "tensorflow was not checked" in from_files
    tried = examine(machine, "--python", python).said("framework")
    assert ("torch 2.8.0+cu128" in tried, "tensorflow" in tried) == (True, False)
