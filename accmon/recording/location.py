"""Where the default recording is. Asking costs no import of SQLite."""

import os


def default_path() -> str:
    """Named for the host, because a cluster's nodes share one home directory."""
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return os.path.join(state, "accmon", f"{os.uname().nodename.replace('/', '_')}.db")
