"""`accmon doctor --pid`: what a running process has loaded, and what it was shown."""

import os
import subprocess
import sys

import pytest

from tests.doctor.examination import SECRET, Venv, active_venv, bare_metal, examine, prose
from tests.drm import empty_tree
from tests.machine import can_unshare
from tests.standins.cuda import build_libcuda

tree = pytest.fixture(empty_tree)
VISIBLE = "CUDA_VISIBLE_DEVICES"
# As setproctitle does: NULs over the start of the environment, with the rest left intact.
OVERWRITE = "start = int(open('/proc/self/stat').read().split()[49]); ctypes.memset(start, 0, 400)"


@pytest.fixture
def library(machine):
    """The bytes of any shared library. The machine is a healthy one."""
    bare_metal(machine)
    return (build_libcuda() / "libcuda.so.1").read_bytes()


def job(machine, *libraries, env=None, then="pass", before=()):
    code = (
        f"import ctypes, os, sys, time; [ctypes.CDLL(each) for each in sys.argv[2:]]; {then}; "
        "print(os.getpid(), flush=True); time.sleep(600)"
    )
    command = (
        *before,
        os.path.realpath(sys.executable),
        "-S",
        "-c",
        code,
        f"--token={SECRET}",
        *libraries,
    )
    env = {"HF_TOKEN": SECRET} | (env or {})
    return int(machine.spawn(*command, env=env, stdout=subprocess.PIPE).stdout.readline())


def said_of(found, id, pid):
    """The status and the text of a check of one among several processes."""
    (entry,) = (e for e in found.entries if e["id"] == id and f"rocess {pid}" in e["summary"])
    return entry["status"], entry["summary"]


def test_which_cudnn_a_job_really_uses(machine, library):
    venv = active_venv(machine).wheels("nvidia_cudnn_cu12-9.1.0.70", "nvidia_nccl_cu12-2.21.5")
    cudnn = venv.write("nvidia/cudnn/lib/libcudnn.so.9", library)
    nccl = venv.write("nvidia/nccl/lib/libnccl.so.2", library)
    module = machine.write("/apps/cudnn/lib/libcudnn.so.9.0.0", library)
    machine.link("/apps/cudnn/lib/libcudnn.so.9", module.name)
    env = {"LD_LIBRARY_PATH": str(module.parent), VISIBLE: "0"}
    forced, retitled = (
        job(machine, "libcudnn.so.9", nccl, env=env, then=each) for each in ("0", OVERWRITE)
    )
    own = job(machine, cudnn, nccl)

    text = prose(machine.accmon("doctor", "--pid", forced))
    assert "cuDNN 9.0.0 from LD_LIBRARY_PATH: ~/root/apps/cudnn/lib/libcudnn.so.9.0.0" in text
    assert "NCCL 2.21.5 from its Python environment" in text
    assert "put cuDNN 9.0.0 ahead of the environment's own cuDNN 9.1.0.70" in text
    assert f"{VISIBLE}=0." in text
    assert f"The /dev/shm of process {forced}" in text
    assert SECRET not in text
    assert str(machine.directory) not in text

    found = examine(machine, "--pid", f"{own},{retitled}")
    status, text = said_of(found, "process-libraries", own)
    assert (status, "cuDNN 9.1.0.70 from its Python environment" in text) == ("pass", True)
    status, text = said_of(found, "process-libraries", retitled)
    assert (status, "cuDNN 9.0.0 from outside its Python environment" in text) == ("warn", True)


def test_a_library_has_the_version_of_the_wheel_that_lists_it(machine, library):
    venv = Venv(machine.directory / "other").torch("2.9.0+cpu")
    files = {
        "nvidia_cuda_runtime_cu12-12.8.90": ("cuda_runtime/lib/libcudart.so.12", len(library)),
        "nvidia_cuda_runtime-13.0.96": ("cu13/lib/libcudart.so.13", len(library)),
        "nvidia_nccl_cu12-2.21.5": ("nccl/lib/libnccl.so.2", 5),
        "nvidia_nccl_cu13-2.27.7": ("nccl/lib/libnccl.so.2", len(library)),
    }
    for wheel, (path, size) in files.items():
        venv.write(f"{wheel}.dist-info/RECORD", f"nvidia/{path},sha256=x,{size}\r\n")
    paths = [venv.write(f"nvidia/{path}", library) for path, _ in files.values()]
    found = examine(machine, "--pid", job(machine, *paths[1:]))
    assert "CUDA runtime 13.0.96 from its Python environment" in found.said("process-libraries")
    assert "NCCL 2.27.7 from" in found.said("process-libraries")
    assert "In ~/other (the environment of process" in found.said("framework")


def test_the_gpus_that_each_process_was_shown(machine, library):
    shell = "sh", "-c", '"$@"; :', "sh"
    cases = [
        (machine.sleeper(env={VISIBLE: ""}), "warn", "hides every GPU"),
        (machine.sleeper(env={VISIBLE: "2"}), "warn", "hides every GPU"),
        (machine.sleeper(env={VISIBLE: "1"}), "pass", f"{VISIBLE}=1."),
        (machine.sleeper(), "pass", f"started without {VISIBLE}"),
        (job(machine, then=OVERWRITE, before=shell), "skip", "overwritten its environment"),
        (job(machine, then=OVERWRITE, before=shell, env={VISIBLE: "1"}), "note", "Its ancestor"),
    ]
    found = examine(machine, "--pid", ",".join(str(pid) for pid, _, _ in cases))
    for pid, status, words in cases:
        actual, text = said_of(found, "process-devices", pid)
        assert (actual, words in text) == (status, True), text


@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_other_vendors_variables_are_found_in_the_same_way(machine, tree, variable):
    tree.radeon() if variable.startswith("HIP") else tree.arc("xe")
    shell, env = ("sh", "-c", '"$@"; :', "sh"), {variable: "0"}
    cases = [
        (machine.sleeper(env=env), "pass", f"started with {variable}=0."),
        (machine.sleeper(), "pass", "started without"),
        (job(machine, then=OVERWRITE, before=shell), "skip", "overwritten its environment"),
        (job(machine, then=OVERWRITE, before=shell, env=env), "note", f"with {variable}=0, which"),
    ]
    found = examine(machine, "--pid", ",".join(str(pid) for pid, _, _ in cases))
    for pid, status, words in cases:
        actual, text = said_of(found, "process-devices", pid)
        assert (actual, words in text) == (status, True), text


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a mount namespace")
def test_a_process_is_judged_by_its_own_shm(machine, library):
    def with_shm(size):
        script = f'mount -t tmpfs -o size={size} shm /dev/shm; exec "$@"'
        return job(machine, before=("unshare", "-rm", "sh", "-c", script, "sh"))

    pids = with_shm("64m"), with_shm("1g")
    found = examine(machine, "--pid", "{},{}".format(*pids))
    assert [said_of(found, "process-shm", pid)[0] for pid in pids] == ["warn", "pass"]
    assert found.status("shm") == "pass"


def test_a_pid_that_does_not_exist(machine, library):
    found = examine(machine, "--pid", 4_000_000)
    assert (found.can_start, found.alarms) == (True, {"process-libraries": "fail"})
