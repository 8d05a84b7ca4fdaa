"""The command line of `make hardware` and of the packed kit."""

import argparse
import atexit
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.hardware import accmon_cli, drm
from tests.hardware.commands import CommandError, describe, run
from tests.hardware.findings import Finding, Skip, skipped
from tests.hardware.nvidia.checks import CHECKS, command
from tests.hardware.nvidia.rig import open_rig
from tests.hardware.report import Report
from tests.hardware.runner import Stopped, run_check

_FAILED = 1
_NOTHING_CHECKED = 3
_STOP_SIGNALS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    options, names = _parse()
    report = Report(options.report)
    try:
        report.write()
    except OSError as error:
        sys.exit(f"cannot write {options.report}: {error.strerror}")
    _prepare_environment()
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    signal.setitimer(signal.ITIMER_REAL, options.limit)
    began = time.monotonic()
    try:
        report.heading.append(_versions())
        if options.record is None:
            _check_amd_and_intel(names, options, report)
        if names:
            _check_nvidia(names, options, report)
    except Skip as reason:
        report.add(skipped("setup", str(reason)))
    except CommandError as error:
        report.add(Finding("setup", "fail", str(error)))
    except Stopped as reason:
        report.add(Finding("finished", "fail", f"{reason} before {', '.join(names)}"))
    signal.setitimer(signal.ITIMER_REAL, 0)
    report.heading.append(f"{time.monotonic() - began:.0f} s at time scale {options.time_scale:g}")
    report.write()
    print(f"{report.totals()}. The report is {report.path}")
    if report.replies_path:
        print(f"The driver's replies were added to {report.replies_path}")
    if report.counts()["fail"]:
        return _FAILED
    return 0 if report.counts()["pass"] else _NOTHING_CHECKED


def _check_amd_and_intel(names: list[str], options: argparse.Namespace, report: Report) -> None:
    """Takes from `names` the checks that are done, and those of a vendor that is not here."""
    cards = drm.cards_by_vendor()
    for name in [each for each in names if each in drm.CHECKS]:
        vendor = name.partition(".")[0]
        if vendor in cards:
            host = drm.Host(vendor, cards[vendor], report, options.time_scale, options.load)
            run_check(name, partial(drm.CHECKS[name], host), report, host)
            report.write()
        elif options.only:
            report.add(skipped(name, "there is no such card"))
        names.remove(name)
    if cards and not options.only and not shutil.which("nvidia-smi"):
        names.clear()


def _check_nvidia(names: list[str], options: argparse.Namespace, report: Report) -> None:
    checks = CHECKS | {"record": lambda rig: command.record(rig, options.record, options.name)}
    with open_rig(report, options.gpu, options.time_scale, options.python) as rig:
        print(*report.heading, sep="\n", flush=True)
        while names:
            run_check(names[0], partial(checks[names[0]], rig), report, rig.neighbours)
            del names[0]
            # Written each time, so that a kit that is killed still leaves its findings.
            report.write()


def _parse() -> tuple[argparse.Namespace, list[str]]:
    known = [*drm.CHECKS, *CHECKS]
    parser = argparse.ArgumentParser(
        prog="hardware",
        description="Checks accmon on real NVIDIA, AMD and Intel GPUs, in about seven minutes.",
        epilog=f"The checks: {', '.join(known)}",
    )
    add = parser.add_argument
    add("--gpu", help="nvidia-smi's index or UUID (default: the least busy that CUDA may use)")
    add("--load", metavar="COMMAND", help="a shell command that keeps an AMD or Intel GPU busy")
    add("--python", metavar="PATH", type=_program, help="a Python with PyTorch, for `why.torch`")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--only", metavar="CHECK,...", help="run just these; `job` stands for every `job.*`")
    either(
        "--record", metavar="COMMAND", help="check and record just this shell command, on NVIDIA"
    )
    add("--name", default="command", help="what the file of replies calls that command")
    add("--report", metavar="FILE", type=Path, default=Path("hardware-report.txt"))
    add("--limit", metavar="SECONDS", type=_positive, default=900, help="give up then (900)")
    add("--time-scale", metavar="FACTOR", type=_positive, default=1, help="stretch each wait")
    options = parser.parse_args()
    if options.record is not None:
        return options, ["record"]
    if options.only is None:
        return options, known
    wanted = set(options.only.split(","))
    if unknown := wanted - {*known, *(name.partition(".")[0] for name in known)}:
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    return options, [name for name in known if wanted & {name, name.partition(".")[0]}]


def _program(text: str) -> str:
    """Absolute, since the jobs start in another folder."""
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"there is no program {text}")
    return os.path.abspath(path)


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("give a number above 0 and below a million")
    return float(text)


def _prepare_environment() -> None:
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["ACCMON_BOINC_PORT"] = "0"
    os.environ["ACCMON_CONFIG"] = os.devnull
    # `accmon run` remembers each run, and these are none of the user's.
    os.environ["XDG_STATE_HOME"] = state = tempfile.mkdtemp(prefix="accmon-checks-")
    atexit.register(shutil.rmtree, state, ignore_errors=True)
    # Otherwise the driver keeps the compiled kernel in the user's home folder.
    os.environ["CUDA_CACHE_DISABLE"] = "1"


def _versions() -> str:
    reply = run("accmon", accmon_cli.words("--version"))
    if reply.status != 0:
        raise CommandError(f"accmon does not start: {describe(reply)}")
    return (
        f"{reply.output.strip()}, Python {platform.python_version()}, Linux {platform.release()} "
        f"on {platform.machine()}, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}"
    )


def _stop(number: int, frame: object) -> None:
    # A second signal must not cut short the ending of the loads.
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise Stopped("out of time" if number == signal.SIGALRM else "interrupted")


if __name__ == "__main__":
    sys.exit(main())
