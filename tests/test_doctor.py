"""`accmon doctor`: three support threads from end to end, and each check firing and quiet."""

import json
import os
import struct
import subprocess
import sys

import pytest

from tests.machine import can_unshare
from tests.standins.nvml import GIB, compile_library
from tests.standins.tpu import TpuJob, install_chips, usual_metrics

CARDS = "0000:2f:00.0", "0000:30:00.0"
SECRET = "hf_5ec2e7t0ken"
needs_mounts = pytest.mark.skipif(not can_unshare("-rm"), reason="needs a mount namespace")


def examine(machine, *options, **more):
    done = machine.accmon("doctor", "--json", *options, status=None, **more)
    checks = {check["id"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == any(check["status"] == "fail" for check in checks.values())
    return checks


def alarms(checks):
    return {id: each["status"] for id, each in checks.items() if each["status"] in ("warn", "fail")}


def said(check):
    return f"{check['summary']} {check['fix']}"


def prose(done):
    return " ".join(done.stdout.split())


def install_wheel(machine, name):
    packages = machine.directory / "venv" / "lib" / "python3.11" / "site-packages"
    (packages / f"{name}.dist-info").mkdir(parents=True)
    (machine.directory / "venv" / "pyvenv.cfg").touch()
    return packages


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


@pytest.fixture
def host(machine, driver):
    """Healthy bare metal, with two GPUs on its bus."""
    for card in CARDS:
        machine.pci(card)
    machine.write("/dev/kmsg", "6,1,1,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n")
    machine.write("/proc/cpuinfo", "flags\t: fpu vme")
    machine.write("/sys/class/net/lo/type")
    return machine


def test_a_container_on_a_newer_cuda_than_the_hosts_driver(machine):
    machine.gpus(1, branch=450).set(0, name="Tesla P100-PCIE-16GB", capability=(6, 0))
    machine.enter_container()
    machine.env |= {"CUDA_VERSION": "11.1.1", "NVIDIA_REQUIRE_CUDA": "cuda>=11.1 brand=tesla"}
    text = prose(machine.accmon("doctor", status=1))
    assert "FAIL cuda-version: The driver is too old: 450.51.06 supports CUDA 11.0" in text
    assert "CUDA 11.1 (the image's CUDA_VERSION, the image's NVIDIA_REQUIRE_CUDA)" in text
    assert "needs driver 455.23 or later" in text
    assert "comes from the host, so nothing in the image can update it" in text
    assert alarms(examine(machine)) == {"cuda-version": "fail"}


@needs_mounts
def test_a_bus_error_in_docker(machine):
    machine.gpus(4)
    machine.enter_container()
    text = prose(machine.accmon("doctor", before=with_shm(machine, "64m")))
    assert "WARN shm: /dev/shm is only 64 MiB" in text
    for words in ("Bus error", "No space left on device", "--shm-size", "--ipc=host"):
        assert words in text
    full = examine(machine, before=with_shm(machine, "70m", fill="68M"))
    assert alarms(full) == {"shm": "warn"}
    assert "nearly full" in said(full["shm"])
    assert alarms(examine(machine, before=with_shm(machine, "1g"))) == {}


def job_with_cudnn(machine, module_loaded, visible="0"):
    """A process that has loaded cuDNN as a framework does: by name if it can, else its own."""
    library = (compile_library("cuda.c", "libcuda.so") / "libcuda.so").read_bytes()
    nvidia = install_wheel(machine, "nvidia_cudnn_cu12-9.1.0.70") / "nvidia"
    install_wheel(machine, "nvidia_nccl_cu12-2.21.5")
    own = nvidia / "cudnn/lib/libcudnn.so.9", nvidia / "nccl/lib/libnccl.so.2"
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_bytes(library)
    module = machine.write("/apps/cudnn/lib/libcudnn.so.9.0.0", library)
    machine.link("/apps/cudnn/lib/libcudnn.so.9", module.name)
    code = (
        "import ctypes, sys, time; [ctypes.CDLL(each) for each in sys.argv[1:3]]; "
        "print(flush=True); time.sleep(600)"
    )
    names = "libcudnn.so.9" if module_loaded else own[0], own[1], f"--token={SECRET}"
    env = {"CUDA_VISIBLE_DEVICES": visible, "HF_TOKEN": SECRET}
    env["LD_LIBRARY_PATH"] = str(module.parent) if module_loaded else ""
    job = machine.spawn(sys.executable, "-c", code, *names, env=env, stdout=subprocess.PIPE)
    job.stdout.readline()
    return job.pid


def test_which_cudnn_a_job_really_uses(host):
    pid = job_with_cudnn(host, module_loaded=True)
    text = prose(host.accmon("doctor", "--pid", pid))
    assert "cuDNN 9.0.0 from LD_LIBRARY_PATH: ~/root/apps/cudnn/lib/libcudnn.so.9.0.0" in text
    assert "NCCL 2.21.5 from its Python environment" in text
    assert "put cuDNN 9.0.0 ahead of the environment's own cuDNN 9.1.0.70" in text
    assert "CUDA_VISIBLE_DEVICES=0." in text
    assert f"The /dev/shm of process {pid}" in text
    assert SECRET not in text
    assert str(host.directory) not in text


def test_a_job_on_its_own_libraries_is_not_flagged(host):
    checks = examine(host, "--pid", job_with_cudnn(host, module_loaded=False))
    assert checks["process-libraries"]["status"] == checks["process-devices"]["status"] == "pass"
    assert "cuDNN 9.1.0.70 from its Python environment" in said(checks["process-libraries"])


@pytest.mark.parametrize("visible", ["", "-1", "2"])
def test_a_job_that_was_shown_no_gpu(host, visible):
    checks = examine(host, "--pid", host.sleeper(env={"CUDA_VISIBLE_DEVICES": visible}))
    assert checks["process-devices"]["status"] == "warn"


@needs_mounts
@pytest.mark.parametrize(("size", "status"), [("64m", "warn"), ("1g", "pass")])
def test_a_process_is_judged_by_its_own_shm(host, size, status):
    script = f"mount -t tmpfs -o size={size} shm /dev/shm; echo; exec sleep 600"
    job = host.spawn("unshare", "-rm", "sh", "-c", script, stdout=subprocess.PIPE)
    job.stdout.readline()
    checks = examine(host, "--pid", job.pid)
    assert (checks["process-shm"]["status"], checks["shm"]["status"]) == (status, "pass")


def test_a_pid_that_does_not_exist(host):
    assert alarms(examine(host, "--pid", 4_000_000)) == {"process-libraries": "fail"}


def test_a_healthy_machine_raises_no_alarm(host, driver):
    driver.set(0, pcie=(1, 16, 4, 16), persistence=0)
    driver.run(1, (host.sleeper(), 30 * GIB, 99), pcie=(4, 8, 4, 16), throttle=0x4)
    install_wheel(host, "nvidia_cuda_runtime_cu12-12.4.127")
    behind_switch(host, acs_control=0)
    with_iommu(host, "identity")
    checks = examine(host, before=("prlimit", "--memlock=65536"))
    assert alarms(checks) == {}
    passed = {id for id, check in checks.items() if check["status"] == "pass"}
    assert checks.keys() - passed == {"pcie", "boinc"}
    assert passed == {
        *("driver", "devices", "bus", "ecc", "memory-repair", "slowdown", "unowned-memory", "shm"),
        *("cuda-version", "cuda-architecture", "kernel-log", "iommu", "acs", "locked-memory"),
    }


@pytest.mark.parametrize(
    ("script", "id", "status", "words"),
    [
        ({"fault.nvmlDeviceGetUtilizationRates": 15}, "devices", "fail", "fallen off the bus"),
        ({"fault.nvmlDeviceGetUtilizationRates": "hang"}, "devices", "fail", "unresponsive"),
        ({"ecc_errors": (0, 2, 0, 0)}, "ecc", "fail", "2 uncorrected ECC errors"),
        ({"remap": (1, 0)}, "memory-repair", "warn", "pending"),
        ({"remap": (0, 1)}, "memory-repair", "fail", "has failed"),
        ({"remap": None, "retirement_pending": 1}, "memory-repair", "warn", "pending"),
        ({"field.230": 2}, "recovery", "fail", "reboot the host"),
        ({"throttle": 0x20, "temperature": 91}, "slowdown", "warn", "thermal limit at 91"),
        ({"throttle": 0x88}, "slowdown", "warn", "power brake"),
        ({"util": (90, 9), "pcie": (1, 16, 4, 16)}, "pcie", "warn", "gen 1 x16, of gen 4"),
        ({"util": (90, 9), "pcie": (4, 4, 4, 16)}, "pcie", "warn", "gen 4 x4, of gen 4 x16"),
        ({"memory": (9 * GIB, 40 * GIB, 0)}, "unowned-memory", "warn", "9.0 GiB"),
    ],
)
def test_one_gpus_trouble_is_the_only_alarm(machine, script, id, status, words):
    machine.gpus(branch=610).set(1, script)
    checks = examine(machine)
    assert alarms(checks) == {id: status}
    assert checks[id]["summary"].startswith("GPU 1: ")
    assert words in said(checks[id])
    assert checks[id]["fix"]


def test_what_the_driver_does_not_report_is_skipped_and_not_passed(machine):
    machine.gpus(1).set(0, ecc_errors=None, remap=None, throttle=None, pcie=None)
    checks = examine(machine)
    unchecked = "ecc", "memory-repair", "slowdown", "pcie", "kernel-log", "bus", "cuda-version"
    assert {checks[id]["status"] for id in unchecked} == {"skip"}


@pytest.mark.parametrize(
    ("fault", "bound", "words"),
    [
        (9, None, "modprobe nvidia"),
        (9, "nouveau", "Blacklist nouveau"),
        (18, "nvidia", "version mismatch"),
        (4, "nvidia", "may not open /dev/nvidia*"),
        ("segv", "nvidia", "crashed"),
        ("hang", "nvidia", "has not answered"),
    ],
)
def test_a_driver_that_does_not_load(machine, driver, fault, bound, words):
    machine.pci(CARDS[0], driver=bound)
    driver.fault(None, "nvmlInitWithFlags", fault)
    check = examine(machine)["driver"]
    assert check["status"] == "fail"
    assert words in said(check)
    assert check["fix"]


@pytest.mark.parametrize(("persistent", "status"), [(False, "skip"), (True, "fail")])
def test_a_slow_start_is_no_alarm_where_it_is_to_be_expected(machine, driver, persistent, status):
    for card in CARDS[:2]:
        machine.pci(card)
    if persistent:
        machine.write("/var/run/nvidia-persistenced/socket")
    driver.fault(None, "nvmlInitWithFlags", "hang")
    checks = examine(machine)
    assert (checks["driver"]["status"], bool(alarms(checks))) == (status, persistent)


@pytest.mark.parametrize(
    ("bound", "container", "status"),
    [(None, False, "warn"), ("vfio-pci", False, "note"), ("nvidia", True, "note")],
)
def test_a_card_that_the_driver_does_not_list(host, bound, container, status):
    host.pci("0000:99:00.0", driver=bound)
    if container:
        host.enter_container()
    check = examine(host)["bus"]
    assert (check["status"], "0000:99:00.0" in check["summary"]) == (status, True)


@pytest.mark.parametrize(("code", "status"), [(79, "warn"), (31, "note")])
def test_xids_are_told_apart_by_whose_fault_they_are(host, driver, code, status):
    host.write("/dev/kmsg", f"4,2,2,-;NVRM: Xid (PCI:0000:2f:00): {code}, pid=7, name={SECRET}\n")
    driver.set(xids=f"0:{code}")
    checks = examine(host)
    for id in ("kernel-log", "recent-xids"):
        assert (checks[id]["status"], f"Xid {code} (" in said(checks[id])) == (status, True)
    assert SECRET not in str(checks)


@pytest.mark.parametrize("virtual", [False, True])
def test_the_iommu_and_acs_matter_on_bare_metal_only(host, virtual):
    behind_switch(host, acs_control=0b11101)
    with_iommu(host, "DMA-FQ")
    host.write("/proc/cpuinfo", "flags\t: fpu vme" + " hypervisor" * virtual)
    assert alarms(examine(host)) == ({} if virtual else {"iommu": "warn", "acs": "warn"})


def test_acs_that_only_root_can_read_is_said_to_be_unchecked(host):
    behind_switch(host, acs_control=None)
    assert examine(host)["acs"]["status"] == "skip"


def test_limited_locked_memory_matters_with_infiniband(host):
    host.write("/sys/class/infiniband/mlx5_0/node_type")
    assert alarms(examine(host, before=("prlimit", "--memlock=65536"))) == {"locked-memory": "warn"}


@pytest.mark.parametrize(
    ("branch", "wheel", "capability", "expected", "words"),
    [
        (535, "nvidia_cuda_runtime_cu12-12.8.90", (8, 0), ("note", "pass"), "minor-version"),
        (470, "nvidia_cuda_runtime_cu12-12.1.105", (8, 0), ("fail", "pass"), "530.30.02"),
        (610, "nvidia_cuda_runtime-13.0.96", (7, 0), ("pass", "fail"), "dropped Maxwell, Pascal"),
        (610, "nvidia_cuda_runtime-13.0.96", (7, 5), ("pass", "pass"), "CUDA 13.0"),
        (550, "cupy_cuda12x-13.3.0", (3, 7), ("pass", "fail"), "CUDA 12 dropped Kepler"),
    ],
)
def test_wheels_are_judged_by_driver_and_architecture(
    machine, branch, wheel, capability, expected, words
):
    machine.gpus(1, branch).set(0, capability=capability)
    install_wheel(machine, wheel)
    checks = examine(machine)
    version, architecture = checks["cuda-version"], checks["cuda-architecture"]
    assert (version["status"], architecture["status"]) == expected
    assert words in said(version) + said(architecture)


def test_torch_is_read_and_not_imported(machine, driver):
    torch = install_wheel(machine, "torch-2.9.0") / "torch"
    torch.mkdir()
    (torch / "version.py").write_text("cuda: Optional[str] = '13.0'\nraise SystemExit(9)\n")
    assert "CUDA 13.0 (the torch wheel)" in examine(machine)["cuda-version"]["summary"]


@pytest.mark.parametrize(
    ("variable", "status"), [("CUDA_HOME", "fail"), ("LD_LIBRARY_PATH", "fail"), (None, "note")]
)
def test_a_toolkit_counts_where_something_points_to_it(machine, driver, variable, status):
    libraries = machine.write("/usr/local/cuda/lib64/libcudart.so.13.0.96").parent
    if variable == "CUDA_HOME":
        machine.env[variable] = str(libraries.parent)
    elif variable:
        machine.env[variable] += f":{libraries}"
    assert examine(machine)["cuda-version"]["status"] == status


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [("NVIDIA A100", "note", "forward compatibility"), ("NVIDIA GeForce RTX 3090", "fail", "804")],
)
def test_forward_compatibility_works_on_data_centre_cards_only(machine, name, status, words):
    machine.gpus(1, branch=470).set(0, name=name)
    compat = machine.write("/usr/local/cuda/compat/libcuda.so.550.54.15").parent
    machine.env["LD_LIBRARY_PATH"] += f"{os.pathsep}{compat}"
    machine.env["CUDA_VERSION"] = "12.4.1"
    check = examine(machine)["cuda-version"]
    assert (check["status"], words in check["summary"]) == (status, True)


@pytest.mark.parametrize(("hung", "status"), [(False, "pass"), (True, "warn")])
def test_on_a_tpu_host_it_names_the_owner_and_checks_the_metrics(machine, hung, status):
    # NVIDIA's library is here too, as in some images, and has no driver to talk to.
    metrics = usual_metrics(range(4))
    job = TpuJob(
        machine, install_chips(machine), dict.fromkeys(metrics, "hang") if hung else metrics
    )
    checks = examine(machine, "--tpu-address", job.address)
    assert f"TPU 0-3: held by pid {job.pid}" in checks["tpu-owners"]["summary"]
    assert checks["tpu-metrics"]["status"] == status
    assert alarms(checks).keys() <= {"tpu-metrics"}
    assert "answering" not in checks["devices"]["summary"]
