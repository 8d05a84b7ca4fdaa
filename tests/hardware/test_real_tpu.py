"""accmon beside tpu-info, on a real TPU: `pytest -m hardware`. For GPUs, see `make hardware`."""

import json
import re
import subprocess
import sys
from glob import glob
from pathlib import Path
from statistics import fmean

import pytest

from tests.machine import ACCMON


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def has_tpu():
    vendors = map(Path, glob("/sys/bus/pci/devices/*/vendor"))
    google = any(each.read_text().strip() == "0x1ae0" for each in vendors)
    return google and bool(glob("/dev/accel*") or glob("/dev/vfio/[0-9]*"))


pytestmark = pytest.mark.hardware


def accmon(*options):
    return json.loads(output(ACCMON, *options, "--json"))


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


@pytest.mark.skipif(not has_tpu(), reason="there is no TPU here")
def test_tensorcore_use_agrees_with_tpu_info():
    """A job should be running, with steady work, and libtpu be installed here too."""
    table = output(ACCMON.with_name("tpu-info"), "--metric", "tensorcore_utilization")
    if not (theirs := [float(each) for each in re.findall(r"([0-9.]+)%", table)]):
        pytest.skip("tpu-info gives no TensorCore use")
    chips = [each for each in accmon("--once", "--gpm")["devices"] if each["kind"] == "tpu"]
    ours = [chip["tensor_activity_percent"] for chip in chips]
    assert None not in ours and fmean(ours) == pytest.approx(fmean(theirs), abs=20)
