"""The doctor's checks of AMD's GPUs and ROCm."""

import os
import re
from collections.abc import Iterator
from functools import partial

from accmon.doctor.builds import Build
from accmon.doctor.frameworks import Explanation
from accmon.doctor.results import (
    ASK_SLURM,
    CheckRequest,
    Checks,
    Fix,
    Result,
    about,
    by_device,
    devices_of,
    grouped,
)
from accmon.doctor.visibility import quoted
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system.files import system_path
from accmon.vendors.amd import DRIVERS, VARIABLE, VENDOR, is_integrated
from accmon.vendors.amd.rocm import (
    KFD_NODE,
    VARIABLES,
    KfdNode,
    KfdTopology,
    RocmSelector,
    left_by,
    limits_in,
    read_topology,
    target_name,
)
from accmon.vendors.drm import DrmCard, access, checks, find_cards

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_DOCKER_OPTIONS = "--device /dev/kfd --device /dev/dri"
# Display controllers, and the accelerators that MI300s are.
_CLASSES = ("0x03", "0x12")
_EXPLANATIONS: tuple[Explanation, ...] = (
    (
        "invalid device function|(?i:no ?binary ?for ?gpu)|no kernel image",
        "it has no code for this GPU",
        None,
    ),
    (
        "No HIP GPUs|hipErrorNoDevice",
        "ROCm offers it no GPU",
        "See the checks of its nodes and variables.",
    ),
)


def _gpus(snapshot: Snapshot) -> list[Device]:
    return devices_of(snapshot, VENDOR.name)


def _bus(snapshot: Snapshot, request: CheckRequest) -> Iterator[Result]:
    return checks.cards_without_driver(snapshot, "AMD", "0x1002", _CLASSES, DRIVERS)


def _device_nodes(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    if not (gpus := _gpus(snapshot)):
        return []
    cards = find_cards(DRIVERS)
    topology, by_bus = read_topology(cards), {card.bus_id: card for card in cards}
    return by_device(
        (gpu, _nodes(by_bus[gpu.bus_id], topology)) for gpu in gpus if gpu.bus_id in by_bus
    )


def _nodes(card: DrmCard, topology: KfdTopology) -> Result:
    here, nodes = access.local_nodes(), topology.nodes_of(card)
    names = [node.render_node for node in nodes] or [card.render_node or "renderD*"]
    # A container may have been given only some of its partitions.
    problems = [
        checks.node_problem(here.get(name), "its render node in /dev/dri", _DOCKER_OPTIONS)
        for name in [name for name in names if name in here] or names[:1]
    ]
    if problem := next(filter(None, problems), None):
        return problem
    if not nodes and topology.hides_some:
        fix = Fix(
            "Ask the scheduler for a GPU.",
            in_container=f"Recreate the container with {_DOCKER_OPTIONS}.",
            in_slurm_job=ASK_SLURM,
        )
        return Result("warn", "the device cgroup hides it from this process.", fix, "stops")
    if not nodes:
        summary = "KFD does not list it, so ROCm cannot use it. Vulkan and Mesa's OpenCL may."
        return Result("note", summary, "Look for kfd lines in the kernel log.", "unknown")
    return checks.node_problem(system_path(KFD_NODE), KFD_NODE, _DOCKER_OPTIONS) or Result(
        "pass", "its render node and /dev/kfd are open to this user.", effect="starts"
    )


def _visibility(snapshot: Snapshot, request: CheckRequest) -> Iterator[Result]:
    if not (gpus := _gpus(snapshot)):
        return
    rocm, limits = RocmSelector(gpus, os.environ), limits_in(os.environ)
    if not (gpus := [gpu for gpu in gpus if not rocm.why_closed(gpu)]):
        return
    left, bad_entry = left_by(limits, rocm.counted)
    if limits:
        yield from checks.hidden(
            gpus, [each for each in rocm.visible() or () if each in gpus], limits
        )
    if left and bad_entry is not None:
        summary = f"ROCm stops reading at {bad_entry[:60]!r}, which is repeated or names no GPU."
        yield Result("warn", summary, f"Give distinct indices from 0 to {len(rocm.counted) - 1}.")
    cards = [n for n, node in enumerate(rocm.counted) if not is_integrated(node.card)]
    if left and cards and is_integrated(left[0].card):
        summary = "ROCm's first device is the integrated GPU, which most programs then use."
        yield Result("warn", summary, f"Set {VARIABLE}={','.join(map(str, cards))}.")
    elif not limits:
        yield Result("pass", "No variable hides an AMD GPU.")


def _override(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    if not (gpus := _gpus(snapshot)):
        return []
    nodes = RocmSelector(gpus, os.environ).left()
    by_bus = {gpu.bus_id: gpu for gpu in gpus}
    first = {node.card: node for node in reversed(nodes)}.values()
    listed = [(by_bus[n.card.bus_id], _judge_override(n)) for n in first if n.card.bus_id in by_bus]
    # The variable applies to an integrated GPU too, although that is not listed.
    unlisted = filter(None, (_judge_override(n) for n in first if n.card.bus_id not in by_bus))
    return by_device(sorted(listed, key=lambda pair: pair[0].index)) + [
        Result("warn", f"The integrated GPU: {each.summary}", f"Hide it with {VARIABLE}.")
        for each in unlisted
        if each.status == "warn"
    ]


def _judge_override(node: KfdNode) -> Result | None:
    if (found := _override_of(node)) is None:
        return None
    setting, target, own = quoted(dict([found])), _target_in(found[1]), node.target
    unset = f"Run `unset {found[0]}`."
    if target is None:
        summary = f"{setting} is not of the form 10.3.0, so ROCm does not start."
        return Result("warn", summary, unset, "stops")
    if target == own:
        return Result("pass", f"{setting} names its own target, {own}.")
    # The last two characters of a target are its minor version and its step.
    if own and target[:-2] != own[:-2]:
        summary = f"{setting} has ROCm run {target} code on a {own}, which crashes or hangs."
        return Result("warn", summary, unset, "stops")
    return Result(
        "note", f"{setting} has ROCm run {target} code on it, which AMD does not support."
    )


def _override_of(node: KfdNode) -> tuple[str, str] | None:
    """The variable that tells ROCm to take this GPU for another, and its value."""
    names = (f"{_OVERRIDE}_{node.number}", _OVERRIDE)
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), None)


