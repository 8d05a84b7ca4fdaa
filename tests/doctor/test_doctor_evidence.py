"""The doctor passes only on what it has seen. Each case stands beside its healthy twin."""

import pytest
from msgspec.structs import replace

from accmon.doctor import examining, layout, report
from accmon.doctor.report import Surroundings
from accmon.doctor.results import Checks, Observation, Result
from accmon.model.device import Device
from accmon.vendors.nvidia import codes, explain, xids
from accmon.vendors.nvidia.checks import health
from accmon.vendors.nvidia.checks.health import judge_xids
from tests.doctor.examination import bare_metal, examine
from tests.snapshots import gpu, process, snapshot
from tests.standins.nvml import bus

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


def report_on(*devices):
    """As if CUDA had started on GPU 0."""
    taken = snapshot(0, devices)
    started = Observation("cuda-start", Result("pass", "", effect="starts", devices=("GPU-0",)))
    return report.build(taken, [*examining.observe_snapshot(taken), started], Surroundings())


def judged(*devices):
    return {each.id: each for each in report_on(*devices).checks}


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


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize(
    ("count", "status"), [(0, "pass"), (12, "pass"), (5000, "note"), (9 * 10**9, "warn")]
)
def test_corrected_ecc_errors_are_judged_by_their_number(vendor, count, status):
    found = report_on(gpu(0, **WELL, vendor=vendor, ecc_corrected_errors=count))
    assert ({each.id: each.status for each in found.checks}["ecc"]) == status
    assert found.answer.can_start


def test_ecc_that_is_unread_or_off_is_not_passed():
    assert statuses(gpu(0, **WELL, missing={"ecc_corrected_errors": "error"}))["ecc"] == "skip"
    assert "not checked, since ECC is off" in judged(gpu(0, ecc_enabled=False))["ecc"].summary


@pytest.mark.parametrize(
    ("gibibytes", "display", "drawn", "status"),
    [
        (2.3, True, 0, "note"),
        (2.3, False, 410, "note"),
        (2.3, False, 22, "warn"),
        (9, True, 410, "warn"),
    ],
)
def test_a_desktop_holds_some_memory_under_no_process(gibibytes, display, drawn, status):
    device = gpu(0, memory_unaccounted_bytes=int(gibibytes * 2**30), display_active=display)
    rows = [process("xorg", type="G", device_memory_bytes=drawn << 20)]
    assert [each.status for each in health.unowned_memory(snapshot(0, [device], rows))] == [status]


@pytest.mark.parametrize(
    ("is_tried", "more", "opening"),
    [
        (True, {}, "This machine is well, and in use."),
        (False, {}, "No fault was found here, and the machine is in use."),
        (True, {"memory_repair": "pending"}, "A job cannot start here."),
    ],
)
def test_a_full_machine_is_called_well_only_on_evidence(is_tried, more, opening):
    taken = snapshot(0, [gpu(0, **WELL | more, memory_used_bytes=40 << 30)], [process("train")])
    started = Observation("cuda-start", Result("pass", "", effect="starts", devices=("GPU-0",)))
    answer = report.build(
        taken, examining.observe_snapshot(taken) + [started] * is_tried, Surroundings()
    ).answer
    assert answer.can_start is False
    assert answer.summary.startswith(f"{opening} GPU 0: its memory is full")
    assert "(train-user's job train)" in answer.summary


@pytest.mark.parametrize(
    ("detail", "needs_root"),
    [
        (explain.device_failure(codes.GPU_IS_LOST, True)[1], True),
        (explain.device_failure(codes.RESET_REQUIRED, True)[1], True),
        (explain.start_failure(codes.DRIVER_NOT_LOADED, ""), True),
        (explain.no_library(OSError("it is damaged"))[1], True),
        (explain.not_answering(5), True),
        (explain.CRASHED, True),
        (explain.FAILING, True),
        (explain.start_failure(codes.DRIVER_NOT_LOADED, "/cuda/stubs/libnvidia-ml.so"), False),
        (explain.start_failure(codes.NO_PERMISSION, ""), False),
        (explain.own_fault("Reading it", "failed"), False),
    ],
)
def test_a_snapshots_advice_is_known_to_need_root(detail, needs_root):
    """No field says so, and so a change of that advice's words must keep this true."""
    taken = snapshot(0, [gpu(0, state="lost", detail=detail)])
    found = report.build(taken, examining.observe_snapshot(taken), Surroundings(lacks_root=True))
    assert ("That needs root" in found.answer.fix) == needs_root


