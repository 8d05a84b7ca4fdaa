"""Whether the frameworks in the user's environment can use these GPUs."""

from collections.abc import Iterator

from msgspec.structs import replace

from accmon import system
from accmon.formatting.words import named
from accmon.frameworks import builds, environments, trial, verdicts
from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.frameworks.trial import Explanation, Trial
from accmon.model.checks import Request, Result
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import about
from accmon.vendors.nvidia import VARIABLE
from accmon.vendors.nvidia.checks import architectures, cuda_init, installing, runtimes
from accmon.vendors.nvidia.checks.gpus import gpus_of
from accmon.vendors.nvidia.machine import version_tuple

_EXPLANATIONS: tuple[Explanation, ...] = (
    ("no kernel image|NO_BINARY_FOR_GPU|ARCH_MISMATCH", "it has no code for this GPU", None),
    (
        "driver version is insufficient|driver on your system is too old",
        "the driver is too old for it",
        None,
    ),
    ("(?i)unsupported toolchain|UNSUPPORTED_PTX", "its PTX is too new for the driver", None),
    (
        "busy or unavailable|DEVICE_UNAVAILABLE|DevicesUnavailable",
        "the GPU admits no further process",
        "End the job that holds it, or use another GPU.",
    ),
    (
        "(?i)cudnn.*(version|incompatib|compiled with)|runtime cudnn",
        "it has loaded a cuDNN that it was not built for",
        "Take the other cuDNN off PATH."
        if system.IS_WINDOWS
        else "Take the other cuDNN off LD_LIBRARY_PATH; on a cluster, unload its module.",
    ),
    (
        "Unable to load cu|Cannot dlopen some GPU libraries|plugin configuration error",
        "its CUDA libraries do not load",
        None,
    ),
)


def check(snapshot: Snapshot, request: Request) -> list[Result]:
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.id in request.devices]
    if not gpus:
        return []
    environment = environments.find(request)
    if environment is None:
        return verdicts.together(None, {}, set())
    found = {build.framework: build for build in builds.read_all(environment)}
    unrelated = {name for name, build in found.items() if _is_unrelated(build)}
    results = {
        name: _from_files(
            environment, each, gpus, installing.advice(environment, each, snapshot, request)
        )
        for name, each in found.items()
    }
    if request.python:
        offered, variables = _offered(snapshot, request, gpus)
        if not offered:
            summary = "No framework was tried, since CUDA offers none of these GPUs."
            return [*verdicts.together(environment, results, unrelated), Result("skip", summary)]
        from_files, results = results, {}
        for each in trial.run_all(request.python, "cuda", variables, request.deadline):
            name = each.framework
            build = found.get(name) or Build(framework=name, version="", platforms=None)
            reinstall = installing.advice(environment, build, snapshot, request)
            results[name] = list(_from_trial(each, offered, reinstall))
            if any(result.effect == "ran" for result in results[name]):
                unrelated.discard(name)
            elif name in unrelated:
                # The files say why it finds no GPU, which the framework itself does not.
                results[name] = [_confirmed(result, each) for result in from_files[name]]
    return verdicts.together(environment, results, unrelated)


def _is_unrelated(build: Build) -> bool:
    is_kept_off = verdicts.kept_off(build, "cuda") is not None
    return is_kept_off or (build.platforms is not None and "cuda" not in build.platforms)


def _from_files(
    environment: Environment, build: Build, gpus: list[Device], reinstall: str
) -> list[Result]:
    if build.platforms is None:
        return [about(gpus, verdicts.not_checked(environment, build))]
    if choice := verdicts.kept_off(build, "cuda"):
        return [choice]
    if defect := _defect(environment, build):
        summary = f"{build.title} {defect}, so it cannot use {named(gpus)}."
        return [about(gpus, Result("warn", summary, reinstall, "stops"))]
    alike: dict[str | None, list[Device]] = {}
    for gpu in gpus:
        alike.setdefault(gpu.compute_capability, []).append(gpu)
    return [about(each, _fit(environment, build, each, reinstall)) for each in alike.values()]


