"""Several vendors on one host: their numbering, --vendor, and choosing among their GPUs."""

import re

import pytest

from tests.drm import FaultyFiles, empty_tree
from tests.machine import ACCMON, REPOSITORY
from tests.standins.drm import GIB
from tests.standins.sshd import SSHD, Sshd

tree = pytest.fixture(empty_tree)
IDLE = {"gpu_busy_percent": 0, "mem_info_vram_used": 0}
VARIABLES = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
# Ray refuses to start with the first alone.
TWO_OF_ROCM = {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "0,1"}


def listed(snapshot):
    return [(each["index"], each["vendor"]) for each in snapshot["devices"]]


def given(machine, *options, **variables):
    """The variables that `run --gpus` gives its command."""
    before = "env", *(f"{name}={value}" for name, value in variables.items())
    lines = machine.accmon("run", *options, "--", "env", before=before).stdout.splitlines()
    return {k: v for k, _, v in (line.partition("=") for line in lines) if k in VARIABLES}


def test_an_apu_beside_an_nvidia_gpu_is_neither_listed_nor_read_until_it_is_asked_for(
    machine, tree
):
    machine.gpus(1)
    tree.client(tree.apu(), GIB)
    files = FaultyFiles(machine)
    snapshot = machine.snapshot()
    assert (listed(snapshot), snapshot["processes"], snapshot["hidden_devices"]) == (
        [(0, "nvidia")],
        [],
        False,
    )
    assert [path for _, path in files.opened() if "hwmon" in path or "fdinfo" in path] == []
    assert listed(machine.snapshot("--vendor", "all")) == [(0, "nvidia"), (1, "amd")]
    assert listed(machine.snapshot("--vendor", "AMD")) == [(1, "amd")]
    assert (
        "No device matches --vendor intel"
        in machine.accmon("--once", "--vendor", "intel", status=1).stderr
    )
    assert (
        "not nvidia, google, amd, intel or all"
        in machine.accmon("--vendor", "ati", status=2).stderr
    )


def test_an_apu_does_not_take_the_place_of_an_nvidia_gpu_whose_driver_is_missing(machine, tree):
    tree.apu()
    machine.pci("0000:01:00.0", driver=None)
    assert "--vendor amd shows" in machine.accmon("--once", status=1).stderr


def test_indices_run_on_from_nvidias_with_integrated_gpus_last_and_links_follow(machine, tree):
    machine.gpus(2)
    tree.apu(), tree.radeon(0x08), tree.radeon(0x03), tree.arc("xe", 0x13)
    snapshot = machine.snapshot("--vendor", "all")
    assert listed(snapshot) == list(enumerate(["nvidia", "nvidia", "amd", "amd", "intel", "amd"]))
    assert snapshot["devices"][2]["bus_id"] == "00000000:08:00.0"
    assert snapshot["devices"][3]["links"] == ["?", "?", "PHB", "X", "?", "PHB"]
    assert listed(machine.snapshot("--vendor", "amd,intel", "--device", "3-4")) == [
        (3, "amd"),
        (4, "intel"),
    ]


def test_a_machine_with_neither_vendor_imports_none_of_their_readers(machine, driver):
    files = FaultyFiles(machine)
    machine.env["FAULTY_ROOT"] = str(REPOSITORY / "accmon/vendors")
    machine.snapshot()
    opened = [path for _, path in files.opened()]
    assert any("/nvidia/reader/" in path for path in opened)
    ours = [path for path in opened if re.search("vendors/(amd|intel|drm)/", path)]
    assert ours and all(re.search("(amd|intel|drm)/(__pycache__/)?__init__", each) for each in ours)


