"""Which chips a TPU program gets. Giving it only some takes the shape of the slice as well."""

from collections.abc import Sequence

from accmon.model.device import Device
from accmon.vendors.selector import Selector


class TpuSelector(Selector):
    def visible(self) -> list[Device] | None:
        value = self.environment.get("TPU_VISIBLE_CHIPS") or self.environment.get(
            "TPU_VISIBLE_DEVICES"
        )
        if not value:
            return None
        named = {word.strip() for word in value.split(",")}
        return [chip for chip in self.devices if str(chip.index) in named]

    def caveat(self, chosen: Sequence[Device]) -> str | None:
        if len(chosen) == len(self.devices):
            return None
        return (
            "these numbers follow the PCI bus; to use only some chips, a program needs the "
            "runtime's own in TPU_VISIBLE_CHIPS, and their shape in TPU_CHIPS_PER_PROCESS_BOUNDS"
        )
