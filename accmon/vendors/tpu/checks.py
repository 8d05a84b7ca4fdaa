"""The doctor's checks of TPU chips."""

import os

from accmon.formatting.words import named
from accmon.frameworks import builds, environments, trial, verdicts
from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.frameworks.trial import Explanation
from accmon.model.checks import Checks, Fix, Request, Result, as_root
from accmon.model.metrics import explain
from accmon.model.snapshot import Device, Snapshot
from accmon.system import pci
from accmon.system.files import system_path
from accmon.vendors.judging import about, by_device, cause_and_fix, devices_of, holders_of
from accmon.vendors.tpu import VENDOR
from accmon.vendors.tpu.nodes import VENDOR_ID, nodes_of, uses_vfio

_EXPLANATIONS: tuple[Explanation, ...] = (
    (
        "already in use|Device or resource busy",
        "another process holds the chips",
        "End that process; `sudo accmon --once` names it.",
    ),
    (
        "libtpu_lockfile",
        "an earlier job has left its lock",
        "If no job is running, remove /tmp/libtpu_lockfile.",
    ),
)


def owners(snapshot: Snapshot) -> list[Result]:
    return by_device((chip, _owner(snapshot, chip)) for chip in devices_of(snapshot, VENDOR.name))


def _owner(snapshot: Snapshot, chip: Device) -> Result:
    holders = holders_of(snapshot, chip)
    if holders or chip.runtime_state == "serving":
        owner = holders or "a process that this user cannot see"
        summary = f"held by {owner}, and a chip takes one process at a time."
        return Result("note", summary, "To start another job, end that one first.", "in_use")
    if chip.runtime_state == "no_job" and not chip.hidden_processes:
        return Result("pass", chip.detail or "No job is using it.")
    return Result(
        "skip",
        f"whether a job holds it is unknown, since {explain(chip.runtime_state)}.",
        "Run accmon on the host, as the user who runs the jobs or with sudo.",
        "unknown",
    )


def metrics(snapshot: Snapshot) -> list[Result]:
    return by_device((chip, _metrics(chip)) for chip in devices_of(snapshot, VENDOR.name))


def _metrics(chip: Device) -> Result:
    if chip.runtime_state == "serving":
        return Result("pass", "metrics are served.")
    if chip.runtime_state == "no_job":
        return Result("skip", "no job, and so no metrics to check.")
    if chip.runtime_state in ("pending", None):
        return Result("skip", f"not checked: {explain(chip.missing.get('utilization_percent'))}.")
    detail = chip.detail or explain(chip.runtime_state)
    if chip.runtime_state == "not_answering":
        return Result("warn", detail, "See whether the job still makes progress.")
    cause, fix = cause_and_fix(detail)
    return Result("note", f"load and memory are unknown. {cause}", fix)


def device_nodes(snapshot: Snapshot, request: Request) -> list[Result]:
    """The bus shows the chips even to a container that has none of their nodes."""
    if not (listed := devices_of(snapshot, VENDOR.name)):
        return []
    functions = pci.functions(VENDOR_ID)
    return by_device((chip, _nodes(chip, functions)) for chip in listed)


def _nodes(chip: Device, functions: list[pci.Function]) -> Result:
    """Nothing is opened, since that would lock out a job that is starting."""
    slot = pci.at(chip.bus_id or "").address.rpartition(".")[0]
    own = [each for each in functions if each.address.rpartition(".")[0] == slot]
    if not own:
        return Result("skip", "no longer on the PCI bus.", effect="unknown")
    if not (nodes := nodes_of(chip.index, chip.name, own)):
        fix = as_root(
            "Turn the IOMMU on, and bind the chips to vfio-pci; a TPU VM's image does both."
        )
        return Result("warn", "on the PCI bus, but with no VFIO group to open.", fix, "stops")
    files = "/dev/accel*"
    if uses_vfio(chip.name):
        files, nodes = "/dev/vfio/*", (*nodes, system_path("/dev/vfio/vfio"))
    if not all(map(os.path.exists, nodes)):
        fix = Fix(
            "Load the chips' kernel driver, or restart the VM from a TPU image.",
            needs_root=True,
            in_container=f"Recreate the container with --device for each of {files}, or with "
            "--privileged. In Kubernetes, ask for the TPU resource.",
        )
        return Result("warn", f"on the PCI bus, but a node of {files} is missing.", fix, "stops")
    if not all(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        fix = as_root(f"Let this user read and write {files}.")
        return Result("warn", f"this user may not open its node of {files}.", fix, "stops")
    return Result("pass", "its device nodes are open to this user.", effect="starts")


def frameworks(snapshot: Snapshot, request: Request) -> list[Result]:
    everything = devices_of(snapshot, VENDOR.name)
    if not (chips := [chip for chip in everything if chip.id in request.devices]):
        return []
    if (environment := environments.find(request)) is None:
        return verdicts.together(None, {}, set())
    found = {build.framework: build for build in builds.read_all(environment)}
    results = {name: _from_files(environment, build, chips) for name, build in found.items()}
    unrelated = {name for name, result in results.items() if result.status in ("warn", "note")}
    remarks = []
    # libtpu takes every chip of the host.
    if request.python and not all(each.runtime_state == "no_job" for each in everything):
        remarks.append(Result("skip", "No framework was tried, since a job may hold the chips."))
    elif request.python:
        for each in trial.run_all(request.python, "tpu", {}, request.deadline):
            reinstall = _install(environment, each.framework)
            tried = trial.as_a_whole(each, "TPU device", _EXPLANATIONS, reinstall)
            if tried.effect == "ran" or each.framework not in unrelated:
                results[each.framework] = tried
                unrelated.discard(each.framework)
    by_framework = {name: [about(chips, result)] for name, result in results.items()}
    return verdicts.together(environment, by_framework, unrelated) + remarks


def _from_files(environment: Environment, build: Build, chips: list[Device]) -> Result:
    if build.platforms is None:
        return verdicts.not_checked(environment, build)
    if choice := verdicts.kept_off(build, "tpu"):
        return choice
    if "tpu" in build.platforms:
        return Result("pass", f"{build.title} has its TPU library.")
    if build.framework == "torch" and environment.folder_of("torch_xla"):
        return Result(
            "skip",
            f"{build.title} with torch_xla was not checked.",
            verdicts.settle_it(environment),
        )
    lack = {"jax": "has no libtpu", "torch": "has no torch_xla"}.get(build.framework)
    summary = f"{build.title} {lack or verdicts.built_for(build)}, so it cannot use {named(chips)}."
    return Result("warn", summary, _install(environment, build.framework), "stops")


def _install(environment: Environment, framework: str) -> str:
    requirements = {"torch": "torch_xla[tpu]", "tensorflow": "tensorflow-tpu"}
    requirement = requirements.get(framework, "jax[tpu]")
    return f"Run `{environment.install_command('--upgrade', requirement)}`."


CHECKS = Checks(
    of_snapshot={"tpu-owners": owners, "tpu-metrics": metrics},
    of_this_machine={"devices": device_nodes},
    trials={"framework": frameworks},
)
