"""Where the default recording is."""

import os

from accmon import system


def default_path() -> str:
    """Named for the host, because a cluster's nodes share one home directory."""
    return os.path.join(system.state_folder(), f"{system.host_name().replace('/', '_')}.db")
