"""Names that programs rely on, as the installed command prints them.

fixtures/public.txt may grow, and must never lose a line. `make docs` adds the new names to it.
"""

import csv
import inspect
import json
import re
import shutil
import socket
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

import accmon
from accmon.config import Config
from accmon.model.events import KINDS
from accmon.model.filters import Filters
from accmon.output.prometheus import Exporter
from tests.machine import Machine
from tests.snapshots import FIXTURES
from tests.standins.boinc import BoincServer, result
from tests.standins.drm import Tree
from tests.standins.nvml import GIB
from tests.standins.sshd import write_script
from tests.standins.tpu import TpuJob, install_chips, usual_metrics
from tests.terminal import PATIENCE
from tests.traces import troubled
from tests.tui.view import Scripted

PROMISED = (FIXTURES / "public.txt").read_text().splitlines()


def equip(machine):
    """Everything that has a name: an unknown reading has no series, a needless check no id."""
    driver = machine.gpus(2, 610)
    worker = machine.sleeper()
    BoincServer(machine).results = result("task", worker)
    driver.run(0, (worker, GIB, 70), samples=[70], gpm=(12, 3), fan=30, cpus=0xFF, numa=1)
    driver.count_energy(0, 250)
    # NVLink's and PCIe's counters, and a recovery action.
    driver.set(0, {f"field.{field}": (0, 1000) for field in (138, 139, 197, 198)})
    driver.set(0, {"field.230": 2})
    driver.set(1, mig=(1, 1))
    driver.set("1/0", uuid="MIG-0", name="MIG 1g.5gb", instance=(2, 0), memory=(0, 5 * GIB, 0))
    driver.set(xids="0:48")
    machine.pci("0000:2f:00.0")
    machine.env["CUDA_VERSION"] = "12.4"

    buckets = {"num_finite_buckets": 2, "growth_factor": 2, "scale": 1000}
    histogram = {"count": 9, "mean": 1500.0, "bucket_counts": [0, 5, 4, 0]}
    histogram["bucket_options"] = {"exponential_buckets": buckets}
    metrics = usual_metrics([0, 1]) | {
        "tpu.runtime.tensorcore.idle_duration.seconds": [[0, 90.0], [1, 90.0]],
        "hlo.queue.size.gauge": [[{"device_ordinal": core}, 3] for core in "01"],
        "hlo.execution.timing.distribution.microseconds": [[{"device_ordinal": "0"}, histogram]],
    }
    tpu = TpuJob(machine, install_chips(machine, "7x", 1), metrics)
    return "--tpu-address", tpu.address


def promised(*starts):
    return {line for line in PROMISED if line.startswith(starts)}


def gather(look, *starts):
    """Rates and Xids take a few ticks, so look until all that is promised has been seen."""
    found, deadline = set(look()), time.monotonic() + PATIENCE
    while promised(*starts) - found and time.monotonic() < deadline:
        time.sleep(0.02)
        found.update(look())
    return found


def keys(value, prefix):
    if isinstance(value, list):
        for each in value:
            yield from keys(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            # The keys of `missing` are those of its record.
            if key != "missing":
                yield from keys(each, f"{prefix}{key}.")


def columns(done, table):
    header = next(csv.reader(done.stdout.splitlines()))
    return {f"column {table} {n} {name}" for n, name in enumerate(header, 1)}


def command_line(machine):
    def options(command, text):
        for names in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.M):
            yield from (f"option {command} {name}" for name in re.findall(r"(?<!\S)-[\w-]+", names))

    text = machine.accmon("--help").stdout
    yield from options("accmon", text)
    for command in re.findall(r"^    (\w+)", text, re.M):
        yield f"command {command}"
        yield from options(command, machine.accmon(command, "--help").stdout)

    # --help hides these. Each command is given work that ends at once; status 2 is wrong usage.
    nowhere = machine.directory / "absent" / "a.db"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for command, *arguments in (
            ("run", "--", "true"),
            ("record", nowhere),
            ("report", nowhere),
            ("replay", nowhere),
            ("doctor", "--demo"),
            ("topo", "--demo"),
            ("serve", "--listen", taken.getsockname()[1]),
        ):
            if machine.accmon(command, "--readonly", *arguments, status=None).returncode != 2:
                yield f"option {command} --readonly"


def reports(machine):
    path = shutil.copy(FIXTURES / "format-1.db", machine.directory)
    yield from keys(machine.json("report", path), "key report ")
    for table in ("jobs", "devices", "users"):
        done = machine.accmon("report", path, "--csv", "--table", table)
        yield from columns(done, f"report-{table}")
    machine.gpus()
    path = machine.directory / "run.json"
    machine.accmon("run", "--report", path, "--", "true")
    yield from keys(json.loads(path.read_text()), "key run ")
    yield from keys(machine.json("queue"), "key queue ")
    answers = keys(machine.json("why", "--demo", "--for", "2s"), "key why ")
    # Which readings there are depends on the job.
    yield from (name for name in answers if ".evidence." not in name)


