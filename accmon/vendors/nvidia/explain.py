"""NVML's error codes as a cause and the usual fix."""

from typing import Literal

from accmon import system
from accmon.formatting.text import plural
from accmon.model.snapshot import DeviceState
from accmon.system.files import read_text
from accmon.vendors.nvidia import library, machine

ASLEEP = "It is asleep to save power. accmon leaves it so, and reads it once something wakes it."
# In place of an error code.
CRASH = -1
_CRASHED = (
    "The driver crashed while reading it, so accmon no longer asks. "
    "Look for Xid lines in the kernel log; a driver update or a reboot usually helps."
)
START_CRASHED = (
    "The NVIDIA driver crashed as it started. Update or reinstall it (on WSL, in Windows)."
)
_ACCESS_REMOVED = (
    "Unknown Error in a container: it has probably lost its access to the GPU, as happens after "
    "`systemctl daemon-reload` on the host. Recreate the container; CDI or --device prevents it."
)
_PERMISSION = (
    "This user may not open /dev/nvidia*. Check the files' modes and your groups; "
    "on a cluster, ask the scheduler for a GPU."
)
_DEVICE_FAULTS = {
    library.GPU_IS_LOST: "The GPU is lost: it has fallen off the bus. Reboot the host; "
    "if it recurs, check its power and cooling.",
    16: "The GPU needs a reset. End its jobs and run `nvidia-smi --gpu-reset` as root, or reboot.",
    8: "The GPU has too little power. Check its power cables.",
    11: "The kernel has a problem with the GPU's interrupts. Reboot the host.",
    14: "The GPU's infoROM is corrupt. Ask its vendor for service.",
}


def not_answering(seconds: float) -> str:
    return (
        f"The driver has not answered for {seconds:.0f} s. Look for Xid lines in the kernel log; "
        "a reset or a reboot is the usual fix."
    )


def device_failure(code: int, others_work: bool) -> tuple[DeviceState, str]:
    if code == CRASH:
        return "lost", _CRASHED
    if code == library.NO_PERMISSION:
        return "denied", _PERMISSION
    # A container loses all of its GPUs at once. One alone has fallen off the bus.
    if code == library.UNKNOWN and system.in_container() and not others_work:
        return "denied", _ACCESS_REMOVED
    other = f"The GPU is lost: the driver cannot reach it (error {code}). Reboot the host."
    return "lost", _DEVICE_FAULTS.get(code, other)


def no_library(error: OSError) -> tuple[Literal["absent", "failed"], str]:
    if f"{library.NAME}: cannot open shared object" not in str(error):
        return "failed", f"{library.NAME} does not load ({error}). Reinstall the NVIDIA driver."
    missing = f"no NVIDIA driver library ({library.NAME})"
    if system.in_container():
        return "absent", (
            f"{missing} in this container. If the host has a GPU, start the container with "
            "--gpus all, and with `utility` among NVIDIA_DRIVER_CAPABILITIES."
        )
    if cards := machine.cards():
        return "absent", (
            f"{missing}, though the PCI bus has {plural(len(cards), 'NVIDIA card')}. "
            "Install the NVIDIA driver."
        )
    return "absent", f"{missing}, and no NVIDIA card on the PCI bus"


def start_failure(code: int) -> str:
    if code == 9:
        return _not_loaded()
    if code == 18:
        module = machine.kernel_module()
        return (
            f"Driver/library version mismatch: the kernel module is "
            f"{module.version if module else 'one version'} and the library is "
            f"{_library_version() or 'another'}, as after an upgrade. Reboot the host."
        )
    if code == library.NO_PERMISSION:
        return _PERMISSION
    if code == 17:
        return (
            "The operating system blocks access to the GPU. On WSL, update the Windows driver "
            "and check that the GPU is not in TCC mode."
        )
    if code == 28:
        return no_gpu()
    if code == library.UNKNOWN and system.in_container():
        return _ACCESS_REMOVED
    what = "Unknown Error" if code == library.UNKNOWN else f"NVML error {code}"
    other = f"The NVIDIA driver does not start ({what}). Read the kernel log, and reboot the host."
    return _DEVICE_FAULTS.get(code, other)


def no_gpu() -> str:
    if system.in_container():
        return "The NVIDIA driver lists no GPU in this container. Start it with --gpus all."
    return (
        "The NVIDIA driver lists no GPU. On a cluster, ask the scheduler for one; "
        "elsewhere, look for NVRM lines in the kernel log."
    )


def _not_loaded() -> str:
    start = "The NVIDIA driver is not loaded"
    if "/stubs/" in (_library_path() or ""):
        return (
            f"{start}: the CUDA toolkit's stub library was found. Take stubs/ off the library path."
        )
    if any(card.driver == "nouveau" for card in machine.cards()):
        return f"{start}: nouveau holds the card. Blacklist nouveau and reboot."
    return (
        f"{start}. Run `modprobe nvidia` as root on the host. If that fails, rebuild the module "
        "for this kernel (DKMS), and check that Secure Boot accepts it."
    )


def _library_path() -> str | None:
    lines = (read_text("/proc/self/maps", 1 << 20) or "").splitlines()
    return next((line.split(None, 5)[-1] for line in lines if "libnvidia-ml.so" in line), None)


def _library_version() -> str | None:
    version = (_library_path() or "").rpartition(".so.")[2]
    return version if "." in version else None
