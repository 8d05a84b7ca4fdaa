"""`accmon run`."""

import sys
from argparse import Namespace
from typing import NoReturn

from accmon.cli.console import complain, needs_ascii
from accmon.cli.queue import request_of
from accmon.cli.sources import filters_of, settings_of
from accmon.errors import UsageError
from accmon.model import secrets
from accmon.run.plan import RunPlan

_LONGEST_NAME = 256


def run(options: Namespace) -> NoReturn:
    from accmon.run.launch import launch

    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command: accmon run -- COMMAND")
    needs_gpus = options.wait or options.memory or options.share or options.timeout
    if needs_gpus and not options.gpus:
        raise UsageError("--memory, --share, --wait and --timeout need --gpus, as in --gpus 1")
    if options.name is not None and not options.name.strip():
        raise UsageError("--name is empty")
    plan = RunPlan(
        words=words,
        request=request_of(options) if options.gpus else None,
        report_path=options.report,
        settings=settings_of(options),
        filters=filters_of(options),
        ascii=needs_ascii(options.ascii, sys.stderr),
        name=options.name and secrets.hide(options.name)[:_LONGEST_NAME],
        notify=options.notify or (),
    )
    launch(plan, complain)
