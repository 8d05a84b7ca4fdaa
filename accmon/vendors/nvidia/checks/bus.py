"""The cards on the PCI bus, against those that the driver lists."""

import os

from accmon import system
from accmon.formatting.devices import named
from accmon.formatting.text import plural
from accmon.model.checks import Result
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.vendors.nvidia import machine
from accmon.vendors.nvidia.checks.gpus import gpus_of


def compare_with_driver(snapshot: Snapshot) -> Result | None:
    cards, listed = machine.cards(), gpus_of(snapshot)
    if snapshot.host.state != "ok":
        return Result("skip", "The driver gave no list to compare with the PCI bus.")
    if not cards:
        return (
            Result("skip", "The PCI bus shows no NVIDIA card to compare with.") if listed else None
        )
    addresses = {pci.at(gpu.bus_id).address for gpu in listed if gpu.bus_id}
    absent = [card for card in cards if card.address not in addresses]
    if not absent:
        if unasked := [gpu for gpu in listed if gpu.state == "asleep"]:
            return Result("skip", f"{named(unasked)}: asleep, so the driver was not asked for it.")
        count = plural(len(cards), "NVIDIA card")
        return Result("pass", f"The driver lists each of the bus's {count}.")
    # A GPU that cannot be opened has a row, but no address.
    nameless = [gpu for gpu in listed if gpu.bus_id is None]
    if len(absent) <= len(nameless):
        return Result("skip", f"{named(nameless)}: no address to compare with the PCI bus.")
    where = ", ".join(f"{card.address} ({card.driver or 'no driver bound'})" for card in absent)
    count = plural(len(absent), "NVIDIA card")
    seen = f"The PCI bus has {count} that the driver does not list: {where}."
    if all(card.driver in ("vfio-pci", "pci-stub") for card in absent):
        return Result("note", f"{seen} That is how a card is set aside for a virtual machine.")
    if listed and (system.in_container() or "SLURM_JOB_ID" in os.environ):
        return Result("note", f"{seen} A container or a batch job sees only what it was given.")
    return Result(
        "warn",
        f"{seen} No job can use such a card.",
        "Look for NVRM lines in the kernel log. Check its power cables, and that the driver's "
        "branch supports it.",
    )
