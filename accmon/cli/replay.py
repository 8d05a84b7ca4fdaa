"""`accmon replay`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing

from accmon.accounts.hosts import HostState
from accmon.cli import moments
from accmon.cli.console import complain, has_terminal
from accmon.cli.recordings import open_named
from accmon.errors import Failure, UsageError
from accmon.sources.replay import ReplaySource


def main(options: Namespace) -> int:
    since = moments.moment("--since", options.since, 0)
    if options.file == "-":
        raise UsageError("replay reads its keys from stdin; give it a file, or <(command)")
    recording, hosts = open_named(options)
    with closing(ReplaySource(recording, hosts, since)) as source:
        if not has_terminal():
            raise Failure("replay needs a terminal; `accmon report` prints a recording instead")
        from accmon.cli.live import show

        # The view shows a warning only for a moment, so each is said again when it ends.
        warnings: list[str] = []

        def pass_warnings_to(say: Callable[[str], None]) -> list[HostState]:
            def warn(text: str) -> None:
                warnings.append(text)
                say(text)

            recording.damage.warn = warn
            return []

        status = show(source, options, pass_warnings_to)
    for warning in warnings:
        complain(warning)
    return status