def _defect(environment: Environment, build: Build) -> str | None:
    if "cuda" not in (build.platforms or ()):
        return "has no CUDA plugin" if build.framework == "jax" else verdicts.built_for(build)
    needs_extra = build.framework == "tensorflow" and not build.from_conda
    if needs_extra and not runtimes.is_any_installed(environment):
        return "has no CUDA libraries, which come only with its and-cuda extra"
    return build.defect


def _fit(environment: Environment, build: Build, gpus: list[Device], reinstall: str) -> Result:
    """For GPUs of one compute capability."""
    if not (capability := version_tuple(gpus[0].compute_capability or "")):
        summary = f"{build.title} was not checked on {named(gpus)}, whose architecture is unknown."
        return Result("skip", summary, verdicts.settle_it(environment))
    cards = f"{named(gpus)} ({gpus[0].name}, compute capability {gpus[0].compute_capability})"
    if build.framework in ("jax", "cupy"):
        # These compile their kernels at run time.
        oldest = installing.JAX_OLDEST.get(build.cuda[0], ()) if build.framework == "jax" else ()
        title = f"{build.title} for CUDA {build.cuda[0]}"
        if capability < oldest:
            summary = f"{title} needs compute capability {architectures.dotted(oldest)}, and so"
            return Result("warn", f"{summary} cannot use {cards}.", reinstall, "stops")
        return Result("pass", f"{title} is installed.")
    if build.targets is None:
        return verdicts.not_checked(environment, build)
    if architectures.has_machine_code(build.targets, capability, build.cuda):
        return Result("pass", f"{build.title} has code for {cards}.")
    if not architectures.has_ptx(build.targets, capability):
        summary = (
            f"{build.title} has no code for {cards}. It was built for {' '.join(build.targets)}, "
            'and fails with "no kernel image is available".'
        )
        return Result("warn", summary, reinstall, "stops")
    summary = f"{build.title} has only PTX for {cards}, which is compiled slowly at the first start"
    if architectures.cuda_needed(build.cuda, capability):
        fix = f"{reinstall} {verdicts.settle_it(environment)}"
        return Result(
            "warn", f"{summary}, and its CUDA libraries predate that GPU.", fix, "unknown"
        )
    return Result("note", f"{summary}.", reinstall)


def _offered(
    snapshot: Snapshot, request: Request, wanted: list[Device]
) -> tuple[list[Device], dict[str, str]]:
    """The GPUs that a framework will number 0, 1, ..., and the variables that make it so."""
    if not cuda_init.is_worth_trying(snapshot):
        return [], {}
    offers = cuda_init.run(request.deadline).report.devices
    pairs = [(each, gpu) for each in offers if (gpu := each.find_in(wanted))]
    gpus = [gpu for _, gpu in pairs]
    if len(pairs) == len(offers):
        return gpus, {}
    return gpus, {VARIABLE: ",".join(each.name_in(gpu) for each, gpu in pairs)}


def _from_trial(tried: Trial, gpus: list[Device], reinstall: str) -> Iterator[Result]:
    by_error: dict[str | None, list[Device]] = {}
    for gpu, error in zip(gpus, tried.device_errors, strict=False):
        by_error.setdefault(error, []).append(gpu)
    unreached = gpus[len(tried.device_errors) :]
    if unreached and tried.interruption:
        summary = f"{tried.title} {tried.interruption}."
        yield about(unreached, Result("skip", summary, effect="unknown"))
    elif unreached:
        by_error.setdefault(tried.error or "it finds no such device", []).extend(unreached)
    for error, alike in by_error.items():
        if error is None:
            result = Result("pass", f"{tried.title} computed on {named(alike)}.", effect="ran")
        else:
            subject = f"{tried.title} fails on {named(alike)}"
            result = trial.failure(subject, error, tried.log, _EXPLANATIONS, reinstall)
        yield about(alike, result)


def _confirmed(result: Result, tried: Trial) -> Result:
    if tried.interruption:
        return result
    said = f'it says "{trial.quote(tried.error)}"' if tried.error else "it finds no GPU"
    return replace(result, summary=f"{result.summary} When tried, {said}.")
