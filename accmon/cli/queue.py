"""`accmon free` and `accmon queue`. Each imports its own part."""

from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from msgspec import Struct

from accmon.cli.console import complain, emit, terminal_width, wants_colour
from accmon.cli.sources import filters_of, open_source, settings_of
from accmon.errors import UsageError
from accmon.model.device import Device
from accmon.model.snapshot import SCHEMA
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.run.plan import DeviceRequest
from accmon.sources.base import Source

if TYPE_CHECKING:
    from accmon.run.chooser import Choice

# Back from the last run's end, so that Monday morning shows Friday's sweep.
_LISTED_SECONDS = 86_400


class FreeDevices(Struct):
    """What `free --json` prints. The field names are public."""

    schema: int
    host: str
    simulated: bool
    devices: list[Device]


def queue(options: Namespace) -> int:
    from accmon.run.listing import list_runs

    runs = list_runs(complain)
    since = options.since
    if since is None and not options.json:
        since = max((each.ended or 0 for each in runs), default=0) - _LISTED_SECONDS
    listed = [each for each in runs if each.may_have_lasted_until(since or 0)]
    if options.json:
        emit(encode({"schema": SCHEMA, "jobs": [each.job for each in listed]}) + "\n")
        return 0
    from accmon.output.lines import as_text
    from accmon.run.listing_text import as_lines

    earlier = len(runs) - len(listed) if options.since is None else 0
    lines = as_lines(listed, earlier, terminal_width())
    emit(as_text(lines, wants_colour(options)), options.ascii)
    return 0


def free(options: Namespace) -> int:
    from accmon.run.chooser import choose, choose_here, interval_for

    request = request_of(options)
    if options.demo or options.host or options.hostfile:
        source = open_source(options, interval=interval_for(request))
        if options.demo:
            complain("these hosts are simulated" if source.hosts else "this machine is simulated")
        if source.hosts:
            return _free_on_hosts(request, source, options.json)
        choice = choose(request, lambda: source, complain)
    else:
        choice = choose_here(request, settings_of(options), "fork", complain)
    emit(_as_line(choice, options.json))
    if options.json:
        return 0
    devices = choice.devices
    vendors = dict.fromkeys(device.vendor for device in devices)
    if len(vendors) > 1:
        complain(
            f"a program uses one vendor's devices: choose with --vendor {' or '.join(vendors)}"
        )
    for vendor in vendors:
        own = [device for device in devices if device.vendor == vendor]
        if caveat := choice.pool.selector_of(own[0]).caveat(own):
            complain(caveat)
    return 0


def _free_on_hosts(request: DeviceRequest, source: Source, as_json: bool) -> int:
    from accmon.run.lab import choose_on_hosts

    with closing(source):
        for choice in choose_on_hosts(request, source, complain):
            host = "" if as_json else f"{clean(choice.pool.snapshot.host.name)} "
            emit(host + _as_line(choice, as_json))
    return 0


def _as_line(choice: "Choice", as_json: bool) -> str:
    devices, snapshot = list(choice.devices), choice.pool.snapshot
    if as_json:
        return encode(FreeDevices(SCHEMA, snapshot.host.name, snapshot.simulated, devices)) + "\n"
    return ",".join(str(device.index) for device in devices) + "\n"


def request_of(options: Namespace) -> DeviceRequest:
    if options.timeout and not options.wait:
        raise UsageError("--timeout needs --wait")
    share = options.command == "run" and options.share
    if share and not options.memory:
        raise UsageError("--share needs --memory, as in --gpus 1 --memory 15G --share")
    return DeviceRequest(
        count=options.gpus,
        memory=options.memory,
        share=share,
        filters=filters_of(options),
        wait=options.wait,
        timeout=options.timeout,
        for_command=options.command == "run",
    )
