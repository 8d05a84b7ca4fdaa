"""Asks NVML directly, without accmon, and prints each answer as one JSON object a line."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from tests.hardware.nvidia import nvml_calls

_WATCH_SECONDS = 0.2
_TIMINGS_PER_CALL = 9
_SECONDS_PER_CALL = 1.0


def _tell(answer: object) -> None:
    print(json.dumps(answer), flush=True)


def _ask_all(**questions: Callable[[], object]) -> dict[str, object]:
    """An answer that fails is None, with its reason in `errors`."""
    answers: dict[str, object] = {"time": time.monotonic()}
    errors = {}
    for name, question in questions.items():
        try:
            answers[name] = question()
        except nvml.NVMLError as error:
            answers[name], errors[name] = None, f"NVML error {error.value}"
    return answers | {"errors": errors}


def watch(handle: Any) -> None:
    """Who is on the GPU, until this process is ended or its reader has gone."""
    # Without persistence mode, each nvidia-smi and accmon would start every closed GPU afresh.
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            print(f"GPU {index} stays closed: NVML error {error.value}", file=sys.stderr)
    while True:
        answers = _ask_all(
            compute=lambda: nvml_calls.process_ids(handle, "Compute"),
            graphics=lambda: nvml_calls.process_ids(handle, "Graphics"),
            utilization=lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            watts=lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            used_bytes=lambda: nvml_calls.memory(handle).used,
            free_bytes=lambda: nvml_calls.memory(handle).free,
        )
        _tell(answers)
        time.sleep(_WATCH_SECONDS)


def samples(handle: Any) -> None:
    """Everything in the driver's sample buffers, with the driver's own timestamps."""

    def of_device() -> list[tuple[int, int]]:
        _, found = nvml.nvmlDeviceGetSamples(handle, nvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
        return sorted((each.timeStamp, each.sampleValue.uiVal) for each in found)

    def of_processes(read: Callable[[Any, int], Any]) -> list[tuple[int, int, int]]:
        return sorted((each.timeStamp, each.pid, each.smUtil) for each in read(handle, 0))

    answers = _ask_all(
        time_of_day=time.time,
        device=of_device,
        ProcessUtilization=lambda: of_processes(nvml.nvmlDeviceGetProcessUtilization),
        ProcessesUtilizationInfo=lambda: of_processes(nvml.nvmlDeviceGetProcessesUtilizationInfo),
    )
    _tell(answers)


def counters(handle: Any) -> None:
    """The PCIe byte counters as the driver gives them, whose width is not documented."""

    def read(number: int) -> dict[str, int]:
        answer = nvml_calls.field(handle, number)
        return {"type": answer.valueType, "value": answer.value.ullVal}

    for _ in range(5):
        answers = _ask_all(
            rx=lambda: read(nvml_calls.NVML_FI_DEV_PCIE_COUNT_RX_BYTES),
            tx=lambda: read(nvml_calls.NVML_FI_DEV_PCIE_COUNT_TX_BYTES),
        )
        _tell(answers)
        time.sleep(0.05)


def timings(handle: Any) -> None:
    for name, (function, arguments) in nvml_calls.all_calls().items():
        # Announced first, so that a call that hangs or crashes can be named.
        _tell({"calling": name})
        seconds: list[float] = []
        codes = set()
        while len(seconds) < _TIMINGS_PER_CALL and sum(seconds) < _SECONDS_PER_CALL:
            began = time.perf_counter()
            try:
                function(handle, *arguments)
            except nvml.NVMLError as error:
                codes.add(error.value)
            seconds.append(time.perf_counter() - began)
        _tell({"call": name, "seconds": seconds, "codes": sorted(codes)})


def main() -> None:
    question, gpu_uuid = sys.argv[1:]
    began = time.perf_counter()
    nvml.nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
    if question == "timings":
        _tell({"init_seconds": time.perf_counter() - began})
    questions = {"watch": watch, "samples": samples, "counters": counters, "timings": timings}
    questions[question](handle)
    nvml.nvmlShutdown()


if __name__ == "__main__":
    main()
