"""Weighs an environment's frameworks together, for any vendor's devices."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from accmon.frameworks.builds import Build
from accmon.frameworks.environments import FRAMEWORKS, Environment
from accmon.model.checks import Result

_PLATFORM_NAMES = {
    "cuda": "NVIDIA's GPUs",
    "rocm": "AMD's GPUs",
    "xpu": "Intel's GPUs",
    "tpu": "TPUs",
}
# What JAX_PLATFORMS may call each.
_JAX_NAMES = {
    "cuda": {"cuda", "gpu"},
    "rocm": {"rocm", "gpu"},
    "xpu": {"oneapi", "gpu", "sycl", "xpu"},
    "tpu": {"tpu"},
}


def built_for(build: Build) -> str:
    names = [_PLATFORM_NAMES[each] for each in build.platforms or ()]
    return f"is built for {' and '.join(names) or 'the CPU alone'}"


def settle_it(environment: Environment) -> str:
    return f"`accmon doctor --python {environment.python}` settles it, by trying."


def not_checked(environment: Environment, build: Build) -> Result:
    summary = f"{build.title} was not checked, since {build.unknown_because}."
    return Result("skip", summary, settle_it(environment))


def kept_off(build: Build, platform: str) -> Result | None:
    choice = os.environ.get("JAX_PLATFORMS", "")
    if (
        build.framework != "jax"
        or not choice
        or _JAX_NAMES[platform] & {*choice.lower().split(",")}
    ):
        return None
    summary = f"JAX_PLATFORMS keeps {build.title} off {_PLATFORM_NAMES[platform]}, as was chosen."
    return Result("note", summary, "Unset it to use them.")


def together(
    environment: Environment | None, by_framework: Mapping[str, list[Result]], unrelated: set[str]
) -> list[Result]:
    """A framework stops a job only where no other would serve: many come as mere dependencies.

    `unrelated` are those that were not built for these devices at all.
    """
    if environment is None:
        return [Result("skip", "No Python environment was found.", "Name one with --python.")]
    if not by_framework:
        summary = f"None of {', '.join(FRAMEWORKS)} is in {environment.title}."
        return [Result("skip", summary, "If the job uses another, name it with --python or --pid.")]
    served = {
        device
        for name, results in by_framework.items()
        for result in results
        if name not in unrelated and result.effect in (None, "ran")
        for device in result.devices
    }
    weighed = []
    for name, results in by_framework.items():
        for result in results:
            if result.effect in ("stops", "unknown"):
                left = tuple(device for device in result.devices if device not in served)
                result = replace(result, devices=left, effect=result.effect if left else None)
                if not left and name in unrelated:
                    result = replace(result, status="note")
            weighed.append(replace(result, lead=f"In {environment.title}, "))
    return weighed
