"""Whether CUDA starts, on which GPUs, and if not, the cause on this machine and its fix.

NVML's answering shows none of that. cuInit can hang or crash, so a child process tries it.
"""

import os
import re
import sys
import time
from collections.abc import Iterator

from msgspec import Struct

from accmon import system
from accmon.doctor import visibility
from accmon.doctor.results import CheckRequest, Effect, Fix, Result, about, as_root, by_device
from accmon.formatting.words import capitalized, named, plural
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci, programs
from accmon.system.files import system_path
from accmon.vendors.nvidia import VARIABLE, driver_of, explain, gpus_of, machine
from accmon.vendors.nvidia.checks import health
from accmon.vendors.nvidia.selector import ids_of, select

# Several GPUs without persistence mode can take this long.
_MOST_SECONDS = 30.0
# The JIT libraries are large, and starting needs none of them.
_VARIABLES = {"CUDA_FORCE_PRELOAD_LIBRARIES": "0"}
_OTHER_SCHEDULERS = ("FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_SLOT")

# As in cuda.h.
_OUT_OF_MEMORY = 2
_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34
_DEVICE_UNAVAILABLE = 46
_NO_DEVICE = 100
_INVALID_DEVICE = 101
_DEVICE_NOT_LICENSED = 102
_OPERATING_SYSTEM = 304
_SYSTEM_NOT_READY = 802
_SYSTEM_DRIVER_MISMATCH = 803
_COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
_MPS_ERRORS = range(805, 810)
_UNKNOWN = 999

# Completes "CUDA does not start: ...", and the fix.
Cause = tuple[str, Fix | str]

_UPDATE_IN_WINDOWS = "Update the NVIDIA driver in Windows, and run `wsl --shutdown` there."
_RESTART_WINDOWS = f"Look for {explain.FAULT_LINES}, and reboot."
_RESTART = Fix(
    "Look for NVRM lines in the kernel log, and reboot the host.",
    needs_root=True,
    on_wsl=_UPDATE_IN_WINDOWS,
)
_FIXED_CAUSES: dict[int, Cause] = {
    _OUT_OF_MEMORY: (
        "it cannot get the memory or the address space that it needs",
        "CUDA reserves far more addresses than it uses, so lift `ulimit -v`. Else free some RAM.",
    ),
    _DEVICE_UNAVAILABLE: ("the GPUs admit no further process", "End the job that holds them."),
    _DEVICE_NOT_LICENSED: (
        "the virtual GPU has no licence",
        as_root("See that nvidia-gridd runs, and reaches its licence server."),
    ),
    _OPERATING_SYSTEM: (
        "the system refuses a call that it makes",
        "Run the job outside the sandbox or the seccomp profile that restricts it.",
    ),
}
# The other codes have causes that only Linux knows.
_WINDOWS_CAUSES: dict[int, Cause] = {
    _OUT_OF_MEMORY: (
        "it cannot get the memory that it needs",
        "Free some RAM, or enlarge the page file.",
    ),
    _DEVICE_UNAVAILABLE: _FIXED_CAUSES[_DEVICE_UNAVAILABLE],
    _NO_DEVICE: ("it finds no GPU", _RESTART_WINDOWS),
    _SYSTEM_DRIVER_MISMATCH: (
        "its library is of another driver than the one that runs",
        as_root("Reboot, and if that does not help, install the NVIDIA driver afresh."),
    ),
}


class Offer(Struct, frozen=True):
    """A device as CUDA gives it. Its position need not be NVML's index."""

    uuid: str | None = None
    bus_id: str | None = None

    def find_in(self, gpus: list[Device]) -> Device | None:
        for gpu in gpus:
            if self.uuid and any(id.endswith(self.uuid) for id in ids_of(gpu)):
                return gpu
        # A GPU that was asleep has only an address.
        card = pci.at(self.bus_id) if self.bus_id else None
        return next((gpu for gpu in gpus if gpu.bus_id and pci.at(gpu.bus_id) == card), None)

    def name_in(self, gpu: Device) -> str:
        """As CUDA_VISIBLE_DEVICES takes it."""
        if self.uuid is None:
            return gpu.id
        is_instance = gpu.mig_enabled and not gpu.id.endswith(self.uuid)
        return f"{'MIG' if is_instance else 'GPU'}-{self.uuid}"


