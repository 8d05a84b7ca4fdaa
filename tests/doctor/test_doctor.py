"""`accmon doctor`: its output, and the checks of the driver, the devices and the host."""

import struct

import pytest

from tests.doctor.examination import CARDS, CU124, SECRET, active_venv, bare_metal, examine, prose
from tests.machine import can_unshare
from tests.standins.nvml import GIB

needs_namespaces = pytest.mark.skipif(not can_unshare("-rm"), reason="needs user namespaces")


def with_shm(machine, size, fill="0"):
    """What to put before a command to give it a /dev/shm of that size."""
    shm = machine.root / "dev" / "shm"
    script = (
        f'mount -t tmpfs -o size={size} shm {shm}; head -c {fill} /dev/zero >{shm}/x; exec "$@"'
    )
    return "unshare", "-rm", "sh", "-c", script, "sh"


def behind_switch(machine, acs_control):
    """None gives the short config file that a user without root reads."""
    root = "/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0"
    machine.write(f"{root}/config", bytes(4096))
    for number, card in enumerate(CARDS):
        port = f"{root}/0000:02:0{number}.0"
        extended = struct.pack("<IHH", 0x000D, 0, acs_control or 0).ljust(3840, b"\0")
        machine.write(f"{port}/config", bytes(64) if acs_control is None else bytes(256) + extended)
        path = machine.root / "sys/bus/pci/devices" / card
        path.symlink_to(path.rename(machine.root / port.lstrip("/") / card))


def with_iommu(machine, mode):
    for number, card in enumerate(CARDS):
        group = machine.write(f"/sys/kernel/iommu_groups/{number}/type", mode).parent
        machine.link(f"/sys/bus/pci/devices/{card}/iommu_group", group)


def test_a_healthy_machine_raises_no_alarm_and_folds_its_passes(machine):
    driver = bare_metal(machine)
    driver.set(0, pcie=(1, 16, 4, 16), persistence=0, ecc_errors=(12, 0, 0, 0))
    driver.run(1, (machine.sleeper(), 30 * GIB, 99), pcie=(4, 8, 4, 16), throttle=0x4)
    active_venv(machine).torch("2.6.0+cu124", "12.4", CU124)
    behind_switch(machine, acs_control=0)
    with_iommu(machine, "identity")
    found = examine(machine, before=("prlimit", "--memlock=65536")).is_healthy()
    passed = {id for id in found.checks if found.status(id) == "pass"}
    assert found.checks.keys() - passed == {"pcie", "boinc"}
    assert passed == {
        *("driver", "devices", "bus", "ecc", "memory-repair", "slowdown", "unowned-memory", "shm"),
        *("cuda-version", "cuda-architecture", "kernel-log", "iommu", "acs", "locked-memory"),
        *("cuda-start", "framework"),
    }
    done = machine.accmon("doctor")
    assert done.stdout.startswith("A job can start here, on GPU 0-1.\n")
    assert "pass driver, devices, ecc," in prose(done)
    assert "no uncorrected" not in prose(done)
    assert "In ~/venv (the active environment), torch 2.6.0+cu124 has code" in prose(done)


def test_a_container_on_a_newer_cuda_than_the_hosts_driver(machine):
    machine.gpus(1, branch=450).set(0, name="Tesla P100-PCIE-16GB", capability=(6, 0))
    machine.enter_container()
    machine.env |= {"CUDA_VERSION": "11.1.1", "NVIDIA_REQUIRE_CUDA": "cuda>=11.1 brand=tesla"}
    done = machine.accmon("doctor", status=1)
    answer, *lines = done.stdout.splitlines()
    assert answer.startswith("A job cannot start here. The driver is too old: 450.51.06 supports")
    assert "needs driver 455.23 or later" in answer
    assert "Fix: Use an image built on CUDA 11.0 or older" in answer
    assert "CUDA 11.1 (the image's CUDA_VERSION, the image's NVIDIA_REQUIRE_CUDA)" in prose(done)
    labels = [line[:4] for line in lines[:-1] if line[:4].strip()]
    assert list(dict.fromkeys(labels)) == ["FAIL", "skip", "pass"]


@pytest.mark.parametrize("place", ["Linux", "Windows", "WSL"])
def test_linuxs_driver_numbers_are_quoted_only_for_linuxs_driver(machine, place):
    machine.gpus(1, branch=470).set(0, capability=(12, 0))
    active_venv(machine).torch("2.7.0+cu128", "12.8", "sm_90 sm_120")
    if place == "Windows":
        machine.env["ACCMON_TEST_SYSTEM"] = place
    elif place == "WSL":
        machine.write("/dev/dxg")
    said = examine(machine).said("cuda-version")
    full, least, newest = (f"a driver for CUDA {each}" for each in ("12.8", "12", "13.0"))
    if place == "Linux":
        full, least, newest = "driver 570.26", "driver 525.60.13", "driver 580.65.06"
    assert f"{full} or later (or, through minor-version compatibility, {least} or later)" in said
    assert f"First update to {newest} or later." in said


