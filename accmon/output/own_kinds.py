"""Tells, from its start, a file that this or an earlier accmon wrote and so may replace."""

import re

_PAGE_START = rb"\s*<!DOCTYPE html>(\s*<(html|head|meta)[^>]*>)*\s*<title>[^<]* accmon report<"


def is_page(start: bytes) -> bool:
    """Of `report --html`."""
    return bool(re.match(_PAGE_START, start))
