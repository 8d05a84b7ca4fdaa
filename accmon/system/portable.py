"""What is asked in the same way on any system."""

import os
import sys

from accmon.model.snapshot import Process


def host_cpu_count() -> int | None:
    return os.cpu_count()


def state_folder() -> str:
    # Imported here, since it would add a tenth to a one-shot run, which has no use for it.
    import platformdirs

    return platformdirs.user_state_dir("accmon", appauthor=False)


def config_folder() -> str:
    if sys.platform == "linux":
        # Every run looks here, and importing platformdirs would add a tenth to a one-shot run.
        folder = os.environ.get("XDG_CONFIG_HOME", "")
        folder = folder if os.path.isabs(folder) else os.path.expanduser("~/.config")
        return os.path.join(folder, "accmon")
    import platformdirs

    return platformdirs.user_config_dir("accmon", appauthor=False)


def find_program(name: str) -> str | None:
    # shutil.which would bring three compression libraries into every start.
    paths = (os.path.join(folder, name) for folder in os.get_exec_path() if os.path.isabs(folder))
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def working_folder(pid: int) -> str | None:
    from accmon.system import by_psutil

    return by_psutil.working_folder(pid)


def listening_ports(pid: int) -> frozenset[int] | None:
    from accmon.system import by_psutil

    return by_psutil.listening_ports(pid)


def send_signal(target: Process, number: int) -> None:
    from accmon.system import by_psutil

    by_psutil.send_signal(target, number)
