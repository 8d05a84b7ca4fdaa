"""docs/keys.md."""

# The page's own lines are as long as those of the other pages.
# ruff: noqa: E501

import re
from collections import defaultdict

from accmon.model.device import Device, Instance
from accmon.model.job_report import JobReport
from accmon.model.metrics import REASONS, metrics_of
from accmon.model.snapshot import FINDING_KINDS, Host, Job, Process, Snapshot
from accmon.output.prometheus import OWN_SERIES, series_name
from tests.reference import MEANINGS, explained, table
from tests.snapshots import FIXTURES


def _record(record, with_series=False):
    name, metrics, rows = record.__name__.lower(), metrics_of(record), []
    for key in record.__struct_fields__:
        if metric := metrics.get(key):
            only = f" ({metric.only.upper()} only)" if metric.only else ""
            series = series_name(name, metric)
            rows.append([f"`{key}`", metric.help + only, f"`accmon_{series}`" if series else ""])
        elif key != "missing":
            rows.append([f"`{key}`", MEANINGS[name][key], ""])
    header = ["Key", "Meaning", "Prometheus"][: 3 if with_series else 2]
    return table(header, (row[: len(header)] for row in rows))


def _columns():
    columns = defaultdict(list)
    for name, key in re.findall(
        r"^column (\S+) \d+ (\w+)", (FIXTURES / "public.txt").read_text(), re.M
    ):
        command, _, rows = name.partition("-")
        words = "report --csv" if command == "report" else "--csv"
        columns[f"`{words} --table {rows or 'devices'}`"].append(key)
    return table(["Of", "In order"], ([of, ", ".join(keys)] for of, keys in columns.items()))


def render():
    figures = [
        key for key in JobReport.__struct_fields__[len(Job.__struct_fields__) :] if key != "schema"
    ]
    reasons = ([f"`{name}`", text] for name, text in REASONS.items())
    series = ([f"`accmon_{name}`", text] for name, text in OWN_SERIES.items())
    return f"""\
# Keys

`make docs` writes this page. [Scripts and Python](scripting.md) shows how to use it.

## A snapshot

{_record(Snapshot)}

A key that is unknown is `null`, with [its reason](#reasons) under the same key in its record's `missing`. A job's `missing` also says where
its `verdict` or `findings` may not tell all.

Utilisation, memory, power and processes are read at each interval. Temperature is read every 2 s, clocks and fans every 5 s, and settings every 15 s.

### A device

{_record(Device, with_series=True)}

### An instance

{_record(Instance, with_series=True)}

### A host

{_record(Host, with_series=True)}

### A process

{_record(Process)}

### A job

{_record(Job)}

### Reasons

{table(["In `missing`", "Meaning"], reasons)}

## A job's figures

`run --report` and `track()` give `schema`, a job's keys, and these. There `findings` has those that have cleared too, and `limit` is the one that held for longest.

{explained("figures", ["Key", "Meaning"], figures)}

## The JSON of other commands

{explained("commands", ["Command", "Prints"])}

{explained("report", ["A report's", "Each has"])}

## CSV columns

{_columns()}

## Events

{explained("events", ["Kind", "When"])}

A finding is told again only after an hour without it, and heat or throttling after 5 minutes.

## Findings

A pattern must last 12 minutes, unless it says otherwise here. An unknown reading supports no finding.

{explained("findings", ["Kind", "The job"], FINDING_KINDS)}

## Limits

GPM is the set of counters that NVIDIA's Hopper and later GPUs have.

{explained("limits", ["Kind", "Takes"])}

## The doctor's checks

{explained("checks", ["Id", "Looks for"])}

## Prometheus

A percentage is a ratio from 0 to 1, and a text is the `value` label of a series that is 1. Every series has the label `host`. A device's add
`device`, `kind` and `index`, an instance's `instance_id` too, and a job's `job_id`, `job_kind`, `job_name` and `user`. Besides those above, there are:

{table(["Series", "Meaning"], series)}
"""
