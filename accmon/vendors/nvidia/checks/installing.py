"""The command that installs a build of a framework for these GPUs and this driver."""

from accmon import system
from accmon.frameworks import builds
from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.model.checks import Request
from accmon.model.snapshot import Snapshot
from accmon.vendors.nvidia.checks import architectures, releases
from accmon.vendors.nvidia.checks.architectures import Version, dotted
from accmon.vendors.nvidia.checks.gpus import driver_of, gpus_of
from accmon.vendors.nvidia.machine import version_tuple

# What torch's published builds hold. This only picks one to suggest: an installed build is
# judged by its own list.
_TORCH_BUILDS: dict[Version, str] = {
    (11, 8): "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    (12, 6): "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    (12, 8): "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    (13, 0): "sm_75 sm_80 sm_86 sm_90 sm_100 sm_110 sm_120",
}
# The last release of torch for each CUDA that it has since dropped.
_LAST_TORCH: dict[Version, str] = {(11, 8): "2.7", (12, 6): "2.14", (12, 8): "2.11"}
_TORCH_INDEX = "https://download.pytorch.org/whl"
# The oldest compute capability that jax runs on, by CUDA's major version.
JAX_OLDEST = {12: (5, 2), 13: (7, 5)}


def _best_cuda(capabilities: list[Version], driver: Version) -> Version | None:
    """The one with the latest torch that the driver runs, or else the latest that the GPUs do."""
    fitting = [
        cuda
        for cuda, targets in _TORCH_BUILDS.items()
        if all(architectures.has_machine_code(targets.split(), each, cuda) for each in capabilities)
    ]
    # A driver runs every minor version of its own major one.
    runnable = [cuda for cuda in fitting if cuda[:1] <= driver[:1]]
    return max(
        runnable or fitting,
        key=lambda cuda: (cuda not in _LAST_TORCH, version_tuple(_LAST_TORCH.get(cuda, ""))),
        default=None,
    )


def advice(environment: Environment, build: Build, snapshot: Snapshot, request: Request) -> str:
    known = (gpu.compute_capability for gpu in gpus_of(snapshot) if gpu.id in request.devices)
    capabilities = sorted({version_tuple(each) for each in known if each})
    if any(map(architectures.is_jetson, capabilities)):
        return f"Install the build of {build.framework} that NVIDIA publishes for this JetPack."
    if system.IS_WINDOWS and build.framework in ("jax", "tensorflow"):
        return f"Use {build.framework} in WSL: its builds for Windows do not use a GPU."
    driver = releases.own_cuda(driver_of(snapshot))
    cuda = _best_cuda(capabilities, driver)
    if cuda is None:
        listed = " and ".join(map(dotted, capabilities))
        return (
            f"No one build that accmon knows serves compute capability {listed}. Build "
            f"{build.framework} from source, or use an environment for each kind of GPU."
        )
    if build.framework in ("jax", "tensorflow") and cuda[0] < 12:
        return f"Use a release of {build.framework} for CUDA 11, or a newer driver or GPU."
    first = ""
    if driver and cuda[0] > driver[0]:
        first = f"First update to {releases.driver_for(cuda)}. "
    then = ""
    if build.framework == "torch" and not build.from_conda and cuda in _LAST_TORCH:
        then = f" Those builds end with torch {_LAST_TORCH[cuda]}."
        if (latest := _best_cuda(capabilities, ())) and latest != cuda:
            then += f" Later ones need {releases.driver_for(latest[:1])}."
    return first + _command(environment, build, cuda) + then


def _command(environment: Environment, build: Build, cuda: Version) -> str:
    companions = builds.companions(environment, build.framework)
    if build.from_conda:
        names = {"torch": "pytorch-gpu", "jax": "jaxlib=*=cuda*", "tensorflow": "tensorflow-gpu"}
        package = names.get(build.framework, build.framework)
        # conda-forge builds on a minor version of its own choice, and asks for that or a later one.
        command = environment.conda_command(package, *companions, f"cuda-version={cuda[0]}.*")
        return f"Run `{command}`."
    if build.framework == "torch":
        tag = f"cu{cuda[0]}{cuda[1]}"
        if environment.is_uv:
            words = ["--reinstall", "torch", *companions, f"--torch-backend={tag}"]
        else:
            index = f"{_TORCH_INDEX}/{tag}"
            words = ["--force-reinstall", "torch", *companions, "--index-url", index]
        return f"Run `{environment.install_command(*words)}`."
    requirements = {
        "jax": f"jax[cuda{cuda[0]}]",
        "tensorflow": "tensorflow[and-cuda]",
        "cupy": f"cupy-cuda{cuda[0]}x",
    }
    command = environment.install_command("--upgrade", requirements[build.framework])
    if build.framework == "cupy" or (
        build.framework == "jax" and build.cuda[:1] not in ((), cuda[:1])
    ):
        return f"Uninstall the present {build.framework} packages, and run `{command}`."
    return f"Run `{command}`."
