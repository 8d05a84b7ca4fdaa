"""The outputs on devices that the demo and the stand-ins lack: a third vendor's, a failing one."""

import json

import pytest

from accmon.model.device import Device
from accmon.model.metrics import with_reason
from tests.every_output import every_output
from tests.snapshots import GIB, gpu, snapshot, write_recording


def toy(kind, index, **more):
    readings = {"utilization_percent": 37, "temperature_celsius": 55, "vendor": "toy"}
    readings |= {"memory_used_bytes": GIB, "memory_total_bytes": 8 * GIB}
    return with_reason(
        Device(f"toy-{index}", kind, index, "Toy", **readings, **more), "unsupported"
    )


@pytest.mark.parametrize("kind", ["gpu", "npu"])
def test_a_third_vendors_device_reaches_every_output(machine, tmp_path, kind):
    snapshots = [snapshot(second, [toy(kind, 0)]) for second in range(3)]
    printed = every_output(snapshots)
    header, row = (line.split() for line in printed["text"].split("\n\n")[1].splitlines())
    assert header[:7] == [kind.upper(), "NAME", "BUS", "ID", "UTIL", "MEMORY", "TEMP"]
    assert row[:7] == ["0", "Toy", "–", "37%", "1.0/8.0", "GiB", "55°C"]
    assert not any(word in printed["text"] + printed["topo"] for word in ("MIG", "NVLink", "TPU"))
    assert "toy" in printed["csv"].strip().split(",")
    labels = f'device="toy-0",host="node",index="0",kind="{kind}"'
    assert f"accmon_device_temperature_celsius{{{labels}}} 55.0" in printed["metrics"]
    (device,) = machine.json("report", write_recording(tmp_path / "toy.db", snapshots))["devices"]
    assert (device["kind"], device["utilization_mean_percent"]) == (kind, 37)


def test_a_vendors_links_go_by_their_own_name_and_end_at_its_own_devices():
    devices = [toy("npu", 0, links=("X", "RING2")), toy("npu", 1, links=("RING2", "X"))]
    assert json.loads(every_output([snapshot(0, devices)])["topo"])["summary"] == (
        "RING joins every pair."
    )
    mixed = every_output([snapshot(0, [gpu(0, links=("X",)), *devices])])
    assert mixed["matrix"].split()[:3] == ["GPU0", "NPU0", "NPU1"]
    assert json.loads(mixed["topo"])["matrix"][2] == [None, "RING2", "X"]


def test_a_failing_gpu_is_said_to_fail_and_is_not_said_to_be_unused():
    printed = every_output([snapshot(0, [gpu(0, None, state="failing")])])
    assert "GPU 0: failing: it answers, but most of its readings are errors" in printed["text"]
    assert "No process is visible." in printed["text"]
    assert 'state="failing"} 1.0' in printed["metrics"]
    healthy = every_output([snapshot(0, [gpu(0, recovery_action="none")])])
    assert "No process is using a device." in healthy["text"]
    assert "recovery" not in healthy["text"]
    assert 'state="failing"} 0.0' in healthy["metrics"]


def test_a_pending_recovery_action_is_given_in_words():
    printed = every_output([snapshot(0, [gpu(0, recovery_action="reset the GPU")])])
    assert "GPU 0: the driver asks for recovery: reset the GPU" in printed["text"]
