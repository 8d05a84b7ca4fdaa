"""The one interface to the operating system: `from accmon import system`.

                                    Linux        macOS         Windows
    Names and folders               common       common        common
    Pipes, locks, signals, users    posix        posix         windows
    The host and its processes      linux/       portable      portable

mypy checks that the two sides agree. ACCMON_TEST_SYSTEM=Windows or macOS makes Linux take the
portable side, and act and advise as on that system.
"""

import sys
from typing import TYPE_CHECKING

from accmon.system.common import *  # noqa: F403
from accmon.system.common import IS_LINUX

if sys.platform == "win32":
    from accmon.system.windows import *  # noqa: F403
else:
    from accmon.system.posix import *  # noqa: F403

if sys.platform == "linux" and IS_LINUX:
    from accmon.system.linux import *  # noqa: F403
    from accmon.system.linux.details import *  # noqa: F403
else:
    from accmon.system.portable import *  # noqa: F403

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Linux has no version of its own of what is seldom asked, and imports psutil for that."""
        # The import system asks here for each submodule before it loads it.
        if name not in ("working_folder", "listening_ports", "send_signal"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from accmon.system import portable

        return getattr(portable, name)
