"""Intel GPUs under i915 or xe, through sysfs and fdinfo."""

from functools import partial
from typing import TYPE_CHECKING

from accmon.model.settings import Settings
from accmon.vendors.base import Vendor
from accmon.vendors.drm import DrmCard, DrmReader
from accmon.vendors.selector import Selector

if TYPE_CHECKING:
    from accmon.vendors.drm.poller import DrmPoller

VARIABLE = "ZE_AFFINITY_MASK"
DRIVERS = ("i915", "xe")
INTEGRATED_SLOT = "0000:00:02."


def is_integrated(card: DrmCard) -> bool:
    """A virtual machine may put a card in that slot, but only cards have sensors."""
    return card.address.startswith(INTEGRATED_SLOT) and not card.hwmon


def _open_poller(settings: Settings) -> "DrmPoller":
    from accmon.vendors.intel.reader import IntelPoller

    return IntelPoller("intel", settings)


def _load_selector() -> type[Selector]:
    from accmon.vendors.intel.selector import LevelZeroSelector

    return LevelZeroSelector


VENDOR = Vendor(
    name="intel",
    backend="intel",
    title="Intel",
    open_reader=partial(DrmReader, "intel", DRIVERS, is_integrated, _open_poller),
    checks=f"{__name__}.checks",
    load_selector=_load_selector,
    visibility_variable=VARIABLE,
)
