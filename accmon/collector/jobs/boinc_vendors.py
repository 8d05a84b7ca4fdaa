"""The tasks for which BOINC gives no PCI address: those on AMD's, Intel's and Apple's GPUs.

Their number is a place in OpenCL's list, where one card may stand twice, so it is not used.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct

from accmon import system
from accmon.collector.processes import TrackedProcess
from accmon.model.device import Device
from accmon.vendors import VENDORS

_WITHOUT_ADDRESS = ("amd", "ati", "intel", "apple")
_LEFT_OUT = "integrated GPU, which `--vendor all` shows"


def vendor_of(gpu: str) -> str | None:
    """`gpu` is BOINC's name, such as "AMD/ATI GPU" or "intel_gpu GPU"."""
    named = (v.name for v in VENDORS if gpu.lower().startswith((v.name, *v.boinc_names)))
    return next(named, None)


def lacks_address(gpu: str) -> bool:
    return gpu.lower().startswith(_WITHOUT_ADDRESS)


class Watched(Struct, frozen=True):
    """What one tick has seen."""

    devices: Sequence[Device]
    # The processes that are on them.
    holders: Sequence[TrackedProcess]
    # The vendors that have an integrated GPU which is not among `devices`.
    left_out: Collection[str]

    def devices_for(self, gpu: str) -> list[Device]:
        vendor = vendor_of(gpu)
        return [each for each in self.devices if each.vendor == vendor]

    def only_device_for(self, gpu: str) -> tuple[str, ...] | None:
        own = self.devices_for(gpu)
        return (own[0].id,) if len(own) == 1 and own[0].vendor not in self.left_out else None

    def why_unjudged(self, gpu: str, task: TrackedProcess | None) -> str | None:
        """Why it proves nothing that the task is seen on no device."""
        is_left_out = vendor_of(gpu) in self.left_out
        if not self.devices_for(gpu):
            return (
                f"runs on the {_LEFT_OUT}"
                if is_left_out
                else f"runs on an {gpu}, which accmon cannot watch"
            )
        if task is None or any(task in (each, *each.ancestors) for each in self.holders):
            return None
        if is_left_out:
            return f"may run on the {_LEFT_OUT}"
        if system.open_files(task.stat.pid) is None:
            return f"what it has open can be read only as the user {task.user}"
        return None
