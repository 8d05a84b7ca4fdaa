"""The live view on 8 MI300X with 32 ROCm processes and 10,000 descriptors, beside NVIDIA's 8."""

from contextlib import closing
from statistics import median

from tests.benchmark.peers import LIVE, live
from tests.benchmark.workload import busy_machine, print_table
from tests.machine import Machine
from tests.standins.drm import GIB, MI300X_RESERVE, Tree, mi300x_metrics

PROCESSES, DESCRIPTORS = 32, 10_000


def _busy_mi300x(machine, tree):
    cards = tree.mi300x()
    # Each process also has the standard three, /dev/kfd and eight render nodes.
    for number in range(PROCESSES):
        tree.rocm(cards, cards[number % 8], 40 * GIB, spare=DESCRIPTORS // PROCESSES - 11)
    for card in cards:
        card.set({"mem_info_vram_used": MI300X_RESERVE + PROCESSES // 8 * 40 * GIB})
        # As on the NVIDIA machine, the readings change on every tick.
        tree.count(f"{card.path}/gpu_busy_percent", lambda t: 80 + int(7 * t) % 20)
        tree.count(
            f"{card.path}/{card.hwmon}/power1_input", lambda t: (600 + int(13 * t) % 90) * 10**6
        )
        tree.count(
            f"{card.path}/gpu_metrics", lambda t: mi300x_metrics((1, 8), samples=int(999 * t))
        )
    machine.without_library()
    assert len(machine.snapshot()["processes"]) == PROCESSES


def run(directory, rounds=3, seconds=15):
    nvidia, amd = [], []
    for number in range(rounds):
        with busy_machine(directory) as environment:
            nvidia.append(live(LIVE["accmon"], environment, seconds)[0])
        (folder := directory / str(number)).mkdir()
        with (
            closing(Machine(folder)) as machine,
            closing(Tree(machine.root, machine.spawn, 0.5)) as tree,
        ):
            _busy_mi300x(machine, tree)
            amd.append(live(LIVE["accmon"], machine.env, seconds)[0])
    figures = median(nvidia), median(amd)
    cells = [f"{each:.1f}" for each in figures] + [f"{figures[1] / figures[0]:.2f}x", "2x"]
    print_table(["", "8 A100", "8 MI300X", "Ratio", "Limit"], [["Live CPU, ms a second", *cells]])
