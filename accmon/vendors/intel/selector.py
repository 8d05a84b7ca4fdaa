"""Level Zero's ZE_AFFINITY_MASK. It counts cards before integrated GPUs, and each by the bus."""

import re
from collections.abc import Sequence
from functools import cached_property

from accmon.model.device import Device
from accmon.system.files import list_directory
from accmon.vendors.drm import DrmCard, access
from accmon.vendors.drm.access import DrmSelector
from accmon.vendors.intel import DRIVERS, VARIABLE, is_integrated
from accmon.vendors.selector import Variables

# It may hold indices into what the mask has left.
_SECOND_FILTER = "ONEAPI_DEVICE_SELECTOR"


def _tiles(card: DrmCard) -> int:
    if is_integrated(card):
        return 1
    folder, prefix = (card.path, "tile") if card.driver == "xe" else (f"{card.primary}/gt", "gt")
    return sum(name.startswith(prefix) for name in list_directory(folder)) or 1


class LevelZeroSelector(DrmSelector):
    drivers, runtime, variable = DRIVERS, "Level Zero", VARIABLE

    @property
    def _counts_cards(self) -> bool:
        """Unless told otherwise, Level Zero takes each tile for a device."""
        return self.environment.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"

    @cached_property
    def counted(self) -> list[DrmCard]:
        """By index."""
        here = access.local_nodes()
        ordered = sorted(self._cards, key=is_integrated)
        cards = [card for card in ordered if access.may_open(here.get(card.render_node or ""))]
        return [card for card in cards for _ in range(1 if self._counts_cards else _tiles(card))]

    def _entries(self) -> list[tuple[str, DrmCard]]:
        """The mask's entries that name a device, or else one for each device."""
        if not (mask := self.environment.get(VARIABLE)) or mask == "default":
            return [(str(index), card) for index, card in enumerate(self.counted)]
        # An entry such as 1.0 names a card's tile, and is ignored where tiles are devices.
        pattern = r"([0-9]{1,9})(\.[0-9]+)*" if self._counts_cards else "([0-9]{1,9})"
        found = (re.fullmatch(pattern, each.strip()) for each in mask.split(","))
        return [
            (match[0], self.counted[int(match[1])])
            for match in found
            if match and int(match[1]) < len(self.counted)
        ]

    def why_closed(self, device: Device) -> str | None:
        if not self._is_here(device) or any(c.bus_id == device.bus_id for c in self.counted):
            return None
        return "not open to this user; `accmon doctor` says why"

    def visible(self) -> list[Device] | None:
        if not self.environment.get(VARIABLE) or not any(map(self._is_here, self.devices)):
            return None
        left = {card.bus_id for _, card in self._entries()}
        return [device for device in self.devices if device.bus_id in left]

    def _value_for(self, chosen: Sequence[Device]) -> str:
        entries = self._entries()
        return ",".join(text for each in chosen for text, c in entries if c.bus_id == each.bus_id)

    def variables_for(self, chosen: Sequence[Device]) -> Variables:
        if closed := next((each for each in chosen if not self._value_for([each])), None):
            raise self._unlisted(closed)
        variables: Variables = {VARIABLE: self._value_for(chosen)}
        if re.search(r"[:,][0-9]", self.environment.get(_SECOND_FILTER, "")):
            variables[_SECOND_FILTER] = None
        return variables
