"""Runs a command as if nothing stood between it and the caller.

`accmon run` asks nothing else of the operating system than these names.
"""

import sys

from accmon import system

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.system.linux.supervisor import *  # noqa: F403
else:
    from accmon.system.portable_supervisor import *  # type: ignore[assignment, unused-ignore]  # noqa: F403
