"""What is the same on every system."""

import errno
import os
import sys

from msgspec import Struct

_NAMES = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
NAME = os.environ.get("ACCMON_TEST_SYSTEM") or _NAMES.get(sys.platform, sys.platform)
# These choose behaviour and words. Which calls exist is for `sys.platform` to say.
IS_LINUX, IS_MACOS, IS_WINDOWS = (each == NAME for each in ("Linux", "macOS", "Windows"))
# Where a driver says what went wrong with it.
LOG_NAME = "Event Viewer's System log" if IS_WINDOWS else "the kernel log"


class Unsupported(FileNotFoundError):
    def __init__(self, lacking: str) -> None:
        super().__init__(errno.ENOENT, f"{NAME} has no {lacking}")


class Stat(Struct, frozen=True):
    """What is cheap to read of a process."""

    pid: int
    # Without ".exe".
    name: str
    # 0 where it has none.
    parent: int
    cpu_seconds: float
    # With the pid and `boot_id`, this tells one process from a later one that reuses the pid.
    start_ticks: int
    started_after_boot: float
    resident_bytes: int


def state_folder() -> str:
    if IS_LINUX:
        return _linux_folder("XDG_STATE_HOME", "~/.local/state")
    import platformdirs

    return platformdirs.user_state_dir("accmon", appauthor=False)


def config_folder() -> str:
    if IS_LINUX:
        return _linux_folder("XDG_CONFIG_HOME", "~/.config")
    import platformdirs

    return platformdirs.user_config_dir("accmon", appauthor=False)


def _linux_folder(variable: str, default: str) -> str:
    """Every run looks in these, and importing platformdirs would add a tenth to a one-shot run."""
    folder = os.environ.get(variable, "")
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser(default), "accmon")


def find_program(name: str) -> str | None:
    """On PATH, and never in the working folder, where Windows would look first."""
    # shutil.which would bring three compression libraries into every start.
    name += ".exe" if sys.platform == "win32" else ""
    paths = (os.path.join(folder, name) for folder in os.get_exec_path() if os.path.isabs(folder))
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def is_broken_pipe(error: OSError) -> bool:
    """For the error of a write. Windows calls a pipe without a reader an invalid argument."""
    is_invalid = sys.platform == "win32" and error.errno == errno.EINVAL
    return error.errno in (errno.EPIPE, errno.ECONNRESET) or is_invalid
