"""How accmon is started on another host, and what it means when that fails."""

import shlex

# With no terminal and no askpass, not even a jump host can ask for a password.
VARIABLES = {"SSH_ASKPASS_REQUIRE": "never"}
SSH_FAILED = 255
# sshd turns away more than ten logins at a time, and the hosts may share one jump host.
MOST_LOGINS_AT_ONCE = 8

# Nothing here touches host key checking, authentication or the route: those are the user's.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
)
_NOT_FOUND = 127
# Run by sh, since the login shell may be csh or fish. A shell without a terminal often has no
# ~/.local/bin in its PATH.
_LAUNCHER = 'PATH="$PATH:$HOME/.local/bin:$HOME/bin:/usr/local/bin"; exec accmon "$@"'


def build(host: str, words: list[str], remote_command: str | None) -> list[str]:
    """`words` are accmon's arguments."""
    program = remote_command or f"sh -c {shlex.quote(_LAUNCHER)} accmon"
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    return ["ssh", "-T", *options, "--", host, f"{program} {shlex.join(words)}"]


def known_failure(status: int | None, last_error_line: str) -> str | None:
    """The cause and the fix, for the failures that are common."""
    if status == _NOT_FOUND:
        return (
            "accmon is not installed there. Copy the checkout over and run `make install` "
            "in it, or give its path with --remote-command."
        )
    if "Permission denied (" in last_error_line:
        return f"{last_error_line} accmon types no password: set up a key or an agent."
    return None
