"""The doctor passes only on what it has seen. Each case stands beside its healthy twin."""

import pytest

from accmon.doctor import checks, layout
from accmon.doctor.findings import alarms
from accmon.model.checks import Checks
from accmon.model.snapshot import Device
from accmon.vendors.nvidia import xids
from accmon.vendors.nvidia.checks.errors import judge_xids, xids_in
from tests.snapshots import gpu, snapshot
from tests.test_doctor import examine, host  # noqa: F401

WELL = {
    "utilization_percent": 90,
    "ecc_uncorrected_errors": 0,
    "memory_repair": "none",
    "recovery_action": "none",
    "throttle_reasons": (),
    "memory_unaccounted_bytes": 0,
    "pcie_generation": 4,
    "pcie_generation_max": 4,
    "pcie_width": 16,
    "pcie_width_max": 16,
}
OF_READINGS = "devices", "ecc", "memory-repair", "recovery", "slowdown", "pcie", "unowned-memory"


def judged(*devices):
    return {each.id: each for each in checks.of_snapshot(snapshot(0, devices))}


def statuses(*devices):
    found = judged(*devices)
    return {id: found[id].status for id in OF_READINGS}


def test_one_unreadable_gpu_keeps_each_check_from_passing():
    assert set(statuses(gpu(0, **WELL), gpu(1, **WELL)).values()) == {"pass"}
    unreadable = gpu(1, **dict.fromkeys(WELL), missing=dict.fromkeys(WELL, "error"))
    found = judged(gpu(0, **WELL), unreadable)
    for id in OF_READINGS:
        assert found[id].status == "skip"
        assert found[id].summary.startswith("GPU 1: ")
        assert "the driver returned an error" in found[id].summary


def test_a_failing_gpu_passes_nothing_and_its_faults_still_count():
    failing = gpu(0, **WELL | {"ecc_uncorrected_errors": 1}, state="failing")
    expected = dict.fromkeys(OF_READINGS, "skip") | {"devices": "fail", "ecc": "fail"}
    assert statuses(failing) == expected


@pytest.mark.parametrize("key", [key for key in WELL if key.startswith("pcie")])
@pytest.mark.parametrize("value", [None, 0])
def test_a_link_with_a_figure_missing_is_not_judged(key, value):
    assert statuses(gpu(0, **WELL | {key: value}))["pcie"] == "skip"


def test_another_vendors_gpu_gets_the_generic_checks_and_not_nvidias():
    found = judged(gpu(0, **WELL | {"ecc_uncorrected_errors": 2}, vendor="acme"))
    assert (found["ecc"].status, found["pcie"].status) == ("fail", "pass")
    assert "recovery" not in found


@pytest.mark.parametrize("code", range(9))
def test_any_pending_recovery_action_is_at_least_a_warning(code):
    action = xids.recovery_action(code)
    check = judged(gpu(0, recovery_action=action))["recovery"]
    assert check.status == {0: "pass", 5: "warn", 8: "warn"}.get(code, "fail")
    assert ("code" in action) == (code == 8)


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (8, "note", "stopped processing"),
        (31, "note", "a bug in it"),
        (63, "note", "remapped"),
        (68, "note", "video decoder"),
        (69, "note", "graphics engine"),
        (94, "note", "contained memory error"),
        (121, "note", "between CPU and GPU"),
        (137, "note", "NVLink privilege"),
        (999, "note", "does not know"),
        (54, "warn", "power cables"),
        (79, "warn", "Reboot"),
        (119, "warn", "Reset the GPU"),
        (150, "warn", "NVLink"),
    ],
)
def test_an_xid_gets_the_catalogues_action_and_no_wrong_blame(code, status, words):
    result = judge_xids([code])
    assert (result.status, words in result.summary + result.fix) == (status, True)
    assert ("bug" in result.summary + result.fix) == (code == 31)


def test_each_form_of_an_xid_line_is_found():
    text = (
        "4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 48, pid=7, name=python\n"
        "4,2,2,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, Contained\n"
        "4,3,3,-;NVRM: Xid (PCI:0000:5e:00 GPU-I:05 GPU-CI:00): 95, Uncontained\n"
        "4,4,4,-;NVRM: Xid (0000:01:00): 79, GPU has fallen off the bus.\n"
        "6,5,5,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal\n"
    )
    assert xids_in(text) == {"0000:3b:00": [48, 94], "0000:5e:00": [95], "0000:01:00": [79]}


def test_a_check_that_crashes_is_counted_as_a_warning(monkeypatch):
    broken = Checks(of_snapshot={"ecc": lambda snapshot: 1 / 0})
    before = checks.of_snapshot(snapshot(0, [gpu(0, **WELL)]))
    everything = [*checks._all_checks(), broken]
    monkeypatch.setattr(checks, "_all_checks", lambda: everything)
    after = checks.of_snapshot(snapshot(0, [gpu(0, **WELL)]))
    assert (alarms(before), alarms(after), len(after)) == (0, 1, len(before))
    assert "1 warned" in layout.tally(after)


def test_a_tpu_whose_owner_cannot_be_seen_is_not_passed():
    def owners(state):
        hidden = state != "no_job"
        chip = Device("TPU-0", "tpu", 0, "v6e", runtime_state=state, hidden_processes=hidden)
        return judged(chip)["tpu-owners"].status

    states = "no_job", "owner_hidden", "pending", "serving"
    assert list(map(owners, states)) == ["pass", "skip", "skip", "note"]


@pytest.mark.parametrize(("links", "status"), [(("X", "NV4"), "pass"), (("X", "?"), "skip")])
def test_unknown_links_are_not_taken_for_nvlink(links, status):
    pair = snapshot(0, [gpu(0, links=links, bus_id=None), gpu(1, links=links[::-1], bus_id=None)])
    (iommu,) = (each for each in checks.of_this_machine(pair) if each.id == "iommu")
    assert ("NVLink joins" in iommu.summary) == (status == "pass")


def test_files_that_cannot_be_read_leave_their_checks_unmade(host):  # noqa: F811
    ids = "bus", "kernel-log", "iommu", "locked-memory"
    before = examine(host)
    assert {before[id]["status"] for id in ids} == {"pass"}
    host.write("/dev/kmsg", "")
    host.write("/sys/class/infiniband", "no folder")
    (host.root / "proc/cpuinfo").unlink()
    (host.root / "sys/bus/pci/devices/0000:99:00.0/vendor").mkdir(parents=True)
    after = examine(host)
    assert {after[id]["status"] for id in ids if id in after} == {"skip"}
    assert "Is a directory" in after["bus"]["summary"]