def test_only_the_doctor_imports_any_check(machine, driver, tree):
    tree.radeon(), tree.arc("xe")
    files = FaultyFiles(machine)
    machine.env["FAULTY_ROOT"] = str(REPOSITORY / "accmon")

    def has_loaded_checks():
        pattern = r"/accmon/(doctor/|vendors/\w+/(__pycache__/)?checks)"
        return any(re.search(pattern, path) for _, path in files.opened())

    machine.snapshot()
    assert not has_loaded_checks()
    machine.accmon("doctor", status=None)
    assert has_loaded_checks()


def test_run_gives_rocm_its_own_numbers(machine, tree):
    machine.gpus(1)
    # ROCm counts the APU, which is not listed, first.
    tree.apu()
    cards = [tree.radeon(bus) for bus in (0x0D, 0x03, 0x08)]
    for card in cards[1:]:
        card.set(IDLE)
    done = machine.accmon("free", "--vendor", "amd", "--device", "1-3")
    assert done.stdout == "2,3\n"
    assert given(machine, "--gpus", 2) == TWO_OF_ROCM
    # The second variable counts within the first, and would hide the chosen GPU if it stayed.
    limits = {"ROCR_VISIBLE_DEVICES": "1,GPU-5eed000000000008", "HIP_VISIBLE_DEVICES": "1"}
    assert given(machine, "--gpus", 1, "--vendor", "amd", **limits) == {
        "ROCR_VISIBLE_DEVICES": "3",
        "HIP_VISIBLE_DEVICES": "0",
    }
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        for command in (["free"], ["run", "--gpus", 1, "--", "true"]):
            words = command[0], "--vendor", "amd", *command[1:]
            done = machine.accmon(*words, before=("env", f"{name}="), status=1)
            assert f"hidden by {name}" in done.stderr
    (machine.root / "dev/kfd").unlink()
    assert "not open to ROCm" in machine.accmon("free", "--vendor", "amd", status=1).stderr


def test_a_partitioned_gpu_is_given_whole_and_free_says_how_rocm_numbers_it(machine, tree):
    cards = tree.mi300x([(1, 5)] * 2, partitions=2)
    cards[0].set({"gpu_busy_percent": 90})
    done = machine.accmon("free")
    assert (done.stdout, "ROCR_VISIBLE_DEVICES=2,3" in done.stderr) == ("1\n", True)
    assert given(machine, "--gpus", 1) == TWO_OF_ROCM


def test_run_gives_level_zero_its_own_numbers(machine, tree):
    machine.gpus(1)
    tree.intel_integrated()
    two_tiles, sleeping = tree.arc("xe", 0x0B), tree.arc("xe", 0x13)
    two_tiles.set({"tile1/gt1/gtidle/name": "gt1-rc"})
    sleeping.sleep()
    options = "--gpus", 1, "--vendor", "intel", "--device", "1-2"
    assert given(machine, *options) == {"ZE_AFFINITY_MASK": "2"}
    assert given(machine, *options, ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE") == {
        "ZE_AFFINITY_MASK": "1"
    }
    tile = {"ZE_AFFINITY_MASK": "1.0"}
    assert given(machine, *options, ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE", **tile) == tile
    ignored = machine.accmon("free", *options, before=("env", "ZE_AFFINITY_MASK=2.0"), status=1)
    assert "GPU 1-2: hidden by ZE_AFFINITY_MASK" in ignored.stderr


@pytest.mark.skipif(not SSHD, reason="sshd is not installed")
def test_another_host_is_asked_for_its_apu(machine, tree):
    machine.gpus(1)
    tree.apu()
    sshd = Sshd(machine.directory / "ssh", machine.env)
    machine.on_exit(sshd.close)
    machine.env["PATH"] = f"{sshd.bin}:{machine.env['PATH']}"
    there = "--host", "a", "--remote-command"
    assert listed(machine.snapshot(*there, ACCMON, "--vendor", "amd")) == [(1, "amd")]
    done = machine.accmon("--once", *there, ACCMON, "--vendor", "intel", status=1)
    assert "No device matches --vendor intel" in done.stderr
