"""The one interface to the operating system: `from accmon import system`.

portable.py is built on psutil and platformdirs. linux.py has what those lack, and another system
would be another file with the same functions.
"""

from accmon.system.linux import *  # noqa: F403
from accmon.system.linux_details import *  # noqa: F403
from accmon.system.linux_proc import *  # noqa: F403
from accmon.system.portable import *  # noqa: F403
