"""Finds TPU chips in sysfs, and has a poller read them. Only a host with chips imports gRPC.

No device node is ever opened: that would lock out the next job.
"""

from typing import TYPE_CHECKING

from msgspec import Struct

from accmon import log
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system import pci
from accmon.vendors.base import Reader, Readings
from accmon.vendors.tpu import VENDOR_ID, nodes_of, uses_vfio

if TYPE_CHECKING:
    from accmon.vendors.tpu.reader.poller import TpuPoller

_GIB = 1 << 30


class Generation(Struct, frozen=True):
    name: str
    memory_bytes: int | None
    # How many ids the runtime gives one chip. None where that is not known yet.
    cores: int | None
    # On v2 and v3 memory is reported by core, and the duty cycle by chip.
    duty_by_chip: bool = False


# Ids that tpu-info does not list yet.
_NEWER = {
    "0x0083": Generation("TPU 8i", None, None),
    "0x007c": Generation("TPU 8t", None, None),
    "0x0056": Generation("TPU plc", None, None),
}


class Chip(Struct, frozen=True):
    index: int
    generation: Generation
    functions: tuple[pci.Function, ...]
    nodes: tuple[str, ...]
    uses_vfio: bool

    @property
    def id(self) -> str:
        return f"TPU-{self.functions[0].address}"


class TpuReader(Reader):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._poller: TpuPoller | None = None
        self._without_chips = self._look_for_chips()

    def _look_for_chips(self) -> Readings:
        """Returns what to say if that gives no poller."""
        try:
            if chips := _find_chips():
                from accmon.vendors.tpu.reader.poller import TpuPoller

                self._poller = TpuPoller(chips, self._settings)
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

    def between_ticks(self) -> None:
        if self._poller:
            self._poller.tensorcores.keep_up()

    def close(self) -> None:
        if self._poller:
            self._poller.tensorcores.close()


def _find_chips() -> list[Chip]:
    """Raises OSError where the bus cannot be read."""
    by_slot: dict[str, tuple[Generation, list[pci.Function]]] = {}
    for function in pci.functions(VENDOR_ID):
        if generation := _generation(function):
            slot = function.address.rpartition(".")[0]
            by_slot.setdefault(slot, (generation, []))[1].append(function)
    return [
        Chip(index, generation, tuple(own), nodes_of(index, own), uses_vfio(own))
        for index, (generation, own) in enumerate(by_slot.values())
    ]


def _generation(function: pci.Function) -> Generation | None:
    # Every Google Cloud VM has a network card or disk of this vendor; they need no import.
    if (function.read("class") or "")[:4] in ("0x01", "0x02"):
        return None
    from tpu_info.device import TpuChip

    device = function.read("device") or ""
    chip = TpuChip.from_pci_device_id(device, function.read("subsystem_device") or "")
    if chip is None:
        return _NEWER.get(device)
    name, memory_gib, cores = chip.value
    early = name in ("v2", "v3")
    # tpu-info's figure is for a core on v2 and v3, and for the chip afterwards.
    memory = memory_gib * _GIB * (cores if early else 1)
    return Generation(f"TPU {name}", memory, cores, early)
