"""Today's command at one end of ssh, and a released one at the other."""

import shlex
import subprocess

import pytest

from tests.machine import ACCMON, Stream
from tests.recording.test_compatibility import assert_holds, start_slurm_job
from tests.releases import VERSION_0_2, VERSIONS_0_1, command_of, source_of
from tests.sources.test_hosts import (
    hosts_once,
    sshd,  # noqa: F401
)
from tests.standins.nvml import GIB, PROMPT, uuid
from tests.standins.sshd import needs_sshd, write_script

pytestmark = needs_sshd
TODAY = "today"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def command(machine, version):
    return ACCMON if version == TODAY else command_of(machine, source_of(version))


def install(sshd, program):  # noqa: F811
    write_script(sshd.home / ".local/bin/accmon", f'exec {shlex.quote(str(program))} "$@"')


@pytest.mark.parametrize("version", VERSIONS_0_1)
@pytest.mark.parametrize("options", [(), ("--interval", "60", "--vendor", "nvidia")])
def test_a_host_with_0_1_is_told_to_upgrade(machine, sshd, version, options):  # noqa: F811
    install(sshd, command(machine, version))
    said = machine.accmon("--once", "--json", "--host", "old", *options, status=1).stderr
    assert "old: " in said and "accmon 0.1 is installed there" in said and "`make install`" in said


def test_another_refused_option_is_not_blamed_on_the_version(machine, sshd):  # noqa: F811
    found = hosts_once(machine, "--host", "a", "--remote-command", f"{ACCMON} --oops", status=1)
    detail = found["a"]["host"]["detail"]
    assert "--oops" in detail and "0.1" not in detail


@pytest.mark.parametrize("version", [TODAY, VERSION_0_2])
def test_a_host_sends_its_heartbeat_while_its_driver_starts(machine, driver, version):
    driver.fault(None, "nvmlInitWithFlags", "hang")
    far_end = machine.spawn(command(machine, version), "--json", "--heartbeat", **PIPES)
    # Version 0.2, at the near end, waits longer once it has read these words.
    assert b"Waiting for the " in far_end.stderr.readline()
    assert far_end.stdout.readline() == b"#alive\n"
    driver.fault(None, "nvmlInitWithFlags", None)
    assert b"A100" in next(line for line in far_end.stdout if line != b"#alive\n")


@pytest.mark.parametrize(("client", "host"), [(TODAY, VERSION_0_2), (VERSION_0_2, TODAY)])
def test_either_end_takes_the_others_options(machine, sshd, client, host):  # noqa: F811
    install(sshd, command(machine, host))
    options = "--json", "--host", "a", "--interval", "60", "--vendor", "nvidia", "--gpm"
    stream = Stream(machine.spawn(command(machine, client), *options, **PIPES))
    first = stream.next()
    assert (len(first["devices"]), first["interval_seconds"]) == (2, 60)


@pytest.mark.parametrize(
    ("client", "host"), [(TODAY, VERSION_0_2), (VERSION_0_2, TODAY), (VERSIONS_0_1[-1], TODAY)]
)
def test_the_readings_and_faults_come_through(machine, driver, sshd, client, host):  # noqa: F811
    pid = start_slurm_job(machine, driver)
    # Version 0.1 takes the host's clock for the driver's.
    driver.set(None, PROMPT)
    driver.set(0, power=62_500, throttle=0x4)
    driver.set(1, mig=(1, 1), util=None)
    driver.set("1/0", uuid="MIG-0", name="MIG 1g.5gb", instance=(2, 0), memory=(GIB, 5 * GIB, 0))
    install(sshd, command(machine, host))

    options = "--json", "--interval", "0.1", "--host", "far"
    stream = Stream(machine.spawn(command(machine, client), *options, **PIPES))
    busy = {
        "id": uuid(0),
        "kind": "gpu",
        "name": "NVIDIA A100-SXM4-40GB",
        "state": "ok",
        "utilization_percent": 60,
        "memory_used_bytes": 3 * GIB,
        "temperature_celsius": 41,
        "power_watts": 62.5,
        "throttle_reasons": ["power limit"],
        "ecc_enabled": True,
        "fan_percent": None,
        "missing": {"fan_percent": "unsupported"},
    }
    split = {"utilization_percent": None, "instances": [{"id": "MIG-0", "memory_used_bytes": GIB}]}
    process = {"pid": pid, "device": uuid(0), "command": "sleep 600", "utilization_percent": 60}
    expected = {
        "host": {"name": "far", "state": "ok", "detail": None},
        "devices": [busy, split],
        "processes": [process],
        "jobs": [{"kind": "slurm", "name": "4242", "devices": [uuid(0)], "verdict": "used"}],
    }
    assert_holds(stream.next(), expected)

    # Later snapshots, with what only a fault brings.
    driver.set(xids="0:79")
    faulty = stream.until(lambda each: each["devices"] and each["devices"][0]["xids"])
    assert_holds(faulty["devices"][0], busy | {"xid_errors": 1, "xids": [{"code": 79}]})
    driver.fault(0, "*", 15)
    lost = stream.until(lambda each: each["devices"] and each["devices"][0]["state"] == "lost")
    assert_holds(lost["devices"], [{"id": uuid(0), "temperature_celsius": None}, split])
    assert {each["host"]["state"] for each in stream.seen} == {"ok"}


@pytest.mark.parametrize("host", [TODAY, VERSION_0_2])
def test_either_host_leaves_gpm_alone_on_request(machine, driver, sshd, host):  # noqa: F811
    install(sshd, command(machine, host))
    driver.set(0, gpm=(12, 3))
    driver.start_log()
    [gpu, _] = hosts_once(machine, "--host", "a", "--no-gpm")["a"]["devices"]
    assert gpu["missing"]["sm_activity_percent"] == "off"
    assert not [call for call, _ in driver.calls() if "Gpm" in call]


def test_one_snapshot_of_a_host_has_gpm_on_request(machine, driver, sshd):  # noqa: F811
    install(sshd, ACCMON)
    driver.set(0, gpm=(12, 3))
    [gpu, _] = hosts_once(machine, "--host", "a", "--gpm")["a"]["devices"]
    assert gpu["tensor_activity_percent"] == 3
