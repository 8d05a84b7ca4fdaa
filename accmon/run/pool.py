"""Which of a snapshot's devices would meet a request, which are best, and why others would not."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

from accmon.accounts.availability import split_desktop, why_unusable
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import SCHEDULER_KINDS, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output.topology import link
from accmon.run.plan import DeviceRequest
from accmon.run.shares import SharedMemory, shared_memory
from accmon.system.claims import Share, shares_on
from accmon.vendors import VENDORS
from accmon.vendors.selector import Selector

_IN_WORDS = {
    "allocated": "reserved",
    "unknown": "may be in use, since its processes cannot be seen",
}
# From the nearest to the farthest. A vendor's own link, such as NV12 or XGMI, beats them all.
_PCI_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS", "?")
# Divided by the number of devices, it is how many sets are kept at each size: all, for 8 devices.
_SEARCH_WIDTH = 560


class Pool:
    def __init__(
        self,
        snapshot: Snapshot,
        request: DeviceRequest,
        environment: Mapping[str, str] | None,
        within: Collection[str] = (),
        allocation: Job | None = None,
        shares: Sequence[Share] = (),
    ) -> None:
        """`within` has the ids of the devices of a claim that the caller runs under, if it does.

        `allocation` is the batch job that it runs in, and `shares` are the claims to fit beside.
        Another host's devices have no `environment`, since neither ours nor our files apply.
        """
        self.snapshot, self._request, self._within = snapshot, request, within
        self._environment = environment
        self._selectors: dict[str, Selector] = {}
        self._allocation = allocation
        self.devices = request.filters.apply(snapshot).devices
        self._shares = {each.id: shares_on(each, shares) for each in self.devices}
        # By id, why a device is ruled out however long we wait, and why another is for now.
        self.never = {each.id: why for each in self.devices if (why := self._why_never(each))}
        self.eligible = [each for each in self.devices if each.id not in self.never]
        self.not_now = {each.id: why for each in self.eligible if (why := self._why_not_now(each))}

    @property
    def kind(self) -> str:
        return clean(self.devices[0].kind.upper()) if self.devices else "GPU"

    def selector_of(self, device: Device) -> Selector:
        if device.vendor not in self._selectors:
            known = (each.load_selector() for each in VENDORS if each.name == device.vendor)
            kin = [each for each in self.snapshot.devices if each.vendor == device.vendor]
            selector = Selector if self._environment is None else next(known, Selector)
            self._selectors[device.vendor] = selector(kin, self._environment or {})
        return self._selectors[device.vendor]

    def if_enough(self, devices: Sequence[Device]) -> list[Device]:
        """Those whose vendor has enough among them, since a program uses one vendor's."""
        counts = Counter(each.vendor for each in devices)
        return [each for each in devices if counts[each.vendor] >= self._request.least]

    def best(self, devices: Sequence[Device]) -> list[Device]:
        """As many of them as the request asks for, the best first. Empty, if there are too few."""
        occupied = {process.device for process in self.snapshot.processes}
        if self._request.count is None:
            return _in_order(devices, occupied)
        # Shares keep together, and so leave whole devices to those who need them.
        shared = [each for each in devices if self._shares.get(each.id)]
        count = self._request.count
        return best_set(shared, count, occupied) or best_set(devices, count, occupied)

    def has_room_to_share(self, device: Device) -> bool:
        """By what has been claimed of it, which needs no fresh readings."""
        claimed = sum(each.memory_bytes for each in self._shares.get(device.id, ()))
        return 0 < claimed <= (_capacity(device) or 0) - (self._request.memory or 0)

    def memory_of(self, device: Device) -> SharedMemory:
        return shared_memory(device, self.snapshot.processes, self._shares[device.id])

    def work_on(self, device: Device) -> list[Process]:
        rows = [row for row in self.snapshot.processes if row.device == device.id]
        return split_desktop(device, rows, {job.id: job for job in self.snapshot.jobs})[1]

    def explain(self, reasons: Mapping[str, str]) -> str:
        """Such as "GPU 0-2: busy; GPU 3: lost"."""
        groups: dict[str, list[Device]] = {}
        for device in self.devices:
            if device.id in reasons:
                groups.setdefault(reasons[device.id], []).append(device)
        return "; ".join(f"{named(devices)}: {clean(why)}" for why, devices in groups.items())

    def _why_never(self, device: Device) -> str | None:
        if why := self._why_not_the_callers(device) or why_unusable(device):
            return why.removeprefix("is ")
        if why := self.selector_of(device).why_closed(device):
            return why
        if device.mig_enabled:
            return "in MIG mode, and accmon does not choose among instances"
        if self._request.share and not device.can_report("compute_capability"):
            return "cannot be shared"
        capacity = _capacity(device)
        if capacity is not None and capacity < (self._request.memory or 0):
            return f"only {units.size(capacity)} even when empty"
        return None

    def _why_not_the_callers(self, device: Device) -> str | None:
        selector = self.selector_of(device)
        visible = selector.visible()
        if self._within and device.id not in self._within:
            return "not given to the `accmon run` that this runs under"
        variables = (each.visibility_variable for each in VENDORS if each.name == device.vendor)
        variable = selector.hiding_variables() or next(variables, None) or "the environment"
        if visible is not None and all(each.id != device.id for each in visible):
            return f"hidden by {variable}"
        if job := self._allocation:
            if job.assigned_devices and device.id not in job.assigned_devices:
                return f"not given to job {job.name}"
            if not job.assigned_devices and visible is None:
                return f"not seen to be given to job {job.name} (if it is, name it in {variable})"
        return None

    def _why_not_now(self, device: Device) -> str | None:
        wanted, spare = self._request.memory, device.memory_free_bytes
        if "availability" in device.missing:
            return "may have been given to a batch job"
        if device.availability == "allocated" or (not wanted and device.availability != "free"):
            return self._with_jobs(device, _IN_WORDS.get(device.availability, device.availability))
        if not wanted:
            return None
        batch_jobs = (job for job in self.snapshot.jobs if job.kind in SCHEDULER_KINDS)
        given = (job.assigned_devices or () for job in batch_jobs)
        if any(device.id in ids for ids in given):
            return self._with_jobs(device, "reserved")
        is_in_use = device.availability != "free" or self._shares[device.id]
        if is_in_use and device.compute_mode not in (None, "default"):
            return self._with_jobs(device, "in use, in a compute mode that allows one process")
        if spare is None and device.availability == "free" and device.is_dormant:
            spare = device.memory_total_bytes
        if spare is None:
            return "its free memory is not known"
        spare = max(spare - self.memory_of(device).promised_bytes, 0)
        return f"only {units.size(spare)} to spare" if spare < wanted else None

    def _with_jobs(self, device: Device, why: str) -> str:
        at_work = {row.job for row in self.work_on(device)}
        jobs = [
            f"{job.user}'s {job.name}" if job.user else job.name
            for job in self.snapshot.jobs
            if job.id in at_work or device.id in (job.assigned_devices or ())
        ]
        if len(jobs) > 2 or len(set(jobs)) < len(jobs):
            return f"{why} ({len(jobs)} jobs)"
        return f"{why} ({' and '.join(jobs)})" if jobs else why


