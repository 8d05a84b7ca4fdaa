"""Reads a host's TPU chips: who holds each, and what its runtime says, or why it says nothing."""

import os
import time
from typing import TypeVar

from msgspec.structs import replace

from accmon.model.device import Device
from accmon.model.metrics import Missing, with_readings, with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system.tasks import Failed, Task
from accmon.vendors.base import Readings
from accmon.vendors.tpu.reader import Chip, matching, tensorcore
from accmon.vendors.tpu.reader.owners import (
    PORTS_VARIABLE,
    ChipOwner,
    OwnerSearch,
    OwnerSurvey,
    ports_in,
    rows_of,
)
from accmon.vendors.tpu.reader.runtime import CORE_GAUGES, EXTRA_GAUGES, Endpoint, Reply, local_port

Value = TypeVar("Value")

_DEFAULT_TARGET = "localhost:8431"
_WARM_UP_SECONDS = 15.0
# Owners name further ports, so the first snapshot waits for a slow search. Later ones do not.
_FIRST_SEARCH_SECONDS, _SEARCH_SECONDS = 1.4, 0.05
_OLDEST_SURVEY_SECONDS = 10.0
_REPLY_SECONDS = 1.6

_DETAILS = {
    "no_job": "No job is using it.",
    "no_metrics": "Its job serves no metrics. Start the job on a recent libtpu with "
    f"{PORTS_VARIABLE}=8431,8432,8433,8434, or name its port with --tpu-address.",
    "warming_up": "Its job is warming up; metrics usually follow within seconds.",
    "not_answering": "The job's metrics server is not answering. The job may be stopped or stuck.",
    "owner_hidden": "No metrics are served. It may be held by another user, or outside this "
    "container, which cannot be seen from here. To tell, run accmon on the host with sudo.",
    "unmatched": "The runtime's rows cannot be matched to chips. Give each job a port of its own "
    f"with {PORTS_VARIABLE}, and run accmon as a user who can see the jobs.",
    "hung": "Its job's runtime reports a hang. Look in the log of each of its workers.",
    "pending": "Still looking for the process that holds it.",
}
_OWN_NETWORK = (
    "Its job has a network namespace of its own, so its metrics cannot be reached from here. "
    "Start its container with --network host, name its address with --tpu-address, or run "
    "accmon inside it."
)
_SILENT = Reply("silent", {}, [])


