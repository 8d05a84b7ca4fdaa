"""The cards on the PCI bus, against those that the driver lists."""

import os
import re
from collections.abc import Iterator

from accmon import system
from accmon.formatting.words import named, plural
from accmon.model.checks import Fix, Request, Result, as_root
from accmon.model.snapshot import Device, Snapshot
from accmon.system import pci
from accmon.vendors.judging import about
from accmon.vendors.nvidia import machine
from accmon.vendors.nvidia.checks.gpus import gpus_of

# PCI device ids rise with the generation, and Blackwell's start here.
_FIRST_OPEN_ONLY_DEVICE = 0x2900
INSTALL_OPEN_MODULE = as_root(
    "Install the driver's open kernel modules (nvidia-open, or nvidia-driver-NNN-open), and reboot."
)


def compare_with_driver(snapshot: Snapshot, request: Request) -> Iterator[Result]:
    cards, listed = machine.cards(), gpus_of(snapshot)
    if snapshot.host.state != "ok":
        yield Result("skip", "The driver gave no list to compare with the PCI bus.")
        return
    if not cards:
        if listed:
            yield Result("skip", "The PCI bus shows no NVIDIA card to compare with.")
        return
    gpu_of = {pci.at(gpu.bus_id): gpu for gpu in listed if gpu.bus_id}
    absent = [card for card in cards if card not in gpu_of]
    # The row of a sleeping GPU comes from the bus, and not from the driver.
    asleep = {card: gpu for card, gpu in gpu_of.items() if gpu.state == "asleep"}
    # A GPU that cannot be opened has a row, but no address.
    nameless = [gpu for gpu in listed if gpu.bus_id is None]
    unbound = [card for card in (*absent, *asleep) if card.asleep and card.driver is None]
    if unbound:
        yield about([asleep[card] for card in unbound if card in asleep], _no_driver(unbound))
    if too_new := _need_the_open_module([*absent, *asleep]):
        summary = (
            f"The card at {_addresses(too_new)} is a Blackwell or later, which works only with "
            "NVIDIA's open kernel module, and the proprietary one is loaded."
        )
        rows = [asleep[card] for card in too_new if card in asleep]
        yield about(rows, Result("warn", summary, INSTALL_OPEN_MODULE, "stops"))
    unexplained = [card for card in absent if card not in (*unbound, *too_new)]
    if len(unexplained) > len(nameless):
        yield _not_listed(unexplained, listed)
    elif unexplained:
        yield Result("skip", f"{named(nameless)}: no address to compare with the PCI bus.")
    elif unasked := [gpu for card, gpu in asleep.items() if card not in (*unbound, *too_new)]:
        yield Result("skip", f"{named(unasked)}: asleep, so the driver was not asked for it.")
    else:
        yield Result(
            "pass", f"The driver lists each of the bus's {plural(len(cards), 'NVIDIA card')}."
        )


def is_given_only_some(listed: list[Device]) -> bool:
    """A container or a batch job sees the whole bus, but not every GPU."""
    return bool(listed) and (system.in_container() or "SLURM_JOB_ID" in os.environ)


def _addresses(cards: list[pci.Function]) -> str:
    return ", ".join(card.address for card in cards)


def _no_driver(cards: list[pci.Function]) -> Result:
    fix = as_root(
        "Install the NVIDIA driver, or run `modprobe nvidia`. On a laptop, also leave its "
        "integrated-only mode."
    )
    summary = f"The NVIDIA card at {_addresses(cards)} is suspended, with no driver bound to it."
    return Result("warn", summary, fix, "stops")


def _need_the_open_module(cards: list[pci.Function]) -> list[pci.Function]:
    module = machine.kernel_module()
    if module is None or module.is_open:
        return []
    ids = {card: card.read("device") or "" for card in cards if card.driver in (None, "nvidia")}
    return [
        card
        for card, id in ids.items()
        if re.fullmatch("0x[0-9a-f]{4}", id) and int(id, 16) >= _FIRST_OPEN_ONLY_DEVICE
    ]


def _not_listed(absent: list[pci.Function], listed: list[Device]) -> Result:
    where = ", ".join(f"{card.address} ({card.driver or 'no driver bound'})" for card in absent)
    count = plural(len(absent), "NVIDIA card")
    seen = f"The PCI bus has {count} that the driver does not list: {where}."
    if all(card.driver in ("vfio-pci", "pci-stub") for card in absent):
        return Result("note", f"{seen} That is how a card is set aside for a virtual machine.")
    if is_given_only_some(listed):
        return Result("note", f"{seen} A container or a batch job sees only what it was given.")
    fix = Fix(
        "Look for NVRM lines in the kernel log. Check its power cables, and that the driver's "
        "branch supports it.",
        needs_root=True,
        in_container="Recreate the container with --gpus all, and with `compute,utility` as its "
        "NVIDIA_DRIVER_CAPABILITIES.",
        in_slurm_job="Ask Slurm for a GPU, as with --gres=gpu:1.",
    )
    return Result("warn", f"{seen} It cannot be watched, and most likely not used.", fix)