def test_a_secret_in_any_detail_is_hidden():
    lost = gpu(0, state="lost", detail="https://me:hunter2@proxy.example said no")
    found = report_on(lost)
    assert ("hunter2" in str(found), "proxy.example said no" in str(found)) == (False, True)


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
        (74, "warn", "NVLink"),
        (144, "note", "only if the kernel's log calls it Fatal"),
        (150, "note", "only if the kernel's log calls it Fatal"),
    ],
)
def test_an_xid_gets_the_catalogues_action_and_no_wrong_blame(code, status, words):
    result = judge_xids([xids.ReportedXid(code)])
    text = f"{result.summary} {result.fix}"
    assert (result.status, words in text, "bug" in text) == (status, True, code == 31)


def test_a_check_that_crashes_is_counted_and_leaves_the_answer_open(monkeypatch):
    before = report_on(gpu(0, **WELL))
    everything = [*examining._all_checks(), Checks(of_snapshot={"ecc": lambda snapshot: 1 / 0})]
    monkeypatch.setattr(examining, "_all_checks", lambda: everything)
    after = report_on(gpu(0, **WELL))
    assert (before.answer.can_start, after.answer.can_start) == (True, None)
    assert (before.alarms, after.alarms, len(after.checks)) == (0, 1, len(before.checks))
    assert "ecc crashed" in after.answer.summary
    assert "1 warned" in layout.tally(after.checks)


def test_a_vendors_checks_that_do_not_load_count_as_a_crash(monkeypatch):
    broken = replace(examining.VENDORS[0], checks="accmon.vendors.absent")
    monkeypatch.setattr(examining, "VENDORS", [broken])
    monkeypatch.setattr(examining, "_all_checks", examining._all_checks.__wrapped__)
    found = report_on(gpu(0, **WELL))
    assert (found.answer.can_start, found.alarms) == (None, 1)


def test_a_tpu_whose_owner_cannot_be_seen_is_not_passed():
    def owners(state):
        hidden = state != "no_job"
        chip = Device("TPU-0", "tpu", 0, "v6e", runtime_state=state, hidden_processes=hidden)
        return judged(chip)["tpu-owners"].status

    states = "no_job", "owner_hidden", "pending", "serving"
    assert list(map(owners, states)) == ["pass", "skip", "skip", "note"]


def test_unknown_links_are_not_taken_for_nvlink(machine, driver):
    driver.set(None, {"0.nvlink.0": bus(1), "1.nvlink.0": bus(0)})
    assert "NVLink joins every pair" in examine(machine).said("acs")
    driver.fault(1, "nvmlDeviceGetNvLinkState", 999)
    driver.fault(0, "nvmlDeviceGetNvLinkState", 999)
    assert examine(machine).status("acs") == "skip"


def test_files_that_cannot_be_read_leave_their_checks_unmade(machine):
    bare_metal(machine)
    machine.write("/dev/kmsg", "")
    machine.write("/sys/class/infiniband", "no folder")
    (machine.root / "proc/cpuinfo").unlink()
    found = examine(machine)
    assert {found.status(id) for id in ("kernel-log", "iommu", "locked-memory")} == {"skip"}
    assert found.status("bus") == "pass"
    (machine.root / "sys/bus/pci/devices/0000:99:00.0/vendor").mkdir(parents=True)
    found = examine(machine)
    assert (found.status("bus"), "Is a directory" in found.said("bus")) == ("skip", True)
