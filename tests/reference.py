"""Writes docs/fields.md from the model's declarations."""

from accmon.model.device import Device, Instance
from accmon.model.metrics import REASONS, metrics_of
from accmon.model.snapshot import Host, Process
from accmon.output.prometheus import OWN_SERIES, series_name

INTRODUCTION = """\
# Readings

`make docs` writes this page from the declarations in `accmon/model`.
[Scripting](scripting.md) describes the rest of the snapshot.

Each reading is a JSON key, and a device's is also a CSV column. One that is unknown is `null`,
with its reason under the same key in `missing`. In Prometheus a percentage is a ratio from 0 to 1,
and a text is the `value` label of a series that is 1.
"""


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def readings(record, prefix):
    for metric in metrics_of(record).values():
        name = prefix and series_name(prefix, metric)
        only = f" ({metric.only.upper()} only)" if metric.only else ""
        row = [f"`{metric.key}`", metric.help + only]
        if prefix:
            row.append(f"`accmon_{name}`" if name else "")
        yield row


def render():
    page = INTRODUCTION
    for record in (Device, Instance, Host):
        rows = readings(record, record.__name__.lower())
        page += table(record.__name__, ["Key", "Meaning", "Prometheus"], rows)
    page += table("Process", ["Key", "Meaning"], readings(Process, ""))
    reasons = ([f"`{name}`", text] for name, text in REASONS.items())
    page += table("Reasons in `missing`", ["Reason", "Meaning"], reasons)
    series = ([f"`accmon_{name}`", text] for name, text in OWN_SERIES.items())
    return page + table("Further Prometheus series", ["Name", "Meaning"], series)


if __name__ == "__main__":
    print(render(), end="")
