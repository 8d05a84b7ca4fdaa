"""`accmon free`, and the choice that `accmon run --gpus` makes in the same way."""

import os
import shutil
from argparse import Namespace

from msgspec import Struct

from accmon.cli import moments
from accmon.cli.console import complain, emit
from accmon.cli.sources import filters_of, open_source, settings_of
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND, Failure, UsageError
from accmon.model import secrets
from accmon.model.device import Device
from accmon.model.snapshot import SCHEMA
from accmon.model.wire import encode
from accmon.run.request import Request, bytes_in
from accmon.run.waiting import Choice, choose, settings_for
from accmon.sources.local import LocalSource


class Free(Struct):
    """What `free --json` prints. The field names are public."""

    schema: int
    host: str
    simulated: bool
    devices: list[Device]


class _NotFound(Failure):
    status = NOT_FOUND


class _NotExecutable(Failure):
    status = NOT_EXECUTABLE


def _request_of(options: Namespace) -> Request:
    if options.timeout is not None and not options.wait:
        raise UsageError("--timeout needs --wait")
    try:
        memory = None if options.memory is None else bytes_in(options.memory)
    except ValueError as error:
        raise UsageError(f"--memory: {error}") from None
    return Request(
        count=options.gpus,
        memory=memory,
        filters=filters_of(options),
        wait=options.wait,
        timeout=None if options.timeout is None else moments.length("--timeout", options.timeout),
        for_command=options.command == "run",
    )


def _choose_here(options: Namespace) -> Choice:
    request = _request_of(options)
    source = LocalSource(settings_for(request, settings_of(options)), "fork")
    return choose(request, source, complain)


def choose_for_command(options: Namespace) -> Choice:
    """For `run`. The choice has a claim, and the variables for the command."""
    if not options.gpus:
        raise UsageError("--memory, --wait and --timeout need --gpus, as in --gpus 1")
    program = options.words[1 if options.words[0] == "--" else 0]
    if options.wait and not shutil.which(program):
        exists = shutil.which(program, os.F_OK) or (os.sep in program and os.path.exists(program))
        failure, why = (_NotExecutable, "executable") if exists else (_NotFound, "found")
        raise failure(f"cannot run {secrets.hide(program)}: it is not {why}, so it is not queued")
    return _choose_here(options)


def main(options: Namespace) -> int:
    if options.demo:
        source = open_source(options)
        if source.hosts:
            raise UsageError("`free` chooses on one host, and that demo has several")
        complain("this machine is simulated")
        choice = choose(_request_of(options), source, complain)
    else:
        choice = _choose_here(options)
    devices, snapshot = list(choice.devices), choice.pool.snapshot
    if options.json:
        emit(encode(Free(SCHEMA, snapshot.host.name, snapshot.simulated, devices)) + "\n")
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