class TpuPoller:
    def __init__(self, chips: list[Chip], settings: Settings) -> None:
        self.tensorcores = tensorcore.TensorCores(settings)
        addresses = settings.tpu_addresses
        self._chips = chips
        self._named = [f"localhost:{each}" if each.isdigit() else each for each in addresses]
        self._search = OwnerSearch(chips)
        self._searcher = Task("tpu/owners", self._search.survey)
        self._survey: OwnerSurvey | None = None
        self._endpoints: dict[int | str, Endpoint] = {}
        self._served: set[str] = set()
        self._first = True

    def read(self) -> Readings:
        self._update_survey()
        self._update_endpoints()
        # These calls wait on the network, so they are made side by side and not in turn.
        deadline = time.monotonic() + _REPLY_SECONDS
        for endpoint in self._endpoints.values():
            endpoint.task.start()
        for endpoint in self._endpoints.values():
            endpoint.task.wait(deadline - time.monotonic())
        replies = {each: _value_of(each.task) or _SILENT for each in self._endpoints.values()}
        answering = {each: reply for each, reply in replies.items() if reply.state == "answering"}
        served = {endpoint.target for endpoint in answering}
        if served - self._served:
            self._search.search_soon()
        self._served = served
        answers = [self._answer(each, reply, len(answering)) for each, reply in answering.items()]
        matches = matching.match(self._chips, answers)
        devices = [self._device(chip, matches.get(chip.index), replies) for chip in self._chips]
        pids = [owner.pid for owner in self._owners()]
        percents = self.tensorcores.read(pids if pids or matches else None)
        devices = [
            _with_tensorcores(device, tensorcore.of_chip(percents, chip, len(devices)))
            for chip, device in zip(self._chips, devices, strict=True)
        ]
        processes = [
            row
            for chip, device in zip(self._chips, devices, strict=True)
            for row in rows_of(chip, device, self._owners(chip.index))
        ]
        unread = {each.id: "pending" for each in devices if self._survey is None}
        return Readings(Backend("tpu", "ok"), tuple(devices), tuple(processes), unread)

    def _update_survey(self) -> None:
        if isinstance(late := self._searcher.outcome, OwnerSurvey):
            self._survey = late
        self._searcher.start()
        self._searcher.wait(_FIRST_SEARCH_SECONDS if self._first else _SEARCH_SECONDS)
        self._first = False
        is_stuck = self._searcher.stalled_seconds > _OLDEST_SURVEY_SECONDS
        self._survey = None if is_stuck else _value_of(self._searcher) or self._survey

    def _update_endpoints(self) -> None:
        """Keep one endpoint for each target that is named now."""
        ports = ports_in(os.environ.get(PORTS_VARIABLE, ""))
        for owner in self._owners():
            ports |= owner.named_ports
        targets = [*(self._named or [_DEFAULT_TARGET]), *(f"localhost:{p}" for p in sorted(ports))]
        wanted: dict[int | str, str] = {}
        for target in targets:
            wanted.setdefault(local_port(target) or target, target)
        for key in self._endpoints.keys() - wanted.keys():
            self._endpoints.pop(key).close()
        for key, target in wanted.items():
            if key not in self._endpoints:
                self._endpoints[key] = Endpoint(target)

    def _owners(self, chip: int | None = None) -> list[ChipOwner]:
        owners = self._survey.owners if self._survey else ()
        return [owner for owner in owners if chip is None or chip in owner.chips]

    def _answer(self, endpoint: Endpoint, reply: Reply, answering: int) -> matching.ServedReply:
        """With what the one job that can be behind the endpoint holds. Jobs may share a port."""
        owners = self._owners()
        candidates = [owner for owner in owners if endpoint.port in owner.listening]
        candidates = candidates or [o for o in owners if endpoint.port in o.named_ports]
        if not candidates and answering == 1 and not self._others_may_hold():
            candidates = owners
        chip_sets = {owner.chips for owner in candidates}
        node_sets = {owner.nodes for owner in candidates}
        return matching.ServedReply(
            reply,
            chip_sets.pop() if len(chip_sets) == 1 else None,
            node_sets.pop() if len(node_sets) == 1 else frozenset(),
        )

    def _others_may_hold(self) -> bool:
        return self._survey is None or bool(self._survey.maybe_held)

    def _device(
        self, chip: Chip, found: matching.Match | None, replies: dict[Endpoint, Reply]
    ) -> Device:
        owned = bool(self._owners(chip.index))
        readings: dict[str, object]
        if found:
            state, readings = "serving", matching.readings(found, chip)
            detail = (
                "Its owner is not visible to this user." if self._survey and not owned else None
            )
            if found.reply.is_hung:
                state, detail = "hung", _DETAILS["hung"]
        else:
            state = self._silence(chip, replies)
            detail = _DETAILS[state]
            if state in ("no_metrics", "warming_up") and self._is_out_of_reach(chip, replies):
                state, detail = "no_metrics", _OWN_NETWORK
            readings = dict.fromkeys([*CORE_GAUGES, *EXTRA_GAUGES, "runtime_ids"], Missing(state))
            cores = [matching.core_of(chip, n) for n in range(chip.generation.cores or 1)]
            if len(cores) > 1:
                readings["instances"] = tuple(with_reason(core, state) for core in cores)
        if isinstance(readings["memory_total_bytes"], Missing) and chip.generation.memory_bytes:
            readings["memory_total_bytes"] = chip.generation.memory_bytes
        readings["memory_free_bytes"] = _free_memory(readings, state)
        device = Device(
            chip.id,
            "tpu",
            chip.index,
            chip.generation.name,
            chip.functions[0].bus_id,
            state="unresponsive" if state == "not_answering" else "ok",
            detail=detail,
            runtime_state=state,
            hidden_processes=not owned and state != "no_job",
        )
        return with_reason(with_readings(device, readings), "unsupported")

    def _is_out_of_reach(self, chip: Chip, replies: dict[Endpoint, Reply]) -> bool:
        owners = self._owners(chip.index)
        live = [
            self._answer(k, v, len(replies)) for k, v in replies.items() if v.state != "refused"
        ]
        is_reached = any(each.chips is None or chip.index in each.chips for each in live)
        return bool(owners) and owners[0].has_own_network and not is_reached

    def _silence(self, chip: Chip, replies: dict[Endpoint, Reply]) -> str:
        """Why a chip has no readings."""
        owners = self._owners(chip.index)
        live = {each: reply for each, reply in replies.items() if reply.state != "refused"}
        # An endpoint that belongs to another chip's job says nothing about this one.
        for endpoint, reply in live.items():
            behind = self._answer(endpoint, reply, len(live)).chips
            if behind is not None and chip.index not in behind:
                continue
            if not owners and self._owners() and not self._others_may_hold():
                continue
            if reply.state == "silent":
                return "not_answering"
            return self._mismatch(chip, endpoint, reply)
        if owners:
            return "warming_up" if owners[0].age < _WARM_UP_SECONDS else "no_metrics"
        if self._survey is None:
            return "pending"
        return "owner_hidden" if chip.index in self._survey.maybe_held else "no_job"

    def _mismatch(self, chip: Chip, endpoint: Endpoint, reply: Reply) -> str:
        if all(reply.gauges[key] == "unsupported" for key in CORE_GAUGES):
            settled = "no_metrics"
        else:
            settled = "unmatched"
        # While a job starts, its metrics are empty or disagree on how many devices there are.
        counts = [len(rows) for key in CORE_GAUGES if isinstance(rows := reply.gauges[key], list)]
        if chip.generation.duty_by_chip and isinstance(reply.gauges["utilization_percent"], list):
            counts[-1] *= 2
        unsettled = not any(counts) or len(set(counts)) > 1
        young = time.monotonic() - (endpoint.answering_since or 0) < _WARM_UP_SECONDS
        return "warming_up" if unsettled and young else settled


