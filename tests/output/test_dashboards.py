"""The Grafana dashboards' queries and the alert rules, on a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import closing, suppress
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from accmon.accounts.hosts import Fleet
from accmon.model.filters import Filters
from accmon.model.snapshot import Job, status_snapshot
from accmon.output.prometheus import Exporter
from tests import traces
from tests.every_output import Given
from tests.machine import REPOSITORY, Machine
from tests.output.test_serve import SHIPPED, fetch, needs_prometheus
from tests.snapshots import GIB, gpu, process, snapshot
from tests.standins.sshd import free_port
from tests.terminal import wait_for

pytestmark = needs_prometheus

BOARDS = {name: json.loads((SHIPPED / f"{name}.json").read_text()) for name in ("fleet", "host")}
HOST_READINGS = ("cpu_percent", "memory_used_bytes", "memory_total_bytes", "swap_used_bytes")


def exporter_of(snapshots):
    exporter = Exporter(Given(snapshots), Filters())
    # The source names no hosts, so that its old snapshots count as just taken.
    exporter.fleet = Fleet([each.host.name for each in snapshots])
    exporter.update(0)
    return exporter


def fleet():
    """Host a has a device of each availability. A job is idle on b and starved on d; c is down."""
    traffic = {"pcie_rx_bytes_per_second": 5, "pcie_tx_bytes_per_second": 7}
    empty = {"memory_used_bytes": 0}
    devices = [
        gpu(0, 0, temperature_celsius=30, **empty),
        gpu(1, 90, temperature_celsius=88, sm_clock_hertz=10**9, **traffic),
        gpu(2, 0, throttle_reasons=("power limit",)),
        gpu(3, 0, **empty),
        gpu(4, 0, ecc_uncorrected_errors=2, **empty),
        gpu(5, 0, hidden_processes=True, **empty),
        gpu(6, None, state="lost", power_watts=None),
        gpu(7, 0, throttle_reasons=("power brake",), **empty),
    ]
    rows = process("x", 45, 1), process("y", 45, 1, user="x-user"), process("z", 0, 2)
    given = Job("slurm:1", "slurm", "1", assigned_devices=("GPU-3",))
    a = snapshot(0, devices, rows, [given], host="a", interval_seconds=3600)
    a = replace(a, host=replace(a.host, shm_used_bytes=1, **dict.fromkeys(HOST_READINGS, 50)))
    idle = traces.trace(lambda t, n: traces.RESTING, interval=120, length=1200, ranks=1)
    b = [replace(each, host=replace(each.host, name="b")) for each in idle]
    starved = traces.trace(traces.bursts(23, 0.4), interval=10, length=900, ranks=1)
    starved = [replace(each, host=replace(each.host, name="d")) for each in starved]
    starved[-1] = replace(starved[-1], interval_seconds=3600)
    return [a, *b, status_snapshot("c", "unreachable", "no route", 1), *starved]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Asks the HTTP API of a Prometheus that has scraped the fleet."""
    registry, port = CollectorRegistry(), free_port()
    registry.register(exporter_of(fleet()))
    server, _ = start_http_server(0, "127.0.0.1", registry)
    config = (SHIPPED / "prometheus.yml").read_text().replace("9739", str(server.server_port))

    def ask(route, **values):
        return json.loads(fetch(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(values)}"))[
            "data"
        ]

    def has_scraped():
        with suppress(OSError):
            return ask("query", query="accmon_up")["result"]

    with closing(Machine(tmp_path_factory.mktemp("prometheus"))) as machine:
        machine.on_exit(server.shutdown)
        machine.spawn(
            shutil.which("prometheus"),
            f"--config.file={machine.write('/prometheus.yml', config.replace('15s', '1s'))}",
            f"--storage.tsdb.path={machine.directory}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        )
        wait_for(has_scraped, "a scrape")
        yield ask


def answers(ask, board, host):
    """By panel: the value under each legend, or in each row of a table, as Grafana names them."""
    found = {}
    for panel in BOARDS[board]["panels"]:
        shown = found[panel["title"]] = {}
        for target in panel["targets"]:
            for each in ask("query", query=target["expr"].replace("$host", host))["result"]:
                labels, legend = each["metric"], target.get("legendFormat", "")
                if panel["type"] == "table":
                    columns = panel["transformations"][0]["options"]["indexByName"]
                    assert labels.keys() == columns.keys() - {"Value"}
                    legend = " ".join(f"{{{{{name}}}}}" for name in columns if name != "Value")
                name = legend.replace("{{", "{").replace("}}", "}").format_map(labels)
                assert name not in shown
                shown[name] = float(each["value"][1])
    return found


def test_every_query_gives_the_right_answer(ask):
    """One test, so that Prometheus starts once."""
    of_fleet = answers(ask, "fleet", ".*")
    assert of_fleet.pop("Hosts").keys() == {"a", "b", "d"}
    assert of_fleet.pop("Power")["a"] == 700
    assert of_fleet.pop("Mean load")["a"] == pytest.approx(0.9 / 7)
    counts = {"free": 2, "busy": 2, "held": 2, "allocated": 1, "unusable": 2, "unknown": 1}
    assert of_fleet == {name.capitalize(): {"": count} for name, count in counts.items()} | {
        "Jobs with findings": {"": 2},
        "Hosts unwatched": {"": 1},
        "Availability": counts,
        "Devices held by each user": {"x-user": 1, "z-user": 1, "train-user": 2},
        "Free devices": {"a Test GPU": 2},
        "Findings": {"b idle train-user train train": 1, "d starved train-user train train": 1},
        "Faults": {
            f"a gpu {fault}": 1
            for fault in ("1 hot", "4 uncorrected ECC errors", "6 lost", "7 power brake")
        },
        "Hottest device": {"a": 88, "b": 60, "d": 60},
        "Jobs that hold memory and do no work": {"b train-user train train": 1200},
    }

    of_a = answers(ask, "host", "a")
    assert [title for title, shown in of_a.items() if not shown] == ["Findings"]
    assert answers(ask, "host", "b")["Findings"] == {"idle train-user train train": 1}
    (timeline,) = (each for each in BOARDS["host"]["panels"] if each["type"] == "state-timeline")
    words = timeline["fieldConfig"]["defaults"]["mappings"][0]["options"]
    shown = [words[f"{of_a['Availability'][f'gpu {n}']:g}"]["text"] for n in range(6)]
    assert shown == list(counts)
    assert (of_a["Free"], of_a["Jobs with findings"]) == ({"": 2}, {"": 0})
    assert of_a["Who is on each device"].keys() == {
        *("gpu 1 x-user x x", "gpu 1 x-user y y", "gpu 2 z-user z z")
    }
    assert of_a["Faults"].keys() == {fault[2:] for fault in of_fleet["Faults"]}
    assert (of_a["Load"]["gpu 1"], of_a["Memory used"]["gpu 1"]) == (0.9, 1 / 40)
    assert of_a["Load of each job"]["x (x-user)"] == 0.45
    assert of_a["Memory of each job"]["z (z-user)"] == GIB
    assert of_a["PCIe traffic"] == {"gpu 1 in": 5, "gpu 1 out": 7}
    assert (len(of_a["Host memory"]), of_a["Host CPU"]) == (4, {"CPU": 0.5})
    # Of a host that is down, nothing reads as 0.
    assert not any(answers(ask, "host", "c").values())

    for board in BOARDS.values():
        series, label = re.findall(r"[(, ](\w+)", board["templating"]["list"][1]["query"])
        assert ask(f"label/{label}/values", **{"match[]": series}) == list("abcd")
    page = (REPOSITORY / "docs" / "hosts.md").read_text()
    examples = re.findall("^[^#].*", re.search("```promql\n(.*?)```", page, re.S)[1], re.M)
    assert [len(ask("query", query=each)["result"]) for each in examples] == [3, 3]


def test_each_alert_fires_for_its_own_device_or_job_alone(tmp_path):
    lines = generate_latest(exporter_of(fleet())).decode().splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
    series = [{"series": name, "values": f"{float(value):.0f}+0x40"} for name, value in samples]
    wavering = 'accmon_device_temperature_celsius{host="e", index="0"}'
    series.append({"series": wavering, "values": "86 83 84 " * 14})
    firing = {
        'alertname="AcceleratorLost", host="a", index="6"',
        'alertname="AcceleratorUnusable", host="a", index="4"',
        'alertname="AcceleratorHot", host="a", index="1"',
        'alertname="AcceleratorHot", host="e", index="0"',
        'alertname="AcceleratorAllocatedUnused", host="a", index="3"',
        'alertname="JobHasFinding", host="d"',
        'alertname="AcceleratorsUnwatched", host="c"',
    }
    check = {
        "expr": 'sum by (alertname, host, index) (ALERTS{alertstate="firing"})',
        "eval_time": "35m",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in firing],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    path = tmp_path / "rules.yml"
    path.write_text(json.dumps({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [case]}))
    done = subprocess.run(["promtool", "test", "rules", path], text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
