"""Xid errors, from NVML's event queue. It has no history, so only new ones are seen."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import pynvml as nvml

from accmon.model.device import Device, Xid
from accmon.model.metrics import Missing
from accmon.model.times import instant
from accmon.system.tasks import Failed, Task
from accmon.vendors.nvidia import codes, xids
from accmon.vendors.nvidia.reader.library import DriverError, Handle, attempt, call
from accmon.vendors.nvidia.reader.schedule import RetriedCall

_PURPOSE = "xid_errors"
_MOST_PER_TICK = 64
_XIDS_KEPT = 8


class XidWatch:
    def __init__(self, earlier: Sequence[Device]) -> None:
        self.task = Task("nvidia/events", self._drain)
        # By device id, so that they outlast a new start of the driver.
        self.latest: defaultdict[str, tuple[Xid, ...]] = defaultdict(tuple)
        self._counts: Counter[str] = Counter()
        for device in earlier:
            self.latest[device.id] = device.xids
            self._counts[device.id] = device.xid_errors or len(device.xids)
        self._forget_queue()

    def _forget_queue(self) -> None:
        self._queue: object = None
        self._creation = RetriedCall()
        self._registrations: defaultdict[str, RetriedCall] = defaultdict(RetriedCall)
        self._id_by_address: dict[int, str] = {}
        # A GPU that is opened again has a new Handle, and needs registering again.
        self._registered: dict[str, Handle] = {}

    def open(self) -> None:
        if self._queue is None:
            queue = self._creation.run(lambda: call(_PURPOSE, nvml.nvmlEventSetCreate))
            self._queue = None if isinstance(queue, Missing) else queue

    def register(self, handle: Handle, device_id: str) -> None:
        """Cheap once it has worked. The GPU's own task calls it, in case that GPU hangs."""
        if self._queue is None or self._registered.get(device_id) is handle:
            return
        request = nvml.nvmlDeviceRegisterEvents, nvml.nvmlEventTypeXidCriticalError, self._queue
        result = self._registrations[device_id].run(
            lambda: handle.for_reading(_PURPOSE).ask(*request)
        )
        if not isinstance(result, Missing):
            self._id_by_address[handle.address] = device_id
            self._registered[device_id] = handle

    def count_of(self, device_id: str) -> int | Missing:
        """Unknown unless the queue has just been read for this device."""
        outcome = self.task.outcome
        problem = Missing(outcome.reason) if isinstance(outcome, Failed) else outcome
        problem = problem or self._creation.problem or self._registrations[device_id].problem
        if problem or device_id not in self._id_by_address.values():
            return problem or Missing("pending")
        return self._counts[device_id]

    def seen_on(self, device_id: str) -> int:
        return self._counts[device_id]

    def _drain(self) -> Missing | None:
        """Returns why the queue could not be read, if it could not."""
        try:
            self.open()
            for _ in range(_MOST_PER_TICK if self._queue else 0):
                event = call(_PURPOSE, nvml.nvmlEventSetWait_v2, self._queue, 0)
                if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                    self._note(Handle(event.device, "").address, event.eventData)
        except DriverError as error:
            return None if error.code == codes.TIMEOUT else error.missing
        return None

    def _note(self, address: int, code: int) -> None:
        if id := self._id_by_address.get(address):
            xid = Xid(instant(time.time()), code, xids.meaning(code))
            self.latest[id] = (*self.latest[id], xid)[-_XIDS_KEPT:]
            self._counts[id] += 1

    def close(self) -> None:
        if self._queue is not None:
            attempt(lambda: call("closing", nvml.nvmlEventSetFree, self._queue))
        self._forget_queue()
