"""gpu_metrics and fdinfo, on generated and on damaged input."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.model.metrics import Missing
from accmon.vendors.amd.metrics import Metrics, Throttling, decode
from accmon.vendors.drm import clients
from tests.standins import gpu_metrics

KNOWN = [(1, revision) for revision in range(1, 10)]
APUS = [(2, 1), (2, 2), (2, 3), (2, 4), (3, 0)]
SHORTS = ["junction", "memory_celsius", "utilization", "memory_percent", "watts", "clock"]
SHORTS += ["memory_clock", "lanes", "speed"]
UNSUPPORTED, INVALID = Missing("unsupported"), Missing("invalid")
counts = st.integers(0, 2**63)


def ask_everything(metrics):
    throttling = Throttling()
    for _ in range(2):
        throttling.reasons(metrics, is_hot=True)
    metrics.partition_utilization(7, 1)
    return {name: metrics.value(name) for name in (*SHORTS, "energy")}


@pytest.mark.parametrize(
    ("version", "size"),
    [((1, 3), 120), ((1, 4), 288), ((1, 5), 360), ((1, 6), 1664), ((1, 7), 2208), ((1, 8), 3872)],
)
def test_the_stand_ins_tables_have_the_kernels_sizes(version, size):
    assert len(gpu_metrics.table(version)) == size


@given(st.sampled_from(KNOWN), st.dictionaries(st.sampled_from(SHORTS), st.integers(0, 0xFFFF)))
def test_each_field_comes_back_and_all_ones_is_unknown(version, values):
    metrics = decode(gpu_metrics.table(version, **values))
    for name in SHORTS:
        expected = values.get(name, 0xFFFF)
        assert metrics.value(name) == (UNSUPPORTED if expected == 0xFFFF else expected)


@given(st.sampled_from(KNOWN[5:]), st.sampled_from([1, 2, 4, 8]), st.permutations(range(0, 96, 12)))
def test_a_partitions_load_is_the_mean_of_its_dies(version, dies, loads):
    partitions = [loads[start : start + dies] for start in range(0, 8, dies)]
    metrics = decode(gpu_metrics.table(version, partitions))
    found = [metrics.partition_utilization(number, dies) for number in range(len(partitions))]
    assert found == [sum(each) / dies for each in partitions]


@given(st.sampled_from(KNOWN), st.data())
def test_a_table_that_is_cut_short_gives_no_wrong_value(version, data):
    values = dict(zip(SHORTS, range(1, 10), strict=True))
    whole = gpu_metrics.table(version, **values)
    metrics = decode(whole[: data.draw(st.integers(0, len(whole) - 1))])
    if metrics != INVALID:
        assert version in ((1, 1), (1, 2), (1, 9))
        found = ask_everything(metrics)
        assert all(found[name] in (value, UNSUPPORTED) for name, value in values.items())


@given(
    st.tuples(st.integers(0, 4), st.integers(0, 12)), st.binary(max_size=300), st.integers(0, 4000)
)
def test_an_unknown_revision_is_not_guessed_at_and_no_bytes_raise(version, body, length):
    metrics = decode(b"\xff\xff" + bytes(version) + (body * length)[:length])
    assert (metrics == UNSUPPORTED) == (version not in KNOWN + APUS)
    if isinstance(metrics, Metrics):
        ask_everything(metrics)


@given(
    st.lists(st.tuples(st.integers(41, 1023), st.sampled_from("BbHhIiQq"), st.integers(0, 9))),
    st.sampled_from("BHIQ"),
)
def test_revision_9_takes_widths_from_its_tags_and_stops_at_an_unknown_type(unknown, code):
    entries = [gpu_metrics.entry(id, kind, [1] * count) for id, kind, count in unknown]
    of_unknown_type = (1 | 3 << 10 | 8 << 20).to_bytes(8, "little")
    entries += [gpu_metrics.entry(4, code, [77]), of_unknown_type, gpu_metrics.entry(5, "H", [9])]
    metrics = decode(gpu_metrics.described(entries))
    assert [metrics.value(name) for name in ("utilization", "watts", "memory_percent")] == [
        77,
        UNSUPPORTED,
        UNSUPPORTED,
    ]


@given(
    st.dictionaries(
        st.sampled_from(["gfx", "compute", "video-enhance", "enc_1"]),
        st.tuples(counts, st.integers(1, 8)),
    ),
    st.dictionaries(st.sampled_from(["rcs", "ccs"]), st.tuples(counts, counts)),
    st.dictionaries(
        st.sampled_from(["vram", "local0", "gtt"]),
        st.tuples(st.integers(0, 2**20), st.sampled_from([0, 10, 20])),
    ),
    st.sampled_from(["\t", " \t", "  "]),
    st.randoms(use_true_random=False),
)
def test_fdinfo_comes_back_whatever_its_order_spacing_and_units(
    times, cycles, sizes, space, random
):
    pairs = [
        ("pos", 0),
        ("drm-client-id", 42),
        ("drm-pdev", "0000:03:00.0"),
        ("drm-client-name", "7"),
    ]
    for name, (busy, capacity) in times.items():
        pairs += [(f"drm-engine-{name}", f"{busy} ns"), (f"drm-engine-capacity-{name}", capacity)]
    for name, (busy, total) in cycles.items():
        pairs += [(f"drm-cycles-{name}", busy), (f"drm-total-cycles-{name}", total)]
    for name, (size, shift) in sizes.items():
        text = f"{size}{ {0: '', 10: ' KiB', 20: ' MiB'}[shift] }"
        pairs += [(f"drm-{kind}-{name}", text) for kind in ("resident", "memory")]
        pairs += [(f"drm-{kind}-{name}", "5 MiB") for kind in ("total", "shared", "purgeable")]
    random.shuffle(pairs)
    assert clients.parse_fdinfo(
        "".join(f"{key}:{space}{value}\n" for key, value in pairs)
    ) == clients.Client(
        42,
        {name: pair[0] for name, pair in (times | cycles).items()},
        {name: total for name, (_, total) in cycles.items()},
        {name: capacity for name, (_, capacity) in times.items()},
        {name: size << shift for name, (size, shift) in sizes.items()},
    )


@given(st.integers(0, 90), st.text(max_size=30))
def test_fdinfo_that_is_cut_short_or_damaged_gives_no_wrong_value(length, junk):
    whole = "drm-client-id:\t42\ndrm-engine-gfx:\t123456 ns\ndrm-memory-vram:\t4096 KiB\n"
    if client := clients.parse_fdinfo(whole[:length]):
        assert client.id == 42 and client.busy in ({}, {"gfx": 123456})
        assert client.memory in ({}, {"vram": 4 << 20})
    clients.parse_fdinfo(whole[:length] + junk + whole[length:])


def test_fdinfo_refuses_what_no_kernel_writes():
    lines = ["drm-client-id:\t1", f"drm-engine-gfx:\t{'9' * 5000} ns", "drm-memory-vram:\t-1 KiB"]
    lines += [f"drm-memory-gtt:\t{'9' * 19} MiB", "drm-engine-dma:\t5 KiB", ""]
    assert clients.parse_fdinfo("\n".join(lines)) == clients.Client(1, {}, {}, {}, {})
    assert clients.parse_fdinfo("\n" * clients.MOST_CHARACTERS + "drm-client-id:\t1\n") is None
