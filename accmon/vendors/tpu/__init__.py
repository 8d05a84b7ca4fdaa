"""Google TPUs, through sysfs and libtpu's metrics server."""

from accmon.model.checks import Checks
from accmon.model.settings import Settings
from accmon.vendors.base import Labels, Reader, Vendor
from accmon.vendors.selector import Selector


def _open_reader(settings: Settings) -> Reader:
    from accmon.vendors.tpu.reader.driver import TpuReader

    return TpuReader(settings)


def _load_checks() -> Checks:
    from accmon.vendors.tpu.checks import CHECKS

    return CHECKS


def _load_selector() -> type[Selector]:
    from accmon.vendors.tpu.selector import TpuSelector

    return TpuSelector


VENDOR = Vendor(
    name="google",
    backend="tpu",
    open_reader=_open_reader,
    load_checks=_load_checks,
    load_selector=_load_selector,
    visibility_variable="TPU_VISIBLE_CHIPS",
    labels=Labels("Duty cycle", "Duty", "HBM", "HBM", "Cores"),
)
