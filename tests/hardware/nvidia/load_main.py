"""A job of known behaviour. It prints what it has done, as one JSON object a line."""

import argparse
import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from tests.hardware.nvidia import cuda

# A display's watchdog ends a kernel after seconds, and a desktop stutters long before that.
KERNEL_SECONDS = 0.01
# So short that the job's speed depends on the driver's launch path, which a monitor can hold up.
SHORT_KERNEL_SECONDS = 0.00005
BURST_SECONDS = 0.2
# Shorter than the driver's sampling period of 1/6 s, and no divisor of it.
_HALF_CYCLE_SECONDS = 0.035
_PROGRESS_SECONDS = 0.1
_PR_SET_DUMPABLE = 4
_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, -1

KERNEL_MODES = ("spin", "half", "burst", "launch", "quarter", "single", "python")
COPY_MODES = ("copy-in", "copy-out")
MODES = (*KERNEL_MODES, *COPY_MODES, "hold", "never", "list")


def tell(event: str, **values: object) -> None:
    print(json.dumps({"event": event, "time": time.monotonic(), **values}), flush=True)


class Work:
    """Counts the steps made on the GPU, and the time spent in them."""

    def __init__(self) -> None:
        self.steps = 0
        self.busy_seconds = 0.0
        self._next_progress = 0.0
        self._stopping = False
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, *arguments: object) -> None:
        self._stopping = True

    def is_before(self, deadline: float) -> bool:
        return not self._stopping and time.monotonic() < deadline

    def repeat(self, step: Callable[[], None], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not self.steps:
            tell("working")
        while self.is_before(deadline):
            began = time.monotonic()
            step()
            ended = time.monotonic()
            self.steps += 1
            self.busy_seconds += ended - began
            if ended >= self._next_progress:
                self._next_progress = ended + _PROGRESS_SECONDS
                tell("progress", steps=self.steps)

    def rest(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_before(deadline):
            time.sleep(max(min(deadline - time.monotonic(), _PROGRESS_SECONDS), 0))


def _prepare_step(context: cuda.Context, mode: str) -> Callable[[], None]:
    if mode in COPY_MODES:
        context.prepare_copies()
        return context.copy_in if mode == "copy-in" else context.copy_out
    context.prepare_kernel()
    multiprocessors = context.attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    blocks = {"quarter": max(multiprocessors // 4, 1), "single": 1}.get(mode, multiprocessors)
    seconds = SHORT_KERNEL_SECONDS if mode == "launch" else KERNEL_SECONDS
    launch = partial(context.spin, seconds, blocks)
    return partial(_think_and_launch, launch) if mode == "python" else launch


def _think_and_launch(launch: Callable[[], None]) -> None:
    """The GPU waits for Python four fifths of the time."""
    until = time.monotonic() + 4 * KERNEL_SECONDS
    while time.monotonic() < until:
        pass
    launch()


def _use(context: cuda.Context, work: Work, mode: str, seconds: float) -> None:
    step = None if mode == "hold" else _prepare_step(context, mode)
    tell("ready", integrated=bool(context.attribute(cuda.CU_DEVICE_ATTRIBUTE_INTEGRATED)))
    if step is None:
        work.rest(seconds)
    elif mode == "burst":
        work.rest(seconds / 2)
        work.repeat(step, BURST_SECONDS)
        work.rest(seconds / 2)
    elif mode == "half":
        deadline = time.monotonic() + seconds
        while work.is_before(deadline):
            before = work.busy_seconds
            work.repeat(step, _HALF_CYCLE_SECONDS)
            work.rest(work.busy_seconds - before)
    else:
        work.repeat(step, seconds)
    if mode in KERNEL_MODES and work.steps:
        tell("kernel", seconds=context.last_kernel_seconds())


def _become(uid: int) -> None:
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    # After a change of user, /proc/self stays root's, unlike that of a job that the user started.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1), 0, 0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--gpu", metavar="UUID")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--uid", type=int)
    options = parser.parse_args()
    # So that `why PID` gets its stacks under Yama's ptrace_scope=1 too.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_PR_SET_PTRACER_ANY), 0, 0, 0)
    work = Work()
    tell("started", pid=os.getpid())
    if options.mode == "list":
        tell("devices", uuids=list(cuda.Cuda().devices()))
    elif options.mode == "never":
        tell("ready")
        work.rest(options.seconds)
    else:
        library = cuda.Cuda()
        if options.uid is not None:
            _become(options.uid)
        context = cuda.Context(library, options.gpu)
        _use(context, work, options.mode, options.seconds)
        context.close()
    tell("done", steps=work.steps, busy_seconds=work.busy_seconds)


if __name__ == "__main__":
    try:
        main()
    except cuda.CudaError as error:
        tell("error", message=str(error))
        sys.exit(str(error))
