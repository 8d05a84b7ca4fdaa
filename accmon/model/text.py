"""Makes outside text safe to show."""


def clean(text: str) -> str:
    """Spell out control and invisible characters, so that a terminal shows them as text."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in text
    )
