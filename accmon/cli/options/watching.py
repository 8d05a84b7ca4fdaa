"""What is watched, where, and how often."""

import argparse
import math

from accmon.cli.options.base import Option, flag, list_of, names_in, positive
from accmon.model.snapshot import LONGEST_INTERVAL, SHORTEST_INTERVAL
from accmon.model.text import is_port

DEMO_MACHINES = ("server", "workstation", "tpu", "volunteer", "mixed", "mi300", "lab")
HOST_FORMS = "; gpu[01-04] is a range, and @lab a group from the config file"


def _interval(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        from accmon.cli.moments import seconds_in

        seconds = seconds_in(text.strip()) or math.nan
    if not SHORTEST_INTERVAL <= seconds <= LONGEST_INTERVAL:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")
    return seconds


def _pids(text: str) -> list[int]:
    return [positive(name) for name in names_in(text)]


def _addresses(text: str) -> list[str]:
    for name in (names := names_in(text)):
        port = name.rpartition(":")[2]
        if not (is_port(port) and int(port) > 0) and not name.startswith("unix:"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a port, or HOST:PORT")
    return names


def _vendors(text: str) -> list[str]:
    from accmon.vendors import VENDORS

    known = [each.name for each in VENDORS]
    for name in (names := names_in(text.lower())):
        if name not in (*known, "all"):
            raise argparse.ArgumentTypeError(f"{name!r} is not {', '.join(known)} or all")
    return names


def _whole(text: str) -> list[str]:
    return [text]


OPTIONS = {
    "--interval": Option(
        "time between readings, 0.1 to 3600 (default 1); 5s and 2m work too",
        "SECONDS",
        _interval,
        1.0,
    ),
    "--device": list_of("only these devices, by index, range (0-3), id or bus id", "0,2"),
    "--vendor": list_of(
        "only these vendors' devices, integrated GPUs too; or all", "amd,intel", _vendors
    ),
    "--user": list_of("only these users' processes and jobs: one, or a,b", "NAME"),
    "--pid": list_of("only these processes and their jobs: one, or 1,2", "PID", _pids),
    "--host": list_of(f"watch these hosts over ssh{HOST_FORMS}", "a,b", _whole),
    "--hostfile": list_of("watch the hosts listed in this file", "FILE", _whole),
    "--remote-command": Option("what starts accmon on those hosts", "COMMAND"),
    "--gpm": flag("also measure SM and tensor activity (Hopper and later)"),
    "--tpu-address": list_of(
        "libtpu metrics servers (default localhost:8431)", "HOST:PORT", _addresses
    ),
    "--demo": flag("show a simulated machine"),
    "--demo-machine": Option(
        f"which one: {', '.join(DEMO_MACHINES)}", "NAME", choices=DEMO_MACHINES
    ),
}
FILTERS = "--device --vendor --user --pid"
# The filters that choose among devices, for the commands that show no processes.
DEVICE_FILTERS = "--device --vendor"
COLLECTOR = "--interval --gpm --tpu-address"
ELSEWHERE = "--host --hostfile --remote-command --demo --demo-machine"
