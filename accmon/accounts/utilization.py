"""What a device's own figures say about one tick, and whether its processes account for that."""

from collections.abc import Sequence

from accmon.model.device import Device
from accmon.model.snapshot import Process

# A desktop's drawing is not always booked to a process.
DESKTOP_PERCENT = 10
# A browser or a desktop's helper is in the compute list too, and holds less than this.
DESKTOP_BYTES = 2 << 30
# Shares are sampled, and add up only roughly. Beyond this much, the gap is clearly somebody's work.
CLEAR_WORK_PERCENT = 30
# An idle card stays far below these.
_COPYING_BYTES_PER_SECOND = 1 << 30
_COPYING_MEMORY_PERCENT = 10


def is_explained(utilization: float, booked: float, has_desktop: bool) -> bool:
    """Whether the shares that are `booked` to processes account for the device's utilisation."""
    if booked:
        return utilization - booked <= DESKTOP_PERCENT + booked / 3
    return utilization <= (DESKTOP_PERCENT if has_desktop else 0)


def device_utilization(device: Device, fresh: bool) -> tuple[float | None, float | None]:
    """Mean and peak. The sample buffer counts only if `fresh`: all of it is about this tick."""
    now = device.utilization_percent
    if not fresh:
        return now, now
    mean = now if device.utilization_mean_percent is None else device.utilization_mean_percent
    return mean, None if mean is None else max(device.utilization_peak_percent or 0, now or 0, mean)


def video_percent(device: Device) -> float:
    """The encoder's or the decoder's, which the device's utilisation leaves out."""
    return max(device.encoder_percent or 0, device.decoder_percent or 0)


def works_without_kernels(device: Device, rows: Sequence[Process]) -> bool:
    """Whether it handles video or moves data, while none of its processes has a share."""
    if any(row.utilization_percent or row.utilization_peak_percent for row in rows):
        return False
    traffic = (
        *(device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        *(device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    )
    if video_percent(device) or max(each or 0 for each in traffic) >= _COPYING_BYTES_PER_SECOND:
        return True
    # Refreshing a screen reads memory all the time.
    has_screen = device.display_active or any("G" in row.type for row in rows)
    return not has_screen and (device.memory_bandwidth_percent or 0) >= _COPYING_MEMORY_PERCENT


def unclaimed_percent(device: Device, rows: Sequence[Process]) -> float:
    """The work that stands beyond the shares of the device's processes, or 0 if they explain it."""
    utilization, _ = device_utilization(device, fresh=True)
    booked = 0.0
    for row in rows:
        if (
            row.utilization_percent is None
            and row.missing.get("utilization_percent") != "no_samples"
        ):
            # The driver measures no process, so this one may well be the cause.
            return 0
        booked += row.utilization_percent or row.utilization_peak_percent or 0
    has_desktop = any("G" in row.type for row in rows)
    return (
        0
        if not utilization or is_explained(utilization, booked, has_desktop)
        else utilization - booked
    )
