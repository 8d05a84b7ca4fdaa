"""KFD's topology: the GPUs as ROCm sees them. Reading it wakes none."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from accmon.system.files import list_directory, read_text, system_path
from accmon.vendors.drm import Card, access

FOLDER = "/sys/class/kfd/kfd"
NODE = "/dev/kfd"

_MOST_DIGITS = 20


class Node(Struct, frozen=True):
    """A GPU, or one partition of it. Each is a device to ROCm."""

    number: int
    card: Card
    partition: int
    # What the files under proc/ call it.
    gpu_id: str
    # Such as renderD129.
    render_node: str
    # Such as gfx942.
    target: str | None
    unique_id: int
    hive: int
    dies: int
    memory_bytes: int | None


class Topology(Struct, frozen=True):
    # In ROCm's order.
    nodes: tuple[Node, ...] = ()
    # Whether some node could not be read, as where the device cgroup hides its GPU.
    hides_some: bool = False

    def nodes_of(self, card: Card) -> list[Node]:
        return [node for node in self.nodes if node.card == card]

    def rocm_devices(self) -> list[Node]:
        """What ROCR_VISIBLE_DEVICES counts: those whose render node this process may open."""
        here = access.local_nodes()
        return [node for node in self.nodes if access.may_open(here.get(node.render_node))]


def _properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.splitlines())
    return {
        key: int(value)
        for key, _, value in pairs
        if value.isascii() and value.isdigit() and len(value) <= _MOST_DIGITS
    }


def target_name(version: int) -> str | None:
    """90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def read_topology(cards: Sequence[Card], read: Callable[[str], object] = read_text) -> Topology:
    """`read` gives a file's text, or anything else where it cannot."""
    folder = system_path(f"{FOLDER}/topology/nodes")
    by_address = {card.address: card for card in cards}
    nodes, hides_some = [], False
    for number in sorted(int(name) for name in list_directory(folder) if name.isdecimal()):
        if not isinstance(text := read(f"{folder}/{number}/properties"), str):
            hides_some = True
            continue
        facts = _properties(text)
        location = facts.get("location_id", 0)
        slot = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
        # A partition's number stands where the function's would.
        exact = by_address.get(f"{slot}.{location & 7}")
        if not facts.get("simd_count") or not (card := exact or by_address.get(f"{slot}.0")):
            continue
        gpu_id, bank = (
            read(f"{folder}/{number}/{n}") for n in ("gpu_id", "mem_banks/0/properties")
        )
        size = _properties(bank).get("size_in_bytes") if isinstance(bank, str) else None
        nodes.append(
            Node(
                number,
                card,
                partition=0 if exact else location & 7,
                gpu_id=gpu_id if isinstance(gpu_id, str) else "",
                render_node=f"renderD{facts.get('drm_render_minor')}",
                target=target_name(facts.get("gfx_target_version", 0)),
                unique_id=facts.get("unique_id", 0),
                hive=facts.get("hive_id", 0),
                dies=facts.get("num_xcc") or 1,
                memory_bytes=size if size and size < 1 << 62 else None,
            )
        )
    return Topology(tuple(nodes), hides_some)
