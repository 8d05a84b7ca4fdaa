"""`accmon` itself: the live view where there is a terminal, and otherwise printed snapshots."""

from argparse import Namespace

from accmon.cli.console import has_terminal
from accmon.cli.sources import open_source


def main(options: Namespace) -> int:
    printing = options.once or options.json or options.csv or not has_terminal()
    # The collector starts first, so that it works while this process imports the rest.
    source = open_source(options, for_view=not printing)
    try:
        if printing:
            from accmon.cli.snapshots import print_snapshots

            return print_snapshots(source, options)
        from accmon.cli.live import show

        return show(source, options)
    finally:
        source.close()
