"""Which GPUs `free` and `run` choose, and how long they wait."""

from accmon.cli.options.base import Option

OPTIONS: dict[str, Option] = {}
CHOOSING = " ".join(OPTIONS)
