"""Where the default recording is, and the converted copies of old ones."""

import os

from accmon import system


def default_path() -> str:
    """Named for the host, because a cluster's nodes share one home directory."""
    return os.path.join(system.state_folder(), f"{system.host_name().replace('/', '_')}.db")


def copies_folder() -> str:
    # Imported late, as `system.state_folder` does.
    import platformdirs

    return os.path.join(platformdirs.user_cache_dir("accmon", appauthor=False), "converted")
