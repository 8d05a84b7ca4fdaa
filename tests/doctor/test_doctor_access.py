"""Devices that are there and cannot be had, and memory that no process owns."""

import subprocess
import sys

import pytest

from tests.doctor.examination import CARDS, active_venv, bare_metal, examine, unused_tpus
from tests.drm import AS_STRANGER, needs_root
from tests.machine import can_unshare, is_gone
from tests.standins.nvml import GIB, MIB
from tests.standins.tpu import TpuJob, install_chips, usual_metrics
from tests.terminal import wait_for

NEARLY_ALL = int(0.98 * 40 * GIB) - 600 * MIB
PROPRIETARY = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.16  Fri Jan 24 2025"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.16  Release Build"


def worker_of(machine):
    """A launcher, and the pid of its worker."""
    code = (
        "import subprocess as s; w = s.Popen(['sleep', '600']); print(w.pid, flush=True); w.wait()"
    )
    launcher = machine.spawn(sys.executable, "-c", code, stdout=subprocess.PIPE)
    return launcher, int(launcher.stdout.readline())


def test_an_idle_worker_whose_launcher_died(machine):
    driver = bare_metal(machine, 1)
    launcher, worker = worker_of(machine)
    driver.run(0, (worker, NEARLY_ALL, 0))
    assert examine(machine).alarms == {}
    launcher.kill()
    launcher.wait()
    examine(machine).cannot_start(
        "devices", f"pid {worker}, idle", "launcher gone", f"kill {worker}"
    )


def test_only_idleness_much_memory_and_a_lost_launcher_together_make_an_orphan(machine):
    driver = machine.gpus(4)
    launchers, workers = zip(*(worker_of(machine) for _ in range(3)), strict=True)
    for launcher in launchers:
        launcher.kill()
        launcher.wait()
    driver.run(0, (workers[0], NEARLY_ALL, 90))
    driver.run(1, (workers[1], GIB, 0))
    driver.run(2, (machine.sleeper(), 30 * GIB, 0))
    driver.run(3, (workers[2], 20 * GIB, 0))
    found = examine(machine)
    assert (found.can_start, found.alarms) == (True, {"devices": "warn"})
    assert found.said("devices").startswith(f"GPU 3: pid {workers[2]}, idle")
    assert found.said("devices").count("launcher gone") == 1


def test_torchruns_orphan_is_told_from_a_service(machine):
    driver, init = machine.gpus(2), machine.directory / "tini"
    init.symlink_to("/bin/sh")
    script = "setsid sh -c 'echo $$; exec sleep 600'; :"
    for index, env in enumerate([{}, {"TORCHELASTIC_RUN_ID": "1"}]):
        parent = machine.spawn(init, "-c", script, env=env, stdout=subprocess.PIPE)
        driver.run(index, (int(parent.stdout.readline()), 20 * GIB, 0))
    said = examine(machine).said("devices")
    assert (said.startswith("GPU 1: pid"), said.count("launcher gone")) == (True, 1)


def zombie(machine, code=""):
    """The pid of a process whose main thread has ended, and which its parent has not reaped."""
    pid = machine.spawn(sys.executable, "-c", code).pid
    wait_for(lambda: is_gone(pid))
    return pid


def ended(machine):
    process = machine.spawn("true")
    process.wait()
    return process.pid


def test_memory_that_the_dead_hold(machine):
    driver = machine.gpus(6)
    stuck = (
        "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[600]).start(); "
        "ctypes.CDLL(None).pthread_exit(0)"
    )
    pids = ended(machine), zombie(machine), zombie(machine, stuck)
    for index, pid in enumerate(pids):
        driver.run(index, (pid, 34 * GIB, 0))
    # Its other threads work; it holds next to nothing; it lives.
    driver.run(3, (zombie(machine, stuck), 34 * GIB, 90))
    driver.run(4, (ended(machine), 300 * MIB, 0))
    driver.run(5, (machine.sleeper(), 34 * GIB, 0))
    found = examine(machine)
    assert (found.can_start, found.alarms) == (True, {"unowned-memory": "warn"})
    said = found.said("unowned-memory")
    assert f"GPU 0: 34.0 GiB of memory is held by pid {pids[0]}, which no longer exists" in said
    for index in (1, 2):
        assert f"GPU {index}: 34.0 GiB of memory is held by pid {pids[index]}, a zombie" in said
    assert (said.count("is held by"), said.count("kill -9")) == (3, 1)
    assert f"`kill -9 {pids[2]}`" in said


