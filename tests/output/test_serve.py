"""`accmon serve`, scraped directly and by a real Prometheus."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from itertools import repeat
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from accmon.output import http_server
from accmon.output.http_server import MOST_CONNECTIONS, HttpServer
from tests.every_output import every_output
from tests.machine import REPOSITORY, can_unshare, descendants
from tests.snapshots import gpu, snapshot
from tests.standins.nvml import GIB, uuid
from tests.standins.sshd import free_port
from tests.standins.tpu import TpuJob, install_chips, usual_metrics
from tests.terminal import PATIENCE, wait_for

SHIPPED = REPOSITORY / "docs" / "prometheus"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is absent")


def fetch(url):
    return build_opener(ProxyHandler({})).open(url, timeout=PATIENCE).read().decode()


class Server:
    def __init__(self, machine, *options, before=()):
        self.process = machine.start(
            "serve", "--listen", "0", "--interval", "0.1", *options, before=before
        )
        self.address = re.search("http://(.*)/metrics", self.process.stderr.readline().decode())[1]
        self.until(lambda: 1 in self.values("up"))

    def scrape(self):
        self.text = fetch(f"http://{self.address}/metrics")
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def until(self, condition):
        wait_for(lambda: self.scrape() or condition(), "the metrics", lambda: self.text)

    def values(self, name, /, **labels):
        named = (each for each in self.samples if each.name == f"accmon_{name}")
        return [each.value for each in named if labels.items() <= each.labels.items()]


def test_series_are_in_base_units_and_absent_where_unknown(machine, driver):
    driver.run(0, (machine.sleeper(), 3 * GIB, 70), throttle=0x4)
    server = Server(machine)
    assert server.values("device_utilization_ratio") == [0.7, 0]
    assert server.values("device_memory_used_bytes", device=uuid(0)) == [3 * GIB]
    assert server.values("device_throttled", reason="power limit") == [1, 0]
    assert server.values("device_fan_ratio") == []
    assert server.values("job_utilization_ratio", job_kind="process") == [0.7]
    listening = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    server.process.terminate()
    assert server.process.wait() == 0


def test_a_jobs_series_name_no_pid_or_command_and_end_with_it(machine, driver):
    pid = machine.sleeper("--token", "hunter2")
    driver.run(0, (pid, GIB, 70))
    server = Server(machine)
    assert server.values("job_memory_bytes") == [GIB]
    assert "hunter2" not in server.text
    labels = " ".join(value for each in server.samples for value in each.labels.values())
    assert str(pid) not in re.split(r"[\s:]", labels)
    driver.run(0)
    server.until(lambda: "accmon_job_" not in server.text)


def with_own_proc(machine, options):
    """The words that run a command in new namespaces, beside a `sleep` whose pid is 2."""
    if not can_unshare("-Urmpf", "--mount-proc"):
        pytest.skip("no /proc can be mounted here")
    machine.link("/proc/self/mounts", "/proc/self/mounts")
    script = f'sleep 600 & mount -t proc -o {options} proc /proc && exec "$@"'
    return "unshare", "-Urmpf", "--kill-child", "sh", "-c", script, "sh"


@pytest.mark.parametrize(
    ("mounted", "typed", "has_job"),
    [
        ("hidepid=0", (), True),
        ("hidepid=1", (), False),
        ("hidepid=2", (), False),
        ("hidepid=2", ("--user", "root"), True),
    ],
)
def test_under_hidepid_only_the_jobs_of_named_users_are_served(
    machine, driver, mounted, typed, has_job
):
    driver.run(0, (2, GIB, 70))
    server = Server(machine, *typed, before=with_own_proc(machine, mounted))
    assert server.values("device_utilization_ratio") == [0.7, 0]
    assert server.values("device_availability", availability="busy") == [1, 0]
    told = [each in server.text for each in ('"sleep"', "user=", "job_id=")]
    assert told == [has_job] * 3
    if not has_job:
        assert b"hidepid" in server.process.stderr.readline()


def test_the_hosts_hidepid_holds_in_a_container_and_from_when_it_is_mounted(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 70))
    server = Server(machine)
    assert server.values("job_memory_bytes") == [GIB]
    machine.write("/proc/1/mounts", "proc /proc proc rw,gid=4,hidepid=2 0 0\n")
    server.scrape()
    assert (server.values("up"), "job_id=" in server.text) == ([1], False)
    assert Server(machine, "--demo").values("job_memory_bytes")


def test_a_scrape_is_answered_while_the_driver_or_the_collector_hangs(machine, driver):
    server = Server(machine)
    driver.fault(1, "*", "hang")
    server.until(lambda: server.values("device_state", state="unresponsive") == [0, 1])
    assert server.values("device_temperature_celsius") == [41]
    os.kill(descendants(server.process.pid)[0].pid, signal.SIGSTOP)
    driver.fault(1, "*", None)
    server.until(lambda: server.values("up") == [0])
    assert "accmon_device_" not in server.text
    assert server.values("snapshot_age_seconds")[0] > 2
    server.until(lambda: server.values("collector_restarts_total") == [1])


def test_a_bad_or_taken_address_is_named(machine, driver):
    assert "give a port" in machine.accmon("serve", "--listen", "here", status=2).stderr
    address = Server(machine).address
    refusal = machine.accmon("serve", "--listen", address, status=1).stderr
    assert f"cannot listen on {address}" in refusal


@needs_prometheus
def test_promtool_accepts_gpus_tpus_and_hostile_names(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 70), name='A "1"\\ \x1b}', fan=30, gpm=(5, 5))
    driver.count_energy(0, 100)
    job = TpuJob(machine, install_chips(machine, "v3"), usual_metrics(range(8), range(4)))
    server = Server(machine, "--gpm", "--tpu-address", job.address)
    server.until(lambda: server.values("device_pcie_rx_bytes_per_second"))
    assert server.values("device_utilization_ratio", kind="tpu") == [0.1, 0.2, 0.3, 0.4]
    assert server.values("device_info", name='A "1"\\ \\x1b}') == [1]
    command = ["promtool", "check", "metrics"]
    done = subprocess.run(command, input=server.text, text=True, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@needs_prometheus
def test_prometheus_scrapes_with_the_shipped_files_and_their_alerts_fire(machine, driver):
    subprocess.run(["promtool", "check", "config", SHIPPED / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "check", "rules", SHIPPED / "alerts.yml"], check=True)
    server, port = Server(machine), free_port()
    config = (SHIPPED / "prometheus.yml").read_text().replace("127.0.0.1:9739", server.address)
    config = config.replace("15s", "200ms") + "global: {evaluation_interval: 200ms}\n"
    machine.write("/alerts.yml", (SHIPPED / "alerts.yml").read_text().replace("> 1800", "> 0"))
    machine.spawn(
        "prometheus",
        f"--config.file={machine.write('/prometheus.yml', config)}",
        f"--storage.tsdb.path={machine.directory}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    )

    def query(expression):
        with suppress(OSError):
            answer = fetch(f"http://127.0.0.1:{port}/api/v1/query?query={quote(expression)}")
            return [each["metric"] for each in json.loads(answer)["data"]["result"]]

    def alerts():
        return {each["alertname"] for each in query("ALERTS")}

    wait_for(lambda: query("accmon_device_xid_errors_total"), "a scrape")
    assert alerts() == set()
    driver.run(0, (machine.sleeper(), GIB, 0))
    driver.set(xids="0:79")
    driver.fault(1, "*", 15)
    wait_for(lambda: alerts() == {"AcceleratorLost", "NewXid", "JobHoldsAcceleratorIdle"})
    server.process.kill()
    wait_for(lambda: "AcceleratorsUnwatched" in alerts())


@needs_prometheus
def test_the_alert_for_a_failing_device_fires_for_it_alone(tmp_path):
    devices = gpu(0), gpu(1, None, state="failing")
    lines = every_output([snapshot(0, devices)])["metrics"].splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if line.startswith("accmon_device_state")]
    firing = 'sum by (index) (ALERTS{alertname="AcceleratorFailing", alertstate="firing"})'
    expected = [{"labels": '{index="1"}', "value": 1}]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{value}+0x5"} for name, value in samples],
        "promql_expr_test": [{"expr": firing, "eval_time": "3m", "exp_samples": expected}],
    }
    path = tmp_path / "rules.yml"
    path.write_text(json.dumps({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [case]}))
    done = subprocess.run(["promtool", "test", "rules", path], text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("descriptors", "sent"),
    [(256, b""), (256, b"GET /metrics HTTP/1.1\r\nHost: a"), (24, b"")],
    ids=["silent", "half a request", "few descriptors"],
)
def test_idle_connections_give_way_to_a_scrape(machine, descriptors, sent):
    limit = ["sh", "-c", f'ulimit -n {descriptors}; exec "$@"', "sh"]
    server = Server(machine, "--demo", before=limit)
    host, port = server.address.split(":")
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection((host, port))) for _ in range(300)]
        for client in clients:
            client.sendall(sent)
        server.scrape()
        assert server.values("up") == [1]
        assert 1 < psutil.Process(server.process.pid).num_threads() < MOST_CONNECTIONS + 10
        # The newest is still open, so the scrape did not just wait them out.
        assert not select.select([clients[-1]], [], [], 0)[0]
    server.process.terminate()
    assert (server.process.wait(), server.process.stderr.read()) == (0, b"")


def test_clients_that_never_read_give_way_and_idle_ones_time_out(monkeypatch):
    def app(environ, start_response):
        start_response("200 OK", [])
        return repeat(bytes(1 << 16)) if environ["PATH_INFO"] == "/endless" else [b"answer"]

    with HttpServer("127.0.0.1", 0, app) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        for _ in range(MOST_CONNECTIONS + 5):
            client = stack.enter_context(socket.create_connection(server.server_address))
            client.sendall(b"GET /endless HTTP/1.0\r\n\r\n")
        assert fetch(f"http://127.0.0.1:{server.server_port}/") == "answer"
        monkeypatch.setattr(http_server, "_ASKING", http_server._ASKING._replace(at_most=0.1))
        idle = stack.enter_context(socket.create_connection(server.server_address, PATIENCE))
        assert idle.recv(1) == b""
