"""Why libcuda did not load, or cuInit failed: the cause on this machine, and its fix."""

import os
import re

from accmon import system
from accmon.formatting.words import named
from accmon.model.checks import Fix, as_root
from accmon.model.snapshot import Device, Snapshot
from accmon.system.files import system_path
from accmon.vendors.nvidia import explain, machine
from accmon.vendors.nvidia.checks import access, visibility
from accmon.vendors.nvidia.checks.cuda_init import Report
from accmon.vendors.nvidia.checks.gpus import driver_of, gpus_of

# As in cuda.h.
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
STUB_LIBRARY = 34
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
INVALID_DEVICE = 101
DEVICE_NOT_LICENSED = 102
OPERATING_SYSTEM = 304
SYSTEM_NOT_READY = 802
SYSTEM_DRIVER_MISMATCH = 803
COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
MPS_ERRORS = range(805, 810)
UNKNOWN = 999

Cause = tuple[str, Fix | str]

_UPDATE_IN_WINDOWS = "Update the NVIDIA driver in Windows, and run `wsl --shutdown` there."
RESTART_WINDOWS = f"Look for {explain.FAULT_LINES}, and reboot."
_RESTART = Fix(
    "Look for NVRM lines in the kernel log, and reboot the host.",
    needs_root=True,
    on_wsl=_UPDATE_IN_WINDOWS,
)
_FIXED_CAUSES: dict[int, Cause] = {
    OUT_OF_MEMORY: (
        "it cannot get the memory or the address space that it needs",
        "CUDA reserves far more addresses than it uses, so lift `ulimit -v`. Else free some RAM.",
    ),
    DEVICE_UNAVAILABLE: ("the GPUs admit no further process", "End the job that holds them."),
    DEVICE_NOT_LICENSED: (
        "the virtual GPU has no licence",
        as_root("See that nvidia-gridd runs, and reaches its licence server."),
    ),
    OPERATING_SYSTEM: (
        "the system refuses a call that it makes",
        "Run the job outside the sandbox or the seccomp profile that restricts it.",
    ),
}


# The other codes have causes that only Linux knows.
_WINDOWS_CAUSES: dict[int, Cause] = {
    OUT_OF_MEMORY: (
        "it cannot get the memory that it needs",
        "Free some RAM, or enlarge the page file.",
    ),
    DEVICE_UNAVAILABLE: _FIXED_CAUSES[DEVICE_UNAVAILABLE],
    NO_DEVICE: ("it finds no GPU", RESTART_WINDOWS),
    SYSTEM_DRIVER_MISMATCH: (
        "its library is of another driver than the one that runs",
        as_root("Reboot, and if that does not help, install the NVIDIA driver afresh."),
    ),
}


def of_load(error: str) -> Cause:
    if system.IS_WINDOWS:
        return f"its library does not load ({error[:300]})", as_root("Reinstall the NVIDIA driver.")
    if not error.startswith("libcuda.so.1: cannot open shared object"):
        fix = Fix("Reinstall the NVIDIA driver.", needs_root=True, on_wsl=_UPDATE_IN_WINDOWS)
        return f"libcuda.so.1 does not load ({error[:300]})", fix
    cause = "the loader finds no libcuda.so.1, although NVML works"
    if system.in_container():
        cause = "the container lacks the `compute` capability, and so has NVML but no libcuda.so.1"
    return cause, Fix(
        "Install the driver's compute package, such as libnvidia-compute or nvidia-driver-cuda.",
        needs_root=True,
        in_container="Recreate it with NVIDIA_DRIVER_CAPABILITIES=compute,utility, or with "
        "`compute` among Compose's capabilities. Under Apptainer, use --nv.",
        on_wsl="Put /usr/lib/wsl/lib on LD_LIBRARY_PATH. Install no Linux driver in WSL.",
    )


def of_crash(signal_name: str, report: Report) -> Cause:
    fix = Fix("Reinstall or update the NVIDIA driver.", needs_root=True, on_wsl=_UPDATE_IN_WINDOWS)
    return f"{report.real_path or 'its library'} crashes with {signal_name}", fix


