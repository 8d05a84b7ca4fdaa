"""Reads one vendor's cards and their processes, on each tick."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from accmon.accounts.utilization import DESKTOP_PERCENT, unclaimed_percent
from accmon.model.device import Device
from accmon.model.metrics import UNSUPPORTED, Missing, with_readings, with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend, Process, ProcessType
from accmon.system import tasks
from accmon.system.files import read_system
from accmon.system.tasks import Failed
from accmon.vendors.base import Readings
from accmon.vendors.drm import DrmCard, access, files
from accmon.vendors.drm.clients import CardUse, Clients
from accmon.vendors.drm.files import Files
from accmon.vendors.drm.gpu import CardSample, DrmGpu

Rows = dict[DrmGpu, list[Process]]

# The first snapshot waits this long for a second sample, where a rate needs one.
_FIRST_SPAN_SECONDS, _FIRST_SPAN_STEPS = 0.5, 5
# The driver's own share of the memory has no owner: 284 MiB of an MI300X's 192 GiB.
_RESERVED_SHARE = 1 / 400
_NEWCOMER_BYTES = 32 << 20
_DETAILS = {
    "asleep": "It is asleep to save power. accmon leaves it so, and reads it once something "
    "wakes it.",
    "failing": "The driver refuses its readings, as during a GPU reset. Look in the kernel log.",
}


class DrmPoller(ABC):
    # The vendor, as a sentence spells it.
    maker: str

    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        # A command that `run` follows may be over in that time.
        self._waits_for_rates = not settings.followed
        self.process_files = Files(f"{name}/processes", self._read_processes)
        self._clients = Clients(self.process_files)
        self.holders = self._clients.holders
        self._is_thorough = False
        self._cards: Sequence[DrmCard] = ()
        self.gpus: list[DrmGpu] = []
        self._addresses: list[str] = []
        self._status = Backend(name, "ok")
        self._links: dict[DrmGpu, tuple[str, ...]] = {}
        # By card, the memory and whether there was work that no process explained.
        self._unexplained: dict[DrmGpu, tuple[int, bool]] = {}

    @abstractmethod
    def open_gpu(self, card: DrmCard) -> DrmGpu: ...

    def in_order(self, cards: Sequence[DrmCard]) -> list[DrmCard]:
        """Those to list, in the order of the vendor's runtime."""
        return access.given(cards)

    def nodes_of(self, gpu: DrmGpu) -> Sequence[str]:
        return gpu.card.nodes

    def path_between(self, one: DrmGpu, other: DrmGpu) -> str:
        return one.path_to(other)

    def rows_from(self, uses: dict[tuple[int, DrmGpu], CardUse], thorough: bool) -> Rows:
        rows: Rows = {}
        for (_, gpu), use in uses.items():
            rows.setdefault(gpu, []).append(row_of(use, gpu))
        return rows

    def completed(self, gpu: DrmGpu, device: Device, rows: list[Process]) -> Device:
        """The device with what only its vendor knows. It may change `rows` too."""
        return device

    def read(self, cards: Sequence[DrmCard], leaves_out_integrated: bool) -> Readings:
        if cards is not self._cards:
            self.use(cards)
        devices, rows = self._read_once()
        if self._waits_for_rates and _has_pending(devices, rows):
            for _ in range(_FIRST_SPAN_STEPS):
                tasks.note_progress("waiting for a second sample")
                time.sleep(_FIRST_SPAN_SECONDS / _FIRST_SPAN_STEPS)
            devices, rows = self._read_once()
        self._waits_for_rates = False
        for gpu in self.gpus:
            if not _shows_work(rows.get(gpu, ())):
                gpu.rest_if_idle()
        failed = self.process_files.task.outcome
        return Readings(
            self._status,
            tuple(devices.values()),
            tuple(row for gpu in self.gpus for row in rows.get(gpu, ())),
            {gpu.id: failed.reason for gpu in self.gpus} if isinstance(failed, Failed) else {},
            leaves_out_integrated=leaves_out_integrated,
        )

    def use(self, cards: Sequence[DrmCard]) -> None:
        known = {gpu.card: gpu for gpu in self.gpus}
        listed = [known.get(card) or self.open_gpu(card) for card in self.in_order(cards)]
        self._cards, self._links = cards, {}
        self.gpus = sorted(listed, key=lambda gpu: gpu.integrated)
        # The others keep their indices when a card is lost.
        if any(gpu.card.address not in self._addresses for gpu in self.gpus):
            self._addresses = [gpu.card.address for gpu in self.gpus]
        detail = None
        if withheld := len(cards) - len(listed):
            detail = f"This container or job was not given {withheld} of the host's {len(cards)} "
            detail += f"{self.maker} GPUs, so those are left out."
        version = read_system(f"/sys/module/{cards[0].driver}/version")
        self._status = Backend(self._name, "ok", detail, version or None)

    def _read_once(self) -> tuple[dict[DrmGpu, Device], Rows]:
        files.run_all([gpu.files for gpu in self.gpus])
        rows = self._rows(thorough=False)
        if roused := [
            gpu for gpu in self.gpus if gpu.is_resting and _shows_work(rows.get(gpu, ()))
        ]:
            for gpu in roused:
                gpu.end_rest()
            files.run_all([gpu.files for gpu in roused])
        devices = {gpu: self._device(gpu) for gpu in self.gpus}
        before, self._unexplained = self._unexplained, _unexplained(devices, rows)
        if newly := [
            gpu
            for gpu, (size, works) in self._unexplained.items()
            if gpu in before
            and (size - before[gpu][0] >= _NEWCOMER_BYTES or works > before[gpu][1])
        ]:
            for gpu in newly:
                gpu.end_rest()
            rows = self._rows(thorough=True)
            self._unexplained = _unexplained(devices, rows)
        for gpu, device in devices.items():
            own = rows.setdefault(gpu, [])
            devices[gpu] = self.completed(gpu, self._with_holders(gpu, device, own), own)
        return devices, rows

    def _rows(self, thorough: bool) -> Rows:
        self._is_thorough = thorough
        files.run_all([self.process_files])
        outcome = self.process_files.task.outcome
        return {} if isinstance(outcome, Failed) else outcome

    def _read_processes(self) -> Rows:
        by_node = {node: gpu for gpu in self.gpus for node in self.nodes_of(gpu)}
        return self.rows_from(self._clients.read(by_node, self._is_thorough), self._is_thorough)

    def _device(self, gpu: DrmGpu) -> Device:
        sample = gpu.files.task.outcome
        if isinstance(sample, Failed):
            detail = f"Reading it {sample.what_happened}. Look in the kernel log."
            is_hung = sample.reason == "timeout"
            sample = CardSample("unresponsive" if is_hung else "failing", {}, sample.reason)
        else:
            detail = _DETAILS.get(sample.state, "")
        index = self._addresses.index(gpu.card.address)
        identity = gpu.id, "gpu", index, gpu.name, gpu.card.bus_id, sample.state, detail or None
        device = Device(*identity, vendor=self._name, integrated=gpu.integrated)
        readings = sample.readings | {"links": self._links_of(gpu)}
        return with_reason(with_readings(device, readings), sample.reason)

    def _links_of(self, gpu: DrmGpu) -> tuple[str, ...]:
        if gpu not in self._links:
            by_address = {each.card.address: each for each in self.gpus}
            self._links[gpu] = tuple(
                "X" if other is gpu else self.path_between(gpu, other) if other else "?"
                for other in map(by_address.get, self._addresses)
            )
        return self._links[gpu]

    def _with_holders(self, gpu: DrmGpu, device: Device, rows: list[Process]) -> Device:
        """Other users' processes cannot be read, so the list needs the card's readings to agree."""
        if device.state == "asleep":
            return device
        if isinstance(failed := self.process_files.task.outcome, Failed):
            problem = {"memory_unaccounted_bytes": Missing(failed.reason)}
            return replace(with_readings(device, problem), hidden_processes=True)
        size, works = self._unexplained[gpu]
        is_comparable = device.memory_used_bytes is not None and all(
            row.device_memory_bytes is not None for row in rows
        )
        if is_comparable:
            is_reserve = size <= (device.memory_total_bytes or 0) * _RESERVED_SHARE
            device = with_readings(device, {"memory_unaccounted_bytes": 0 if is_reserve else size})
        is_in_doubt = (works or not is_comparable) and not self.holders.sees_everyone
        is_hidden = is_in_doubt or device.has_unaccounted_memory or not device.is_read
        return replace(device, hidden_processes=True) if is_hidden else device


