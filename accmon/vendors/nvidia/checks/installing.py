"""The command that installs a build of a framework for these GPUs and this driver."""

from accmon import system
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
# The oldest compute capability that jax runs on, by CUDA's major version.
JAX_OLDEST = {12: (5, 2), 13: (7, 5)}


def _best_cuda(capabilities: list[Version], driver: Version) -> Version | None:
    """The newest that the driver supports, or else the oldest that the GPUs allow."""
    fitting = [
        cuda
        for cuda, targets in _TORCH_BUILDS.items()
        if all(architectures.has_machine_code(targets.split(), each, cuda) for each in capabilities)
    ]
    supported = [cuda for cuda in fitting if cuda <= driver and cuda[0] == driver[0]]
    compatible = [cuda for cuda in fitting if cuda[:1] == driver[:1]]
    older = [cuda for cuda in fitting if cuda <= driver or not driver]
    if supported:
        return max(supported)
    if compatible:
        return min(compatible)
    return max(older) if older else min(fitting, default=None)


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
    return first + _command(environment, build, cuda)


def _command(environment: Environment, build: Build, cuda: Version) -> str:
    if build.from_conda:
        names = {"torch": "pytorch-gpu", "jax": "jaxlib=*=cuda*", "tensorflow": "tensorflow-gpu"}
        package = names.get(build.framework, build.framework)
        return f"Run `{environment.conda_command(package, f'cuda-version={dotted(cuda)}')}`."
    if build.framework == "torch":
        tag = f"cu{cuda[0]}{cuda[1]}"
        if environment.is_uv:
            command = environment.install_command("--reinstall", "torch", f"--torch-backend={tag}")
            return f"Run `{command}`."
        command = environment.install_command("--force-reinstall", "torch")
        return (
            f"Install the {tag} build: run `{command}` with the --index-url that PyTorch's install "
            f"page gives for CUDA {dotted(cuda)}."
        )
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
