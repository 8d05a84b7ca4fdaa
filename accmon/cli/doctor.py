"""`accmon doctor`."""

from argparse import Namespace
from functools import partial

from accmon.cli.console import complain, emit, terminal_width
from accmon.cli.sources import filters_of, hosts_of, open_source
from accmon.doctor import examining, lab, layout
from accmon.doctor.report import DoctorReport
from accmon.errors import UsageError
from accmon.model.encoding import encode

# For ssh to connect, and the doctor there to start and run.
_HOST_SECONDS = 30.0


def _of_several_hosts(options: Namespace, hosts: list[str]) -> DoctorReport:
    if options.pid:
        raise UsageError("--pid names a process of this machine, so it cannot go with --host")
    words = [f"--device={each}" for each in options.device]
    words += [f"--vendor={each}" for each in options.vendor]
    words += [f"--tpu-address={each}" for each in options.tpu_address]
    if options.python:
        words.append(f"--python={options.python}")
    seconds = _HOST_SECONDS + examining.seconds_for_frameworks(options.python)
    return lab.examine(hosts, words, options.remote_command, seconds)


def main(options: Namespace) -> int:
    if hosts := hosts_of(options):
        found = _of_several_hosts(options, hosts)
    else:
        opening = partial(open_source, options)
        found = examining.examine(opening, filters_of(options), options.python, complain)
    if options.json:
        emit(encode(found) + "\n")
    else:
        emit(layout.as_text(found, terminal_width(), bool(options.python)), options.ascii)
    return 1 if any(entry.status == "fail" for entry in found.checks) else 0
