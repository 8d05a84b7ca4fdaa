"""Tells, from its start, a file that this or an earlier accmon wrote and so may replace."""

import re

_PAGE_START = rb"\s*<!DOCTYPE html>(\s*<(html|head|meta)[^>]*>)*\s*<title>[^<]* accmon report<"
_JOB_REPORT_KEYS = {"schema", "id", "verdict", "watched_seconds"}


def is_page(start: bytes) -> bool:
    """Of `report --html`."""
    return bool(re.match(_PAGE_START, start))


def is_job_report(start: bytes) -> bool:
    """Of `run --report`. Several in one file are somebody's collection."""
    # msgspec refuses the lone surrogate that a command's name may hold.
    import json

    try:
        report = json.loads(start)
    except (ValueError, RecursionError):
        return False
    return isinstance(report, dict) and report.keys() >= _JOB_REPORT_KEYS