def test_a_gpu_that_a_dead_process_fills_takes_no_job(machine):
    pid = ended(machine)
    bare_metal(machine, 1).run(0, (pid, NEARLY_ALL, 100))
    examine(machine).cannot_start("unowned-memory", f"pid {pid}, which no longer exists", "fuser")


def test_a_pid_of_the_host_is_not_taken_for_dead_in_a_container(machine):
    driver = bare_metal(machine)
    driver.run(0, (ended(machine), 34 * GIB, 0))
    driver.run(1, (zombie(machine), 34 * GIB, 0))
    machine.enter_container()
    examine(machine).is_healthy()
    # This module gives the container's own pids.
    machine.write("/proc/driver/nvidia/version", OPEN)
    assert examine(machine).said("unowned-memory").count("is held by pid") == 2


@needs_root
@pytest.mark.skipif(not can_unshare("-m"), reason="needs a mount namespace")
def test_a_pid_that_proc_hides_is_not_taken_for_dead(machine):
    driver, gone = machine.gpus(2), ended(machine)
    driver.run(0, (machine.sleeper(), 34 * GIB, 0))
    driver.run(1, (gone, 34 * GIB, 0))
    hide = "unshare", "-m", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"
    said = examine(machine, before=(*hide, *AS_STRANGER)).said("unowned-memory")
    assert (said.count("is held by pid"), f"pid {gone}," in said) == (1, True)


def test_the_only_gpu_is_exclusive_and_taken(machine):
    driver, holder = bare_metal(machine, 1), machine.sleeper()
    driver.set(0, compute_mode=3)
    examine(machine).is_healthy("GPU 0")
    driver.run(0, (holder, GIB, 50))
    examine(machine).cannot_start("devices", f"exclusive mode and taken by pid {holder}")


def test_modes_and_full_memory_narrow_the_answer(machine):
    driver = machine.gpus(5)
    driver.run(0, (machine.sleeper(), GIB, 50), compute_mode=3)
    driver.run(1, (machine.sleeper("nvidia-cuda-mps-server"), GIB, 50), compute_mode=3)
    driver.set(2, compute_mode=2)
    driver.run(3, (machine.sleeper(), 40 * GIB - 700 * MIB, 99))
    found = examine(machine)
    assert found.answer.startswith("A job can start here, on GPU 1,4.")
    assert found.said("devices").startswith("GPU 2: its compute mode prohibits")


@pytest.mark.parametrize(("module", "count"), [(PROPRIETARY, 0), (OPEN, 1)], ids=["closed", "open"])
def test_an_rtx_5090_needs_the_open_module(machine, module, count):
    machine.gpus(count)
    machine.pci(CARDS[0], device="0x2b85")
    machine.write("/proc/driver/nvidia/version", module)
    # The log is from before the change of module, in the healthy case.
    machine.write(
        "/dev/kmsg",
        "4,1,1,-;NVRM: The NVIDIA GPU 0000:2f:00.0 (PCI ID: 10de:2b85)\\x0aNVRM: installed in this "
        "system requires use of the NVIDIA open kernel modules.\n"
        "3,2,2,-;NVRM: GPU 0000:2f:00.0: RmInitAdapter failed! (0x22:0x56:884)\n",
    )
    found = examine(machine)
    if count:
        assert "has started since" in found.is_healthy("GPU 0").said("kernel-log")
    else:
        found.cannot_start("bus", "open kernel module", "nvidia-open")
        assert "open kernel module" in found.said("kernel-log")


