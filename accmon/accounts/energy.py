"""The energy of each tick, from a device's counter, power and limit, held against each other."""

import math
from collections.abc import Mapping

from msgspec import Struct

from accmon.accounts.load import CLEAR_WORK_PERCENT
from accmon.model.device import Device
from accmon.model.metrics import Missing, with_readings

# A card may pass its limit for a moment, by up to twice. Some laptops report 17 times theirs.
_MOST_TIMES_LIMIT = 3
# No counter's steps are this far apart.
_STUCK_SECONDS, _STUCK_JOULES = 5.0, 100.0
_INVALID = Missing("invalid")


class _Standstill(Struct):
    """Since a counter last moved: how long, and the energy that was taken from the power."""

    seconds: float = 0.0
    joules: float = 0.0


class EnergyMeter:
    def __init__(self) -> None:
        # By device id, for the last tick. A device whose energy is unknown is left out.
        self.joules: dict[str, float] = {}
        self._standstills: dict[str, _Standstill] = {}
        self._too_fast: set[str] = set()

    def add(
        self, devices: tuple[Device, ...], before: Mapping[str, Device], seconds: float
    ) -> tuple[Device, ...]:
        """Takes a tick of `seconds`. Returns the devices without a power that cannot be right."""
        if any(map(_has_impossible_power, devices)):
            devices = tuple(
                with_readings(each, {"power_watts": _INVALID})
                if _has_impossible_power(each)
                else each
                for each in devices
            )
        self.joules, self._too_fast = {}, set()
        for device in devices:
            if (joules := self._joules_of(device, before.get(device.id), seconds)) is not None:
                self.joules[device.id] = joules
        return devices

    def without_wrong_counters(self, devices: tuple[Device, ...]) -> tuple[Device, ...]:
        wrong = self._too_fast | {
            id
            for id, still in self._standstills.items()
            if still.seconds >= _STUCK_SECONDS and still.joules >= _STUCK_JOULES
        }
        if not wrong:
            return devices
        return tuple(
            with_readings(each, {"energy_joules": _INVALID}) if each.id in wrong else each
            for each in devices
        )

    def _joules_of(self, device: Device, before: Device | None, seconds: float) -> float | None:
        from_power = None if device.power_watts is None else device.power_watts * seconds
        still = self._standstills.pop(device.id, None) or _Standstill()
        if not (seconds and before) or device.energy_joules is None or before.energy_joules is None:
            return from_power
        rise = device.energy_joules - before.energy_joules
        if rise == 0:
            still.seconds += seconds
            still.joules += from_power or 0
            self._standstills[device.id] = still
        # A second is added for a counter that moves in steps, unless the power is wrong too.
        slack = 0 if device.missing.get("power_watts") == "invalid" else 1
        if rise > _most_watts(device) * (still.seconds + seconds + slack):
            self._too_fast.add(device.id)
        elif rise > 0:
            return max(rise - still.joules, 0)
        # It falls when the driver restarts.
        return from_power


def _most_watts(device: Device) -> float:
    return _MOST_TIMES_LIMIT * (device.power_limit_watts or math.inf)


def _has_impossible_power(device: Device) -> bool:
    if device.power_watts == 0:
        return (device.utilization_percent or 0) >= CLEAR_WORK_PERCENT
    return (device.power_watts or 0) > _most_watts(device)
