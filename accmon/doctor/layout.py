"""Findings as lines of text, for a log and for the live view."""

from collections import Counter

from accmon.doctor.findings import Finding
from accmon.formatting.text import wrap

INDENT = 6


def lines_of(finding: Finding, width: int, cut_words: bool = False) -> list[str]:
    """The first line starts with the status, in INDENT cells, and the others with blanks."""
    paragraphs = f"{finding.id}: {finding.summary}".split("\n")
    if finding.fix:
        paragraphs.append(f"Fix: {finding.fix}")
    fold = wrap if cut_words else _wrap_words
    lines = [line for each in paragraphs for line in fold(each, width - INDENT)]
    label = finding.status.upper() if finding.status in ("fail", "warn") else finding.status
    return [(label if n == 0 else "").ljust(INDENT) + line for n, line in enumerate(lines)]


def _wrap_words(text: str, width: int) -> list[str]:
    # A path that is cut in two can be neither searched for nor pasted.
    return wrap(text, max(width, *map(len, text.split(" "))))


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.status for finding in findings)
    words = {
        "fail": "failed",
        "warn": "warned",
        "note": "noted",
        "skip": "skipped",
        "pass": "passed",
    }
    return ", ".join(f"{counts[s]} {word}" for s, word in words.items() if counts[s]) + "."  # type: ignore[index]
