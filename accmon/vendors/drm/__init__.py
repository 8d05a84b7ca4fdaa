"""What the vendors with a DRM driver in Linux share: AMD and Intel. It is no vendor itself.

This file finds their cards, and is all that a machine without one imports.
"""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system import pci
from accmon.system.files import list_directory, read_text, system_path
from accmon.vendors.base import Reader, Readings

if TYPE_CHECKING:
    from accmon.vendors.drm.poller import DrmPoller

_CLASS = "/sys/class/drm"
_LOOK_AGAIN_SECONDS = 15.0


class DrmCard(Struct, frozen=True):
    """Finding one reads only what the kernel holds, and so does not wake it."""

    # Such as 0000:2f:00.0, and 1002:744c.
    address: str
    pci_id: str
    driver: str
    # The PCI function's real folder, below those of its bridges.
    path: str
    # The folder of its cardN.
    primary: str
    # The names of its files in /dev/dri.
    nodes: tuple[str, ...]
    hwmon: str | None

    @property
    def bus_id(self) -> str:
        return pci.Function(self.address).bus_id

    @property
    def render_node(self) -> str | None:
        return next((each for each in self.nodes if each.startswith("render")), None)


def _primaries() -> list[str]:
    names = list_directory(system_path(_CLASS))
    return [name for name in names if name.startswith("card") and name[4:].isdigit()]


def find_cards(drivers: tuple[str, ...]) -> list[DrmCard]:
    """In the bus's order."""
    cards = filter(None, (_card(name, drivers) for name in _primaries()))
    return sorted(cards, key=lambda card: (len(card.address), card.address))


def _card(name: str, drivers: tuple[str, ...]) -> DrmCard | None:
    primary = system_path(f"{_CLASS}/{name}")
    lines = (read_text(f"{primary}/device/uevent") or "").splitlines()
    facts = dict(line.partition("=")[::2] for line in lines)
    # Each MI300 adds seven cards that are no PCI function.
    if facts.get("DRIVER") not in drivers or "PCI_SLOT_NAME" not in facts:
        return None
    path = os.path.realpath(f"{primary}/device")
    nodes = {name, *(each for each in list_directory(f"{path}/drm") if each.startswith("renderD"))}
    hwmon = next((f"{path}/hwmon/{each}" for each in list_directory(f"{path}/hwmon")), None)
    identity = facts["PCI_SLOT_NAME"], facts.get("PCI_ID", "").lower(), facts["DRIVER"]
    return DrmCard(*identity, path, primary, tuple(sorted(nodes)), hwmon)


class DrmReader(Reader):
    """Watches for a vendor's cards, and has its poller read them once there are some."""

    def __init__(
        self,
        name: str,
        drivers: tuple[str, ...],
        is_integrated: Callable[[DrmCard], bool],
        open_poller: Callable[[Settings], "DrmPoller"],
        settings: Settings,
    ) -> None:
        self._name, self._drivers, self._is_integrated = name, drivers, is_integrated
        self._open_poller, self._settings = open_poller, settings
        self._poller: DrmPoller | None = None
        self._wants_integrated = False
        self._primaries: list[str] | None = None
        self._look_at = 0.0
        self._cards: list[DrmCard] = []
        self._without_cards = Readings(Backend(name, "absent"))

    def include_integrated(self) -> None:
        if not self._wants_integrated:
            self._wants_integrated, self._primaries, self._look_at = True, None, 0.0

    def read(self) -> Readings:
        self._look()
        if not self._cards:
            return self._without_cards
        self._poller = self._poller or self._open_poller(self._settings)
        return self._poller.read(self._cards, self._without_cards.leaves_out_integrated)

    def _look(self) -> None:
        primaries, now = _primaries(), time.monotonic()
        # A card gets its hwmon folder a moment after it appears.
        is_incomplete = now >= self._look_at and any(not card.hwmon for card in self._cards)
        if primaries != self._primaries or is_incomplete:
            found = find_cards(self._drivers)
            self._cards = [c for c in found if self._wants_integrated or not self._is_integrated(c)]
            leaves_out = len(self._cards) < len(found)
            detail = f"no GPU under the {' or '.join(self._drivers)} driver"
            if leaves_out:
                detail = f"an integrated GPU is left out, which --vendor {self._name} shows"
            status = Backend(self._name, "absent", detail)
            self._without_cards = Readings(status, leaves_out_integrated=leaves_out)
        self._primaries = primaries
        if now >= self._look_at:
            self._look_at = now + _LOOK_AGAIN_SECONDS
