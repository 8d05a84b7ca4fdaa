"""The doctor's checks of Intel's GPUs and Level Zero."""

import os
from collections.abc import Iterator

from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.model.checks import Checks, Request, Result
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.vendors.drm import access, checks, find_cards
from accmon.vendors.intel import DRIVERS, VARIABLE, VENDOR
from accmon.vendors.intel.selector import LevelZeroSelector
from accmon.vendors.judging import about, by_device, devices_of

_OPEN = Result("pass", "its render node is open to this user.", effect="starts")


def _gpus(snapshot: Snapshot) -> list[Device]:
    return devices_of(snapshot, VENDOR.name)


def bus(snapshot: Snapshot, request: Request) -> Iterator[Result]:
    return checks.cards_without_driver(snapshot, "Intel", "0x8086", ("0x03",), DRIVERS)


def device_nodes(snapshot: Snapshot, request: Request) -> list[Result]:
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


def visibility(snapshot: Snapshot, request: Request) -> list[Result]:
    level_zero = LevelZeroSelector(_gpus(snapshot), os.environ)
    if not (gpus := [gpu for gpu in level_zero.devices if not level_zero.why_closed(gpu)]):
        return []
    if (visible := level_zero.visible()) is None:
        return [Result("pass", f"{VARIABLE} hides no Intel GPU.")]
    return checks.hidden(gpus, visible, {VARIABLE: os.environ[VARIABLE]})


def _fit(environment: Environment, build: Build, gpus: list[Device]) -> list[Result]:
    # Its kernels are compiled at run time for a GPU that it has no code for.
    return [about(gpus, Result("pass", f"{build.title} for Intel's GPUs is installed."))]


def frameworks(snapshot: Snapshot, request: Request) -> list[Result]:
    level_zero = LevelZeroSelector(_gpus(snapshot), os.environ)
    return checks.frameworks(level_zero, request, "xpu", "Intel's GPUs (XPU)", _fit, ())


CHECKS = Checks(
    of_this_machine={"bus": bus, "device-nodes": device_nodes, "visibility": visibility},
    of_process={
        "process-devices": lambda snapshot, pid: checks.process_variables(
            _gpus(snapshot), pid, (VARIABLE,)
        )
    },
    trials={"framework": frameworks},
)
