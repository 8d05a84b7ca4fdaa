"""The doctor's checks that are the same for AMD and Intel. None opens a device's node."""

import os
from collections.abc import Iterator, Mapping
from typing import ClassVar

from accmon.doctor import builds, visibility
from accmon.doctor.builds import Build
from accmon.doctor.frameworks import FrameworkCheck
from accmon.doctor.results import ASK_SLURM, Fix, Result, about, as_root, devices_of
from accmon.doctor.visibility import quoted
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.system.files import ROOT, read_system
from accmon.vendors.drm import access
from accmon.vendors.selector import Selector, Variables


class DrmFrameworks(FrameworkCheck):
    selector: ClassVar[type[Selector]]
    # Completes "Install torch for ...".
    runtime: ClassVar[str]

    def advice(self, build: Build) -> str:
        name = build.framework
        packages = " and ".join([name, *builds.companions(self.environment, name)])
        return f"Install {packages} for {self.runtime}, as {name}'s own installation guide says."

    def offered(self) -> tuple[list[Device], Variables]:
        selector = self.selector(devices_of(self.snapshot, self.vendor), os.environ)
        visible = selector.visible()
        gpus = [
            gpu
            for gpu in self.devices
            if not selector.why_closed(gpu) and (visible is None or gpu in visible)
        ]
        return gpus, selector.variables_for(gpus) if gpus else {}


def cards_without_driver(
    snapshot: Snapshot,
    brand: str,
    vendor_id: str,
    classes: tuple[str, ...],
    drivers: tuple[str, ...],
) -> Iterator[Result]:
    for function in pci.functions(vendor_id):
        if not (function.read("class") or "").startswith(classes):
            continue
        if (driver := function.driver) in drivers:
            continue
        seen = f"The {brand} GPU at {function.address}"
        if driver in ("vfio-pci", "pci-stub"):
            yield Result("note", f"{seen} is set aside for a virtual machine.")
        elif driver:
            yield Result("note", f"{seen} is under the {driver} driver, which accmon cannot read.")
        else:
            fix = as_root(
                "Update the kernel and its firmware package. Check that the kernel's command line "
                f"has no nomodeset, and that {' or '.join(drivers)} is not blacklisted."
            )
            # Beside a working accelerator, it is often an integrated GPU that nobody wants.
            summary = f"{seen} has no driver bound to it."
            yield Result("note" if snapshot.devices else "warn", summary, fix, "stops")


def node_problem(path: str | None, name: str, docker_options: str) -> Result | None:
    """`path` is where the node `name` is here, if it is."""
    if path is None or not os.path.exists(path):
        fix = Fix(
            "Let udev make the node: reload the driver, or reboot.",
            needs_root=True,
            in_container=f"Recreate the container with {docker_options}, and with --group-add and "
            "the number of the group that owns those on the host.",
            in_slurm_job=ASK_SLURM,
        )
        return Result("warn", f"it can be watched, but not used: {name} is missing.", fix, "stops")
    if access.may_open(path):
        return None
    number = os.stat(path).st_gid
    group = _group_name(number)
    fix = Fix(
        f"Add this user to the group {group}, with `usermod -aG {group} USER`. That takes effect "
        "at the next login, and for BOINC once its client is restarted.",
        needs_root=True,
        in_container=f"Recreate the container with --group-add {number}.",
    )
    shown = path.removeprefix(ROOT)
    summary = f"it can be watched, but not used: this user may not read and write {shown}."
    return Result("warn", summary, fix, "stops")


def hidden(gpus: list[Device], visible: list[Device], limits: Mapping[str, str]) -> list[Result]:
    """What the variables in `limits` leave of the GPUs that would otherwise be open."""
    unset = f"Run `unset {' '.join(limits)}`, or let `accmon run --gpus N` set what is needed."
    if len(limits) > 1:
        unset += " The second variable counts only the GPUs that the first has left, from 0."
    fix = Fix(unset, in_slurm_job="Ask Slurm for GPUs, and leave these variables to it.")
    if not visible:
        summary = f"With {quoted(limits)}, a program gets none of {named(gpus)}."
        return [about(gpus, Result("warn", summary, fix, "stops"))]
    results = [Result("pass", f"With {quoted(limits)}, a program gets {named(visible)}.")]
    if others := [gpu for gpu in gpus if gpu not in visible]:
        summary = f"{named(others)}: hidden by {quoted(limits)}."
        results.append(about(others, Result("pass", summary, fix, "stops")))
    return results


def visible_to_process(
    vendor: str, names: tuple[str, ...], snapshot: Snapshot, pid: int
) -> Result | None:
    return visibility.of_process(pid, names) if devices_of(snapshot, vendor) else None


def _group_name(number: int) -> str:
    """A node's group is a local one."""
    rows = (line.split(":") for line in (read_system("/etc/group", 1 << 20) or "").splitlines())
    return next((row[0] for row in rows if row[2:3] == [str(number)]), str(number))
