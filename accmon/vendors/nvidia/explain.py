"""NVML's error codes as a cause and the usual fix."""

import sys
from typing import Literal

from accmon import log, system
from accmon.formatting.words import plural
from accmon.model.device import DeviceState
from accmon.system import pci
from accmon.vendors.nvidia import codes, machine

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
# Windows names no Xid in its log, but has entries from this source.
FAULT_LINES = f"{'nvlddmkm entries' if system.IS_WINDOWS else 'Xid lines'} in {system.LOG_NAME}"

ASLEEP = "It is asleep to save power. accmon leaves it so, and reads it once something wakes it."
UNBOUND = "No driver is bound to the card."
CRASHED = (
    "The driver crashed while reading it, so accmon asks again only now and then. "
    f"Look for {FAULT_LINES}; a driver update or a reboot usually helps."
)
FAILING = (
    "The driver returns errors for most of its readings, which nvidia-smi shows as ERR!. "
    f"End its jobs and reset the GPU, or reboot; the {FAULT_LINES} give the cause."
)
START_CRASHED = "The NVIDIA driver crashed as it started. Update or reinstall it" + (
    "." if system.IS_WINDOWS else " (on WSL, in Windows)."
)
_ACCESS_REMOVED = (
    "Unknown Error in a container: it has probably lost its access to the GPU, as happens after "
    "`systemctl daemon-reload` on the host. Recreate the container; CDI or --device prevents it."
)
_PERMISSION = (
    "This user may not open /dev/nvidia*. Check the files' modes and your groups; "
    "on a cluster, ask the scheduler for a GPU."
)
_FROM_WINDOWS = (
    "WSL takes its driver from Windows: update it there, and remove any Linux driver from WSL."
)
_DEVICE_FAULTS = {
    codes.GPU_IS_LOST: "The GPU is lost: it has fallen off the bus. Reboot the host; "
    "if it recurs, check its power and cooling.",
    codes.RESET_REQUIRED: "The GPU needs a reset. "
    "End its jobs and run `nvidia-smi --gpu-reset` as root, or reboot.",
    codes.INSUFFICIENT_POWER: "The GPU has too little power. Check its power cables.",
    codes.IRQ_ISSUE: "The kernel has a problem with the GPU's interrupts. Reboot the host.",
    codes.CORRUPTED_INFOROM: "The GPU's infoROM is corrupt. Ask its vendor for service.",
}

_REINSTALL = "Reboot, and if that does not help, install the NVIDIA driver afresh."
_SEE_DEVICE_MANAGER = "See that Device Manager shows the card, enabled and with no error."
_ON_WINDOWS = {
    codes.NO_PERMISSION: "This user may not ask the NVIDIA driver. Run accmon as an administrator.",
    codes.RESET_REQUIRED: "The GPU needs a reset. End its jobs and reboot.",
    codes.DRIVER_NOT_LOADED: f"The NVIDIA driver is not loaded. {_SEE_DEVICE_MANAGER}",
    codes.LIB_RM_VERSION_MISMATCH: "NVML is of another driver than the one that runs, as "
    f"after an upgrade. {_REINSTALL}",
    codes.OPERATING_SYSTEM: f"Windows blocks access to the GPU. {_SEE_DEVICE_MANAGER}",
    codes.GPU_NOT_FOUND: f"The NVIDIA driver lists no GPU. {_SEE_DEVICE_MANAGER}",
}


def not_answering(seconds: float) -> str:
    return (
        f"The driver has not answered for {seconds:.0f} s. Look for {FAULT_LINES}; "
        "a reset or a reboot is the usual fix."
    )


def own_fault(work: str, what_happened: str) -> str:
    return f"{work} {what_happened}. If it recurs, please report it, with ACCMON_LOG=FILE's log."


def device_failure(code: int, others_work: bool) -> tuple[DeviceState, str]:
    if system.IS_WINDOWS and code in _ON_WINDOWS:
        return "denied" if code == codes.NO_PERMISSION else "lost", _ON_WINDOWS[code]
    if code == codes.NO_PERMISSION:
        return "denied", _PERMISSION
    # A container loses all of its GPUs at once. One alone has fallen off the bus.
    if code == codes.UNKNOWN and system.in_container() and not others_work:
        return "denied", _ACCESS_REMOVED
    other = f"The GPU is lost: the driver cannot reach it (error {code}). Reboot the host."
    return "lost", _DEVICE_FAULTS.get(code, other)