@needs_namespaces
def test_a_bus_error_in_docker(machine):
    machine.gpus(2)
    machine.enter_container()
    small = examine(machine, before=with_shm(machine, "64m"))
    assert (small.can_start, small.alarms) == (True, {"shm": "warn"})
    for words in ("only 64 MiB", "Bus error", "No space left on device", "--shm-size"):
        assert words in small.said("shm")
    assert "nearly full" in examine(machine, before=with_shm(machine, "70m", "68M")).said("shm")
    examine(machine, before=with_shm(machine, "1g")).is_healthy()


def test_each_gpus_trouble_is_named_and_the_rest_can_still_be_used(machine):
    troubles = [
        ({"fault.nvmlDeviceGetUtilizationRates": 15}, "devices", "fallen off the bus"),
        ({"fault.nvmlDeviceGetUtilizationRates": "hang"}, "devices", "unresponsive"),
        ({"ecc_errors": (0, 2, 0, 0)}, "ecc", "2 uncorrected ECC errors"),
        ({"remap": (0, 1)}, "memory-repair", "has failed"),
        ({"field.230": 2}, "recovery", "needs recovery"),
        # A job still starts on these.
        ({"remap": (1, 0)}, "memory-repair", "pending"),
        ({"throttle": 0x20, "temperature": 91}, "slowdown", "thermal limit at 91"),
        ({"throttle": 0x88}, "slowdown", "power brake"),
        ({"ecc_errors": (9 * 10**9, 0, 0, 0)}, "ecc", "9,000,000,000 corrected ECC errors"),
        ({"util": (90, 9), "pcie": (1, 16, 4, 16)}, "pcie", "gen 1 x16, of gen 4"),
        ({"util": (90, 9), "pcie": (4, 4, 4, 16)}, "pcie", "gen 4 x4, of gen 4 x16"),
        ({"memory": (9 * GIB, 40 * GIB, 0)}, "unowned-memory", "9.0 GiB"),
    ]
    driver = machine.gpus(len(troubles) + 1, branch=610)
    for index, (script, _, _) in enumerate(troubles):
        driver.set(index, script)
    found = examine(machine)
    assert found.answer.startswith("A job can start here, on GPU 5-12.")
    assert found.alarms == {
        **dict.fromkeys(["devices", "ecc", "memory-repair", "recovery"], "fail"),
        **dict.fromkeys(["slowdown", "pcie", "unowned-memory"], "warn"),
    }
    for index, (_, id, words) in enumerate(troubles):
        assert words in found.said(id).partition(f"GPU {index}: ")[2].partition(" GPU 1")[0]


def test_what_the_driver_does_not_report_is_skipped_and_not_passed(machine):
    driver = machine.gpus(2)
    driver.set(0, ecc_errors=None, remap=None, throttle=None, pcie=None)
    driver.set(1, remap=None, retirement_pending=1)
    found = examine(machine)
    unchecked = "ecc", "slowdown", "pcie", "kernel-log", "bus", "cuda-version", "framework"
    assert {found.status(id) for id in unchecked} == {"skip"}
    assert found.alarms == {"memory-repair": "warn"}
    assert "GPU 0: not checked" in found.said("memory-repair")


@pytest.mark.parametrize(
    ("fault", "bound", "words"),
    [
        (9, None, "modprobe nvidia"),
        (9, "nouveau", "Blacklist nouveau"),
        (18, "nvidia", "version mismatch"),
        (4, "nvidia", "may not open /dev/nvidia*"),
        ("segv", "nvidia", "crashed"),
    ],
)
def test_a_driver_that_does_not_load(machine, driver, fault, bound, words):
    machine.pci(CARDS[0], driver=bound)
    driver.fault(None, "nvmlInitWithFlags", fault)
    assert examine(machine).cannot_start("driver", words).status("cuda-start") == "skip"


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_slow_start_is_no_alarm_where_it_is_to_be_expected(machine, is_persistent):
    bare_metal(machine).fault(None, "nvmlInitWithFlags", "hang")
    if is_persistent:
        machine.write("/var/run/nvidia-persistenced/socket")
        examine(machine).cannot_start("driver", "has not answered")
    else:
        found = examine(machine)
        assert (found.can_start, found.alarms) == (None, {})
        assert "did not start in time" in found.answer


