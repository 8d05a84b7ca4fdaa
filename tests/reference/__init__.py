"""The manual's two references, from the source's declarations and meanings.toml."""

from pathlib import Path

import msgspec

MEANINGS = msgspec.toml.decode((Path(__file__).parent / "meanings.toml").read_bytes())


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells).rstrip()


def explained(name, header, keys=None):
    """A table of meanings.toml. Each of `keys` must be in it."""
    meanings = MEANINGS[name]
    return table(header, ([f"`{key}`", meanings[key]] for key in keys or meanings))