def of_code(code: int, report: Report, snapshot: Snapshot) -> Cause:
    gpus = gpus_of(snapshot)
    if code == STUB_LIBRARY and not system.IS_WINDOWS:
        cause = f"{report.path} is the CUDA toolkit's stub, which is only for linking"
        return cause, _take_off_path(report)
    if code in (NO_DEVICE, INVALID_DEVICE, NOT_INITIALIZED) and (found := _no_device(gpus)):
        return found
    if system.IS_WINDOWS:
        return _WINDOWS_CAUSES.get(code, ("accmon knows no cause for that error", RESTART_WINDOWS))
    if code == SYSTEM_NOT_READY:
        return _fabric(gpus, snapshot)
    if code == SYSTEM_DRIVER_MISMATCH:
        return _mismatch(report, snapshot)
    if code == COMPAT_NOT_SUPPORTED_ON_DEVICE:
        cards = ", ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "this GPU"
        return (
            f"the compat library {report.real_path} is loaded, and forward compatibility works "
            f"only on data-centre GPUs, not on {cards}",
            f"{_take_off_path(report)} Then use a build for the driver's own CUDA, or have the "
            "driver updated.",
        )
    if code in MPS_ERRORS:
        return (
            "the MPS server cannot be reached, or takes no further client",
            "Restart nvidia-cuda-mps-control, or run `unset CUDA_MPS_PIPE_DIRECTORY` to do "
            "without it.",
        )
    if code == UNKNOWN:
        return _unknown_error(gpus)
    if code == NO_DEVICE:
        return "it finds no GPU", _RESTART
    return _FIXED_CAUSES.get(code, ("accmon knows no cause for that error", _RESTART))


def _take_off_path(report: Report) -> str:
    on_path = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    if report.folder in (each.rstrip("/") for each in on_path):
        return f"Take {report.folder} off LD_LIBRARY_PATH."
    if report.is_compat or "/stubs" in report.folder:
        return (
            f"Take {report.folder} out of /etc/ld.so.conf.d and run ldconfig, or remove the "
            "package that put it there."
        )
    return f"Remove {report.path}, or put the folder of the driver's own on LD_LIBRARY_PATH."


def _no_device(gpus: list[Device]) -> Cause | None:
    value = os.environ.get(visibility.VARIABLE)
    if value is not None and not visibility.select(value, gpus).count:
        problem = visibility.problem(value, gpus)
        if problem and problem.fix:
            return re.sub("^An ", "an ", problem.summary.rstrip(".")), problem.fix
    if empty := [gpu for gpu in gpus if access.lacks_mig_instance(gpu)]:
        return f"MIG mode is on for {named(empty)}, with no instance", access.MAKE_MIG_INSTANCE
    return None


def _fabric(gpus: list[Device], snapshot: Snapshot) -> Cause:
    states = dict.fromkeys(gpu.fabric_state for gpu in gpus if gpu.fabric_state)
    seen = f' (its state is "{", ".join(states)}")' if states else ""
    driver = driver_of(snapshot)
    version = (driver and driver.driver_version) or "the driver's"
    return f"Fabric Manager has not brought the NVSwitch fabric up{seen}", as_root(
        "Just after a boot, wait a minute. Otherwise run `systemctl start nvidia-fabricmanager`; "
        f"its version must be exactly {version}. In an NVLink rack, it runs on the switches."
    )


def _mismatch(report: Report, snapshot: Snapshot) -> Cause:
    driver, module = driver_of(snapshot), machine.kernel_module()
    running = module.version if module else (driver and driver.driver_version) or "its own"
    theirs = f"driver {report.driver_version}" if report.driver_version else "another driver"
    kind = "the compat library " if report.is_compat else ""
    cause = f"{kind}{report.real_path} belongs to {theirs}, and the kernel runs {running}"
    if report.is_compat or report.folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        return cause, _take_off_path(report)
    return cause, Fix(
        "After an upgrade of the driver, reboot the host.",
        needs_root=True,
        in_container="Remove the driver's libraries from the image, and recreate the container.",
        on_wsl="Remove the Linux driver's packages: WSL takes its libcuda from Windows.",
    )


def _unknown_error(gpus: list[Device]) -> Cause:
    if system.on_wsl():
        return "the driver in Windows does not answer", _UPDATE_IN_WINDOWS
    if broken := [gpu for gpu in gpus if gpu.state not in ("ok", "asleep")]:
        fix = Fix(_RESTART.text, needs_root=True)
        if all(gpu.state == "denied" for gpu in broken):
            fix = Fix("Check the modes of /dev/nvidia*.", in_container="Recreate the container.")
        return f"the driver cannot use {named(broken)}", fix
    # cuInit makes this node where it can, so its absence counts only now.
    if not os.path.exists(system_path("/dev/nvidia-uvm")):
        return "/dev/nvidia-uvm is missing", Fix(
            "Run `nvidia-modprobe -u -c 0`, which loads nvidia_uvm and makes the node.",
            needs_root=True,
            in_container="On the host, run `nvidia-modprobe -u -c 0` as root. Then recreate the "
            "container, with that node among its devices.",
        )
    reload = "End every CUDA process and run `rmmod nvidia_uvm && modprobe nvidia_uvm`, or reboot."
    cause = "nvidia_uvm is most likely stuck, as after a suspend that a CUDA process lived through"
    recreate = "Recreate the container, whose /dev/nvidia-uvm may be out of date."
    in_container = f"{recreate} If that does not help, go to the host as root. {reload}"
    return cause, Fix(reload, needs_root=True, in_container=in_container)
