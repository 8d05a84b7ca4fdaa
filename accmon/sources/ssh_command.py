"""How accmon is started on another host, and what it means when that fails."""

import os
import re
import shlex

from accmon import system
from accmon.errors import NOT_FOUND, UsageError

SSH_FAILED = 255
# sshd turns away more than ten logins at a time, and the hosts may share one jump host.
MOST_LOGINS_AT_ONCE = 8

# Nothing here touches host key checking, authentication or the route: those are the user's.
_OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": "10",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "3",
    "ClearAllForwardings": "yes",
    "ForwardX11": "no",
    # It cuts a snapshot of 21 kB to 1 kB.
    "Compression": "yes",
    # A master's end is that of every login that shares it. One that exists is still used.
    "ControlMaster": "no",
}
if system.IS_WINDOWS:
    # Its ssh cannot share a connection, and fails on a ControlPath in a config copied from Linux.
    _OPTIONS["ControlPath"] = "none"
# These came with OpenSSH 7.6 and 8.7. An older ssh refuses each before it connects, and is run
# again without it. IgnoreUnknown would excuse them, but would replace the user's own list.
_newer_options = {
    "remotecommand": "none",
    "sessiontype": "default",
    "forkafterauthentication": "no",
}
# Whoever watches a host asks for a heartbeat, which came with accmon 0.2.
_REFUSAL_OF_0_1 = "unrecognized arguments: --heartbeat"
_PROXY_SHELL = os.path.join(os.path.dirname(__file__), "proxy_shell.sh")
# Run by sh, since the login shell may be csh or fish. A shell without a terminal often has no
# ~/.local/bin in its PATH.
_LAUNCHER = 'PATH="$PATH:$HOME/.local/bin:$HOME/bin:/usr/local/bin"; exec accmon "$@"'


def variables() -> dict[str, str]:
    """What ssh needs in its environment."""
    # With no terminal and no askpass, not even a jump host can ask for a password.
    added = {"SSH_ASKPASS_REQUIRE": "never"}
    if not system.IS_WINDOWS and os.access(_PROXY_SHELL, os.X_OK):
        added |= {"SHELL": _PROXY_SHELL, "ACCMON_USER_SHELL": os.environ.get("SHELL") or "/bin/sh"}
    return added


def build(host: str, words: list[str], remote_command: str | None) -> list[str]:
    """`words` are accmon's arguments. `host` may end in a port, as an inventory's may."""
    program = remote_command or f"sh -c {shlex.quote(_LAUNCHER)} accmon"
    settings = _OPTIONS | _newer_options
    if match := re.fullmatch(r"(.*@)?(?:\[(.*)\]|([^:]*)):([0-9]+)", host):
        host, settings["Port"] = (match[1] or "") + (match[2] or match[3]), match[4]
    options = [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]
    return ["ssh", "-T", *options, "--", host, f"{program} {shlex.join(words)}"]


def drop_refused_option(command: list[str], errors: str) -> bool:
    """Whether ssh was too old for an option in `command`. If so, `build` now leaves that out."""
    refused = re.search(r"bad configuration option: (\w+)", errors.lower())
    if not refused or refused[1] not in (word.partition("=")[0] for word in command):
        return False
    _newer_options.pop(refused[1], None)
    return True


def known_failure(status: int | None, last_error_line: str) -> str | None:
    """The cause and the fix, for the failures that are common."""
    if status == NOT_FOUND:
        return (
            "accmon is not installed there. Copy the checkout over and run `make install` "
            "in it, or give its path with --remote-command."
        )
    if status == UsageError.status and _REFUSAL_OF_0_1 in last_error_line:
        return (
            "accmon 0.1 is installed there, and is too old. To upgrade it, copy this checkout "
            "over and run `make install` in it."
        )
    if "Permission denied (" in last_error_line:
        return f"{last_error_line} accmon types no password, so set up a key or an agent."
    return None
