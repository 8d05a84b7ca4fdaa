"""Turns the shared options into a source and filters, and says where those leave no device."""

import math
import threading
from argparse import Namespace

from msgspec.structs import replace

from accmon.model.filters import Filters
from accmon.model.settings import Settings
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Source

# Each snapshot of a busy host costs the view about 3 ms, so these take a third of a core.
_VIEWED_HOSTS_A_SECOND = 100
# They show none of its readings.
_WITHOUT_GPM = ("doctor", "topo", "free", "queue")


def filters_of(options: Namespace) -> Filters:
    vendors = () if "all" in options.vendor else tuple(options.vendor)
    return Filters(tuple(options.device), tuple(options.user), tuple(options.pid), vendors)


def settings_of(options: Namespace) -> Settings:
    return Settings(
        options.interval or Settings().interval,
        _gpm(options),
        tuple(options.tpu_address),
        tuple(options.vendor),
    )


def _gpm(options: Namespace) -> bool | None:
    if options.gpm:
        return True
    return False if options.no_gpm or options.command in _WITHOUT_GPM else None


def hosts_of(options: Namespace) -> list[str]:
    if not options.host and not options.hostfile:
        return []
    from accmon.sources import host_lists

    return host_lists.gather(options.host, options.hostfile)


def open_source(options: Namespace, for_view: bool = False, **more: float) -> Source:
    """`more` are further Settings."""
    settings = replace(settings_of(options), **more)
    if options.demo:
        from accmon.sources.demo import DemoSource

        return DemoSource(options.demo_machine or "server", settings.interval)
    if hosts := hosts_of(options):
        from accmon.sources.ssh import SshSource

        if for_view and options.interval is None:
            settings = replace(settings, interval=math.ceil(len(hosts) / _VIEWED_HOSTS_A_SECOND))
        return SshSource(hosts, settings, options.remote_command)
    from accmon.sources.local import LocalSource

    return LocalSource(settings, "fork" if threading.active_count() == 1 else "spawn")


def why_devices_lack(whole: Snapshot, filters: Filters, is_of_many: bool) -> str | None:
    """None where the filters find what they name. `whole` is from before them."""
    # Across hosts, it is no surprise that some lack one of the devices that were named.
    if any(map(filters.wants_device, whole.devices)) and (
        is_of_many or not filters.unmatched(whole)
    ):
        return None
    # Imported late, since JSON of a machine with devices needs no phrase.
    from accmon.output.wording import why_none_listed

    return why_none_listed(whole, filters)
