"""A stand-in TPU host: its sysfs tree, and a job that holds chips and serves libtpu's metrics.

Run as a module, this is the job. It reads its script, a JSON file, again for each request.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

GIB = 1 << 30
TOTAL = "tpu.runtime.hbm.memory.total.bytes"
USED = "tpu.runtime.hbm.memory.usage.bytes"
DUTY = "tpu.runtime.tensorcore.dutycycle.percent"

# Device id, subsystem id, PCI functions a chip, and whether it is reached through VFIO.
GENERATIONS = {
    "v2": ("0x0027", "0x004e", 1, False),
    "v3": ("0x0027", "0x004f", 1, False),
    "v4": ("0x005e", "0x0050", 1, False),
    "v5e": ("0x0063", "0x00af", 1, True),
    "v5p": ("0x0062", "0x00ad", 1, True),
    "v6e": ("0x006f", "0x00d1", 1, True),
    "7x": ("0x0076", "0x00f2", 2, True),
    "8i": ("0x0083", "0x0000", 1, True),
    "8t": ("0x007c", "0x0000", 1, True),
    "plc": ("0x0056", "0x0000", 1, True),
}


def install_chips(machine, generation="v6e", count=4):
    """Each chip's device nodes. IOMMU groups start at 10, after a Google network card's."""
    device, subsystem, functions, vfio = GENERATIONS[generation]
    machine.pci(
        "0000:00:03.0",
        "0x1ae0",
        "gve",
        device="0x0042",
        subsystem_device="0x0058",
        **{"class": "0x020000"},
    )
    machine.link("/sys/bus/pci/devices/0000:00:03.0/iommu_group", "../../kernel/iommu_groups/9")
    if vfio:
        machine.write("/dev/vfio/vfio")
    chips = []
    for chip in range(count):
        chips.append([])
        for function in range(functions):
            address, group = f"0000:00:{4 + chip:02x}.{function}", 10 + chip * functions + function
            ids = {"device": device, "subsystem_device": subsystem, "class": "0xff0000"}
            machine.pci(address, "0x1ae0", None, **ids)
            if vfio:
                machine.link(
                    f"/sys/bus/pci/devices/{address}/iommu_group",
                    f"../../kernel/iommu_groups/{group}",
                )
            chips[-1].append(machine.write(f"/dev/vfio/{group}" if vfio else f"/dev/accel{chip}"))
    return chips


def usual_metrics(ids, duty_ids=None):
    """The nth id has n+1 GiB in use, and the nth duty row is 10(n+1)%. Rows come in reverse."""
    return {
        TOTAL: [[id, 32 * GIB] for id in ids],
        USED: [[id, (n + 1) * GIB] for n, id in enumerate(ids)][::-1],
        DUTY: [[id, 10.0 * (n + 1)] for n, id in enumerate(duty_ids or ids)][::-1],
    }


_SDK = """
import json, os, pathlib, time, types
here = pathlib.Path(__file__).parent
with open(here / "pids", "a") as pids:
    print(os.getpid(), file=pids)
print("a tip on tcmalloc", end="", flush=True)

def get_metric(name):
    assert name == "tensorcore_util" and os.environ["TPU_SKIP_MDS_QUERY"]
    while (answer := json.loads((here / "answer").read_text())) == "hang":
        time.sleep(0.02)
    if answer == "crash":
        os.abort()
    if answer == "no agent":
        raise RuntimeError("no vbar control agent")
    return types.SimpleNamespace(data=lambda: [str(each) for each in answer])

{module} = types.SimpleNamespace(get_metric=get_metric)
"""


class Libtpu:
    """The Python package. Its answer is a list of percentages, "hang", "crash" or "no agent"."""

    def __init__(self, machine, answer, module="tpumonitoring"):
        self.library = machine.write("/site-packages/libtpu/libtpu.so", "a job maps this")
        self._folder = self.library.parent
        for name, text in (
            ("__init__.py", ""),
            ("sdk.py", _SDK.format(module=module)),
            ("pids", ""),
        ):
            (self._folder / name).write_text(text)
        self.set(answer)

    def set(self, answer):
        (self._folder / "new").write_text(json.dumps(answer))
        (self._folder / "new").replace(self._folder / "answer")

    def importers(self):
        return [int(each) for each in (self._folder / "pids").read_text().split()]


class TpuJob:
    """`metrics` maps a name to its rows of [id or labels, value or distribution], or to "hang"."""

    def __init__(
        self,
        machine,
        chips=(),
        metrics=None,
        port=0,
        env=None,
        fork=False,
        libtpu=None,
        command=(sys.executable,),
    ):
        self._script = machine.directory / f"tpu-{time.monotonic_ns()}.json"
        self.set(metrics)
        nodes = [str(node) for chip in chips for node in chip]
        settings = {"nodes": nodes, "port": port if metrics is not None else None, "fork": fork}
        settings["library"] = libtpu and str(libtpu.library)
        self.process = machine.spawn(
            *(*command, __file__, self._script, json.dumps(settings)),
            env=env,
            stdout=subprocess.PIPE,
        )
        self.pid, self.port = self.process.pid, int(self.process.stdout.readline())
        self.address = f"localhost:{self.port}"

    def set(self, metrics):
        self._script.with_suffix(".new").write_text(json.dumps(metrics))
        self._script.with_suffix(".new").replace(self._script)


def _serve(script, port):
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from tpu_info.proto import tpu_metric_service_pb2 as messages
    from tpu_info.proto import tpu_metric_service_pb2_grpc as service

    def attribute(value):
        if isinstance(value, dict):
            pairs = [{"key": key, "value": attribute(each)} for key, each in value.items()]
            return {"kvlist_attr": {"attributes": pairs}}
        return {"int_attr" if isinstance(value, int) else "string_attr": value}

    def measure(value):
        if isinstance(value, dict):
            return {"distribution": value}
        return {"gauge": {"as_int" if isinstance(value, int) else "as_double": value}}

    class Runtime(service.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            rows = json.loads(script.read_text()).get(request.metric_name)
            while rows == "hang" and context.is_active():
                time.sleep(0.02)
            if not isinstance(rows, list):
                context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
            metrics = [
                {"attribute": {"key": "device-id", "value": attribute(id)}, **measure(value)}
                for id, value in rows
            ]
            return messages.MetricResponse(metric={"name": request.metric_name, "metrics": metrics})

    server = grpc.server(ThreadPoolExecutor(16))
    service.add_RuntimeMetricServiceServicer_to_server(Runtime(), server)
    port = server.add_secure_port(f"127.0.0.1:{port}", grpc.local_server_credentials())
    server.start()
    return server, port


if __name__ == "__main__":
    import mmap
    import os

    options = json.loads(sys.argv[2])
    if options.get("library"):
        library = mmap.mmap(os.open(options["library"], os.O_RDONLY), 0, access=mmap.ACCESS_READ)
    held = [os.open(node, os.O_RDONLY) for node in options["nodes"]]
    if not options["fork"] or os.fork():
        serving = options["port"] is not None and _serve(Path(sys.argv[1]), options["port"])
        print(serving[1] if serving else 0, flush=True)
    time.sleep(600)
