"""PyTorch jobs of known behaviour: `torch_main.py JOB SECONDS [DEVICE]`. It needs only torch.

Each job's function prepares it, and returns one step. On the CPU they only show that they run.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch

Step = Callable[[], object]

DEVICE = sys.argv[3] if len(sys.argv) > 3 else "cuda"
SIDE = 8192 if DEVICE == "cuda" else 256
_FEATURES, _BATCH = 512, 32
_SAMPLE_SECONDS = 0.004


def product(dtype: torch.dtype) -> Step:
    torch.backends.cuda.matmul.allow_tf32 = False
    matrix = torch.randn(SIDE, SIDE, device=DEVICE, dtype=dtype)
    return partial(torch.mm, matrix, matrix)


def fp64() -> Step:
    """No matrix product, since that would go to the tensor cores of an H100."""
    values = torch.rand(SIDE, SIDE, device=DEVICE, dtype=torch.float64) + 0.5
    return partial(torch.lgamma, values)


def device_copy() -> Step:
    # Far larger than the cache, and long enough to hide the wait after each step.
    source = torch.zeros(4 * SIDE, SIDE, device=DEVICE)
    target = torch.empty_like(source)
    return lambda: [target.copy_(source) for _ in range(10)]


def train(batches: Iterable[torch.Tensor]) -> Step:
    layers = [torch.nn.Linear(_FEATURES, _FEATURES) for _ in range(8)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-5)
    remaining = iter(batches)
    # So that the device shows some work, however seldom a batch comes.
    extra = product(torch.bfloat16) if isinstance(batches, torch.utils.data.DataLoader) else None

    def step() -> None:
        batch = next(remaining).to(DEVICE)
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
        for _ in range(4 if extra else 0):
            extra()

    return step


class Samples(torch.utils.data.Dataset):
    def __init__(self, sleeps: bool) -> None:
        self._sleeps = sleeps

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> torch.Tensor:
        until = time.monotonic() + _SAMPLE_SECONDS
        while time.monotonic() < until:
            if self._sleeps:
                time.sleep(_SAMPLE_SECONDS)
        return torch.ones(_FEATURES)


def loaded(workers: int, sleeps: bool = False) -> Step:
    return train(torch.utils.data.DataLoader(Samples(sleeps), _BATCH, num_workers=workers))


def late_rank() -> Step:
    """The first rank waits in a collective, which the second joins only at the end."""
    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [_start_rank(number, folder) for number in range(2)]
            sys.exit(max(abs(each.wait()) for each in ranks))
    rank = int(os.environ["RANK"])
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, os.environ["MEETING"], rank=rank, world_size=2)
    values = torch.ones(1 << 20, device=DEVICE)
    torch.distributed.all_reduce(values)

    def step() -> None:
        time.sleep(rank * float(sys.argv[2]))
        torch.distributed.all_reduce(values)
        finish_step()
        # The ranks could not agree by their clocks on a further step.
        os._exit(0)

    return step


def _start_rank(rank: int, folder: str) -> subprocess.Popen[bytes]:
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    variables = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "RANK": str(rank)}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    variables["MEETING"] = f"file://{folder}/ranks"
    return subprocess.Popen([sys.executable, *sys.argv], env=os.environ | variables)


def finish_step() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


JOBS: dict[str, Callable[[], Step]] = {
    "bf16": partial(product, torch.bfloat16),
    "fp32": partial(product, torch.float32),
    "fp64": fp64,
    "device-copy": device_copy,
    "tiny-model": lambda: train(itertools.repeat(torch.ones(_BATCH, _FEATURES, device=DEVICE))),
    "no-workers": partial(loaded, 0),
    "two-workers": partial(loaded, 2),
    "slow-storage": partial(loaded, 2, sleeps=True),
    "late-rank": late_rank,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    one_step = JOBS[sys.argv[1]]()
    one_step()
    deadline = time.monotonic() + float(sys.argv[2])
    while time.monotonic() < deadline:
        one_step()
        finish_step()
