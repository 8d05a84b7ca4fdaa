"""A third vendor, for the test that adds one: a folder, and a line."""

import os
from pathlib import Path

from accmon.model.device import Device
from accmon.model.metrics import with_reason
from accmon.model.snapshot import Backend, Process
from accmon.vendors.base import Labels, Reader, Readings, Vendor


class ToyReader(Reader):
    """Its driver is the file $TOY, which holds a pid or names a fault."""

    def __init__(self, settings):
        self._file = Path(os.environ["TOY"])

    def read(self):
        while (text := self._file.read_text()) == "hang":
            os.system("sleep 0.1")
        if text == "crash":
            os.abort()
        readings = {"utilization_percent": 77, "memory_used_bytes": 3 << 30}
        device = Device("toy-0", "npu", 0, "Toy 9000", memory_total_bytes=8 << 30, **readings)
        row = Process(
            int(text), device.id, "C", device_memory_bytes=3 << 30, utilization_percent=77
        )
        return Readings(
            Backend("toy", "ok", driver_version="1.2"),
            (with_reason(device, "unsupported"),),
            (row,),
        )


VENDOR = Vendor(
    name="toy",
    backend="toy",
    open_reader=ToyReader,
    checks=f"{__name__}.checks",
    visibility_variable="TOY_VISIBLE",
    labels=Labels(utilization="Whirr", short_utilization="Whirr"),
)
