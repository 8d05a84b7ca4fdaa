"""A copy of the package gets a vendor's folder and its line, and no other change."""

import csv
import shutil

import pytest

from tests.collector.test_faults import states
from tests.machine import REPOSITORY
from tests.output.test_serve import Server
from tests.terminal import wait_for


@pytest.fixture
def toy(machine):
    """The file that its reader reads."""
    package = shutil.copytree(REPOSITORY / "accmon", machine.directory / "site/accmon")
    shutil.copytree(REPOSITORY / "tests/standins/toy", package / "vendors/toy")
    listing = package / "vendors/__init__.py"
    listing.write_text(listing.read_text().replace('"tpu",\n', '"tpu",\n    "toy",\n'))
    file = machine.write("/toy", str(machine.sleeper("--spin")))
    machine.env |= {"PYTHONPATH": str(package.parent), "TOY": str(file)}
    return file


def test_it_reaches_every_output(machine, toy):
    snapshot = machine.snapshot()
    (device,), (process,), (job,) = (snapshot[key] for key in ("devices", "processes", "jobs"))
    assert (device["vendor"], device["kind"], device["utilization_percent"]) == ("toy", "npu", 77)
    assert (process["command"].endswith("--spin"), job["verdict"]) == (True, "used")
    assert "Toy 9000" in machine.accmon("--once").stdout
    (row,) = csv.DictReader(machine.accmon("--once", "--csv").stdout.splitlines())
    assert (row["vendor"], row["utilization_percent"]) == ("toy", "77")
    assert machine.json("topo")["devices"][0]["name"] == "Toy 9000"
    checks = {each["id"]: each for each in machine.json("doctor", status=None)["checks"]}
    assert checks["toy-spring"]["fix"] == "Wind it up."
    assert (checks["driver"]["status"], checks["devices"]["status"]) == ("pass", "pass")
    server = Server(machine)
    server.until(lambda: server.values("device_utilization_ratio", kind="npu") == [0.77])
    machine.terminal().wait_for("Toy 9000", "Whirr", "77%", "NPU MEM")
    path = machine.directory / "toy.db"
    recorder = machine.start("record", path)
    wait_for(lambda: "Toy 9000" in machine.accmon("report", path, status=None).stdout)
    recorder.terminate()
    assert "uses the NPU" in machine.accmon("report", path).stdout
    machine.terminal("replay", path).wait_for("Toy 9000")


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        ("crash", "failing", "crashed"),
        ("no pid", "failing", "ValueError"),
        ("hang", "unresponsive", "has not answered"),
    ],
)
def test_its_faults_cost_only_its_own_readings(machine, driver, toy, fault, state, words):
    healthy, stream = toy.read_text(), machine.stream()
    [job] = stream.next()["jobs"]
    machine.write("/next", fault).replace(toy)
    failed = stream.until(lambda each: states(each) == ["ok", "ok", state])
    [kept] = failed["jobs"]
    assert (kept["id"], kept["verdict"], kept["devices"]) == (job["id"], "used", ["toy-0"])
    assert kept["utilization_percent"] is failed["devices"][2]["utilization_percent"] is None
    assert words in failed["backends"][2]["detail"]
    machine.write("/next", healthy).replace(toy)
    stream.until(lambda each: states(each) == ["ok"] * 3)
