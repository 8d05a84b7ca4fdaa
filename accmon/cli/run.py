"""`accmon run` and `accmon free`."""

import sys
from argparse import Namespace
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from accmon.cli import moments
from accmon.cli.console import complain, emit, needs_ascii
from accmon.cli.sources import filters_of, open_source, settings_of
from accmon.errors import UsageError
from accmon.model.encoding import encode
from accmon.model.settings import Settings
from accmon.model.snapshot import SCHEMA, Device
from accmon.run.launch import launch
from accmon.run.plan import DeviceRequest, RunPlan, bytes_in


class FreeDevices(Struct):
    """What `free --json` prints. The field names are public."""

    schema: int
    host: str
    simulated: bool
    devices: list[Device]


def main(options: Namespace) -> NoReturn:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command: accmon run -- COMMAND")
    needs_gpus = options.wait or options.memory is not None or options.timeout is not None
    if needs_gpus and not options.gpus:
        raise UsageError("--memory, --wait and --timeout need --gpus, as in --gpus 1")
    settings = settings_of(options)
    if "interval" not in options.given:
        # The config file's interval is for watching a machine, and could outlast the command.
        settings = replace(settings, interval=min(settings.interval, Settings().interval))
    plan = RunPlan(
        words=words,
        request=_request_of(options) if options.gpus else None,
        report_path=options.report,
        settings=settings,
        filters=filters_of(options),
        ascii=needs_ascii(options.ascii, sys.stderr),
    )
    launch(plan, complain)


def free(options: Namespace) -> int:
    # The command of `run` must not wait for this import.
    from accmon.run.chooser import choose, choose_here

    if options.demo:
        source = open_source(options)
        if source.hosts:
            raise UsageError("`free` chooses on one host, and that demo has several")
        complain("this machine is simulated")
        choice = choose(_request_of(options), source, complain)
    else:
        choice = choose_here(_request_of(options), settings_of(options), "fork", complain)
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


def _request_of(options: Namespace) -> DeviceRequest:
    if options.timeout is not None and not options.wait:
        raise UsageError("--timeout needs --wait")
    try:
        memory = None if options.memory is None else bytes_in(options.memory)
    except ValueError as error:
        raise UsageError(f"--memory: {error}") from None
    return DeviceRequest(
        count=options.gpus,
        memory=memory,
        filters=filters_of(options),
        wait=options.wait,
        timeout=None if options.timeout is None else moments.length("--timeout", options.timeout),
        for_command=options.command == "run",
    )