class InitReport(Struct, frozen=True):
    """As far as cuda_child.py got."""

    load_error: str | None = None
    # The path by which the loader found libcuda, and the file that this leads to.
    path: str = ""
    real_path: str = ""
    # On Windows, where a crash in a call does not end the process.
    crash: str | None = None
    code: int | None = None
    error_name: str | None = None
    devices: tuple[Offer, ...] = ()

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def driver_version(self) -> str | None:
        return machine.driver_of_library(self.real_path)

    @property
    def is_compat(self) -> bool:
        return bool(re.search(r"/(cuda-)?compat/", f"{self.path} {self.real_path}"))


def check(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    gpus = gpus_of(snapshot)
    if snapshot.devices and not any(gpu.id in request.devices for gpu in gpus):
        return []
    # A container can have CUDA and no NVML, so a card on the bus is reason enough.
    if not gpus and not (system.IS_LINUX and machine.cards()):
        return []
    if refusal := _why_not_try(snapshot, request, gpus):
        return [about(gpus, refusal)]
    seconds = _seconds_until(request.deadline)
    finished = _run_child(seconds)
    report = finished.reported(InitReport)
    if report.code == 0 and report.devices:
        return list(_started(report, gpus))
    if report.load_error and not gpus:
        return [Result("skip", "CUDA was not tried, since there is no libcuda.so.1 either.")]
    return [about(gpus, _not_started(report, finished, seconds, snapshot))]


def offers(snapshot: Snapshot, deadline: float) -> tuple[Offer, ...]:
    """The devices that CUDA gives a program here, in its order."""
    if not _is_worth_trying(snapshot):
        return ()
    return _run_child(_seconds_until(deadline)).reported(InitReport).devices


def _is_worth_trying(snapshot: Snapshot) -> bool:
    """A driver that has failed says why itself, and one that hangs would hang the child too."""
    driver = driver_of(snapshot)
    return snapshot.host.state == "ok" and driver is not None and driver.state != "failed"


def _why_not_try(snapshot: Snapshot, request: CheckRequest, gpus: list[Device]) -> Result | None:
    if not _is_worth_trying(snapshot):
        return Result("skip", "CUDA was not tried, since the driver does not work or answer.")
    if not request.may_try:
        return Result("skip", "CUDA has not been tried yet.", effect="unknown")
    if not request.may_wake and _would_wake_a_card(gpus):
        return Result(
            "skip",
            "CUDA was not tried, since that would wake a sleeping GPU.",
            "`accmon doctor --python python3` wakes it, and tries.",
            "unknown",
        )
    return None


def _would_wake_a_card(gpus: list[Device]) -> bool:
    if gpus:
        return any(gpu.state == "asleep" for gpu in gpus)
    return any(card.asleep and card.driver == "nvidia" for card in machine.cards())


def _seconds_until(deadline: float) -> float:
    return min(deadline - time.monotonic(), _MOST_SECONDS)


def _run_child(seconds: float) -> programs.Finished:
    script = os.path.join(os.path.dirname(__file__), "cuda_child.py")
    return programs.run([sys.executable, "-I", "-S", script], _VARIABLES, seconds)


def _started(report: InitReport, gpus: list[Device]) -> Iterator[Result]:
    library = f"{'the compat library ' if report.is_compat else ''}{report.real_path}"
    matched = [offer.find_in(gpus) for offer in report.devices]
    offered = [gpu for gpu in gpus if gpu in matched]
    if not offered:
        summary = f"CUDA starts on {plural(len(matched), 'device')} that NVML does not list"
        effect: Effect = "unknown" if gpus else "starts"
        yield about(gpus, Result("note", f"{summary}, with {library}.", effect=effect))
        return
    summary = f"CUDA starts on {named(offered)}, with {library}."
    yield about(offered, Result("pass", summary, effect="starts"))
    value = os.environ.get(VARIABLE)
    if value is None:
        order = [gpu.index for gpu in matched if gpu]
        if order != sorted(order):
            yield Result(
                "note",
                f"CUDA numbers the GPUs in the order {','.join(map(str, order))}.",
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to get the numbers that accmon shows.",
            )
    elif len(matched) < len(value.rstrip(", ").split(",")) and (
        problem := problem_with(value, gpus)
    ):
        yield problem
    has_mig = any(gpu.mig_enabled for gpu in offered)
    yield from by_device(
        (gpu, _not_offered(gpu, len(gpus), value, has_mig)) for gpu in gpus if gpu not in offered
    )


def _not_offered(gpu: Device, count: int, value: str | None, has_mig: bool) -> Result | None:
    if value is not None:
        summary = f"hidden by {visibility.quoted({VARIABLE: value})}."
        return Result("pass", summary, _how_to_show(count), "stops")
    if gpu.state not in ("ok", "asleep") or health.lacks_mig_instance(gpu):
        # The check of the devices says why.
        return None
    if has_mig:
        summary = "not tried, since CUDA offers no further GPU beside a MIG instance."
        return Result("note", summary, f"Name it in {VARIABLE} to try it.", "unknown")
    fix = Fix(
        "Look for NVRM lines in the kernel log, and reset the GPU.",
        needs_root=True,
        on_windows=_RESTART_WINDOWS,
    )
    return Result("warn", "listed by the driver, but CUDA does not offer it.", fix, "stops")


def _not_started(
    report: InitReport, finished: programs.Finished, seconds: float, snapshot: Snapshot
) -> Result:
    detail = ""
    if report.load_error:
        cause, fix = cause_of_load_error(report.load_error)
    elif report.code is not None:
        cause, fix = cause_of_code(report.code or _NO_DEVICE, report, snapshot)
        name = f" ({report.error_name})" if report.error_name else ""
        detail = f" cuInit returned {report.code}{name}."
    elif crash := finished.crash or report.crash:
        cause, fix = cause_of_crash(crash, report)
    elif finished.status is None:
        summary = f"CUDA did not start within {seconds:.0f} s, which proves no fault."
        if system.IS_LINUX:
            summary += " Without persistence mode, several GPUs can take longer."
        python = "python3" if system.IS_LINUX else "python"
        fix = f"`accmon doctor --python {python}` waits for 30 s."
        return Result("skip", summary, fix, "unknown")
    else:
        said = finished.last_error_line or f"exit status {finished.status}"
        return Result("skip", f"The attempt to start CUDA ended early: {said}.", effect="unknown")
    return Result("fail", f"CUDA does not start: {cause}.{detail}", fix, "stops")


# What CUDA_VISIBLE_DEVICES hides


def visible_to_process(snapshot: Snapshot, pid: int) -> Result:
    gpus = gpus_of(snapshot)
    return visibility.of_process(pid, [VARIABLE], lambda found: problem_with(found[VARIABLE], gpus))


def problem_with(value: str, gpus: list[Device]) -> Result | None:
    if (mistake := _mistake_in(value, gpus)) is None:
        return None
    return Result("warn", f"{capitalized(mistake)}.", _how_to_show(len(gpus)))


def _mistake_in(value: str, gpus: list[Device]) -> str | None:
    selection = select(value, gpus)
    if selection.bad_entry is None:
        return None
    entry = selection.bad_entry[:60]
    if selection.is_repeat:
        effect = f"hides every GPU, since it names {entry} twice"
    elif selection.count:
        effect = (
            f"gives only {plural(selection.count, 'GPU')}, since CUDA stops reading at {entry!r}"
        )
    elif value.strip():
        effect = f"hides every GPU, since {entry!r} names none"
    else:
        effect = "hides every GPU"
    return f"{visibility.quoted({VARIABLE: value})} {effect}"


def _how_to_show(gpu_count: int) -> Fix:
    indices = f"from 0 to {gpu_count - 1}" if gpu_count > 1 else "from 0"
    if any(name in os.environ for name in _OTHER_SCHEDULERS):
        return Fix("Ask the scheduler for GPUs: it hides them from a job that asked for none.")
    return Fix(
        f"Run `unset {VARIABLE}`, or set it to distinct indices {indices}, or to UUIDs.",
        in_container=f"Run `unset {VARIABLE}`. Here its indices count only the GPUs that the "
        "container was given, from 0.",
        on_windows=f"Remove {VARIABLE}, or set it to distinct indices {indices}, or to UUIDs.",
        in_slurm_job="Ask Slurm for GPUs, as with --gres=gpu:1, and leave the variable to it.",
    )


# Why libcuda did not load, or cuInit failed


def cause_of_load_error(error: str) -> Cause:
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


def cause_of_crash(signal_name: str, report: InitReport) -> Cause:
    fix = Fix("Reinstall or update the NVIDIA driver.", needs_root=True, on_wsl=_UPDATE_IN_WINDOWS)
    return f"{report.real_path or 'its library'} crashes with {signal_name}", fix


def cause_of_code(code: int, report: InitReport, snapshot: Snapshot) -> Cause:
    gpus = gpus_of(snapshot)
    if code == _STUB_LIBRARY and not system.IS_WINDOWS:
        cause = f"{report.path} is the CUDA toolkit's stub, which is only for linking"
        return cause, _take_off_path(report)
    if code in (_NO_DEVICE, _INVALID_DEVICE, _NOT_INITIALIZED) and (found := _no_device(gpus)):
        return found
    if system.IS_WINDOWS:
        return _WINDOWS_CAUSES.get(code, ("accmon knows no cause for that error", _RESTART_WINDOWS))
    if code == _SYSTEM_NOT_READY:
        return _fabric(gpus, snapshot)
    if code == _SYSTEM_DRIVER_MISMATCH:
        return _mismatch(report, snapshot)
    if code == _COMPAT_NOT_SUPPORTED_ON_DEVICE:
        cards = ", ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "this GPU"
        return (
            f"the compat library {report.real_path} is loaded, and forward compatibility works "
            f"only on data-centre GPUs, not on {cards}",
            f"{_take_off_path(report)} Then use a build for the driver's own CUDA, or have the "
            "driver updated.",
        )
    if code in _MPS_ERRORS:
        return (
            "the MPS server cannot be reached, or takes no further client",
            "Restart nvidia-cuda-mps-control, or run `unset CUDA_MPS_PIPE_DIRECTORY` to do "
            "without it.",
        )
    if code == _UNKNOWN:
        return _unknown_error(gpus)
    if code == _NO_DEVICE:
        return "it finds no GPU", _RESTART
    return _FIXED_CAUSES.get(code, ("accmon knows no cause for that error", _RESTART))


def _take_off_path(report: InitReport) -> str:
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
    value = os.environ.get(VARIABLE)
    hides_all = value is not None and not select(value, gpus).count
    if hides_all and (mistake := _mistake_in(value or "", gpus)):
        return mistake, _how_to_show(len(gpus))
    if empty := [gpu for gpu in gpus if health.lacks_mig_instance(gpu)]:
        return f"MIG mode is on for {named(empty)}, with no instance", health.MAKE_MIG_INSTANCE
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


def _mismatch(report: InitReport, snapshot: Snapshot) -> Cause:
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
