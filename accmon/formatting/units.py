"""Readings as people read them. Unknown is always a dash."""

from collections.abc import Callable, Iterable
from typing import Any

from accmon.formatting.text import DASH
from accmon.model.metrics import unit_of
from accmon.model.text import clean

BLOCKS = "▁▂▃▄▅▆▇█"
_BINARY_UNITS = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return DASH
    # Rounding a little work down to 0 would read as none at all.
    return f"<1{suffix}" if 0 < value <= 0.5 else f"{value:.0f}{suffix}"


def percent(value: float | None) -> str:
    return number(value, "%")


def celsius(value: float | None) -> str:
    return number(value, "°C")


def watts(value: float | None) -> str:
    return number(value, " W")


def hertz(value: float | None) -> str:
    return DASH if value is None else f"{value / 1e6:.0f} MHz"


def size(value: float | None) -> str:
    if value is None:
        return DASH
    for unit, scale in _BINARY_UNITS:
        if value >= scale:
            return f"{value / scale:.{1 if scale >= 1 << 30 else 0}f} {unit}"
    return f"{value:.0f} B"


def gibibytes(value: float | None, cells: int | None = None) -> str:
    """With no unit. It loses its decimal if that would not fit in `cells`."""
    if value is None:
        return DASH
    if 0 < (amount := value / (1 << 30)) < 0.05:
        return "<0.1"
    return f"{amount:.0f}" if cells and len(f"{amount:.1f}") > cells else f"{amount:.1f}"


def in_gibibytes(value: float | None) -> str:
    return DASH if value is None else f"{gibibytes(value)} GiB"


def rate(value: float | None) -> str:
    return DASH if value is None else size(value) + "/s"


def used_of(used: float | None, total: float | None) -> str:
    """Two sizes in the larger one's unit, such as 31.0/40.0 GiB."""
    if total is None:
        return size(used)
    unit, scale = _BINARY_UNITS[1 if total >= 1 << 30 else 2]
    digits = 1 if 1 << 30 <= total < 100 << 30 else 0
    left = DASH if used is None else f"{used / scale:.{digits}f}"
    return f"{left}/{total / scale:.{digits}f} {unit}"


def power_of(draw: float | None, limit: float | None) -> str:
    return watts(draw) if limit is None else f"{number(draw)}/{limit:.0f} W"


def energy(joules: float | None) -> str:
    if joules is None:
        return DASH
    hours = joules / 3600
    if hours < 1:
        return "<0.01 Wh" if 0 < hours <= 0.005 else f"{hours:.2f} Wh"
    return f"{hours:.1f} Wh" if hours < 1000 else f"{hours / 1000:.2f} kWh"


def duration(seconds: float | None) -> str:
    """A length of time in its two largest units."""
    if seconds is None:
        return DASH
    if 0 < seconds < 1:
        return f"{seconds * 1e3:.3g}ms" if seconds < 0.9995 else "1s"
    whole = max(round(seconds), 0)
    for large, small, scale, step in (
        ("d", "h", 86400, 3600),
        ("h", "m", 3600, 60),
        ("m", "s", 60, 1),
    ):
        if whole >= scale:
            rest = whole % scale // step
            return f"{whole // scale}{large}" + (f" {rest}{small}" if rest else "")
    return f"{whole}s"


def text(value: object) -> str:
    if value is None:
        return DASH
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return clean(", ".join(value)) or "none"
    return clean(str(value))


# The type of the value depends on the metric.
_Formatter = Callable[[Any], str]

_BY_UNIT: dict[str, _Formatter] = {
    "bytes_per_second": rate,
    "bytes": size,
    "percent": percent,
    "celsius": celsius,
    "watts": watts,
    "joules": energy,
    "hertz": hertz,
    "seconds": duration,
    "": text,
}


def by_key(key: str) -> _Formatter:
    """For any key of the JSON, which ends in its unit."""
    return _BY_UNIT[unit_of(key)]


def _block(value: float) -> str:
    """One cell of a sparkline on a fixed 0-100 scale. Only 0 gets the lowest block.

    The full block is left out, so that the sparklines of neighbouring rows do not merge.
    """
    return BLOCKS[0] if value <= 0 else BLOCKS[min(1 + int(value * 6 / 100), 6)]


def sparkline(percents: Iterable[float | None]) -> str:
    return "".join(" " if value is None else _block(value) for value in percents)
