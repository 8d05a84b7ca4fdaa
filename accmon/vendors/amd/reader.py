"""Reads AMD's GPUs in ROCm's order, with their partitions and the processes that KFD lists."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from accmon import system
from accmon.model.device import Device, Instance
from accmon.model.metrics import UNSUPPORTED, Missing, with_readings, with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Process
from accmon.system.files import system_path
from accmon.system.open_devices import OpenDevices
from accmon.system.tasks import Failed
from accmon.vendors.amd.gpu import AmdGpu
from accmon.vendors.amd.metrics import Metrics
from accmon.vendors.amd.rocm import KFD_FOLDER, KfdNode, KfdTopology, read_topology
from accmon.vendors.base import Readings
from accmon.vendors.drm import DrmCard, access, files
from accmon.vendors.drm.clients import CardUse, DrmHolder
from accmon.vendors.drm.files import Files, total_of
from accmon.vendors.drm.gpu import CardSample, DrmGpu
from accmon.vendors.drm.poller import DrmPoller, Rows, row_of

_NO_SHARE = dict.fromkeys(("utilization_percent", "utilization_peak_percent"), Missing("rocm"))
_TOPOLOGY_SECONDS = 5.0
_WHOLE_LOOK_SECONDS = 4.9
_ALIKE_BYTES, _ALIKE_SHARE = 64 << 20, 0.1
_STUCK_AT_100_PERCENT = ("gfx11", "gfx12")

# By gpu_id, the memory on each node that a process uses.
_Footprint = dict[str, int | Missing]
# By node, a process's memory there.
_Sizes = dict[KfdNode, int | Missing]


class AmdPoller(DrmPoller):
    maker = "AMD"

    def __init__(self, settings: Settings) -> None:
        super().__init__("amd", settings)
        self._kfd = _KfdProcesses(self.process_files, self.holders)
        self._topology = KfdTopology()
        self._topology_files = Files("amd/topology", self._read_topology)
        self._all_cards: Sequence[DrmCard] = ()
        self._generation: object = None
        self._recheck_at = 0.0
        self._nodes: dict[DrmCard, list[KfdNode]] = {}
        # By partition, each process's memory there: now, and on the last tick.
        self._tenants: dict[KfdNode, dict[int, int | Missing]] = {}
        self._earlier_tenants = self._tenants

    def open_gpu(self, card: DrmCard) -> DrmGpu:
        return AmdGpu(card)

    def _read_topology(self) -> KfdTopology:
        read = self._topology_files.text
        generation = read(system_path(f"{KFD_FOLDER}/topology/generation_id")), self._all_cards
        if generation == self._generation:
            return self._topology
        topology = read_topology(self._all_cards, read)
        self._generation = generation
        return topology

    def read(self, cards: Sequence[DrmCard], leaves_out_integrated: bool) -> Readings:
        # The partitions can be changed while the driver runs.
        if cards is not self._all_cards or time.monotonic() >= self._recheck_at:
            self._all_cards, self._recheck_at = cards, time.monotonic() + _TOPOLOGY_SECONDS
            files.run_all([self._topology_files])
            found = self._topology_files.task.outcome
            if not isinstance(found, Failed) and found is not self._topology:
                self._topology = found
                self._nodes = {card: found.nodes_of(card) for card in cards}
                self.use(cards)
        self._earlier_tenants = self._tenants
        return super().read(cards, leaves_out_integrated)

    def in_order(self, cards: Sequence[DrmCard]) -> list[DrmCard]:
        known = list(dict.fromkeys(node.card for node in self._topology.nodes))
        if not (known and self._topology.hides_some):
            known += [card for card in cards if card not in known]
        here = access.local_nodes().keys()
        # A container may have been given one partition, and not the card's own node.
        given = [
            card
            for card in known
            if here & {card.render_node, *(node.render_node for node in self._nodes.get(card, ()))}
        ]
        return [card for card in given or known if card in cards]

    def _kfd_nodes(self, gpu: DrmGpu) -> list[KfdNode]:
        return self._nodes.get(gpu.card, [])

    def nodes_of(self, gpu: DrmGpu) -> Sequence[str]:
        return [*gpu.card.nodes, *(node.render_node for node in self._kfd_nodes(gpu))]

    def path_between(self, one: DrmGpu, other: DrmGpu) -> str:
        hives = [{node.hive for node in self._kfd_nodes(each)} for each in (one, other)]
        return "XGMI" if hives[0] & hives[1] - {0} else super().path_between(one, other)

    def rows_from(self, uses: dict[tuple[int, DrmGpu], CardUse], thorough: bool) -> Rows:
        by_id = {node.gpu_id: (gpu, node) for gpu in self.gpus for node in self._kfd_nodes(gpu)}
        listed: dict[DrmGpu, dict[int, _Sizes]] = {gpu: {} for gpu in self.gpus}
        for pid, footprint in self._kfd.read(tuple(by_id), thorough).items():
            for id, size in footprint.items():
                if id in by_id:
                    listed[by_id[id][0]].setdefault(pid, {})[by_id[id][1]] = size
        tenants: dict[KfdNode, dict[int, int | Missing]] = {}
        rows: Rows = {}
        for gpu, sizes_by_pid in listed.items():
            own = {pid: use for (pid, each), use in uses.items() if each is gpu}
            rows[gpu] = self._rows_on(gpu, sizes_by_pid, own, tenants)
        self._tenants = tenants
        return rows

    def _rows_on(
        self,
        gpu: DrmGpu,
        listed: dict[int, _Sizes],
        uses: dict[int, CardUse],
        tenants: dict[KfdNode, dict[int, int | Missing]],
    ) -> list[Process]:
        """`listed` is KFD's account, and `uses` is fdinfo's. They tell of the same memory."""
        doubts = {pid: why for pid in listed if (why := self._kfd.why_unconfirmed(pid))}
        strangers = {pid: listed.pop(pid) for pid in doubts}
        rows = []
        for pid, use in uses.items():
            if pid in listed:
                continue
            size = use.memory_bytes
            if not use.holder.has_kfd:
                rows.append(row_of(use, gpu))
            elif isinstance(size, Missing):
                # It opens every GPU, so only its memory could tell that it uses this one.
                continue
            elif twin := _take_twin(strangers, size):
                listed[pid] = twin
            elif use.engines_used and self._kfd.lists(pid):
                # It draws on this GPU, and KFD knows that it computes only on others.
                rows.append(row_of(use, gpu))
            else:
                nodes = (node for node in self._kfd_nodes(gpu) if node.render_node in use.nodes)
                listed[pid] = dict.fromkeys(nodes, size)
        for pid, sizes in (*listed.items(), *strangers.items()):
            is_stranger = strangers.get(pid) is sizes
            row = self._rocm_row(gpu, pid, sizes, None if is_stranger else uses.get(pid))
            rows.append(with_readings(row, {"command": doubts[pid]}) if is_stranger else row)
            for node, size in sizes.items():
                tenants.setdefault(node, {})[pid] = size
        return rows

    def _rocm_row(self, gpu: DrmGpu, pid: int, sizes: _Sizes, use: CardUse | None) -> Process:
        memory = total_of(sizes.values())
        if use and isinstance(use.memory_bytes, int):
            memory = max(memory if isinstance(memory, int) else 0, use.memory_bytes)
        is_on_one = len(sizes) == 1 and _is_split(self._kfd_nodes(gpu))
        instance = _instance_id(gpu, next(iter(sizes))) if is_on_one else None
        row = Process(pid, gpu.id, "C+G" if use and use.draws else "C", instance)
        readings: dict[str, object] = {"device_memory_bytes": memory, **_NO_SHARE}
        sample = gpu.files.task.outcome
        shows_work = isinstance(sample, CardSample) and sample.readings.get("utilization_percent")
        if use and isinstance(use.percent, int) and use.percent and not shows_work:
            # The card's utilisation leaves out video and copies, which fdinfo does measure.
            readings["utilization_peak_percent"] = use.percent
        return with_readings(row, readings)

    def completed(self, gpu: DrmGpu, device: Device, rows: list[Process]) -> Device:
        assert isinstance(gpu, AmdGpu)
        if not (nodes := self._kfd_nodes(gpu)):
            return device
        if nodes[0].target:
            device = with_readings(device, {"compute_capability": nodes[0].target})
        if _may_only_hold_queues(device, rows):
            device = replace(device, estimated=("utilization_percent",))
        if not _is_split(nodes):
            return device
        instances = {node: self._instance(gpu, node, device) for node in nodes}
        if not device.hidden_processes:
            rows[:] = [self._with_partitions_utilization(row, instances) for row in rows]
        return replace(device, instances=tuple(instances.values()))

    def _instance(self, gpu: AmdGpu, node: KfdNode, device: Device) -> Instance:
        percent: float | Missing
        if device.state != "ok" or gpu.is_resting:
            percent = Missing(device.missing.get("utilization_percent", "error"))
        elif isinstance(gpu.metrics, Metrics):
            percent = gpu.metrics.partition_utilization(node.partition, node.dies)
        else:
            percent = gpu.metrics
        listing = self.process_files.task.outcome
        used = total_of(self._tenants.get(node, {}).values()) if self._kfd.has_list else UNSUPPORTED
        readings = {
            "utilization_percent": percent,
            "memory_used_bytes": Missing(listing.reason) if isinstance(listing, Failed) else used,
            "memory_total_bytes": node.memory_bytes or UNSUPPORTED,
        }
        instance = Instance(_instance_id(gpu, node), gpu.partition_mode)
        return with_reason(with_readings(instance, readings), "unsupported")

    def _with_partitions_utilization(
        self, row: Process, instances: dict[KfdNode, Instance]
    ) -> Process:
        """A process that has its partitions to itself is the cause of their utilisation."""
        own = [node for node in instances if row.pid in self._tenants.get(node, ())]
        percents = [instances[node].utilization_percent for node in own]
        pids = {p for n in own for p in (*self._tenants[n], *self._earlier_tenants.get(n, ()))}
        if pids != {row.pid} or None in percents:
            return row
        percent = round(sum(filter(None, percents)) / len(percents), 1)
        return with_readings(row, {"utilization_percent": percent})


class _KfdProcesses:
    """ROCm's work bypasses the scheduler whose times fdinfo gives."""

    def __init__(self, files: Files[object], holders: OpenDevices[DrmHolder]) -> None:
        self._files, self._holders = files, holders
        self._folder = system_path(f"{KFD_FOLDER}/proc")
        self.has_list = False
        # By pid: when to look at all of its nodes again, those in use, and those with a queue.
        self._known: dict[int, tuple[float, tuple[str, ...], set[str]]] = {}

    def read(self, gpu_ids: tuple[str, ...], thorough: bool) -> dict[int, _Footprint]:
        """By the host's pid. Raises OSError where KFD is there and its list cannot be read."""
        names = self._files.names(self._folder)
        self.has_list = not isinstance(names, Missing)
        if isinstance(names, Missing):
            if names == UNSUPPORTED:
                return {}
            raise OSError(f"KFD's list of processes cannot be read ({names.reason})")
        now, known, found = time.monotonic(), {}, {}
        for pid in (int(name) for name in names if name.isdecimal()):
            due_at, in_use, queued = self._known.get(pid, (0.0, (), set()))
            if pid not in self._known:
                self._holders.inspect(pid)
            # It has a file for each GPU that it can see, and most often uses one.
            if thorough or now >= due_at or not in_use:
                due_at, in_use, queued = now + _WHOLE_LOOK_SECONDS, gpu_ids, self._queued(pid)
            sizes = {id: self._files.number(f"{self._folder}/{pid}/vram_{id}") for id in in_use}
            found[pid] = {
                id: size
                for id, size in sizes.items()
                if size not in (0, UNSUPPORTED) or id in queued
            }
            known[pid] = due_at, tuple(found[pid]), queued
        self._known = known
        return found

    def _queued(self, pid: int) -> set[str]:
        folder = f"{self._folder}/{pid}/queues"
        if isinstance(names := self._files.names(folder), Missing):
            return set()
        ids = (self._files.text(f"{folder}/{name}/gpuid") for name in names)
        return {each for each in ids if isinstance(each, str)}

    def lists(self, pid: int) -> bool:
        return pid in self._known

    def why_unconfirmed(self, pid: int) -> Missing | None:
        """KFD gives the host's pids. In a container, one may name an innocent process."""
        if (holder := self._holders.by_pid.get(pid)) and holder.has_kfd:
            return None
        if not system.sees_host_pids():
            return Missing("other_namespace")
        # KFD lets go of a process some time after its end, when the pid may have been reused.
        return None if pid in self._holders.unreadable else Missing("gone")


