"""How a program is limited to some of a vendor's devices."""

from collections.abc import Mapping, Sequence

from accmon.errors import Failure
from accmon.model.device import Device

# Changes to an environment. None removes the variable.
Variables = dict[str, str | None]


class Selector:
    """This one is for a vendor with no way to do it: a program gets all of its devices, or none."""

    def __init__(self, devices: Sequence[Device], environment: Mapping[str, str]) -> None:
        """`devices` are all of this vendor's, before any filter. `environment` is the caller's."""
        self.devices, self.environment = devices, environment

    def visible(self) -> list[Device] | None:
        """The devices to which the environment limits a program. None where it sets no limit."""
        return None

    def hiding_variables(self) -> str | None:
        """The names of those that set that limit, where the vendor has several."""
        return None

    def why_closed(self, device: Device) -> str | None:
        """Why this user's programs cannot open a device that accmon can list."""
        return "not open to this user" if device.state == "denied" else None

    def variables_for(self, chosen: Sequence[Device]) -> Variables:
        """What gives a program just these, in this order. Raises Failure where nothing does."""
        own = self.visible() or self.devices
        if len(chosen) < len(own):
            raise Failure(
                f"a command cannot be limited to some of these {own[0].kind.upper()}s: "
                f"ask for all {len(own)}"
            )
        return {}

    def caveat(self, chosen: Sequence[Device]) -> str | None:
        """What to do, where accmon's indices in the usual variable may select other devices."""
        return None
