"""`accmon free` and `accmon queue`. Each imports its own part."""

from argparse import Namespace

from msgspec import Struct

from accmon.cli.console import complain, emit
from accmon.cli.sources import filters_of, open_source, settings_of
from accmon.errors import UsageError
from accmon.model.device import Device
from accmon.model.snapshot import SCHEMA
from accmon.model.wire import encode
from accmon.run.plan import DeviceRequest


class FreeDevices(Struct):
    """What `free --json` prints. The field names are public."""

    schema: int
    host: str
    simulated: bool
    devices: list[Device]


def free(options: Namespace) -> int:
    from accmon.run.chooser import choose, choose_here

    if options.demo:
        source = open_source(options)
        if source.hosts:
            raise UsageError("`free` chooses on one host, and that demo has several")
        complain("this machine is simulated")
        choice = choose(request_of(options), lambda: source, complain)
    else:
        choice = choose_here(request_of(options), settings_of(options), "fork", complain)
    devices, snapshot = list(choice.devices), choice.pool.snapshot
    if options.json:
        emit(encode(FreeDevices(SCHEMA, snapshot.host.name, snapshot.simulated, devices)) + "\n")
        return 0
    emit(",".join(str(device.index) for device in devices) + "\n")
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
