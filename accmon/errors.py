"""Failures that the user reads as a sentence, never as a traceback."""

# The statuses that a shell gives for a command that it cannot start.
NOT_EXECUTABLE, NOT_FOUND = 126, 127


class Failure(Exception):
    """The work could not be done. The message names the cause."""

    status = 1


class UsageError(Failure):
    """The command line asks for something that makes no sense."""

    status = 2
