"""TensorCore use from a stand-in libtpu, and the runtime's hang signal."""

import os
import shutil
import sys

from accmon.vendors.tpu.reader.runtime import Endpoint
from tests.drm import AS_STRANGER, needs_root
from tests.machine import is_gone
from tests.standins.tpu import Libtpu, TpuJob, install_chips, usual_metrics
from tests.terminal import wait_for
from tests.vendors.test_tpu import HISTOGRAM, HLO_TIMING, column

KEY = "tensor_activity_percent"
ERRORS = "megascale.error.detected.gauge"


def start_job(machine, libtpu, generation="v6e", cores=2, **more):
    chips = install_chips(machine, generation, 2)
    return TpuJob(machine, chips, usual_metrics(range(cores)), libtpu=libtpu, **more)


def reasons(snapshot):
    return {each.get(KEY) for each in column(snapshot, "missing")}


def test_it_comes_from_the_jobs_libtpu_for_as_long_as_the_job_runs(machine):
    libtpu = Libtpu(machine, [10, 30, 50, 80])
    job = start_job(machine, libtpu, "7x", 4)
    assert reasons(machine.snapshot("--tpu-address", job.address)) == {"off"}
    stream = machine.stream("--tpu-address", job.address)
    chips = stream.until(lambda each: column(each, KEY) == [20, 65])["devices"]
    assert [core[KEY] for chip in chips for core in chip["instances"]] == [10, 30, 50, 80]
    libtpu.set([1, 2, 3])
    stream.until(lambda each: reasons(each) == {"unmatched"})
    [child] = libtpu.importers()
    job.process.kill()
    wait_for(lambda: is_gone(child), "libtpu's process to end")


def test_a_libtpu_that_fails_costs_nothing_else(machine):
    libtpu = Libtpu(machine, [], module="monitoring")
    job = start_job(machine, libtpu)
    for answer, reason in (([5, 6], None), ("crash", "error"), ("no agent", "unsupported")):
        libtpu.set(answer)
        snapshot = machine.snapshot("--gpm", "--tpu-address", job.address)
        assert (reasons(snapshot), column(snapshot, "utilization_percent")) == ({reason}, [10, 20])


def test_a_libtpu_that_hangs_leaves_no_old_value_and_no_process(machine):
    libtpu = Libtpu(machine, [40, 40])
    job = start_job(machine, libtpu)
    stream = machine.stream("--tpu-address", job.address, "--interval", "0.5")
    stream.until(lambda each: column(each, KEY) == [40, 40])
    libtpu.set("hang")
    late = stream.until(lambda each: reasons(each) == {"timeout"})
    assert (column(late, KEY), column(late, "utilization_percent")) == ([None] * 2, [10, 20])
    stream.process.kill()
    wait_for(lambda: all(map(is_gone, libtpu.importers())), "libtpu's process to end")


@needs_root
def test_another_users_libtpu_is_not_run_but_our_own_is(machine):
    libtpu = Libtpu(machine, [40, 60])
    job = start_job(machine, libtpu, command=(*AS_STRANGER, sys.executable))
    snapshot = machine.snapshot("--gpm", "--tpu-address", job.address)
    assert {each["pid"] for each in snapshot["processes"]} == {job.pid}
    assert (reasons(snapshot), libtpu.importers()) == ({"no_libtpu"}, [])
    machine.env["PYTHONPATH"] = str(libtpu.library.parent.parent)
    assert column(machine.snapshot("--gpm", "--tpu-address", job.address), KEY) == [40, 60]


def test_a_job_that_is_no_python_is_not_started_again(machine):
    program = machine.directory / "server"
    shutil.copy(os.path.realpath(sys.executable), program)
    libtpu = Libtpu(machine, [40, 60])
    environment = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": ":".join(sys.path)}
    job = start_job(machine, libtpu, command=[program], env=environment)
    assert reasons(machine.snapshot("--gpm", "--tpu-address", job.address)) == {"no_libtpu"}


def test_the_runtimes_hang_signal(machine):
    job = start_job(machine, None)

    def script(kind, value, runs=100):
        labels = {"error_type": kind, "host_name": "worker-0"}
        timing = [[{"device_ordinal": "0"}, HISTOGRAM | {"count": runs}]]
        job.set(usual_metrics(range(2)) | {ERRORS: [[labels, value]], HLO_TIMING: timing})

    script("HANG_DETECTED", 1)
    snapshot = machine.snapshot("--tpu-address", job.address)
    assert column(snapshot, "runtime_state") == ["hung"] * 2
    assert column(snapshot, "utilization_percent") == [10, 20]

    endpoint = Endpoint(job.address)
    machine.on_exit(endpoint.close)
    for signal, is_hung in (
        (("HANG_DETECTED", 0), False),
        (("UNRECOVERABLE_ERROR", 1), False),
        (("HANG_DETECTED", 1), True),
        (("HANG_DETECTED", 1, 101), False),
    ):
        script(*signal)
        endpoint._extras_at = 0
        assert endpoint._read().is_hung == is_hung, signal
