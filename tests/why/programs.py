"""Real PyTorch programs of known behaviour, for its CPU build: `programs.py NAME`.

A matrix product on the CPU stands in for the device: the main thread spins in a call into C, as it
does while it waits for a GPU. After a warm-up each process prints its pid and the share of the time
that it spent there, which the test gives to the stand-in driver. A comment of "here" and a name
marks a line that is to be found.
"""

import mmap
import multiprocessing
import os
import sys
import time

import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

WARM_UP_SECONDS = 3


class Device:
    def __init__(self):
        self.matrix, self.began, self.seconds = torch.randn(384, 384), None, 0.0

    def work(self, products=1):
        began = time.monotonic()
        self.began = self.began or began
        for _ in range(products):
            self.matrix @ self.matrix  # here: healthy healthy_with_workers
        self.seconds += time.monotonic() - began
        if (elapsed := time.monotonic() - self.began) > WARM_UP_SECONDS and self.seconds > 0:
            announce(100 * self.seconds / elapsed)
            self.seconds = -float("inf")


def announce(percent):
    os.write(1, f"{os.getpid()} {round(percent)}\n".encode())


def count(turns):
    return sum(each * each for each in range(turns))  # here: no_workers python_heavy


class Decoded(Dataset):
    def __init__(self, turns=40_000, size=10**6):
        self.turns, self.size = turns, size

    def __len__(self):
        return self.size

    def __getitem__(self, _):
        return torch.tensor(count(self.turns))


class Stored(Dataset):
    """Each read goes to the disk, past the page cache."""

    def __init__(self):
        with open("samples", "wb") as file:
            file.write(os.urandom(32 << 20))
            os.fsync(file.fileno())
        self.file = os.open("samples", os.O_RDONLY | os.O_DIRECT)
        self.buffer = mmap.mmap(-1, 4 << 20)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return os.preadv(self.file, [self.buffer], index % 8 * len(self.buffer))


def train(dataset, products=1, **options):
    device, loader = Device(), DataLoader(dataset, 8, **options)
    while True:
        for _ in loader:  # here: loader
            device.work(products)


def python_heavy():
    device = Device()
    while True:
        count(200_000)
        device.work()


def healthy():
    device = Device()
    while True:
        device.work(20)


def saving():
    device, state = Device(), torch.randn(16 << 20)
    while True:
        torch.save(state, "checkpoint")  # here: saving
        device.work()


def rewards():
    """As in reinforcement learning. The busy children are no loader's workers."""
    device = Device()
    with multiprocessing.Pool(2) as pool:
        while True:
            pool.map(count, [200_000] * 4)  # here: rewards
            device.work()


def sleeping():
    device = Device()
    while True:
        time.sleep(0.05)  # here: sleeping
        device.work()


def stuck_rank():
    distributed.init_process_group("gloo")
    gradient = torch.ones(8)
    distributed.all_reduce(gradient)
    announce(0)
    if distributed.get_rank() == 1:
        time.sleep(600)
    distributed.all_reduce(gradient)  # here: stuck_rank


PROGRAMS = {
    "no_workers": lambda: train(Decoded()),
    "busy_worker": lambda: train(Decoded(), num_workers=1),
    "spawned_worker": lambda: train(Decoded(), num_workers=1, multiprocessing_context="spawn"),
    "short_epochs": lambda: train(Decoded(size=600), num_workers=1),
    "slow_storage": lambda: train(Stored(), num_workers=2),
    "one_core": lambda: train(Decoded(), num_workers=4),
    "quota": lambda: train(Decoded(), num_workers=2),
    "healthy_with_workers": lambda: train(Decoded(100), 60, num_workers=2),
    **{each.__name__: each for each in (python_heavy, healthy, saving, rewards, sleeping)},
    "stuck_rank": stuck_rank,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    PROGRAMS[sys.argv[1]]()
