"""Machines and Python environments for the doctor to examine, and its report."""

import json
import shutil

from tests.standins.cuda import build_libcuda
from tests.standins.sshd import free_port
from tests.standins.tpu import install_chips

CARDS = "0000:2f:00.0", "0000:30:00.0"
SECRET = "hf_5ec2e7t0ken"
CU124 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CU128 = "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


class Examined:
    """The output of `doctor --json`."""

    def __init__(self, report):
        self.entries = report["checks"]
        self.checks = {check["id"]: check for check in self.entries}
        self.can_start = report["answer"]["can_start"]
        self.answer = f"{report['answer']['summary']} {report['answer']['fix']}"
        self.alarms = {
            each["id"]: each["status"]
            for each in self.entries
            if each["status"] in ("warn", "fail")
        }
        assert all(each["fix"] for each in self.entries if each["status"] in ("warn", "fail")), (
            "an alarm has no fix"
        )

    def status(self, id):
        return self.checks[id]["status"]

    def said(self, id):
        return f"{self.checks[id]['summary']} {self.checks[id]['fix']}"

    def is_healthy(self, devices="GPU 0-1"):
        assert self.alarms == {}, self.entries
        assert self.answer == f"A job can start here, on {devices}. None", self.answer
        return self

    def cannot_start(self, id, *words):
        """That check has failed, and the answer itself has the words."""
        assert (self.can_start, self.alarms.get(id)) == (False, "fail"), self.entries
        for each in words:
            assert each in self.answer, self.answer
        return self


def examine(machine, *options, env=None, **more):
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    before = *more.pop("before", ()), *(["env", *variables] if variables else [])
    more.setdefault("cwd", machine.directory)
    done = machine.accmon("doctor", "--json", *options, status=None, before=before, **more)
    found = Examined(json.loads(done.stdout))
    assert done.returncode == (1 if "fail" in found.alarms.values() else 0)
    return found


def prose(done):
    return " ".join(done.stdout.split())


def bare_metal(machine, count=2, branch=550):
    """A healthy host with its GPUs on the bus. Returns the driver."""
    for card in CARDS[:count]:
        machine.pci(card)
    machine.write("/dev/kmsg", "6,1,1,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n")
    machine.write("/dev/nvidia-uvm")
    machine.write("/proc/cpuinfo", "flags\t: fpu vme")
    machine.write("/sys/class/net/lo/type")
    return machine.gpus(count, branch)


def unused_tpus(machine, generation="v6e"):
    """Chips that sysfs says nobody holds. Returns the options that keep accmon to a closed port."""
    install_chips(machine, generation)
    for function in (machine.root / "sys/bus/pci/devices").iterdir():
        (function / "enable").write_text("0")
    for chip in range(4):
        machine.write(f"/sys/class/accel/accel{chip}/is_device_owned", "0")
    return "--tpu-address", f"localhost:{free_port()}"


def put_first(machine, path, *flags):
    """Puts a libcuda with that name ahead of the driver's own. Returns its folder."""
    library = machine.write(path)
    shutil.copy(build_libcuda(*flags) / "libcuda.so.1", library)
    (library.parent / "libcuda.so.1").symlink_to(library.name)
    machine.env["LD_LIBRARY_PATH"] = f"{library.parent}:{machine.env['LD_LIBRARY_PATH']}"
    return library.parent


class Venv:
    """The files of a Python environment. Importing one of its frameworks would fail."""

    def __init__(self, prefix, configuration=""):
        self.prefix = prefix
        self.packages = prefix / "lib" / "python3.11" / "site-packages"
        self.packages.mkdir(parents=True, exist_ok=True)
        if configuration is not None:
            (prefix / "pyvenv.cfg").write_text(configuration)

    def write(self, path, content=""):
        target = self.packages / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content if isinstance(content, bytes) else content.encode())
        return target

    def wheels(self, *names):
        for name in names:
            self.write(f"{name}.dist-info/METADATA")
        return self

    def conda(self, *names):
        for name in names:
            self.write(f"../../../conda-meta/{name}.json", "{}")
        return self

    def torch(self, version, cuda=None, targets=None, hip=None):
        self.write("torch/__init__.py", "raise SystemExit('torch was imported')")
        source = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n"
        self.write("torch/version.py", source)
        if targets:
            self.write("torch/lib/libtorch_python.so", f"\x7fELF\0asm_x\0D{targets}\0more")
        return self.wheels(f"torch-{version.partition('+')[0]}")

    def jax(self, *more, version="0.6.2"):
        self.write("jax/__init__.py", "raise SystemExit('jax was imported')")
        return self.wheels("jax-0.6.2", f"jaxlib-{version}", *more)

    def tensorflow(self, *more, **build):
        source = f"build_info = collections.OrderedDict({sorted(build.items())})"
        self.write("tensorflow/python/platform/build_info.py", source)
        return self.wheels("tensorflow-2.19.0", *more)


def active_venv(machine, configuration=""):
    return Venv(machine.directory / "venv", configuration)