def test_a_machine_with_no_accelerator(machine):
    machine.without_library()
    examine(machine).cannot_start("driver", "no accelerator")


def test_nothing_is_tried_on_a_simulated_machine(machine):
    assert examine(machine, "--demo").can_start is None


@pytest.mark.parametrize(
    ("bound", "container", "status"),
    [(None, False, "warn"), ("vfio-pci", False, "note"), ("nvidia", True, "note")],
)
def test_a_card_that_the_driver_does_not_list(machine, bound, container, status):
    bare_metal(machine)
    machine.pci("0000:99:00.0", driver=bound)
    if container:
        machine.enter_container()
    found = examine(machine)
    assert (found.status("bus"), "0000:99:00.0" in found.said("bus")) == (status, True)


@pytest.mark.parametrize(("code", "status"), [(79, "warn"), (31, "note")])
def test_xids_are_told_apart_by_what_they_call_for(machine, code, status):
    bare_metal(machine).set(xids=f"0:{code}")
    machine.write(
        "/dev/kmsg", f"4,2,2,-;NVRM: Xid (PCI:0000:2f:00): {code}, pid=7, name={SECRET}\n"
    )
    found = examine(machine)
    for id in ("kernel-log", "recent-xids"):
        assert (found.status(id), f"Xid {code} (" in found.said(id)) == (status, True)
    assert SECRET not in str(found.entries)


@pytest.mark.parametrize(
    ("ends", "status", "words"),
    [
        (["RLW_RXPIPE Nonfatal XC0"], "note", "(non-fatal NVLink error). Nothing to do"),
        (["pid=7, name=my Fatal job, RLW_REMAP Nonfatal XC1"], "note", "non-fatal"),
        (["NETIR_LINK_EVT  Fatal   XC0"], "warn", "(fatal NVLink error). Reset the GPU"),
        (
            ["RLW_CTRL Nonfatal XC0", "RLW_CTRL Fatal XC0", "RLW_CTRL Nonfatal XC0"],
            "warn",
            "(fatal",
        ),
    ],
)
def test_the_kernels_line_says_whether_an_nvlink_error_is_fatal(machine, ends, status, words):
    bare_metal(machine).set(xids="0:145")
    line = "4,2,2,-;NVRM: Xid (PCI:0000:2f:00): 145, {} i0 Link 03 (0x00000004 0x00000000)\n"
    machine.write("/dev/kmsg", "".join(map(line.format, ends)))
    found = examine(machine)
    assert (found.status("kernel-log"), words in found.said("kernel-log")) == (status, True)
    # NVML's event has only the number.
    assert found.status("recent-xids") == "note"
    assert "only if the kernel's log calls it Fatal" in found.said("recent-xids")


@pytest.mark.parametrize("is_virtual", [False, True])
def test_the_iommu_and_acs_matter_on_bare_metal_only(machine, is_virtual):
    bare_metal(machine)
    behind_switch(machine, acs_control=0b11101)
    with_iommu(machine, "DMA-FQ")
    if is_virtual:
        machine.write("/proc/cpuinfo", "flags\t: fpu vme hypervisor")
    assert examine(machine).alarms == ({} if is_virtual else {"iommu": "warn", "acs": "warn"})


def test_acs_that_only_root_can_read_is_said_to_be_unchecked(machine):
    bare_metal(machine)
    behind_switch(machine, acs_control=None)
    assert examine(machine).status("acs") == "skip"


@needs_namespaces
@pytest.mark.parametrize(
    ("place", "reset", "locking"),
    [
        ("root", "have it replaced.", "ulimit -l"),
        ("no root", "use sudo, or ask the administrator.", "ulimit -l"),
        ("container", "cannot be done in this container.", "--ulimit memlock=-1"),
        ("Slurm", "--exclude for this node.", "--propagate=NONE"),
        ("WSL", "belong to Windows, so do that there.", "ulimit -l"),
    ],
)
def test_a_fix_suits_where_the_user_is(machine, place, reset, locking):
    bare_metal(machine).set(0, ecc_errors=(0, 2, 0, 0))
    machine.write("/sys/class/infiniband/mlx5_0/node_type")
    if place == "container":
        machine.enter_container()
    elif place == "Slurm":
        machine.env["SLURM_JOB_ID"] = "7"
    elif place == "WSL":
        machine.write("/dev/dxg")
    user = "--map-user=0" if place == "root" else "--map-user=1234"
    found = examine(machine, before=("prlimit", "--memlock=65536", "unshare", user))
    assert found.alarms == {"ecc": "fail", "locked-memory": "warn"}
    assert found.said("ecc").endswith(reset)
    assert locking in found.said("locked-memory")
