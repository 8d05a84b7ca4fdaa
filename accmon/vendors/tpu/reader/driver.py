"""The TPU Reader. It imports gRPC only on a host that has chips."""

from typing import TYPE_CHECKING

from accmon import log
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.vendors.base import Reader, Readings
from accmon.vendors.tpu.reader.chips import find_chips

if TYPE_CHECKING:
    from accmon.vendors.tpu.reader.poller import Poller


class TpuReader(Reader):
    def __init__(self, settings: Settings) -> None:
        self._addresses = settings.tpu_addresses
        self._poller: Poller | None = None
        self._without_chips = self._look_for_chips()

    def _look_for_chips(self) -> Readings:
        """Returns what to say if that gives no poller."""
        try:
            if chips := find_chips():
                from accmon.vendors.tpu.reader.poller import Poller

                self._poller = Poller(chips, self._addresses)
        except OSError as error:
            log.exception("looking for TPUs", error)
            detail = f"The PCI bus cannot be read ({error.strerror}), so TPUs cannot be looked for."
            return Readings(
                Backend("tpu", "failed", f"{detail} Mount /sys, or allow this user to read it."),
                status_beside_others=Backend("tpu", "unknown", detail),
            )
        except Exception as error:
            # A clash between protobuf and the stubs raises any of several kinds of error.
            log.exception("loading tpu-info", error)
            fix = "Install accmon in an environment of its own."
            return Readings(Backend("tpu", "failed", f"tpu-info does not load ({error}). {fix}"))
        return Readings(Backend("tpu", "absent", "no TPU on the PCI bus"))

    def read(self) -> Readings:
        return self._poller.read() if self._poller else self._without_chips
