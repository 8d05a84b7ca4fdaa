"""Seeded property tests: no input crashes a parser, and what was written is what is read."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from accmon.accounts.history import History, Trace
from accmon.collector import boinc_xml, cgroups
from accmon.errors import UsageError
from accmon.formatting import text
from accmon.hostnames import MAX_HOSTS
from accmon.model.text import clean
from accmon.recording import blobs
from accmon.sources import host_lists
from accmon.sources.pipes import LineSplitter
from tests.standins import boinc

ids = st.text("0123456789abcdef", min_size=64, max_size=64)
scalars = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)
noise_lines = st.lists(
    st.sampled_from(["0::/", "9:name=systemd:/user.slice/session-3.scope", "", "x"])
)


@given(
    st.integers(0, 10**9),
    st.sampled_from(
        [
            "5:devices:/slurm/uid_1000/job_{}/step_batch/task_0",
            "5:devices:/slurm_node7/uid_0/job_{}",
            "0::/system.slice/slurmstepd.scope/job_{}/step_extern/user/task_special",
            "0::/system.slice/slurm-worker-1_slurmstepd.scope/job_{}/step_0/user/task_0",
        ]
    ),
    noise_lines,
    noise_lines,
)
def test_slurm_jobs_are_found_on_any_line(number, form, before, after):
    assert cgroups.parse("\n".join([*before, form.format(number), *after])) == cgroups.Origin(
        str(number)
    )


@given(
    ids,
    st.sampled_from(
        [
            "8:memory:/docker/{}",
            "0::/system.slice/docker-{}.scope",
            "5:cpu,cpuacct:/docker/" + "e" * 64 + "/docker/{}",
            "0::/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{}.scope/container",
        ]
    ),
    noise_lines,
)
def test_containers_are_found(id, form, noise):
    assert cgroups.parse("\n".join([*noise, form.format(id)])) == cgroups.Origin(container=id)


@given(
    ids,
    st.uuids().map(str),
    st.sampled_from(
        [
            "1:cpu:/kubepods/burstable/pod{dashes}/{id}",
            "0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{bars}.slice/crio-{id}.scope",
            "1:name=systemd:/system.slice/containerd.service/kubepods-burstable-pod{bars}.slice:cri-containerd:{id}",
            "0::/../../kubelet-kubepods-burstable-pod{bars}.slice/cri-containerd-{id}.scope",
        ]
    ),
)
def test_pods_are_found(id, uid, form):
    assert cgroups.parse(
        form.format(id=id, dashes=uid, bars=uid.replace("-", "_"))
    ) == cgroups.Origin(None, uid, id)


@given(st.text())
def test_other_text_is_no_job(junk):
    assert cgroups.parse(f"0::/user.slice/job_12/{junk[:40]}") == cgroups.Origin()


@given(
    st.text(st.characters(codec="ascii", categories=["L", "N"]), min_size=1, max_size=40),
    st.integers(1, 2**22),
    st.integers(0, 99),
)
def test_a_boinc_result_is_read_as_written(name, pid, ordinal):
    (task,) = boinc_xml.results(
        boinc.result(name, pid, resources=f"1 CPU + 1 NVIDIA GPU (device {ordinal})")
    )
    assert (task.name, task.pid, task.ordinals, task.fraction_done) == (name, pid, (ordinal,), 0.25)


@given(st.data())
def test_a_mangled_boinc_reply_crashes_nothing_and_leaks_nothing(data):
    reply = boinc.state(boinc.result("a", 5) + boinc.result("b", 6), [1, 2])
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(reply)))
        junk = data.draw(
            st.sampled_from(["", "nan", "1e999", "<result>", "</name>", "<project>", "-1"])
            | st.text(max_size=9)
        )
        reply = reply[:start] + junk + reply[start + data.draw(st.integers(0, 30)) :]
    parsed = boinc_xml.state(reply), boinc_xml.results(reply), boinc_xml.suspension(reply)
    assert boinc.SECRET not in repr(parsed)


@given(st.lists(st.tuples(st.integers(1000, 1080), st.binary(min_size=1, max_size=20))))
def test_stored_graphs_join_by_their_peaks_in_any_order(pieces):
    history, key, expected = History(), ("utilization", "a"), bytearray(100)
    history.absorb(Trace(key, 0, first, cells) for first, cells in pieces)
    for first, cells in pieces:
        for position, cell in enumerate(cells, first - 1000):
            expected[position] = max(expected[position], cell)
    assert history.columns(key, 1099, 100, 100).peaks == expected


def test_an_unclosed_tag_does_not_take_in_the_secret_after_it():
    reply = f"<name>a<authenticator>{boinc.SECRET}</authenticator><name>b</name>"
    assert boinc.SECRET not in boinc_xml.value(reply, "name")


@given(st.lists(values, min_size=1, max_size=6))
def test_columns_give_back_what_was_packed(rows):
    assert blobs.unpack(json.loads(json.dumps(blobs.pack(rows))), len(rows)) == rows


@given(st.lists(st.binary(max_size=9)))
def test_lines_are_the_same_however_the_bytes_arrive(parts):
    splitter = LineSplitter()
    assert [line for part in parts for line in splitter.feed(part)] == b"".join(parts).split(b"\n")[
        :-1
    ]


@given(st.text(st.characters()), st.integers(0, 30))
def test_cleaned_text_is_printable_and_fits_exactly(outside, cells):
    fitted = text.fit(clean(outside), cells)
    assert fitted.isprintable()
    assert text.width(fitted) == len(text.to_ascii(fitted)) == cells
    assert "".join(text.wrap(fitted, 7)).replace(" ", "") == fitted.replace(" ", "")


@given(st.text() | st.text("ab01-,[]@:;$` \n'\"=%"))
def test_no_host_name_can_be_an_option_or_shell_code(typed):
    with suppress(UsageError):
        hosts = host_lists.gather([typed], [])
        assert 0 < len(hosts) <= MAX_HOSTS
        for host in hosts:
            assert not host.rpartition("@")[2].startswith("-") and not host.startswith("-")
            assert set(host.lower()) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-@:+")


def test_ranges_are_expanded_as_slurm_does():
    hosts = host_lists.gather(["gpu[01-03,07],ml@r[1-2]n[9-10]", "fe80::1,gpu01"], [])
    assert hosts == "gpu01 gpu02 gpu03 gpu07 ml@r1n9 ml@r1n10 ml@r2n9 ml@r2n10 fe80::1".split()  # noqa: SIM905