def events(machine):
    done = machine.accmon("events", "--demo", "--json", "--count", 1, "--exec", "env")
    yield from keys(json.loads(done.stdout), "event key ")
    given = set(re.findall(r"^ACCMON_\w+", done.stderr, re.M)) - machine.env.keys()
    yield from (f"event variable {name}" for name in given)
    yield from (f"event kind {kind}" for kind in KINDS)
    yield from (f"config {key}" for key in keys(msgspec.to_builtins(Config()), "") if key != "path")


def python(machine):
    yield from (f"free key {key}" for key in machine.json("free", "--demo", "--memory", "1M"))
    yield from (f"python {name}" for name in accmon.__all__)
    for function in (accmon.stream, accmon.free_devices, accmon.track):
        parameters = enumerate(inspect.signature(function).parameters, 1)
        yield from (f"python {function.__name__} {n} {name}" for n, name in parameters)


def readings(machine):
    tpu = equip(machine)
    tree = Tree(machine.root, machine.spawn)
    machine.on_exit(tree.close)
    tree.radeon(bus=0x63)
    tree.arc("xe", bus=0x83)
    machine.env["HSA_OVERRIDE_GFX_VERSION"] = "11.0.0"
    yield from columns(machine.accmon("--csv", "--once", *tpu), "snapshot")
    for table in ("processes", "jobs"):
        yield from columns(
            machine.accmon("--csv", "--once", "--table", table, *tpu), f"snapshot-{table}"
        )
    # `topo` takes no --tpu-address, and must not ask the default port.
    yield from keys(machine.json("topo", "--demo"), "key topo ")

    stream = machine.stream(*tpu)
    yield from gather(lambda: keys(stream.next(), "key snapshot "), "key snapshot ")

    def examine():
        found = machine.json("doctor", "--pid", stream.process.pid, *tpu, status=1)
        return [*keys(found, "key doctor "), *(f"check {each['id']}" for each in found["checks"])]

    yield from gather(examine, "check ")
    # An ssh that fails is enough for a report on several hosts.
    write_script(machine.directory / "bin" / "ssh", "exit 255")
    no_ssh = "env", f"PATH={machine.directory}/bin"
    yield from keys(machine.json("doctor", "--host", "a", before=no_ssh, status=1), "key doctor ")

    server = machine.start("serve", "--listen", "0", "--interval", "0.1", "--gpm", *tpu)
    url = re.search(r"http://\S+/metrics", server.stderr.readline().decode())[0]
    yield from gather(lambda: series(url), "series ")


def findings(machine):
    """They take minutes to appear, so they come from a synthetic trace."""
    path = shutil.copy(FIXTURES / "format-2.db", machine.directory)
    for job in machine.json("report", path)["jobs"]:
        yield from keys(job["findings"], "finding key ")
    exporter = Exporter(Scripted(*troubled()[:100]), Filters())
    exporter.update(0)
    for family in exporter.collect():
        if family.name == "accmon_job_finding":
            labels = ",".join(sorted(family.samples[0].labels))
            yield f"finding series {family.name} {family.type} {labels}"


def series(url):
    """Labels share their series' line, since to Prometheus one more makes it another series."""
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as page:
        families = text_string_to_metric_families(page.read().decode())
    for family in families:
        for sample in family.samples:
            yield f"series {sample.name} {family.type} {','.join(sorted(sample.labels))}"


# Where names come from, and how their lines start.
SOURCES = {
    python: ("free key ", "python "),
    events: ("event ", "config "),
    findings: ("finding ",),
    command_line: ("command ", "option "),
    reports: ("key report ", "column report-", "key run ", "key queue ", "key why "),
    readings: ("column snapshot", "key topo ", "key snapshot ", "key doctor ", "check ", "series "),
}


@pytest.mark.parametrize("source", SOURCES)
def test_no_public_name_has_gone_and_each_new_one_is_listed(machine, source):
    expected, present = promised(*SOURCES[source]), set(source(machine))
    assert not expected - present, "gone:\n" + listing(expected - present)
    assert not present - expected, "add to fixtures/public.txt:\n" + listing(present - expected)


def test_every_line_of_the_list_is_checked():
    assert set().union(*(promised(*starts) for starts in SOURCES.values())) == set(PROMISED)


def listing(lines):
    """Sorted, with columns by their position."""
    return "\n".join(sorted(lines, key=lambda line: re.sub(r" (\d) ", r" 0\1 ", line)))


def with_new_names():
    found = set(PROMISED)
    for source in SOURCES:
        with tempfile.TemporaryDirectory() as folder, closing(Machine(Path(folder))) as machine:
            found.update(source(machine))
    return listing(found)


if __name__ == "__main__":
    (Path(__file__).parent / "fixtures" / "public.txt").write_text(with_new_names() + "\n")
