"""Which cards this process could use. Nothing here opens a node, since that wakes its card."""

import os
import sys
from collections.abc import Sequence

from accmon.system.files import list_directory, system_path
from accmon.vendors.drm import Card

_DRM_MAJOR = 226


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


def given(cards: Sequence[Card]) -> list[Card]:
    """sysfs shows a container every card of the host. One with no node at all can still watch."""
    nodes = local_nodes()
    return [card for card in cards if card.render_node in nodes] or list(cards)