def best_set(devices: Sequence[Device], count: int, occupied: Collection[str]) -> list[Device]:
    """`count` of one vendor's devices, or none where no vendor has as many."""
    ranked = _in_order(devices, occupied)
    distances = [[_distance(one, other) for other in ranked] for one in ranked]

    def cost(positions: tuple[int, ...]) -> tuple[int, ...]:
        members = [ranked[position] for position in positions]
        paths = [distances[one][other] for one, other in combinations(positions, 2)]
        return (
            sum(each.availability != "free" for each in members),
            len({each.name for each in members}),
            sum(each.id in occupied for each in members),
            # The slowest link sets the pace of an all-reduce.
            max(paths, default=0),
            sum(paths),
            *positions,
        )

    vendors = [each.vendor for each in ranked]
    sets: list[tuple[int, ...]] = [
        (position,) for position, vendor in enumerate(vendors) if vendors.count(vendor) >= count
    ]
    for _ in range(count - 1):
        grown = {
            tuple(sorted((*members, position)))
            for members in sets
            for position, vendor in enumerate(vendors)
            if position not in members and vendor == vendors[members[0]]
        }
        if not grown:
            return []
        sets = sorted(grown, key=cost)[: max(_SEARCH_WIDTH // len(ranked), 1)]
    return [ranked[position] for position in min(sets, key=cost, default=())]


def _capacity(device: Device) -> int | None:
    """What the driver reserves is never to be had."""
    if device.memory_free_bytes is None or device.memory_used_bytes is None:
        return device.memory_total_bytes
    return device.memory_free_bytes + device.memory_used_bytes


def _in_order(devices: Sequence[Device], occupied: Collection[str]) -> list[Device]:
    """The best first. `occupied` has the ids of those with a process, if only a desktop's."""
    return sorted(
        devices,
        key=lambda each: (
            each.availability != "free",
            each.id in occupied,
            # In whole GiB, so that like cards stay in the order of their indices.
            -round((each.memory_free_bytes or 0) / (1 << 30)),
            each.index,
        ),
    )


def _distance(one: Device, other: Device) -> int:
    path = link(one, other)
    if path in _PCI_PATHS:
        return 100 * (1 + _PCI_PATHS.index(path))
    lanes = path[len(path.rstrip("0123456789")) :]
    return -int(lanes or 1)
