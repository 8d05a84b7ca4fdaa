"""Starts and ends the collector process."""

import _thread
import fcntl
import os
import select
import signal
import sys
import time
from contextlib import suppress

from accmon.model.settings import Settings

# The parent's import path is passed on whole, so the working directory cannot shadow a module.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; from accmon.sources.child import serve; serve()"
)
_POLITE_SECONDS = 0.4
PIPE_BYTES = 1 << 19


class Child:
    """It holds no terminal, and ends when the control pipe closes, however its parent ends."""

    def __init__(self, settings: Settings) -> None:
        control, self._control = os.pipe()
        self.output, output = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self.pipe_bytes: int = fcntl.fcntl(output, fcntl.F_GETPIPE_SZ)
        self.started_at = time.monotonic()
        self.status: int | None = None
        self._open = True
        try:
            # A fork spares a second interpreter's start, but is safe only with no other thread.
            if _thread._count() == 0:
                self.pid = _fork(settings, control, output)
            else:
                self.pid = _spawn(settings, control, output)
        finally:
            os.close(control)
            os.close(output)

    def has_ended(self) -> bool:
        if self.status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:
                pid, status = self.pid, 0
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def stop(self) -> None:
        """Ask first: killing a process inside the driver has been seen to freeze a GPU."""
        if not self._open:
            return
        self._open = False
        os.close(self._control)
        deadline = time.monotonic() + _POLITE_SECONDS
        while select.select([self.output], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not os.read(self.output, 1 << 20):
                deadline = min(deadline, time.monotonic() + 0.1)
                break
        os.close(self.output)
        if not self._ends_by(deadline):
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._ends_by(time.monotonic() + 0.2)

    def _ends_by(self, deadline: float) -> bool:
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self.has_ended()


def _fork(settings: Settings, control: int, output: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        for name in os.listdir("/proc/self/fd"):
            if int(name) not in (0, 1, 2, control, output):
                with suppress(OSError):
                    os.close(int(name))
        _collect(settings, control, output)
    finally:
        os._exit(1)


def _spawn(settings: Settings, control: int, output: int) -> int:
    import json

    # Above both, so that neither dup2 can overwrite the other's source.
    slots = max(control, output) + 1, max(control, output) + 2
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_DUP2, control, slots[0]),
        (os.POSIX_SPAWN_DUP2, output, slots[1]),
        *((os.POSIX_SPAWN_OPEN, standard, os.devnull, os.O_RDWR, 0) for standard in range(3)),
    ]
    arguments = ["-c", _BOOTSTRAP, *map(str, slots), json.dumps(settings), *sys.path]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, *arguments],
        os.environ,
        file_actions=actions,
        setsigmask=(),
    )


def serve() -> None:
    import json

    # Not asked of posix_spawn, which cannot do it on glibc 2.17.
    os.setsid()
    _collect(Settings(*json.loads(sys.argv[3])), int(sys.argv[1]), int(sys.argv[2]))


def _collect(settings: Settings, control: int, output: int) -> None:
    try:
        from accmon.collect.main import serve
    except Exception as error:
        hint = " Another package may have replaced pynvml." * ("nvml" in repr(error))
        os.write(output, f"#error {error!r}.{hint} Install accmon afresh.\n".encode())
    else:
        serve(settings, control, output)
