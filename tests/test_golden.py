"""What the command prints for each simulated machine at one fixed moment, byte for byte.

After a change that is meant to show, `python -m tests.test_golden` writes the files anew.
"""

import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from accmon.demo.machines import MACHINES
from tests.machine import Machine
from tests.snapshots import FIXTURES, START
from tests.terminal import wait_for

AT_START = f"import time; time.time = lambda: {START}; from accmon.cli.main import run; run()"
# The interpreter takes the place of the installed script, whose path it is given first.
FROZEN = sys.executable, "-c", f"import sys; del sys.argv[1]; {AT_START}"
FORMS = {
    "json": [("--once", "--json")],
    "csv": [("--once", "--csv", "--table", each) for each in ("devices", "processes", "jobs")],
    "txt": [("--once",), ("--once", "--table", "jobs"), ("topo",)],
}


def metrics(machine, name):
    options = "serve", "--demo-machine", name, "--listen", "127.0.0.1:0", "--interval", "3600"
    server = machine.start(*options, before=FROZEN)
    url = server.stderr.readline().decode().split()[2].rstrip(",")

    def page():
        text = build_opener(ProxyHandler({})).open(url).read().decode()
        return text if "accmon_device_info{" in text else None

    # These two tell of the process that serves them.
    own = "accmon_build_info", "accmon_snapshot_age"
    # Older releases of prometheus-client write 1e+10 as 1e+010.
    text = re.sub(r"e\+0(?=\d\d$)", "e+", wait_for(page, "the first snapshot"), flags=re.M)
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("#", *own)))


def printed(machine, name, form):
    if form == "prom":
        return metrics(machine, name)
    commands = [(*each, "--demo-machine", name) for each in FORMS[form]]
    text = "".join(machine.accmon(*each, before=FROZEN, status=None).stdout for each in commands)
    if form == "txt":
        narrow = "env", "COLUMNS=80", "FORCE_COLOR=1", *FROZEN
        text += machine.accmon(*commands[0], before=narrow, status=None).stdout
    # One record a line, so that a difference can be read.
    return text.replace("},{", "},\n{") if form == "json" else text


CASES = [(name, form) for name in MACHINES for form in (*FORMS, "prom")]


@pytest.mark.parametrize(("name", "form"), CASES)
def test_it_prints_what_it_did(machine, name, form):
    assert printed(machine, name, form) == (FIXTURES / "golden" / f"{name}.{form}").read_text()


if __name__ == "__main__":
    for name, form in CASES:
        with tempfile.TemporaryDirectory() as folder, closing(Machine(Path(folder))) as machine:
            (FIXTURES / "golden" / f"{name}.{form}").write_text(printed(machine, name, form))
