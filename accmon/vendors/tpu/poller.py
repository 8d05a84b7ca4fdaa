"""Reads a host's TPU chips: who holds each, and what its runtime says, or why it says nothing."""

import os
import time
from typing import Any

from accmon import system
from accmon.model.metrics import unknown
from accmon.model.snapshot import Device, Instance
from accmon.system.lanes import Lane
from accmon.vendors.backend import Client
from accmon.vendors.tpu import matching
from accmon.vendors.tpu.chips import Chip
from accmon.vendors.tpu.owners import PORTS_VARIABLE, Owner, OwnerSearch, Survey, ports_in
from accmon.vendors.tpu.runtime import CORE_GAUGES, EXTRA_GAUGES, Endpoint, Reply, local_port

DEFAULT_TARGET = "localhost:8431"
_WARM_UP_SECONDS = 15.0

_DETAILS = {
    "no_job": "No job is using it.",
    "no_metrics": "Its job serves no metrics. Start the job on a recent libtpu with "
    f"{PORTS_VARIABLE}=8431,8432,8433,8434, or name its port with --tpu-address.",
    "warming_up": "Its job is warming up; metrics usually follow within seconds.",
    "not_answering": "The job's metrics server is not answering. The job may be stopped or stuck.",
    "owner_hidden": "No metrics are served. Another user may hold it, which is not visible to "
    "this one. To tell, run accmon as that user, or with sudo.",
    "unmatched": "The runtime's rows cannot be matched to chips. Give each job a port of its own "
    f"with {PORTS_VARIABLE}, and run accmon as a user who can see the jobs.",
    "pending": "Still looking for the process that holds it.",
}
_SILENT = Reply("silent", {}, [])