def _target_in(value: str) -> str | None:
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", value)
    return match and target_name(10000 * int(match[1]) + 100 * int(match[2]) + int(match[3]))


class _RocmFrameworks(checks.DrmFrameworks):
    vendor, platform = VENDOR.name, "rocm"
    selector, runtime = RocmSelector, "ROCm"
    explanations = _EXPLANATIONS

    def fit(self, build: Build) -> list[Result]:
        if build.compiles_at_run_time:
            return [about(self.devices, Result("pass", f"{build.title} for ROCm is installed."))]
        if build.targets is None:
            return [about(self.devices, self.not_checked(build))]
        nodes = {node.card.bus_id: node for node in read_topology(find_cards(DRIVERS)).nodes}

        def target_of(gpu: Device) -> str | None:
            forced = _override_of(nodes[gpu.bus_id]) if gpu.bus_id in nodes else None
            return _target_in(forced[1]) if forced else gpu.compute_capability

        alike = grouped(self.devices, target_of)
        return [about(gpus, self._fit_to(build, gpus, target)) for target, gpus in alike.items()]

    def _fit_to(self, build: Build, gpus: list[Device], target: str | None) -> Result:
        # A target may have features after it, as in gfx90a:xnack-.
        built = [each.partition(":")[0] for each in build.targets or ()]
        cards = f"{named(gpus)} ({gpus[0].name}, {target or 'of an unknown target'})"
        if target in built:
            return Result("pass", f"{build.title} has code for {cards}.")
        if target is None or any(each.startswith(f"{target[:-2]}-") for each in built):
            # A target such as gfx11-generic serves only some of its family.
            return Result("skip", f"{build.title} was not checked on {cards}.", self.settle_it)
        fix = f"Install a build of {build.framework} that has {target}."
        if target in ("gfx1031", "gfx1032") and "gfx1030" in built:
            fix += f" Or set {_OVERRIDE}=10.3.0, which is common, and unsupported."
        summary = (
            f"{build.title} has no code for {cards}. It was built for {' '.join(built)}, "
            'and fails with "invalid device function".'
        )
        return Result("warn", summary, fix, "stops")


CHECKS = Checks(
    of_this_machine={
        "bus": _bus,
        "device-nodes": _device_nodes,
        "visibility": _visibility,
        "gfx-override": _override,
    },
    of_process={"process-devices": partial(checks.visible_to_process, VENDOR.name, VARIABLES)},
    trials={"framework": _RocmFrameworks.run},
)
