"""Writes amdgpu's gpu_metrics. Each table is given as its C struct is, field after field, so that
the offsets in accmon are checked against a compiler's rules and not against themselves."""

import ctypes
import struct
from functools import cache

_TYPES = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
_HEADER = "u16 size; u8 format revision; "
_RADEON = (
    "u16 edge junction memory_celsius vr*3 utilization memory_percent video_load watts; "
    "u64 energy time; "
    "u16 mean_clocks*7 clock soc_clock memory_clock video_clocks*4; u32 chip_throttle; "
    "u16 fan lanes speed padding; u32 load_sum memory_load_sum; u16 hbm*4"
)
_MI300 = "u16 junction memory_celsius vr watts utilization memory_percent; "
_LINKS = (
    "u32 clock_locks; u16 lanes speed xgmi_width xgmi_speed; u32 load_sum memory_load_sum; "
    "u64 pcie*5; u32 naks*2; u64 xgmi_read*8 xgmi_written*8; "
)
_CLOCKS = "u64 firmware_time; u16 clock*8 other_clocks*12 memory_clock "
_COUNTS = "u64 energy time; u32 samples throttled*5; "
_PARTITION = "u32 busy*8; u16 jpeg*32 video*4; u64 busy_sum*8"
_PARTITIONS = {
    (1, 6): _PARTITION,
    (1, 7): f"{_PARTITION} below_limit*8",
    (1, 8): "u32 busy*8; u16 jpeg*40 video*4; u64 busy_sum*8 below_limit*32",
}
_LATER = f"{_MI300}u64 bandwidth; {_COUNTS}{_LINKS}u16 xgmi_status*8 padding; {_CLOCKS}count; "
_LATER += "xcp parts*8; u32 end"
_TABLES = {
    (1, 1): _RADEON,
    (1, 2): f"{_RADEON}; u64 firmware_time",
    (1, 3): f"{_RADEON}; u64 firmware_time; u16 volts*4; u64 throttle_bits",
    (1, 4): f"{_MI300}u16 video*4; u64 energy time; u32 chip_throttle; "
    f"{_LINKS.replace('u32 naks*2; ', '')}{_CLOCKS}padding",
    (1, 5): f"{_MI300}u16 video*36; u64 energy time; u32 chip_throttle; {_LINKS}{_CLOCKS}padding",
    (1, 6): f"{_MI300}{_COUNTS}{_LINKS}{_CLOCKS}count; xcp parts*8; u32 end",
    (1, 7): _LATER,
    (1, 8): _LATER,
    (2, 2): "u16 others*58; u64 throttle_bits",
    (3, 0): "u16 others*112; u32 throttled*7 filter*2",
}
# For 1.9, each field's id and type.
_TAGS = {
    "junction": (0, "H"),
    "memory_celsius": (1, "H"),
    "vr": (2, "H"),
    "watts": (3, "H"),
    "utilization": (4, "H"),
    "memory_percent": (5, "H"),
    "energy": (7, "Q"),
    "samples": (9, "I"),
    **{f"throttled{n}": (10 + n, "I") for n in range(5)},
    "lanes": (16, "H"),
    "speed": (17, "H"),
    "clock": (33, "H"),
    "memory_clock": (37, "H"),
    "dies": (40, "I"),
}


def _structure(declaration, types):
    fields = []
    for statement in declaration.split(";"):
        kind, *names = statement.split()
        for name, _, count in (each.partition("*") for each in names):
            fields.append((name, types[kind] * int(count) if count else types[kind]))
    return type("Table", (ctypes.LittleEndianStructure,), {"_fields_": fields})


@cache
def _layout(version):
    types = _TYPES | {"xcp": _structure(_PARTITIONS.get(version, _PARTITION), _TYPES)}
    return _structure(_HEADER + _TABLES.get(version, _LATER), types)


def _set(record, name, value):
    if isinstance(field := getattr(record, name), ctypes.Array):
        values = value if isinstance(value, list) else [value]
        field[: len(values)] = values
    else:
        setattr(record, name, value)


def table(version, partitions=(), **values):
    """What is not given is "not available". `partitions` has the load of each one's dies.

    A revision that is not known gets the fields of the latest, which accmon must not guess.
    """
    if version == (1, 9):
        return _self_describing(values | {"dies": [load for each in partitions for load in each]})
    layout = _layout(version)
    record = layout.from_buffer_copy(b"\xff" * ctypes.sizeof(layout))
    values |= {"size": ctypes.sizeof(layout), "format": version[0], "revision": version[1]}
    for name, value in (values | {"count": len(partitions)}).items():
        if hasattr(record, name):
            _set(record, name, value)
    for part, loads in zip(getattr(record, "parts", ()), partitions, strict=False):
        _set(part, "busy", list(loads))
    return bytes(record)


def entry(id, code, values):
    tag = len(values) | id << 10 | "BbHhIiQq".index(code) << 20
    return struct.pack(f"<Q{len(values)}{code}", tag, *values)


def described(entries):
    body = b"".join(entries)
    return struct.pack("<HBBi", 8 + len(body), 1, 9, len(entries)) + body


def _self_describing(values):
    values |= {f"throttled{n}": count for n, count in enumerate(values.get("throttled", ()))}
    lists = {name: each if isinstance(each, list) else [each] for name, each in values.items()}
    # The first has an odd length and an unknown id, as a later kernel may add.
    known = [entry(*tag, lists[name]) for name, tag in _TAGS.items() if name in lists]
    return described([entry(900, "B", [1, 2, 3]), *known])
