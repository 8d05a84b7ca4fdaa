"""The templates of --format, and the keys that they and --fields may name."""

import random
import re
from contextlib import suppress

import pytest

from accmon.errors import UsageError
from accmon.output.rows import RowTable, Template
from tests.snapshots import gpu, process, snapshot

SAMPLE = snapshot(
    0, [gpu(0, 90, power_watts=61.25), gpu(1, None)], [process("a", command="=\x1b{x}")]
)


@pytest.mark.parametrize(
    ("template", "lines"),
    [
        ("{utilization_percent}%", ["90%", "–%"]),
        (
            "{index:3}|{utilization_percent:4.1f}|{name:9}|",
            ["  0|90.0|Test GPU |", "  1|   –|Test GPU |"],
        ),
        ("{index:<2}{state:>3} {power_watts:.0f}", ["0  ok 61", "1  ok 100"]),
        (r"{{{host}}}\t{memory_total_bytes:9h}", ["{node}\t 40.0 GiB"] * 2),
        ("{simulated} {throttle_reasons} {name:.1f}", ["false none Test GPU"] * 2),
    ],
)
def test_a_template_gives_a_line_for_each_row(template, lines):
    assert Template(template, RowTable("devices")).lines(SAMPLE).splitlines() == lines


def test_outside_text_in_a_template_stays_text():
    assert Template("{command}", RowTable("processes")).lines(SAMPLE) == "=\\x1b{x}\n"


@pytest.mark.parametrize(
    "template",
    [
        *("{name.__class__}", "{name[0]}", "{missing[x]}", "{0}", "{}", "{name!r}", "{label}"),
        *("{index:{index}}", "{index:9999999999}", "{index:c}", "{__class__}", "{index", "}"),
    ],
)
def test_a_template_reaches_keys_and_nothing_else(template):
    with pytest.raises(UsageError):
        Template(template, RowTable("devices"))


def test_any_template_is_refused_or_works():
    chance, worked = random.Random(1), 0
    pieces = [*"{{}}::<>.!h1f9[]\\", "{index", "{name", "{fan_percent", "{xids", "}", "}"]
    for _ in range(5000):
        with suppress(UsageError):
            template = Template("".join(chance.choices(pieces, k=4)), RowTable("devices"))
            worked += template.lines(SAMPLE).count("\n") == 2
    assert worked > 100


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("utilisation_percent", "Did you mean utilization_percent?"),
        ("memory.used", "Did you mean memory_used_bytes?"),
        ("temperature.gpu", "Did you mean temperature_celsius?"),
        ("Index", "Did you mean index?"),
        ("uuid", "Did you mean id?"),
        ("pid", "--table processes"),
        ("z" * 100_000, "Their keys are time, host"),
    ],
    ids=lambda value: value[:20],
)
def test_a_misspelt_key_is_refused_with_the_nearest(key, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        RowTable("devices").require([key], "--fields")
