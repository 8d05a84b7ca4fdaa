"""A report as lines of text, for a terminal or a log, and for the live view."""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from accmon import __version__
from accmon.doctor.report import Answer, DoctorReport, Entry
from accmon.doctor.results import Status
from accmon.formatting.text import width as cells
from accmon.formatting.text import wrap
from accmon.hostnames import compress
from accmon.output.wording import SIMULATED

INDENT = 6
_TALLY_WORDS: dict[Status, str] = {
    "fail": "failed",
    "warn": "warned",
    "note": "noted",
    "skip": "not checked",
    "pass": "passed",
}


def as_text(found: DoctorReport, columns: int | None, unfolds_start: bool) -> str:
    """`columns` is the terminal's width, and None for a pipe."""
    width = min(max(columns or 100, 40), 100)
    answer = answer_text(found.answer)
    if found.simulated:
        answer = f"{SIMULATED}  {answer}"
    # In a pipe the answer is one line, for `head -1`.
    lines = [*(wrap_words(answer, width) if columns else [answer]), ""]
    # A pass of the frameworks names the environment, which may not be the one that the user meant.
    unfolded = {each.id for each in found.checks if each.id.startswith(("process-", "framework"))}
    if unfolds_start:
        unfolded.add("cuda-start")
    for entry in folded(found.checks, unfolded, "--json gives each in full"):
        lines += lines_of(entry, width)
        if entry.is_alarm:
            lines.append("")
    return "\n".join([*lines, "", f"accmon doctor {__version__}: {tally(found.checks)}", ""])


def answer_text(answer: Answer) -> str:
    return f"{answer.summary} Fix: {answer.fix}" if answer.fix else answer.summary


def folded(entries: Iterable[Entry], kept: Collection[str], how_to_unfold: str) -> list[Entry]:
    """Entries that say the same become one. So do the passes, but for the ids in `kept`."""
    ids_of: dict[Entry, list[str]] = {}
    passed = []
    for entry in entries:
        if entry.status == "pass" and entry.id not in kept:
            passed.append(entry.id)
        else:
            ids_of.setdefault(replace(entry, id=""), []).append(entry.id)
    shown = [replace(entry, id=", ".join(ids)) for entry, ids in ids_of.items()]
    # On several hosts, a check that passed on only some must not look passed.
    shown_ids = {id for ids in ids_of.values() for id in ids}
    if ids := [id for id in dict.fromkeys(passed) if id not in shown_ids]:
        shown.append(Entry("", "pass", f"{', '.join(ids)} ({how_to_unfold})", None))
    return shown


def lines_of(entry: Entry, width: int, cut_words: bool = False) -> list[str]:
    """The first line starts with the status, in INDENT cells, and the others with blanks."""
    text = ": ".join(filter(None, (compress(entry.hosts), entry.id, entry.summary)))
    paragraphs = text.split("\n")
    if entry.fix:
        paragraphs.append(f"Fix: {entry.fix}")
    fold = wrap if cut_words else wrap_words
    lines = [line for each in paragraphs for line in fold(each, width - INDENT)]
    label = entry.status.upper() if entry.is_alarm else entry.status
    return [(label if n == 0 else "").ljust(INDENT) + line for n, line in enumerate(lines)]


def wrap_words(text: str, width: int) -> list[str]:
    """A long word sticks out: a path that is cut in two can be neither searched for nor pasted."""
    first, *words = text.split(" ")
    lines = [first]
    for word in words:
        if cells(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def tally(entries: Iterable[Entry]) -> str:
    counts = Counter(entry.status for entry in entries)
    parts = (f"{counts[status]} {word}" for status, word in _TALLY_WORDS.items() if counts[status])
    return ", ".join(parts) + "."
