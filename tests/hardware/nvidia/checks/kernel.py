"""That the load is real: the other checks take it on trust."""

from collections.abc import Iterator

from tests.hardware.findings import Finding, judged
from tests.hardware.nvidia.load import LoadRefused
from tests.hardware.nvidia.load_main import KERNEL_SECONDS
from tests.hardware.nvidia.rig import Rig


def runs(rig: Rig) -> Iterator[Finding]:
    try:
        with rig.load("spin", 0.3) as load:
            seconds, done = load.wait_for("kernel")["seconds"], load.wait_for("done")
    except LoadRefused as reason:
        # A neighbour may have the GPU in exclusive mode.
        yield Finding("", "fail", str(reason), needs_gpu_alone=True)
        return
    rig.report.record("load", done)
    is_right = 0.99 * KERNEL_SECONDS <= seconds <= done["busy_seconds"] * 1.1
    text = f"asked for {KERNEL_SECONDS * 1000:g} ms, ran {seconds * 1000:.2f} ms by the GPU's timer"
    yield judged("", is_right, text)