def _is_split(nodes: list[KfdNode]) -> bool:
    return any(node.partition for node in nodes)


def _instance_id(gpu: DrmGpu, node: KfdNode) -> str:
    return f"{gpu.id}/{node.partition}"


def _take_twin(strangers: dict[int, _Sizes], size: int) -> _Sizes | None:
    """In a container, KFD lists our own process too, under a pid that means nothing here."""
    totals = {pid: total_of(sizes.values()) for pid, sizes in strangers.items()}
    gaps = {pid: abs(total - size) for pid, total in totals.items() if isinstance(total, int)}
    nearest = min(gaps, key=gaps.__getitem__, default=None)
    if nearest is None or gaps[nearest] > max(_ALIKE_BYTES, _ALIKE_SHARE * size):
        return None
    return strangers.pop(nearest)


def _may_only_hold_queues(device: Device, rows: list[Process]) -> bool:
    """RDNA 3 and 4 can read 100% for a ROCm process that does nothing. Real work draws power."""
    return (
        (device.compute_capability or "").startswith(_STUCK_AT_100_PERCENT)
        and (device.utilization_percent or 0) >= 99
        and device.memory_bandwidth_percent == 0
        and (device.power_watts or 0) <= (device.power_limit_watts or 0) / 2
        and any(row.missing.get("utilization_percent") == "rocm" for row in rows)
    )
