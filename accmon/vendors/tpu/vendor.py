"""The TPU backend. It imports gRPC only on a host that has chips."""

from typing import Any

from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system.lanes import Lane
from accmon.vendors.backend import Readings
from accmon.vendors.tpu.chips import find_chips


class Tpu:
    def __init__(self, settings: Settings) -> None:
        self._poller = None
        self._status = Backend("tpu", "absent", "no TPU on the PCI bus")
        try:
            if chips := find_chips():
                from accmon.vendors.tpu.poller import Poller

                self._poller = Poller(chips, settings.tpu_addresses)
                self._status = Backend("tpu", "ok")
        except Exception as error:
            # A clash between protobuf and the stubs raises any of several kinds of error.
            detail = (
                f"tpu-info does not load ({error}). Install accmon in an environment of its own."
            )
            self._status = Backend("tpu", "failed", detail)

    def prepare(self, deadline: float) -> str | None:
        return None

    def due(self) -> list[Lane[Any]]:
        # Its calls wait on the network, so they are made side by side and not in turn.
        if self._poller:
            self._poller.start()
        return []

    def finish(self, deadline: float) -> Readings:
        devices, clients = self._poller.finish(deadline) if self._poller else ([], [])
        return Readings(self._status, tuple(devices), tuple(clients))

    def close(self, deadline: float) -> None:
        """A runtime holds nothing on our behalf."""
