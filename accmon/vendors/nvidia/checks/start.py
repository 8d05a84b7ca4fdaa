"""Whether CUDA starts, and on which GPUs. NVML's answering shows neither."""

import os
from collections.abc import Iterator

from accmon import system
from accmon.formatting.words import named, plural
from accmon.model.checks import Effect, Fix, Request, Result
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import about, by_device
from accmon.vendors.nvidia import machine
from accmon.vendors.nvidia.checks import access, cuda_errors, cuda_init, visibility
from accmon.vendors.nvidia.checks.cuda_init import Attempt, Report
from accmon.vendors.nvidia.checks.gpus import gpus_of


def check(snapshot: Snapshot, request: Request) -> list[Result]:
    gpus = gpus_of(snapshot)
    if snapshot.devices and not any(gpu.id in request.devices for gpu in gpus):
        return []
    # A container can have CUDA and no NVML, so a card on the bus is reason enough.
    if not gpus and not (system.IS_LINUX and machine.cards()):
        return []
    if refusal := _why_not_try(snapshot, request, gpus):
        return [about(gpus, refusal)]
    attempt = cuda_init.run(request.deadline)
    if attempt.report.code == 0 and attempt.report.devices:
        return list(_started(attempt.report, gpus))
    if attempt.report.load_error and not gpus:
        return [Result("skip", "CUDA was not tried, since there is no libcuda.so.1 either.")]
    return [about(gpus, _not_started(attempt, snapshot))]


def _why_not_try(snapshot: Snapshot, request: Request, gpus: list[Device]) -> Result | None:
    if not cuda_init.is_worth_trying(snapshot):
        return Result("skip", "CUDA was not tried, since the driver does not work or answer.")
    if not request.may_try:
        return Result("skip", "CUDA has not been tried yet.", effect="unknown")
    if not request.may_wake and _would_wake_a_card(gpus):
        return Result(
            "skip",
            "CUDA was not tried, since that would wake a sleeping GPU.",
            "`accmon doctor --python python3` wakes it, and tries.",
            "unknown",
        )
    return None


def _would_wake_a_card(gpus: list[Device]) -> bool:
    if gpus:
        return any(gpu.state == "asleep" for gpu in gpus)
    return any(card.asleep and card.driver == "nvidia" for card in machine.cards())


def _not_started(attempt: Attempt, snapshot: Snapshot) -> Result:
    report, finished, detail = attempt.report, attempt.finished, ""
    if report.load_error:
        cause, fix = cuda_errors.of_load(report.load_error)
    elif report.code is not None:
        cause, fix = cuda_errors.of_code(report.code or cuda_errors.NO_DEVICE, report, snapshot)
        name = f" ({report.error_name})" if report.error_name else ""
        detail = f" cuInit returned {report.code}{name}."
    elif crash := finished.crash or report.crash:
        cause, fix = cuda_errors.of_crash(crash, report)
    elif finished.status is None:
        return Result(
            "skip",
            f"CUDA did not start within {attempt.seconds_allowed:.0f} s, which proves no fault."
            + (
                " Without persistence mode, several GPUs can take longer."
                if system.IS_LINUX
                else ""
            ),
            f"`accmon doctor --python python{'3' if system.IS_LINUX else ''}` waits for 30 s.",
            "unknown",
        )
    else:
        said = finished.last_error_line or f"exit status {finished.status}"
        return Result("skip", f"The try of CUDA ended early: {said}.", effect="unknown")
    return Result("fail", f"CUDA does not start: {cause}.{detail}", fix, "stops")


def _started(report: Report, gpus: list[Device]) -> Iterator[Result]:
    library = f"{'the compat library ' if report.is_compat else ''}{report.real_path}"
    matched = [offer.find_in(gpus) for offer in report.devices]
    offered = [gpu for gpu in gpus if gpu in matched]
    if not offered:
        summary = f"CUDA starts on {plural(len(matched), 'device')} that NVML does not list"
        effect: Effect = "unknown" if gpus else "starts"
        yield about(gpus, Result("note", f"{summary}, with {library}.", effect=effect))
        return
    summary = f"CUDA starts on {named(offered)}, with {library}."
    yield about(offered, Result("pass", summary, effect="starts"))
    value = os.environ.get(visibility.VARIABLE)
    if value is None:
        order = [gpu.index for gpu in matched if gpu]
        if order != sorted(order):
            yield Result(
                "note",
                f"CUDA numbers the GPUs in the order {','.join(map(str, order))}.",
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to get the numbers that accmon shows.",
            )
    elif len(matched) < len(value.rstrip(", ").split(",")) and (
        problem := visibility.problem(value, gpus)
    ):
        yield problem
    has_mig = any(gpu.mig_enabled for gpu in offered)
    yield from by_device(
        (gpu, _not_offered(gpu, len(gpus), value, has_mig)) for gpu in gpus if gpu not in offered
    )


def _not_offered(gpu: Device, count: int, value: str | None, has_mig: bool) -> Result | None:
    if value is not None:
        summary = f"hidden by {visibility.quoted(value)}."
        return Result("pass", summary, visibility.how_to_show(count), "stops")
    if gpu.state not in ("ok", "asleep") or access.lacks_mig_instance(gpu):
        # The check of the devices says why.
        return None
    if has_mig:
        summary = "not tried, since CUDA offers no further GPU beside a MIG instance."
        return Result("note", summary, f"Name it in {visibility.VARIABLE} to try it.", "unknown")
    fix = Fix(
        "Look for NVRM lines in the kernel log, and reset the GPU.",
        needs_root=True,
        on_windows=cuda_errors.RESTART_WINDOWS,
    )
    return Result("warn", "listed by the driver, but CUDA does not offer it.", fix, "stops")
