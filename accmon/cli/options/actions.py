"""Which events `events` tells of, and what it does for each."""

from accmon.cli.options.base import Option

OPTIONS: dict[str, Option] = {}
ACTIONS = " ".join(OPTIONS)