class Poller:
    def __init__(self, chips: list[Chip], addresses: tuple[str, ...]) -> None:
        self._chips = chips
        self._named = [f"localhost:{each}" if each.isdigit() else each for each in addresses]
        self._search = OwnerSearch(chips)
        self._searcher = Lane("tpu/owners", self._search.survey)
        self._survey: Survey | None = None
        self._endpoints: dict[int | str, Endpoint] = {}
        self._served: set[str] = set()
        self._first = True

    def start(self) -> None:
        self._searcher.start()
        # Owners name further ports. Only the first snapshot waits for a slow search.
        self._searcher.wait(time.monotonic() + 0.05)
        self._follow_survey()
        for endpoint in self._endpoints.values():
            endpoint.lane.start()

    def finish(self, deadline: float) -> tuple[list[Device], list[Client]]:
        if self._first:
            self._first = False
            self._searcher.wait(deadline - 0.6)
            for endpoint in self._follow_survey():
                endpoint.lane.start()
        replies = {each: each.lane.result(deadline) or _SILENT for each in self._endpoints.values()}
        answering = {each: reply for each, reply in replies.items() if reply.state == "answering"}
        served = {endpoint.target for endpoint in answering}
        if served - self._served:
            self._search.search_soon()
        self._served = served
        answers = [
            matching.Answer(reply, self._chips_behind(endpoint, len(answering)))
            for endpoint, reply in answering.items()
        ]
        matches = matching.match(self._chips, answers)
        devices = [self._device(chip, matches.get(chip.index), replies) for chip in self._chips]
        return devices, [client for device in devices for client in self._clients(device)]

    def _follow_survey(self) -> list[Endpoint]:
        """Keep one endpoint for each target that is named now. Returns the new ones."""
        self._survey = self._searcher.take() or self._survey
        ports = ports_in(os.environ.get(PORTS_VARIABLE, ""))
        for owner in self._owners():
            ports |= owner.named_ports
        targets = [*(self._named or [DEFAULT_TARGET]), *(f"localhost:{p}" for p in sorted(ports))]
        wanted: dict[int | str, str] = {}
        for target in targets:
            wanted.setdefault(local_port(target) or target, target)
        for key in self._endpoints.keys() - wanted.keys():
            self._endpoints.pop(key).close()
        added = {key: Endpoint(each) for key, each in wanted.items() if key not in self._endpoints}
        self._endpoints.update(added)
        return list(added.values())

    def _owners(self, chip: int | None = None) -> list[Owner]:
        owners = self._survey.owners if self._survey else ()
        return [owner for owner in owners if chip is None or chip in owner.chips]

    def _chips_behind(self, endpoint: Endpoint, answering: int) -> frozenset[int] | None:
        """The chips of the one job that can be behind an endpoint. Jobs may share a port."""
        owners = self._owners()
        candidates = [owner for owner in owners if endpoint.port in owner.listening]
        candidates = candidates or [o for o in owners if endpoint.port in o.named_ports]
        if not candidates and answering == 1 and not self._others_may_hold():
            candidates = owners
        chip_sets = {owner.chips for owner in candidates}
        return chip_sets.pop() if len(chip_sets) == 1 else None

    def _others_may_hold(self) -> bool:
        return self._survey is None or self._survey.unreadable_people or not system.sees_host_pids()

    def _device(
        self, chip: Chip, found: matching.Match | None, replies: dict[Endpoint, Reply]
    ) -> Device:
        owned = bool(self._owners(chip.index))
        values: dict[str, Any]
        if found:
            state = "serving"
            values, reasons = matching.readings(found, chip)
            if not owned and self._survey:
                values["detail"] = "Its owner is not visible to this user."
        else:
            state = self._silence(chip, replies)
            reasons = dict.fromkeys([*CORE_GAUGES, *EXTRA_GAUGES, "runtime_ids"], state)
            values = {"detail": self._detail(state), "instances": _idle_cores(chip, state)}
        if state == "not_answering":
            values["state"] = "unresponsive"
        values.setdefault("memory_total_bytes", chip.generation.memory_bytes)
        values.update(runtime_state=state, hidden_processes=not owned and state != "no_job")
        missing = {
            key: reasons.get(key, why)
            for key, why in unknown(Device, values, "unsupported").items()
        }
        name, bus_id = chip.generation.name, chip.functions[0].bus_id
        return Device(chip.id, "tpu", chip.index, name, bus_id, missing=missing, **values)

    def _silence(self, chip: Chip, replies: dict[Endpoint, Reply]) -> str:
        """Why a chip has no readings."""
        owners = self._owners(chip.index)
        live = {each: reply for each, reply in replies.items() if reply.state != "refused"}
        # An endpoint that belongs to another chip's job says nothing about this one.
        for endpoint, reply in live.items():
            behind = self._chips_behind(endpoint, len(live))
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
        hidden = chip.index in self._survey.claimed or self._survey.unreadable_people
        return "owner_hidden" if hidden else "no_job"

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

    def _detail(self, state: str) -> str:
        if state != "no_job" or self._survey is None:
            return _DETAILS[state]
        if not system.sees_host_pids():
            return "No job in this container is using it. Owners outside are not visible."
        if self._survey.unreadable:
            return "No job is seen on it. One run by root would not be visible to this user."
        return _DETAILS[state]

    def _clients(self, device: Device) -> list[Client]:
        """One process at a time can use a chip. Its forks merely inherit the descriptor."""
        clients = []
        for position, owner in enumerate(self._owners(device.index)):
            shares = {
                "device_memory_bytes": "memory_used_bytes",
                "utilization_percent": "utilization_percent",
                "utilization_peak_percent": "utilization_percent",
            }
            values = {
                key: None if position else getattr(device, source) for key, source in shares.items()
            }
            missing = {
                key: device.missing.get(source, "unsupported")
                for key, source in shares.items()
                if values[key] is None
            }
            clients.append(Client(owner.pid, values | {"device": device.id, "type": "C"}, missing))
        return clients


def _idle_cores(chip: Chip, reason: str) -> tuple[Instance, ...]:
    cores = chip.generation.cores or 1
    return tuple(
        Instance(f"{chip.id}/{core}", f"core {core}", missing=unknown(Instance, {}, reason))
        for core in range(cores if cores > 1 else 0)
    )
