"""Which chips a TPU program gets. Giving it only some takes the shape of the slice as well."""

from accmon.model.snapshot import Device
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
