"""Reads BOINC's replies and files. They are not always well-formed XML, so tags are scanned for.

Only the tags named in this module are ever read. The same text holds the account key and
personal details, and none of those may leave it.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_BYTES = 16 << 20
_MAX_TASKS = 5000
_MAX_TEXT = 256

EXECUTING = 1
# BOINC's name for what it finds through CUDA. Only for these does it give PCI addresses.
CUDA_TYPE = "NVIDIA"

_SUSPEND_REASONS = {
    1: "the computer is on battery",
    2: "the computer is in use",
    4: "the user asked for it",
    8: "of the time of day",
    16: "benchmarks are running",
    32: "disk space is short",
    64: "of the CPU limit",
    128: "there has been no recent input",
    256: "it has just started",
    512: "an exclusive application is running",
    1024: "the CPU is busy",
    2048: "the network quota is used up",
    4096: "the operating system asked for it",
    4097: "there is no Wi-Fi",
    4098: "the battery is charging",
    4099: "the battery is too hot",
    4100: "its window is closed",
    4101: "Podman is starting",
    4102: "the battery is charging",
    4103: "the battery is too hot",
}
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'", "&amp;": "&"}


class BoincResult(NamedTuple):
    url: str
    name: str
    workunit: str = ""
    # None for a task that has not been started.
    task_state: int | None = None
    pid: int | None = None
    slot: int | None = None
    # Such as "NVIDIA GPU" or "Intel GPU". None for a CPU task.
    gpu: str | None = None
    ordinals: tuple[int, ...] = ()
    fraction_done: float | None = None
    elapsed: float | None = None
    remaining: float | None = None
    exit_status: int | None = None
    held_by_user: bool = False
    # The client found no such GPU when it started.
    lacks_gpu: bool = False
    uses_container: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.url, self.name

    @property
    def is_cuda(self) -> bool:
        return (self.gpu or "").upper().startswith(CUDA_TYPE)


class ClientState(NamedTuple):
    """What get_state and client_state.xml add to the results."""

    projects: dict[str, str]
    # By (project URL, workunit).
    applications: dict[tuple[str, str], str]
    results: dict[tuple[str, str], BoincResult]
    # (domain, bus, device) of each GPU that BOINC uses, in CUDA's order.
    cuda_addresses: list[tuple[int, int, int]]


def _blocks(text: str, tag: str) -> Iterator[str]:
    opening, closing, position = f"<{tag}>", f"</{tag}>", 0
    for _ in range(_MAX_TASKS):
        start = text.find(opening, position)
        position = text.find(closing, start) if start >= 0 else -1
        if position < 0:
            return
        yield text[start + len(opening) : position]


def value(text: str, tag: str) -> str:
    # A tag that was left open must not take in its neighbours, one of which may be a secret.
    found = next(_blocks(text, tag), "").partition("<")[0].strip()[:_MAX_TEXT]
    return re.sub("&(?:lt|gt|quot|apos|amp);", lambda match: _ENTITIES[match[0]], found)


def _number(text: str, tag: str) -> float | None:
    try:
        found = float(value(text, tag))
    except ValueError:
        return None
    return found if math.isfinite(found) and abs(found) < 1e12 else None


def integer(text: str, tag: str) -> int | None:
    found = _number(text, tag)
    return None if found is None else int(found)


def result(text: str, url: str = "", task: str | None = None) -> BoincResult:
    task = task or next(_blocks(text, "active_task"), "")
    resources = value(text, "resources")
    gpu = re.search(r"\+ (?:[\d.]+ )?([^(]*GPU)", resources)
    lacks_gpu = "<coproc_missing" in text or "(missing)" in resources
    devices = re.search(r"\(devices? ([\d, ]+)\)", resources)
    # States 3 to 6: failed, uploading, uploaded, aborted. Before those, the status means nothing.
    ended = (integer(text, "state") or 0) >= 3
    return BoincResult(
        url=value(text, "project_url") or url,
        name=value(text, "name"),
        workunit=value(text, "wu_name"),
        task_state=None if ended else integer(task, "active_task_state"),
        pid=max(integer(task, "pid") or 0, 0) or None,
        slot=integer(task, "slot"),
        gpu=gpu[1] if gpu else ("GPU" if lacks_gpu else None),
        ordinals=tuple(map(int, re.findall(r"\d+", devices[1]))) if devices else (),
        fraction_done=_number(task, "fraction_done")
        if "<fraction_done>" in task
        else _number(task, "checkpoint_fraction_done"),
        elapsed=_number(task, "elapsed_time") or _number(task, "checkpoint_elapsed_time"),
        remaining=_number(text, "estimated_cpu_time_remaining"),
        exit_status=integer(text, "exit_status") if ended else None,
        held_by_user="<suspended_via_gui" in text or "<project_suspended_via_gui" in text,
        lacks_gpu=lacks_gpu and not ended,
        uses_container=bool(re.search("docker|podman", value(text, "plan_class"))),
    )


def results(text: str) -> list[BoincResult]:
    return [each for block in _blocks(text, "result") if (each := result(block)).name]


def old_exit_statuses(text: str) -> dict[tuple[str, str], int | None]:
    return {
        (value(block, "project_url"), value(block, "result_name")): integer(block, "exit_status")
        for block in _blocks(text, "old_result")
    }


def state(text: str) -> ClientState:
    found = ClientState({}, {}, {}, cuda_addresses(text))
    tasks = {
        (value(block, "project_master_url"), value(block, "result_name")): block
        for block in _blocks(next(_blocks(text, "active_task_set"), ""), "active_task")
    }
    # A project's apps, workunits and results follow it, up to the next project.
    for section in text.split("<project>", _MAX_TASKS)[1:]:
        url = value(section, "master_url")
        found.projects[url] = value(section, "project_name") or url
        apps = {value(a, "name"): value(a, "user_friendly_name") for a in _blocks(section, "app")}
        for unit in _blocks(section, "workunit"):
            app = value(unit, "app_name")
            found.applications[url, value(unit, "name")] = apps.get(app) or app
        for block in _blocks(section, "result"):
            each = result(block, url, tasks.get((url, value(block, "name"))))
            found.results[each.key] = each
    return found


def cuda_addresses(text: str) -> list[tuple[int, int, int]]:
    """BOINC writes these in decimal."""
    return [
        (integer(i, "domain_id") or 0, integer(i, "bus_id") or 0, integer(i, "device_id") or 0)
        for card in _blocks(text, "coproc_cuda")
        for i in _blocks(card, "pci_info")
    ]


def suspension(cc_status: str) -> str | None:
    """Why BOINC runs no GPU work, in words."""
    for tag, what in (("task_suspend_reason", "all work"), ("gpu_suspend_reason", "GPU work")):
        # Throttling pauses CPU tasks for part of each second, and leaves GPU tasks running.
        if (code := integer(cc_status, tag)) and code != 64:
            because = _SUSPEND_REASONS.get(code, f"of reason {code}")
            return f"BOINC has suspended {what} because {because}"
    return None
