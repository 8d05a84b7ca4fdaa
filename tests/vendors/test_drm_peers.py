"""node_exporter and rocm-smi read the same stand-in tree as accmon. So does `make hardware`."""

import re
import shutil
import subprocess
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.drm import empty_tree
from tests.hardware.test_kit import quickly
from tests.machine import REPOSITORY, can_unshare
from tests.output.test_serve import fetch
from tests.standins.drm import mi300x_metrics
from tests.standins.sshd import free_port, write_script
from tests.terminal import wait_for

tree = pytest.fixture(empty_tree)
EXPORTER = shutil.which("prometheus-node-exporter")
# Where .ci/run puts it. Debian's release is older than the MI300.
ROCM_SMI = REPOSITORY / "build/rocm/bin/rocm-smi"


@pytest.fixture
def rocm_smi(machine):
    """The real one, on the PATH, with the stand-in tree for its /sys."""
    if not (ROCM_SMI.exists() and can_unshare("-rm")):
        pytest.skip("rocm-smi is absent, or mounts cannot be made")
    sys = machine.root / "sys"
    (sys / "devices/system").mkdir(parents=True, exist_ok=True)
    mounts = f"mount --rbind /sys/devices/system {sys}/devices/system; mount --rbind {sys} /sys"
    body = f"""unshare -rm sh -ec '{mounts}; exec {ROCM_SMI} "$@"' sh "$@" | sed "$LIE" """
    script = write_script(machine.directory / "bin/rocm-smi", body)
    machine.env["PATH"] += f":{script.parent}"
    return script


@pytest.mark.skipif(not EXPORTER, reason="node_exporter is absent")
def test_node_exporter_reads_what_accmon_reads(machine, tree):
    cards = tree.radeon(), *tree.mi300x([(1, 8)]), tree.arc("i915", 0x0B, watts=0)
    address = f"127.0.0.1:{free_port()}"
    options = "disable-defaults", "drm", "hwmon"
    machine.spawn(
        *(EXPORTER, f"--path.sysfs={machine.root}/sys", f"--web.listen-address={address}"),
        *(f"--collector.{each}" for each in options),
        stderr=subprocess.DEVNULL,
    )

    def scrape():
        with suppress(OSError):
            return fetch(f"http://{address}/metrics")

    samples = [
        s for family in text_string_to_metric_families(wait_for(scrape)) for s in family.samples
    ]

    def value(card, name, sensor=None):
        (found,) = (
            each.value
            for each in samples
            if each.name == f"node_{name}"
            and each.labels.get("sensor") == sensor
            and (
                each.labels.get("card") == f"card{card.number}"
                or each.labels.get("chip", "")
                .replace("_", ":")
                .endswith(card.address.replace(".", ":"))
            )
        )
        return found

    radeon, mi300x, arc = machine.snapshot()["devices"]
    for card, device, heat in zip(cards, (radeon, mi300x), ("temp1", "temp2"), strict=False):
        assert device["utilization_percent"] == value(card, "drm_gpu_busy_percent")
        assert device["memory_used_bytes"] == value(card, "drm_memory_vram_used_bytes")
        assert device["memory_total_bytes"] == value(card, "drm_memory_vram_size_bytes")
        assert device["temperature_celsius"] == value(card, "hwmon_temp_celsius", heat)
        assert device["power_limit_watts"] == value(card, "hwmon_power_cap_watt", "power1")
    assert radeon["power_watts"] == value(cards[0], "hwmon_power_average_watt", "power1")
    assert arc["temperature_celsius"] == value(cards[2], "hwmon_temp_celsius", "temp1")
    assert arc["power_limit_watts"] == value(cards[2], "hwmon_power_max_watt", "power1")
    assert arc["energy_joules"] == value(cards[2], "hwmon_energy_joule_total", "energy1")


def test_rocm_smi_finds_the_same_fields_in_gpu_metrics(machine, tree, rocm_smi):
    revisions = [(1, 6), (1, 7), (1, 8)]
    for number, card in enumerate(tree.mi300x(revisions, partitions=2)):
        loads = [[10 + number] * 4, [50 + number] * 4]
        card.set({"gpu_metrics": mi300x_metrics(revisions[number], loads, lanes=4 << number)})
    # Its JSON has only the last partition.
    text = subprocess.check_output([rocm_smi, "--showmetrics"], env=machine.env, text=True)

    def theirs(pattern):
        return [int(each) for each in re.findall(pattern, text)]

    devices = sorted(machine.snapshot()["devices"], key=lambda each: each["bus_id"])
    assert [each["pcie_width"] for each in devices] == theirs(r"pcie_link_width \(Lanes\): (\d+)")
    assert [each["energy_joules"] * 2**16 for each in devices] == theirs(r"energy_acc.*: (\d+)")
    loads = [part["utilization_percent"] for each in devices for part in each["instances"]]
    assert loads == theirs(r"gfx_busy_inst.*: \['?(\d+)")


def test_the_hardware_checks_agree_with_rocm_smi_and_notice_a_difference(machine, tree, rocm_smi):
    tree.radeon(), tree.mi300x([(1, 8)])
    lie = {"LIE": 's/"339.0"/"300.0"/'}
    run = quickly(machine, "amd.readings", env=lie)
    assert run.named("fail") == {"amd.readings.0000:03:00.0.power_limit_watts"}
    assert len(run.named("pass")) == 11


def test_the_hardware_checks_of_sleep_power_and_jobs(machine, tree):
    radeon, arc = tree.radeon(), tree.arc("xe")
    radeon.sleep()
    radeon.set({"config": "", "power/autosuspend_delay_ms": 0})
    # Something keeps waking it.
    tree.count(f"{radeon.path}/power/runtime_active_time", lambda t: int(1000 * t))
    arc.sense(temp2_input="warm")
    # The load makes its own fdinfo, as a driver would for it.
    folder = f"{machine.root}/proc/$$/fdinfo"
    text = r"drm-client-id:\t7\ndrm-engine-compute:\t$((busy += 50000000)) ns\n"
    load = f"mkdir -p {folder}; exec 7<{machine.root}/dev/dri/{arc.render_node}; "
    load += f'while :; do printf "{text}" >{folder}/7; sleep 0.1; done'
    run = quickly(machine, "amd.sleep,intel", "--load", load, "--time-scale", 0.2)
    assert run.named("fail") == {"amd.sleep.stays", f"intel.listed.{arc.address}"}
    readings = {f"intel.readings.{arc.address}.{each}" for each in ("power_watts", "link")}
    assert run.named("pass") == {"amd.sleep.returns", "intel.listed", "intel.job", *readings}
