"""Failures that the user reads as a sentence, never as a traceback."""


class Failure(Exception):
    """The work could not be done. The message names the cause."""

    status = 1


class UsageError(Failure):
    """The command line asks for something that makes no sense."""

    status = 2