def row_of(use: CardUse, gpu: DrmGpu) -> Process:
    type: ProcessType = "G" if not use.computes else "C+G" if use.draws else "C"
    readings = {
        "device_memory_bytes": use.memory_bytes,
        "utilization_percent": use.percent,
        "utilization_peak_percent": UNSUPPORTED,
    }
    return with_readings(Process(use.holder.stat.pid, gpu.id, type), readings)


def _unexplained(devices: dict[DrmGpu, Device], rows: Rows) -> dict[DrmGpu, tuple[int, bool]]:
    return {
        gpu: (
            max((device.memory_used_bytes or 0) - _memory_of(rows.get(gpu, ())), 0),
            unclaimed_percent(device, rows.get(gpu, ())) > DESKTOP_PERCENT,
        )
        for gpu, device in devices.items()
    }


def _memory_of(rows: Sequence[Process]) -> int:
    return sum(row.device_memory_bytes or 0 for row in rows)


def _shows_work(rows: Sequence[Process]) -> bool:
    """A ROCm process keeps its card awake even while it is idle."""
    return any(
        row.utilization_percent or row.missing.get("utilization_percent") == "rocm" for row in rows
    )


def _has_pending(devices: dict[DrmGpu, Device], rows: Rows) -> bool:
    records: list[Device | Process] = [*devices.values(), *chain(*rows.values())]
    return any("pending" in each.missing.values() for each in records)
