"""CUDA_VISIBLE_DEVICES, read as the driver reads it, and written so that it cannot be misread."""

import re
from collections.abc import Sequence

from msgspec import Struct

from accmon.errors import Failure
from accmon.model.device import Device
from accmon.vendors.nvidia import VARIABLE
from accmon.vendors.selector import Selector, Variables

_UUID_STARTS = ("GPU-", "MIG-")
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


class Selection(Struct, frozen=True):
    # The devices that CUDA gives for the value: each a position, or an id.
    devices: tuple[int | str, ...] = ()
    # The entry at which CUDA stops reading, if it does.
    bad_entry: str | None = None
    is_repeat: bool = False

    @property
    def count(self) -> int:
        return len(self.devices)


def ids_of(gpu: Device) -> list[str]:
    """Its own UUID, and those of its MIG instances."""
    return [gpu.id, *(instance.id for instance in gpu.instances)]


def select(value: str, gpus: list[Device]) -> Selection:
    """`gpus` are those that the container or cgroup allows, since indices count only them."""
    entries = [entry.strip() for entry in value.rstrip(", ").split(",")]
    chosen: list[int | str] = []
    for entry in entries:
        # A list that starts with a UUID ends at the first entry of another kind.
        is_other_kind = entries[0].startswith(_UUID_STARTS) and entry[:4] != entries[0][:4]
        device = None if is_other_kind else _device_of(entry, gpus)
        if device is None:
            return Selection(tuple(chosen), entry)
        if device in chosen:
            return Selection((), entry, is_repeat=True)
        chosen.append(device)
    return Selection(tuple(chosen))


def _device_of(entry: str, gpus: list[Device]) -> int | str | None:
    if match := re.match(r"\+?([0-9]{1,9})", entry):
        count = sum(len(gpu.instances) or 1 for gpu in gpus)
        return int(match[1]) if int(match[1]) < count or not gpus else None
    if not entry.startswith(_UUID_STARTS):
        return None
    ids = [id for gpu in gpus for id in ids_of(gpu)]
    # Before driver 470, an instance was MIG-GPU-uuid/1/0.
    start = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    matches = [id for id in ids if id.lower().startswith(start.lower())]
    if len(matches) == 1:
        return matches[0] if start == entry else entry
    all_are_known = bool(gpus) and all(gpu.state == "ok" for gpu in gpus)
    return None if matches or all_are_known else entry


class CudaSelector(Selector):
    def visible(self) -> list[Device] | None:
        """Indices are taken in the bus's order, as schedulers and people mean them."""
        if (value := self.environment.get(VARIABLE)) is None:
            return None
        # CUDA does not count a GPU that this user may not open.
        counted = [gpu for gpu in self.devices if gpu.state != "denied"]
        named = select(value, counted).devices
        return [
            gpu
            for position, gpu in enumerate(counted)
            if position in named or any(id in named for id in ids_of(gpu))
        ]

    def variables_for(self, chosen: Sequence[Device]) -> Variables:
        # UUIDs cannot be mistaken, but many programs take each entry for a number.
        if self._counts_as_we_do():
            names = [str(gpu.index) for gpu in chosen]
        elif all(gpu.id.startswith("GPU-") for gpu in chosen):
            names = [gpu.id for gpu in chosen]
        else:
            raise Failure("the driver gives no UUID for a GPU, and CUDA's number for it is unsure")
        return {VARIABLE: ",".join(names), _ORDER: _BY_BUS}

    def caveat(self, chosen: Sequence[Device]) -> str | None:
        if not self._counts_as_we_do():
            ids = ",".join(gpu.id for gpu in chosen)
            return f"CUDA may number these GPUs otherwise: use {VARIABLE}={ids}"
        are_unlike = len({gpu.name for gpu in self.devices if gpu.state == "ok"}) > 1
        if are_unlike and self.environment.get(_ORDER) != _BY_BUS:
            return f"the GPUs differ, so CUDA takes these numbers only with {_ORDER}={_BY_BUS}"
        return None

    def _counts_as_we_do(self) -> bool:
        """Whether CUDA, told to go by the bus, is sure to give each GPU the index that it has here.

        It may skip a GPU that is faulty or in MIG mode, and an MPS server renumbers them all.
        """
        addresses = [gpu.bus_id or "" for gpu in self.devices]
        return (
            all(gpu.state in ("ok", "asleep") and not gpu.mig_enabled for gpu in self.devices)
            and [gpu.index for gpu in self.devices] == list(range(len(addresses)))
            and addresses == sorted(addresses)
            and "CUDA_MPS_PIPE_DIRECTORY" not in self.environment
        )
