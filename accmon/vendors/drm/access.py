"""Which cards a program here could use, and how it is limited to some of them.

Nothing here opens a node, since that wakes its card.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from accmon.errors import Failure
from accmon.model.device import Device
from accmon.system.files import list_directory, system_path
from accmon.vendors.drm import DrmCard, find_cards
from accmon.vendors.selector import Selector

_DRM_MAJOR = 226


class DrmSelector(Selector, ABC):
    """AMD's and Intel's runtimes number devices in ways of their own."""

    drivers: tuple[str, ...]
    # As a sentence spells it, and the variable that limits it to some devices.
    runtime: str
    variable: str

    @abstractmethod
    def _value_for(self, chosen: Sequence[Device]) -> str:
        """The variable's value that gives a program just these."""

    @cached_property
    def _cards(self) -> list[DrmCard]:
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


def given(cards: Sequence[DrmCard]) -> list[DrmCard]:
    """sysfs shows a container every card of the host. One with no node at all can still watch."""
    nodes = local_nodes()
    return [card for card in cards if card.render_node in nodes] or list(cards)


def local_nodes() -> dict[str, str]:
    """By the kernel's name, such as renderD129, the path of each node that is here."""
    folder = system_path("/dev/dri")
    paths = {name: f"{folder}/{name}" for name in list_directory(folder)}
    return {node_name(path, name): path for name, path in paths.items()}


def node_name(path: str, given_name: str) -> str:
    """The kernel's name for it: a container may have been given renderD129 as renderD128."""
    if sys.platform == "win32":
        return given_name
    try:
        device = os.stat(path).st_rdev
    except OSError:
        return given_name
    if os.major(device) != _DRM_MAJOR:
        return given_name
    return f"{'renderD' if given_name.startswith('renderD') else 'card'}{os.minor(device)}"


def may_open(path: str | None) -> bool:
    """This misses a refusal by the device cgroup."""
    return path is not None and os.access(path, os.R_OK | os.W_OK)
