"""What a vendor's folder provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import Struct

from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend, Process
from accmon.vendors.selector import Selector


class Readings(Struct, frozen=True):
    """What one vendor's driver says on one tick."""

    status: Backend
    devices: tuple[Device, ...] = ()
    # With only what the driver knows. The collector adds the user, the command and the job,
    # unless the reader has already given a reason for `command`, such as "other_namespace".
    processes: tuple[Process, ...] = ()
    # For each device whose process list could not be read, the reason. The collector keeps the
    # processes that were last seen there for as long as they live.
    unread_lists: dict[str, str] = {}
    # By device id, the N of its /dev/nvidiaN or the like, by which a scheduler may name it.
    minors: dict[str, int] = {}
    # Stands in for `status` where another vendor has devices, and this one's failure is no fault.
    status_beside_others: Backend | None = None
    # It has a card on the bus, whether or not `devices` lists it.
    has_card: bool = False
    # It has an integrated GPU, which it reads only after `include_integrated`.
    leaves_out_integrated: bool = False


class Reader(ABC):
    """Reads one vendor's devices. It exists only in the collector's process.

    The collector calls it on a thread, under a deadline. If a method raises, hangs or crashes,
    the vendor's backend and devices say so, and the other vendors carry on.
    """

    def waiting_for(self) -> str | None:
        """Asked again and again before the first tick. None once it is ready."""
        return None

    @abstractmethod
    def read(self) -> Readings:
        """One tick's readings."""

    def include_integrated(self) -> None:
        """From now on, `read` lists integrated GPUs too."""

    def between_ticks(self) -> None:
        """Called every few seconds of a long interval, for what would be lost by the next tick."""

    def close(self) -> None:
        """Let go of the driver."""


class Labels(Struct, frozen=True):
    """What the vendor's users call the main readings."""

    utilization: str = "Utilisation"
    short_utilization: str = "Util"
    memory: str = "Memory"
    short_memory: str = "Mem"
    instances: str = "Instances"
    # Its own link between devices, where it has one.
    direct_link: str | None = None


class Vendor(Struct, frozen=True, kw_only=True):
    """The functions import what they need when they are called, so that a start stays fast."""

    # The `vendor` of its devices, and the `name` of its entry in a snapshot's `backends`.
    name: str
    backend: str
    # How a sentence spells the backend, where that is not in capitals.
    title: str | None = None
    open_reader: Callable[[Settings], Reader]
    # The name of the module that has its `CHECKS`. Only the doctor imports that.
    checks: str | None = None
    load_selector: Callable[[], type[Selector]] = lambda: Selector
    # Where its reader works, as `system.NAME` has it.
    systems: tuple[str, ...] = ("Linux",)
    # The environment variable with which a program is limited to some of its devices.
    visibility_variable: str | None = None
    labels: Labels = Labels()
    # What BOINC calls it besides `name`, in lower case.
    boinc_names: tuple[str, ...] = ()
