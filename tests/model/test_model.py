"""Snapshots to and from JSON: what another version, or a broken host, may send."""

import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.model import wire
from accmon.model.device import Device
from accmon.model.metrics import metrics_of
from accmon.model.snapshot import BadSnapshot, Host, Process
from accmon.model.wire import encode
from accmon.sources.demo import DemoSource
from tests.every_output import every_output
from tests.snapshots import gpu, process, snapshot

VOLUNTEER = encode(DemoSource("volunteer", 1, lambda: 1e9).receive(0).snapshots[0])
READINGS = [
    (place, key)
    for place, record in (("host", Host), ("devices", Device), ("processes", Process))
    for key in metrics_of(record)
]
outside_text = st.text(st.characters(exclude_categories=()), max_size=9)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | outside_text
anything = (
    scalars | st.lists(scalars, max_size=3) | st.dictionaries(outside_text, scalars, max_size=2)
)


def record_in(raw, place):
    return raw if place == "" else raw[place] if place == "host" else raw[place][0]


def assert_survives_every_output(raw):
    read = wire.decode(json.dumps(raw))
    printed = every_output([read])
    assert all(text.replace("\n", "").isprintable() for text in printed.values())
    assert wire.decode(encode(read)) == read
    return read, printed


@given(st.lists(st.tuples(st.sampled_from(READINGS), anything), min_size=1, max_size=8))
def test_no_value_of_a_reading_loses_the_snapshot_or_breaks_an_output(changes):
    raw = json.loads(VOLUNTEER)
    for (place, key), value in changes:
        record_in(raw, place)[key] = value
    read, printed = assert_survives_every_output(raw)
    assert (len(read.devices), len(read.processes)) == (2, 3)
    assert printed["csv"].count("RTX 3080 Ti") == printed["metrics"].count("RTX 3080 Ti") == 2
    assert "h1_0412.80_O3" in printed["text"]


@pytest.mark.parametrize("place", ["", "host", "devices", "processes", "jobs"])
def test_any_other_key_is_refused_or_survives_every_output(place):
    refused = survived = 0
    for key in record_in(json.loads(VOLUNTEER), place):
        for value in (None, -1, 2**70, 1.5, "", "\x1b[2J\udc80", [], ["x"], {"a": "b"}):
            raw = json.loads(VOLUNTEER)
            if (place, key) in READINGS:
                continue
            record_in(raw, place)[key] = value
            try:
                wire.decode(json.dumps(raw))
            except BadSnapshot:
                refused += 1
            else:
                assert_survives_every_output(raw)
                survived += 1
    assert refused > 0 and survived > 0


@pytest.mark.parametrize(
    ("place", "key", "value"),
    [
        ("host", "cpu_percent", "busy"),
        ("devices", "power_watts", math.nan),
        ("devices", "power_watts", math.inf),
        ("devices", "memory_used_bytes", -1),
        ("devices", "memory_used_bytes", 2**64),
        ("devices", "utilization_percent", True),
        ("devices", "throttle_reasons", [1]),
        ("processes", "started", "yesterday"),
        ("jobs", "progress_percent", math.nan),
    ],
)
def test_one_bad_reading_costs_that_reading_alone(place, key, value):
    raw, expected = json.loads(VOLUNTEER), json.loads(VOLUNTEER)
    record_in(raw, place)[key] = value
    record_in(expected, place)[key] = None
    if place != "jobs":
        record_in(expected, place)["missing"][key] = "invalid"
    assert json.loads(encode(wire.decode(json.dumps(raw)))) == expected


def test_a_bad_timing_or_xid_costs_only_itself():
    raw = json.loads(VOLUNTEER)
    timing = {"name": "step", "count": 1, "mean_seconds": 2}
    xid = {"time": raw["time"], "code": 79, "meaning": "lost"}
    raw["devices"][0]["timings"] = [timing | {"mean_seconds": math.nan}, timing]
    raw["devices"][0]["xids"] = [xid | {"time": "noon"}, xid]
    device = wire.decode(json.dumps(raw)).devices[0]
    assert [each.mean_seconds for each in device.timings] == [2]
    assert [each.time for each in device.xids] == [raw["time"]]


def test_a_secret_is_hidden_however_often_it_comes():
    rows = [process("old", command="serve --api-key abc", parents=("7 run --token t0p",))]
    wire.decode(encode(snapshot(0, [gpu()], rows)))
    rows.append(process("new", command="serve --api-key xyz"))
    read = wire.decode(encode(snapshot(1, [gpu()], rows)))
    assert {row.command for row in read.processes} == {"serve --api-key ***"}
    assert read.processes[0].parents == ("7 run --token ***",)


def test_a_bad_start_is_unknown_however_often_it_comes():
    line = encode(snapshot(1, [gpu()], [process("a", started="noon")]))
    assert [wire.decode(line).processes[0].started for _ in range(2)] == [None, None]


@pytest.mark.parametrize("name", ["plain", "é\udc80"])
def test_whole_numbers_stay_whole_and_fractions_stay_fractions(name):
    device = gpu(temperature_celsius=41, power_watts=70.0, detail=name)
    line = encode(wire.decode(encode(snapshot(0, [device]))))
    assert '"temperature_celsius":41,' in line
    assert '"power_watts":70.0,' in line


@given(outside_text)
def test_any_command_comes_back_whole_from_printable_ascii(text):
    line = encode(snapshot(0, [gpu()], [process("job", command=text)]))
    assert line.isascii() and line.isprintable()
    assert wire.decode(line.encode()).processes[0].command == text


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8", "shift_jis"])
def test_json_is_the_same_in_any_locale(encoding):
    command = "python 訓練.py \udcff"
    line = encode(snapshot(0, [gpu()], [process("job", command=command)]))
    script = "from accmon.model.wire import *; print(encode(decode(input())))"
    environment = {"LC_ALL": "C", "PYTHONIOENCODING": encoding}
    done = subprocess.run(
        [sys.executable, "-c", script], input=line.encode(), env=environment, capture_output=True
    )
    assert json.loads(done.stdout)["processes"][0]["command"] == command


def test_states_and_keys_of_a_newer_version_are_shown_or_ignored():
    raw = json.loads(VOLUNTEER) | {"from_the_future": {}}
    raw["devices"][0] |= {"state": "resetting", "from_the_future": 1, "power_watts": None}
    raw["devices"][0]["missing"]["power_watts"] = "a_new_reason"
    raw["jobs"][0] |= {"kind": "pbs", "state": "queued", "verdict": "stalled"}
    read, printed = assert_survives_every_output(raw)
    assert read.devices[0].missing["power_watts"] == "a_new_reason"
    assert (read.jobs[0].kind, read.jobs[0].verdict) == ("pbs", "stalled")
    assert "GPU 0: resetting" in printed["text"]
    assert 'state="resetting"} 1.0' in printed["metrics"]


def test_readings_that_an_older_version_lacks_are_unreported():
    device = {"id": "a", "kind": "npu", "index": 0, "name": "n"}
    raw = {"schema": 1, "time": "2026-05-13T16:11:53.120Z", "host": {"name": "h"}}
    (read,) = wire.to_snapshot(raw | {"devices": [device]}).devices
    assert (read.kind, read.power_watts, read.missing["power_watts"]) == ("npu", None, "unreported")


def test_a_newer_schema_is_refused_as_such():
    with pytest.raises(wire.NewerSchema):
        wire.decode(json.dumps(json.loads(VOLUNTEER) | {"schema": 2}))
