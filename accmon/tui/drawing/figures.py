"""A device's name, state and readings, as the pieces of text that all of its forms share."""

import re
from collections.abc import Iterator
from functools import lru_cache

from accmon import vendors
from accmon.accounts.events import HOT_CELSIUS
from accmon.accounts.hosts import percent_of
from accmon.formatting import units
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import NEARLY_FULL_PERCENT
from accmon.tui.drawing.lines import ACCENT, BAD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.drawing.notes import has_failed

_WARM_CELSIUS = HOT_CELSIUS - 5
# The maker, how a card is mounted and its kind of memory matter less than its model and size.
_LESSER_WORDS = re.compile(r"^(AMD (Instinct |Radeon (?=RX))?|Intel )|[- ](SXM\d?|PCIE|HBM\de?)\b")
AVAILABILITY_STYLES = {
    "free": lines.FREE,
    "busy": PLAIN,
    "held": lines.HELD,
    "allocated": ACCENT,
    "unusable": lines.ALERT,
}


def short_name(device: Device) -> str:
    return clean(device.name).removeprefix("NVIDIA ").removeprefix("GeForce ") or "?"


def model_name(device: Device) -> str:
    return _without_lesser_words(short_name(device))


@lru_cache(maxsize=32)
def _without_lesser_words(name: str) -> str:
    return _LESSER_WORDS.sub("", name)


def title_style(device: Device, selected: bool) -> str:
    if selected:
        return lines.SELECTED
    return lines.ALERT if has_failed(device) else lines.TITLE


def availability(device: Device) -> Line:
    """A failure says more than that the device is unusable."""
    if has_failed(device):
        return span(clean(device.state), lines.ALERT)
    return span(clean(device.availability), AVAILABILITY_STYLES.get(device.availability, DIM))


def temperature(celsius: float | None, cells: int = 0) -> Line:
    text = units.celsius(celsius).rjust(cells)
    if celsius is None or celsius < _WARM_CELSIUS:
        return span(text)
    return span(text, WARN if celsius < HOT_CELSIUS else BAD)


def power(device: Device, with_limit: bool) -> Line:
    """As wide as it is at the limit, so that what is beside it stays in its place."""
    limit = device.power_limit_watts
    cells = len(units.power_of(limit, limit if with_limit else None))
    return span(units.power_of(device.power_watts, limit if with_limit else None).rjust(cells))


def sensors(device: Device, with_limit: bool = True) -> Line:
    heat, has_power = temperature(device.temperature_celsius), device.can_report("power_watts")
    return lines.apart(
        (
            heat if device.can_report("temperature_celsius") else EMPTY,
            span("package", DIM) if device.integrated and with_limit and has_power else EMPTY,
            power(device, with_limit) if has_power else EMPTY,
        )
    )


def free_memory(device: Device) -> int | None:
    """An older accmon does not report it, and then what the driver reserves counts as free."""
    used, total = device.memory_used_bytes, device.memory_total_bytes
    is_older = device.missing.get("memory_free_bytes", "unreported") == "unreported"
    if device.memory_free_bytes is None and is_older and used is not None and total:
        return max(total - used, 0)
    return device.memory_free_bytes


def gibibytes(size: int | None) -> str:
    if size is None:
        return units.number(None)
    return f"{size / (1 << 30):.{1 if size < 99.9 * (1 << 30) else 0}f}"


def memory_title(device: Device) -> str:
    return "Shared" if device.memory_shared else vendors.labels_of(device).short_memory


def free_figure(used: int | None, total: int | None, free: int | None) -> Line:
    """In GiB."""
    is_nearly_full = (percent_of(used, total) or 0) >= NEARLY_FULL_PERCENT
    return span(gibibytes(free).rjust(4), WARN if is_nearly_full else PLAIN)


def facts(device: Device) -> Iterator[Line]:
    """What else is worth a place, the most wanted first. What is unknown or usual is left out."""
    for label, percent in (
        ("SM", device.sm_activity_percent),
        ("tensor", device.tensor_activity_percent),
        ("fan", device.fan_percent),
        ("enc", device.encoder_percent or None),
        ("dec", device.decoder_percent or None),
    ):
        if percent is not None:
            yield lines.labelled(label, units.percent(percent).rjust(3))
    if device.compute_mode not in (None, "default"):
        yield span(units.text(device.compute_mode), ACCENT)
    if device.sm_clock_hertz is not None:
        yield span(units.hertz(device.sm_clock_hertz).rjust(8), DIM)
    for label, received, sent in (
        ("PCIe", device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        ("NVLink", device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    ):
        if received is not None and sent is not None and device.availability != "free":
            yield span(f"{label} {units.rate(received + sent):>10}", DIM)
    loads = [each.utilization_percent for each in device.instances if not device.partitions]
    if any(load is not None for load in loads):
        yield lines.labelled("cores", " ".join(map(units.percent, loads)))
    if device.memory_bandwidth_percent is not None and not device.can_report("power_watts"):
        label = f"{vendors.labels_of(device).short_memory} bandwidth"
        yield lines.labelled(label, units.percent(device.memory_bandwidth_percent))
    if device.hlo_queue_size is not None:
        yield lines.labelled("HLO queue", units.number(device.hlo_queue_size))
    if device.idle_seconds:
        yield lines.labelled("idle", units.duration(device.idle_seconds))
