"""The doctor's pure parsers and rules. Each property is tried on 100 seeded inputs."""

import re
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.doctor.builds import assigned, targets_in
from accmon.hostnames import compress, expand
from accmon.model.device import Instance
from accmon.vendors.nvidia.checks import releases, start
from accmon.vendors.nvidia.checks.health import xids_in
from accmon.vendors.nvidia.selector import select
from tests.doctor.examination import CU128
from tests.snapshots import gpu

GPUS = [gpu(0), gpu(1), gpu(12, instances=(Instance("MIG-ab", "1g.5gb"),))]


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("", 0), ("-1", 0), ("all", 0), ("3", 0), ("1,1", 0), ("GPU-9", 0), ("GPU-", 0),
        ("0,9", 1), ("0,2,-1,1", 2), ("1gpu, 0", 2), ("0,1,", 2), ("GPU-0,1", 1),
        ("GPU-0,GPU-12", 2), ("MIG-a", 1), ("MIG-GPU-12/1/0", 1),
    ],
)  # fmt: skip
def test_cuda_visible_devices(value, count):
    assert select(value, GPUS).count == count


@given(st.text("0123,- GPUMI/\u0663x", max_size=30))
def test_no_value_shows_more_devices_than_it_names(value):
    selection = select(value, GPUS)
    assert selection.count <= value.count(",") + 1
    assert selection.count or start.problem_with(value, GPUS)


@pytest.mark.parametrize(
    ("targets", "capability", "cuda", "runs"),
    [
        ("sm_86", (8, 9), (12, 4), True),
        ("sm_60", (6, 1), (12, 4), True),
        ("sm_86", (8, 0), (12, 4), False),
        ("sm_100", (12, 0), (12, 8), False),
        ("sm_100f", (10, 3), (12, 9), True),
        ("sm_100a", (10, 3), (12, 9), False),
        ("sm_90a", (9, 0), (12, 4), True),
        ("sm_80", (8, 7), (13, 0), False),
        ("sm_80", (8, 7), (13, 2), True),
        ("sm_60", (6, 2), (13, 2), False),
    ],
)
def test_which_machine_code_runs_where(targets, capability, cuda, runs):
    assert releases.has_machine_code(targets.split(), capability, cuda) == runs


@given(
    st.binary(max_size=200),
    st.sampled_from([b"", b"D", b"sm_\0", b"sm_90\0x"]),
    st.binary(max_size=200),
)
def test_torchs_list_is_found_whatever_is_around_it(before, just_before, after):
    library = before + just_before + f"{CU128} compute_120\0".encode() + after
    assert targets_in(BytesIO(library)) == (*CU128.split(), "compute_120")


def test_a_list_that_spans_two_reads_is_found_whole():
    library = bytes((1 << 20) - 20) + f"{CU128}\0".encode()
    assert targets_in(BytesIO(library)) == tuple(CU128.split())


def test_no_list_or_two_lists_tell_nothing():
    assert targets_in(BytesIO(b"sm_" * 100_000)) is None
    assert targets_in(BytesIO(b"sm_70 sm_75\0sm_80 sm_86\0")) is None


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("cuda = '12.8'", "12.8"),
        ('__all__ = ["cuda"]\ncuda: Optional[str] = "13.0"\n', "13.0"),
        ("cuda: Optional[str] = None", ""),
        ("cudnn = '9'\n# cuda = '1'\ncuda = find()", None),
    ],
)
def test_torchs_version_file(source, value):
    assert assigned(source, "cuda") == value


def test_each_form_of_an_xid_line_is_found():
    text = (
        "4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 48, pid=7, name=python\n"
        "4,2,2,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, Contained\n"
        "4,3,3,-;NVRM: Xid (PCI:0000:5e:00 GPU-I:05 GPU-CI:00): 95, Uncontained\n"
        "4,4,4,-;NVRM: Xid (0000:01:00): 79, GPU has fallen off the bus.\n"
        "6,5,5,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal\n"
        "4,6,6,-;NVRM: Xid (PCI:0000:01:00): 149, NETIR  Fatal   XC0 i0 Link -1 (0x000fe406)\n"
    )
    assert xids_in(text) == {
        "0000:3b:00": [(48, ""), (94, "")],
        "0000:5e:00": [(95, "")],
        "0000:01:00": [(79, ""), (149, "Fatal")],
    }


@given(
    st.sets(
        st.from_regex(re.compile(r"(a|me@b|r1n)[0-9]{0,3}(\.lab)?"), fullmatch=True),
        min_size=1,
        max_size=12,
    )
)
def test_compressed_hosts_expand_to_the_same_hosts(hosts):
    assert sorted(expand(compress(hosts))) == sorted(hosts)


def test_hosts_are_compressed_into_ranges():
    assert compress(["n10", "n08", "n09", "a", "gpu2", "gpu1", "gpu7"]) == "a,gpu[1-2,7],n[08-10]"
