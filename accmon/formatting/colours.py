"""Colour for printed text. These are the terminal's own eight, so they suit dark and light."""

from typing import Literal

Style = Literal["plain", "bold", "dim", "good", "warn", "bad", "cool"]

_CODES: dict[Style, str] = {
    "bold": "1",
    "dim": "2",
    "bad": "1;31",
    "good": "1;32",
    "warn": "33",
    "cool": "36",
}


def painted(text: str, style: Style) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style != "plain" and text.strip() else text
