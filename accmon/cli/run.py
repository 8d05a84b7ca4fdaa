"""`accmon run`. The command starts first, and no fault in the watching reaches it."""

import os
import time
from argparse import Namespace

from accmon import log
from accmon.cli.console import complain
from accmon.errors import Failure, UsageError
from accmon.model import secrets
from accmon.model.settings import Followed
from accmon.system.supervisor import Supervisor


def main(options: Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command: accmon run -- COMMAND")
    began, started = time.monotonic(), time.time()
    command = Supervisor(words)
    if command.start_error:
        complain(f"cannot run {secrets.hide(words[0])}: {command.start_error}")
        return command.wait()
    follower = None
    try:
        from accmon.cli.follow import Follower

        follower = Follower(options, words, Followed(os.getpid(), command.pid, started))
    except Exception as error:
        log.exception("starting to watch", error)
        complain(f"the command runs, but cannot be watched: {error!r}")
    status = command.wait()
    try:
        if follower:
            follower.conclude(status, time.monotonic() - began)
    except Exception as error:
        log.exception("summing up", error)
        complain(str(error) if isinstance(error, Failure) else f"no summary: {error!r}")
    return status