def _with_tensorcores(device: Device, cores: list[float] | Missing) -> Device:
    if device.runtime_state == "no_job":
        cores = Missing("no_job")
    elif cores == Missing("pending") and device.utilization_percent is None:
        cores = Missing(device.missing["utilization_percent"])
    each = [cores] * len(device.instances) if isinstance(cores, Missing) else cores
    instances = (
        with_readings(core, {tensorcore.KEY: percent})
        for core, percent in zip(device.instances, each, strict=False)
    )
    mean = cores if isinstance(cores, Missing) else round(sum(cores) / len(cores), 2)
    return with_readings(replace(device, instances=tuple(instances)), {tensorcore.KEY: mean})


def _free_memory(readings: dict[str, object], state: str) -> object:
    """A chip that no job has open holds nothing."""
    used, total = readings["memory_used_bytes"], readings["memory_total_bytes"]
    if state == "no_job" or not isinstance(total, int):
        return total
    return max(total - used, 0) if isinstance(used, int) else used


def _value_of(task: Task[Value]) -> Value | None:
    """None while there is none. A task that raised or crashed makes the whole reader fail."""
    outcome = task.outcome
    if isinstance(outcome, Failed) and outcome.reason == "error":
        raise RuntimeError(f"{task.name} {outcome.what_happened}")
    return None if isinstance(outcome, Failed) else outcome
