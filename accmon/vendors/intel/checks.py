"""The doctor's checks of Intel's GPUs and Level Zero."""

import os
from collections.abc import Iterator
from functools import partial

from accmon.doctor.builds import Build
from accmon.doctor.results import CheckRequest, Checks, Result, about, by_device, devices_of
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.vendors.drm import access, checks, find_cards
from accmon.vendors.intel import DRIVERS, VARIABLE, VENDOR
from accmon.vendors.intel.selector import LevelZeroSelector

_OPEN = Result("pass", "its render node is open to this user.", effect="starts")


def _gpus(snapshot: Snapshot) -> list[Device]:
    return devices_of(snapshot, VENDOR.name)


def _bus(snapshot: Snapshot, request: CheckRequest) -> Iterator[Result]:
    return checks.cards_without_driver(snapshot, "Intel", "0x8086", ("0x03",), DRIVERS)


def _device_nodes(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    if not (gpus := _gpus(snapshot)):
        return []
    here = access.local_nodes()
    paths = {card.bus_id: here.get(card.render_node or "") for card in find_cards(DRIVERS)}
    name, options = "its render node in /dev/dri", "--device /dev/dri"
    return by_device(
        (gpu, checks.node_problem(paths[gpu.bus_id], name, options) or _OPEN)
        for gpu in gpus
        if gpu.bus_id in paths
    )


def _visibility(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    level_zero = LevelZeroSelector(_gpus(snapshot), os.environ)
    if not (gpus := [gpu for gpu in level_zero.devices if not level_zero.why_closed(gpu)]):
        return []
    if (visible := level_zero.visible()) is None:
        return [Result("pass", f"{VARIABLE} hides no Intel GPU.")]
    return checks.hidden(gpus, visible, {VARIABLE: os.environ[VARIABLE]})


class _XpuFrameworks(checks.DrmFrameworks):
    vendor, platform = VENDOR.name, "xpu"
    selector, runtime = LevelZeroSelector, "Intel's GPUs (XPU)"

    def fit(self, build: Build) -> list[Result]:
        # Its kernels are compiled at run time for a GPU that it has no code for.
        summary = f"{build.title} for Intel's GPUs is installed."
        return [about(self.devices, Result("pass", summary))]

    def advice(self, build: Build) -> str:
        if build.framework != "jax":
            return super().advice(build)
        command = self.environment.install_command("--upgrade", "jax[oneapi]")
        return f"With Python 3.12 or later, run `{command}`."


CHECKS = Checks(
    of_this_machine={"bus": _bus, "device-nodes": _device_nodes, "visibility": _visibility},
    of_process={"process-devices": partial(checks.visible_to_process, VENDOR.name, (VARIABLE,))},
    trials={"framework": _XpuFrameworks.run},
)
