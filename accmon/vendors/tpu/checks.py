"""The doctor's checks of TPU chips."""

import os
from typing import ClassVar

from accmon.doctor.builds import Build
from accmon.doctor.frameworks import Explanation, FrameworkCheck
from accmon.doctor.results import (
    CheckRequest,
    Checks,
    Fix,
    Result,
    about,
    as_root,
    by_device,
    cause_and_fix,
    devices_of,
    holders_of,
)
from accmon.model.device import Device
from accmon.model.metrics import explain
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.system.files import system_path
from accmon.vendors.tpu import VENDOR, VENDOR_ID, nodes_of, uses_vfio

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


def _owners(snapshot: Snapshot) -> list[Result]:
    return by_device((chip, _owner(snapshot, chip)) for chip in devices_of(snapshot, VENDOR.name))


def _owner(snapshot: Snapshot, chip: Device) -> Result:
    holders = holders_of(snapshot, chip)
    if holders or chip.runtime_state in ("serving", "hung"):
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


def _metrics_served(snapshot: Snapshot) -> list[Result]:
    return by_device((chip, _metrics(chip)) for chip in devices_of(snapshot, VENDOR.name))


def _metrics(chip: Device) -> Result:
    if chip.runtime_state == "serving":
        return Result("pass", "metrics are served.")
    if chip.runtime_state == "no_job":
        return Result("skip", "no job, and so no metrics to check.")
    if chip.runtime_state in ("pending", None):
        return Result("skip", f"not checked: {explain(chip.missing.get('utilization_percent'))}.")
    detail = chip.detail or explain(chip.runtime_state)
    if chip.runtime_state in ("not_answering", "hung"):
        return Result("warn", detail, "See whether the job still makes progress.")
    cause, fix = cause_and_fix(detail)
    return Result("note", f"utilisation and memory are unknown. {cause}", fix)


def _device_nodes(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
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
    if not (nodes := nodes_of(chip.index, own)):
        fix = as_root(
            "Turn the IOMMU on, and bind the chips to vfio-pci; a TPU VM's image does both."
        )
        return Result("warn", "on the PCI bus, but with no VFIO group to open.", fix, "stops")
    files = "/dev/accel*"
    if uses_vfio(own):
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


class _TpuFrameworks(FrameworkCheck):
    vendor, platform = VENDOR.name, "tpu"
    device_noun = "TPU device"
    explanations = _EXPLANATIONS
    lacks: ClassVar = {"jax": "has no libtpu", "torch": "has no torch_xla"}
    why_untried = "No framework was tried, since a job may hold the chips."

    def is_for_platform(self, build: Build) -> bool:
        has_xla = build.framework == "torch" and self.environment.folder_of("torch_xla")
        return bool(has_xla) or super().is_for_platform(build)

    def fit(self, build: Build) -> list[Result]:
        if build.framework == "torch":
            summary = f"{build.title} with torch_xla was not checked."
            return [about(self.devices, Result("skip", summary, self.settle_it))]
        return [about(self.devices, Result("pass", f"{build.title} has its TPU library."))]

    def advice(self, build: Build) -> str:
        requirements = {"torch": "torch_xla[tpu]", "tensorflow": "tensorflow-tpu"}
        requirement = requirements.get(build.framework, "jax[tpu]")
        return f"Run `{self.environment.install_command('--upgrade', requirement)}`."

    def offered(self) -> tuple[list[Device], dict[str, str]]:
        # libtpu takes every chip of the host.
        everything = devices_of(self.snapshot, self.vendor)
        are_free = all(chip.runtime_state == "no_job" for chip in everything)
        return self.devices if are_free else [], {}


CHECKS = Checks(
    of_snapshot={"tpu-owners": _owners, "tpu-metrics": _metrics_served},
    of_this_machine={"devices": _device_nodes},
    trials={"framework": _TpuFrameworks.run},
)
