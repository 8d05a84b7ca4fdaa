"""`accmon` itself: the live view where there is a terminal, and otherwise printed snapshots."""

import os
from argparse import Namespace

from accmon.cli.console import complain, has_terminal
from accmon.cli.options.printing import wants_one_table
from accmon.cli.sources import open_source


def _hint_at_a_terminal() -> None:
    """srun gives a program pipes unless it has --pty, even when it is typed at a terminal."""
    # With a terminal on stdin, it is the user who has sent the output elsewhere.
    if (job := os.environ.get("SLURM_JOB_ID")) and not os.isatty(0):
        complain(
            "the live view needs a terminal: `srun --pty accmon`, or, beside a running job, "
            f"`srun --jobid {job} --overlap --pty accmon`"
        )


def main(options: Namespace) -> int:
    is_asked = options.once or options.json or options.csv or options.format is not None
    is_asked = is_asked or wants_one_table(options)
    printing = is_asked or not has_terminal()
    # The collector starts first, so that it works while this process imports the rest.
    source = open_source(options, for_view=not printing, once=options.once)
    try:
        if printing:
            from accmon.cli.snapshots import print_snapshots

            status = print_snapshots(source, options)
            if not is_asked:
                _hint_at_a_terminal()
            return status
        from accmon.cli.live import show

        return show(source, options)
    finally:
        source.close()