def test_a_card_that_the_driver_cannot_start(machine):
    driver = bare_metal(machine)
    driver.set(count=1)
    machine.write(
        "/dev/kmsg",
        "3,2,2,-;NVRM: GPU 0000:30:00.0: RmInitAdapter failed! (0x62:0x65:1792)\n"
        "3,3,3,-;NVRM: The NVIDIA GPU 0000:18:00.0\\x0aNVRM: (PCI ID: 10de:20b0) installed in this "
        "system has\\x0aNVRM: fallen off the bus and is not responding to commands.\n",
    )
    found = examine(machine)
    assert (found.can_start, found.status("kernel-log")) == (True, "warn")
    assert "the GPU at 0000:18:00 has fallen off the bus" in found.said("kernel-log")
    driver.set(count=0)
    words = "RmInitAdapter failed! (0x62:0x65:1792)", "0000:30:00.0", "Above 4G"
    examine(machine).cannot_start("kernel-log", *words)


def test_a_suspended_card_with_no_driver_bound(machine):
    machine.pci(CARDS[0], driver=None, power__runtime_status="suspended", power__control="auto")
    examine(machine).cannot_start("bus", "suspended, with no driver bound", "Install the NVIDIA")


def test_a_container_that_has_lost_its_gpus(machine):
    driver = bare_metal(machine)
    machine.enter_container()
    driver.set(None, {"cuda.init": 999, "0.fault.*": 999, "1.fault.*": 999})
    found = examine(machine).cannot_start("devices", "daemon-reload", "Recreate the container")
    assert "suspend" not in found.said("cuda-start")


@pytest.mark.parametrize(
    ("generation", "node", "files"),
    [("v6e", "vfio/1*", "/dev/vfio/*"), ("v4", "accel*", "/dev/accel*")],
)
def test_tpu_chips_without_their_nodes(machine, generation, node, files):
    address = unused_tpus(machine, generation)
    active_venv(machine).jax("libtpu-0.0.17")
    examine(machine, *address).is_healthy("TPU 0-3")
    machine.enter_container()
    for path in (machine.root / "dev").glob(node):
        path.unlink()
    examine(machine, *address).cannot_start("devices", f"{files} is missing", "--device for each")


@pytest.mark.parametrize(("is_hung", "status"), [(False, "pass"), (True, "warn")])
def test_on_a_tpu_host_it_names_the_owner_and_checks_the_metrics(machine, is_hung, status):
    # NVIDIA's library is here too, as in some images, and has no driver to talk to.
    metrics = usual_metrics(range(4))
    job = TpuJob(
        machine, install_chips(machine), dict.fromkeys(metrics, "hang") if is_hung else metrics
    )
    found = examine(machine, "--tpu-address", job.address)
    assert (found.can_start, f"TPU 0-3: held by pid {job.pid}" in found.answer) == (False, True)
    assert found.status("tpu-metrics") == status
    assert found.alarms.keys() <= {"tpu-metrics"}
    opening = "A job cannot start here." if is_hung else "This machine is well, and in use."
    assert found.answer.startswith(f"{opening} TPU 0-3: held by pid {job.pid} (your job tpu.py)")


def test_memory_that_no_process_owns_is_normal_on_wsl(machine):
    machine.gpus(1).set(0, memory=(9 * GIB, 40 * GIB, 0))
    machine.write("/dev/dxg")
    assert "Windows" in examine(machine).is_healthy("GPU 0").said("unowned-memory")


def test_on_a_gh200_it_is_page_cache(machine):
    driver = bare_metal(machine, 1)
    driver.set(0, name="NVIDIA GH200 480GB", memory=(39 * GIB, 40 * GIB, 0), numa_node=1)
    for node, cpus, cached in ((0, "0-71", 100), (1, "", 38)):
        machine.write(f"/sys/devices/system/node/node{node}/cpulist", f"{cpus}\n")
        meminfo = f"Node {node} FilePages:      {cached << 20} kB\n"
        machine.write(f"/sys/devices/system/node/node{node}/meminfo", meminfo)
    said = examine(machine).is_healthy("GPU 0").said("unowned-memory")
    assert "38.0 GiB of the memory in use is page cache" in said
    assert "drop_caches" in said
    # As with NVreg_CoherentGPUMemoryMode=driver.
    driver.set(0, numa_node=None)
    assert examine(machine).alarms == {"unowned-memory": "warn"}
