"""The toy's part of the doctor."""

from accmon.doctor.results import Checks, Result


def _is_wound_up(snapshot):
    return Result("warn", "The toy has run down.", "Wind it up.")


CHECKS = Checks(of_snapshot={"toy-spring": _is_wound_up})
