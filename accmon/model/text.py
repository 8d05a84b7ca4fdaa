"""Checks outside text, and makes it safe to show."""


def clean(text: str) -> str:
    """Spell out control and invisible characters, so that a terminal shows them as text."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in text
    )


def is_port(text: str) -> bool:
    """Whether it is a number from 0 to 65535. Each caller has its own meaning for 0."""
    return text.isascii() and text.isdigit() and len(text) <= 5 and int(text) < 65536
