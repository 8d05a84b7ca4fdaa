"""Writes `report --html`'s file: whole or not at all, and over nothing but an earlier page."""

from accmon.errors import Failure, UsageError
from accmon.output.own_kinds import is_page
from accmon.system.whole_file import may_replace, write_whole


def refuse_other_file(path: str) -> None:
    """In `report --html a.db b.db`, the page's name was forgotten."""
    if not path:
        raise UsageError("--html needs the name of a file")
    if path != "-" and not may_replace(path, is_page):
        raise UsageError(
            f"--html would overwrite {path}, which is not a page of accmon's; name another file"
        )


def write_page(path: str, page: str) -> None:
    try:
        write_whole(1 if path == "-" else path, page.encode(), is_page)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"cannot write the page to {path}: {error.strerror}") from None