def _cards() -> list[pci.Function] | None:
    try:
        return machine.cards()
    except OSError as error:
        log.exception("reading the PCI bus", error)
        return None


def no_library(error: OSError) -> tuple[Literal["absent", "failed"], str]:
    # Windows' loader gives the first kind of error, and Linux's the second.
    if not (isinstance(error, FileNotFoundError) or f"{LIBRARY}: cannot open shared" in str(error)):
        return "failed", f"{LIBRARY} does not load ({error}). Reinstall the NVIDIA driver."
    missing = f"no NVIDIA driver library ({LIBRARY})"
    if system.IS_WINDOWS:
        return "absent", f"{missing}. If the machine has an NVIDIA card, install the driver."
    if system.in_container():
        return "absent", (
            f"{missing} in this container. If the host has a GPU, start the container with "
            "--gpus all, and with `utility` among NVIDIA_DRIVER_CAPABILITIES."
        )
    if system.on_wsl():
        return "absent", f"{missing} in WSL. {_FROM_WINDOWS}"
    if (cards := _cards()) is None:
        return "absent", f"{missing}, and the PCI bus cannot be read to look for a card"
    if cards:
        return "absent", (
            f"{missing}, though the PCI bus has {plural(len(cards), 'NVIDIA card')}. "
            "Install the NVIDIA driver."
        )
    return "absent", f"{missing}, and no NVIDIA card on the PCI bus"


def start_failure(code: int, library_path: str) -> str:
    if system.IS_WINDOWS and code in _ON_WINDOWS:
        return _ON_WINDOWS[code]
    if code == codes.DRIVER_NOT_LOADED:
        return _not_loaded(library_path)
    if code == codes.LIB_RM_VERSION_MISMATCH:
        module, version = machine.kernel_module(), library_path.rpartition(".so.")[2]
        return (
            f"Driver/library version mismatch: the kernel module is "
            f"{module.version if module else 'one version'} and the library is "
            f"{version if '.' in version else 'another'}, as after an upgrade. Reboot the host."
        )
    if code == codes.NO_PERMISSION:
        return _PERMISSION
    if code == codes.OPERATING_SYSTEM:
        return (
            "The operating system blocks access to the GPU. On WSL, update the Windows driver "
            "and check that the GPU is not in TCC mode."
        )
    if code == codes.GPU_NOT_FOUND:
        return no_gpu()
    if code == codes.UNKNOWN and system.in_container():
        return _ACCESS_REMOVED
    what = "Unknown Error" if code == codes.UNKNOWN else f"NVML error {code}"
    fix = f"Read {system.LOG_NAME}, and reboot the host."
    return _DEVICE_FAULTS.get(code, f"The NVIDIA driver does not start ({what}). {fix}")


def no_gpu() -> str:
    if system.IS_WINDOWS:
        return _ON_WINDOWS[codes.GPU_NOT_FOUND]
    if system.in_container():
        return "The NVIDIA driver lists no GPU in this container. Start it with --gpus all."
    return (
        "The NVIDIA driver lists no GPU. On a cluster, ask the scheduler for one; "
        "elsewhere, look for NVRM lines in the kernel log."
    )


def _not_loaded(library_path: str) -> str:
    start = "The NVIDIA driver is not loaded"
    if "/stubs/" in library_path:
        return (
            f"{start}: the CUDA toolkit's stub library was found. Take stubs/ off the library path."
        )
    if system.on_wsl():
        return f"{start}. {_FROM_WINDOWS}"
    if any(card.driver == "nouveau" for card in _cards() or ()):
        return f"{start}: nouveau holds the card. Blacklist nouveau and reboot."
    return (
        f"{start}. Run `modprobe nvidia` as root on the host. If that fails, rebuild the module "
        "for this kernel (DKMS), and check that Secure Boot accepts it."
    )
