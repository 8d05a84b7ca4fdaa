"""The doctor's checks that are the same for AMD and Intel. None opens a device's node."""

import os
from collections.abc import Callable, Iterator, Mapping

from accmon import system
from accmon.formatting.words import named
from accmon.frameworks import builds, environments, trial, verdicts
from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.frameworks.trial import Explanation
from accmon.model.checks import Fix, Request, Result, as_root
from accmon.model.snapshot import Device, Snapshot
from accmon.system import pci
from accmon.system.files import ROOT, read_system
from accmon.vendors.drm import access
from accmon.vendors.judging import about
from accmon.vendors.selector import Selector

_LONGEST_QUOTE = 200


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
            in_slurm_job="Ask Slurm for a GPU, as with --gres=gpu:1.",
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


def _group_name(number: int) -> str:
    """A node's group is a local one."""
    rows = (line.split(":") for line in (read_system("/etc/group", 1 << 20) or "").splitlines())
    return next((row[0] for row in rows if row[2:3] == [str(number)]), str(number))


def quoted(variables: Mapping[str, str]) -> str:
    return " and ".join(
        f"{name}={value[:_LONGEST_QUOTE]}" if value else f"an empty {name}"
        for name, value in variables.items()
    )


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


def process_variables(gpus: list[Device], pid: int, names: tuple[str, ...]) -> Result | None:
    if not gpus:
        return None
    try:
        variables = system.starting_variables(pid, names)
    except PermissionError:
        summary = f"Process {pid} is another user's, so its {names[0]} is unknown."
        return Result("skip", summary, "Run accmon as that user.")
    if variables is None:
        return Result("skip", f"Process {pid} has overwritten its {names[0]}, if it had one.")
    how = f"with {quoted(variables)}" if variables else f"without {names[0]}"
    return Result("pass", f"Process {pid} started {how}.")


def frameworks(
    selector: Selector,
    request: Request,
    platform: str,
    runtime: str,
    fit: Callable[[Environment, Build, list[Device]], list[Result]],
    explanations: tuple[Explanation, ...],
) -> list[Result]:
    """`fit` judges a build that is for `platform`."""
    if not (gpus := [gpu for gpu in selector.devices if gpu.id in request.devices]):
        return []
    if (environment := environments.find(request)) is None:
        return verdicts.together(None, {}, set())
    results: dict[str, list[Result]] = {}
    unrelated = set()
    for build in builds.read_all(environment):
        name = build.framework
        if build.platforms is None:
            results[name] = [about(gpus, verdicts.not_checked(environment, build))]
        elif choice := verdicts.kept_off(build, platform):
            results[name] = [choice]
            unrelated.add(name)
        elif platform in build.platforms:
            results[name] = fit(environment, build, gpus)
        else:
            summary = f"{build.title} {verdicts.built_for(build)}, so it cannot use {named(gpus)}."
            fix = _install(environment, name, platform, runtime)
            results[name] = [about(gpus, Result("warn", summary, fix, "stops"))]
            unrelated.add(name)
    visible = selector.visible()
    offered = [g for g in gpus if not selector.why_closed(g) and (visible is None or g in visible)]
    if request.python and offered:
        variables = selector.variables_for(offered)
        for each in trial.run_all(request.python, platform, variables, request.deadline):
            name = each.framework
            fix = _install(environment, name, platform, runtime)
            tried = trial.as_a_whole(each, "device", explanations, fix)
            if tried.effect == "ran" or name not in unrelated:
                results[name] = [about(offered, tried)]
                unrelated.discard(name)
    return verdicts.together(environment, results, unrelated)


def _install(environment: Environment, framework: str, platform: str, runtime: str) -> str:
    if (framework, platform) == ("jax", "xpu"):
        command = environment.install_command("--upgrade", "jax[oneapi]")
        return f"With Python 3.12 or later, run `{command}`."
    packages = " and ".join([framework, *builds.companions(environment, framework)])
    return f"Install {packages} for {runtime}, as {framework}'s own installation guide says."
