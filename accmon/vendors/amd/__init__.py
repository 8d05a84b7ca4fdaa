"""AMD GPUs, through amdgpu's files in sysfs, fdinfo and KFD."""

import os
from functools import partial
from typing import TYPE_CHECKING

from accmon.model.settings import Settings
from accmon.vendors.base import Labels, Vendor
from accmon.vendors.drm import DrmCard, DrmReader
from accmon.vendors.selector import Selector

if TYPE_CHECKING:
    from accmon.vendors.drm.poller import DrmPoller

VARIABLE = "ROCR_VISIBLE_DEVICES"
DRIVERS = ("amdgpu",)
MI300A = "1002:74a0"


def is_integrated(card: DrmCard) -> bool:
    """Only an APU has a second voltage, its northbridge's. The MI300A lacks it."""
    return card.pci_id == MI300A or bool(card.hwmon and os.path.exists(f"{card.hwmon}/in1_label"))


def _open_poller(settings: Settings) -> "DrmPoller":
    from accmon.vendors.amd.reader import AmdPoller

    return AmdPoller(settings)


def _load_selector() -> type[Selector]:
    from accmon.vendors.amd.rocm import RocmSelector

    return RocmSelector


VENDOR = Vendor(
    name="amd",
    backend="amd",
    open_reader=partial(DrmReader, "amd", DRIVERS, is_integrated, _open_poller),
    checks=f"{__name__}.checks",
    load_selector=_load_selector,
    visibility_variable=VARIABLE,
    labels=Labels(instances="Partitions", direct_link="XGMI"),
    boinc_names=("ati",),
)
