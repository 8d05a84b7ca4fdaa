"""What AMD's and Intel's selectors share: their runtimes number devices in ways of their own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from accmon.errors import Failure
from accmon.model.device import Device
from accmon.vendors.drm import Card, find_cards
from accmon.vendors.selector import Selector


class DrmSelector(Selector, ABC):
    drivers: tuple[str, ...]
    # As a sentence spells it, and the variable that limits it to some devices.
    runtime: str
    variable: str

    @abstractmethod
    def _value_for(self, chosen: Sequence[Device]) -> str:
        """The variable's value that gives a program just these."""

    @cached_property
    def _cards(self) -> list[Card]:
        return find_cards(self.drivers)

    def _is_here(self, device: Device) -> bool:
        """A simulated device is not."""
        return any(card.bus_id == device.bus_id for card in self._cards)

    def _unlisted(self, device: Device) -> Failure:
        return Failure(f"{self.runtime} does not list {device.label}; `accmon doctor` says why")

    def caveat(self, chosen: Sequence[Device]) -> str | None:
        value = self._value_for(chosen)
        if value in ("", ",".join(str(each.index) for each in chosen)):
            return None
        return f"{self.runtime} numbers these GPUs otherwise: use {self.variable}={value}"
