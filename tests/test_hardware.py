"""accmon beside the vendors' own tools, on real accelerators: `pytest -m hardware`."""

import csv
import json
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import pytest

from tests.machine import ACCMON

MIB = 1 << 20


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def has_tpu():
    vendors = map(Path, glob("/sys/bus/pci/devices/*/vendor"))
    google = any(each.read_text().strip() == "0x1ae0" for each in vendors)
    return google and bool(glob("/dev/accel*") or glob("/dev/vfio/[0-9]*"))


pytestmark = pytest.mark.hardware
needs_gpu = pytest.mark.skipif(
    not shutil.which("nvidia-smi") or "GPU 0" not in output("nvidia-smi", "-L"),
    reason="there is no NVIDIA GPU here",
)

# nvidia-smi's field: accmon's key, its unit in accmon's, and how far it may move between readings.
NUMBERS = {
    "memory.total": ("memory_total_bytes", MIB, 1),
    "memory.used": ("memory_used_bytes", MIB, 64),
    "temperature.gpu": ("temperature_celsius", 1, 3),
    "fan.speed": ("fan_percent", 1, 5),
    "power.draw": ("power_watts", 1, 60),
    "enforced.power.limit": ("power_limit_watts", 1, 1),
    "utilization.gpu": ("utilization_percent", 1, 25),
    "clocks.max.sm": ("sm_clock_max_hertz", 10**6, 0),
    "pcie.link.width.max": ("pcie_width_max", 1, 0),
    "ecc.errors.uncorrected.volatile.total": ("ecc_uncorrected_errors", 1, 0),
}
TEXTS = {"uuid": "id", "name": "name", "pci.bus_id": "bus_id"}


def query(what, fields):
    text = output(
        "nvidia-smi", f"--query-{what}={','.join(fields)}", "--format=csv,noheader,nounits"
    )
    return list(csv.DictReader(text.splitlines(), list(fields), skipinitialspace=True))


def accmon(*options):
    return json.loads(output(ACCMON, *options, "--json"))


@needs_gpu
def test_readings_agree_with_nvidia_smi():
    """The GPUs should be idle, or under a steady load."""
    snapshot, rows = accmon("--once"), query("gpu", [*TEXTS, *NUMBERS, "driver_version"])
    assert snapshot["backends"][0]["driver_version"] == rows[0]["driver_version"]
    gpus = [each for each in snapshot["devices"] if each["kind"] == "gpu"]
    for device, row in zip(gpus, rows, strict=True):
        assert [device[key] for key in TEXTS.values()] == [row[field] for field in TEXTS]
        for field, (key, unit, slack) in NUMBERS.items():
            if row[field][0].isdigit():
                assert device[key] / unit == pytest.approx(float(row[field]), abs=slack), key
            elif unit != MIB:
                assert device[key] is None, key


@needs_gpu
def test_processes_agree_with_nvidia_smi():
    rows, processes = query("compute-apps", ["pid", "gpu_uuid"]), accmon("--once")["processes"]
    if not rows:
        pytest.skip("no process is on a GPU")
    computing = {(str(each["pid"]), each["device"]) for each in processes if each["type"] != "G"}
    assert computing == {(row["pid"], row["gpu_uuid"]) for row in rows}


@needs_gpu
def test_the_topology_agrees_with_nvidia_smi():
    lines = output("nvidia-smi", "topo", "-m").splitlines()
    rows = [line.split() for line in lines if line.startswith("GPU")]
    if not rows:
        pytest.skip("nvidia-smi gives no topology here")
    assert accmon("topo")["matrix"] == [row[1 : len(rows) + 1] for row in rows]


TPU_INFO = """
import json
from tpu_info import device, metrics
kind, count = device.get_local_chips()
rows = metrics.get_chip_usage(kind)
print(json.dumps([sum(r.memory_usage for r in rows), sum(r.total_memory for r in rows)]))
"""


@pytest.mark.skipif(not has_tpu(), reason="there is no TPU here")
def test_hbm_agrees_with_tpu_info():
    """A job should be running, with steady memory."""
    chips = [each for each in accmon("--once")["devices"] if each["kind"] == "tpu"]
    assert chips
    if not (answer := output(sys.executable, "-c", TPU_INFO)):
        assert {chip["utilization_percent"] for chip in chips} == {None}
        pytest.skip("no job serves metrics")
    ours = [sum(chip[key] for chip in chips) for key in ("memory_used_bytes", "memory_total_bytes")]
    assert ours == pytest.approx(json.loads(answer), rel=0.05)
