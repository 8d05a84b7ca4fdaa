"""Debian's real BOINC client, in a private network, watched from an unrelated user id."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.machine import REPOSITORY, Machine, Stream, can_unshare, descendants
from tests.standins.boinc import SECRET
from tests.standins.nvml import GIB, compile_library, uuid
from tests.standins.sshd import write_script
from tests.terminal import wait_for

pytestmark = [
    pytest.mark.skipif(not shutil.which("boinc"), reason="the BOINC client is not installed"),
    pytest.mark.skipif(
        os.geteuid() != 0 or not can_unshare("-n"),
        reason="two other user ids and a private network need root",
    ),
]

CLIENT_UID, WATCHER_UID = 61001, 61002
URL = "http://proj.invalid/demo/"
PLATFORM = f"{os.uname().machine}-pc-linux-gnu"
# It locks its slot and forks a worker, as BOINC's wrapper does, and fails once told to.
APPLICATION = """exec perl -MFcntl=:flock -e '
open(my $lock, ">", "boinc_lockfile"); flock($lock, LOCK_EX);
exec("sh", "-c", "sleep 600; :") unless fork;
select(undef, undef, undef, 0.2) until -e "../../fail";
exit 42'"""
# The interpreter may be under a directory that only root can enter, so the watcher imports
# all that it needs first. From then on it has no privilege at all.
WATCHER = f"""
import os, sys, encodings.ascii, encodings.idna, encodings.unicode_escape
import accmon.vendors.nvidia.reader.driver, accmon.vendors.tpu.reader
import accmon.cli.defaults, accmon.cli.parser, accmon.model.wire
import accmon.cli.main, accmon.cli.monitor, accmon.sources.default_recording, accmon.collector.main
import accmon.accounts.hosts, accmon.output.wording, accmon.sources.local, ctypes, psutil
accmon.cli.parser.parse([])
os.setgroups([]); os.setgid({WATCHER_UID}); os.setuid({WATCHER_UID})
ctypes.CDLL(None).prctl(4, 1)
accmon.cli.main.run()
"""


def xml(tag, *parts, **children):
    lines = [*parts, *(f"<{name}>{value}</{name}>" for name, value in children.items())]
    return "\n".join([f"<{tag}>", *lines, f"</{tag}>"])


def lay_out_project(data):
    project = data / "projects" / "proj.invalid_demo"
    write_script(project / "app", APPLICATION)
    version = xml(
        "app_version",
        xml("coproc", type="NVIDIA", count=1),
        xml("file_ref", "<main_program/>", file_name="app"),
        app_name="demo",
        version_num=100,
        platform=PLATFORM,
        api_version="7.20.5",
        avg_ncpus=0.2,
    )
    app = xml("app", name="demo", user_friendly_name="Demo app")
    (project / "app_info.xml").write_text(
        xml("app_info", app, xml("file_info", "<executable/>", name="app"), version)
    )
    (data / "account_proj.invalid_demo.xml").write_text(
        xml("account", master_url=URL, authenticator=SECRET, project_name="Demo")
    )
    bounds = {
        "rsc_fpops_est": 1e15,
        "rsc_fpops_bound": 1e20,
        "rsc_memory_bound": 1e7,
        "rsc_disk_bound": 1e7,
    }
    work = [
        xml("workunit", name=f"wu{n}", app_name="demo", version_num=100, **bounds) for n in (0, 1)
    ]
    work += [
        xml(
            "result",
            name=f"task{n}",
            wu_name=f"wu{n}",
            state=2,
            platform=PLATFORM,
            version_num=100,
            report_deadline=4e9,
        )
        for n in (0, 1)
    ]
    (data / "client_state.xml").write_text(
        xml(
            "client_state",
            xml("project", master_url=URL, project_name="Demo", user_name=SECRET),
            *work,
            platform_name=PLATFORM,
            user_run_request=1,
            user_gpu_request=1,
            user_network_request=3,
        )
    )
    (data / "cc_config.xml").write_text(
        xml("cc_config", xml("options", no_info_fetch=1, skip_cpu_benchmarks=1, use_all_gpus=1))
    )
    (data / "gui_rpc_auth.cfg").write_text("a password that accmon never needs")


class Volunteer:
    def __init__(self, machine, *options):
        self.machine, self.data = machine, machine.directory / "boinc"
        self.driver = machine.gpus()
        libraries = shutil.copytree(self.driver.env["LD_LIBRARY_PATH"], machine.directory / "lib")
        cuda = shutil.copytree(compile_library("cuda.c", "libcuda.so"), machine.directory / "cuda")
        machine.env |= {"LD_LIBRARY_PATH": str(libraries), "ACCMON_BOINC_PORT": ""}
        lay_out_project(self.data)
        subprocess.run(["chown", "-R", f"{CLIENT_UID}:{CLIENT_UID}", self.data], check=True)
        drop = f"setpriv --reuid {CLIENT_UID} --regid {CLIENT_UID} --clear-groups"
        shell = (
            f"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; exec {drop} boinc {' '.join(options)}"
        )
        self.client = machine.spawn(
            "unshare", "-n", "sh", "-c", shell, cwd=self.data, env={"LD_LIBRARY_PATH": str(cuda)}
        )
        self.workers = wait_for(self._workers, "both tasks")

    def _workers(self):
        """By the CUDA ordinal that each was given."""
        found = {}
        for each in descendants(self.client.pid):
            with suppress(psutil.NoSuchProcess):
                if each.cmdline() == ["sleep", "600"]:
                    text = (Path(each.cwd()) / "init_data.xml").read_text()
                    assert SECRET in text
                    found[int("<gpu_device_num>1<" in text)] = each
        return found if len(found) == 2 else None

    def watch(self):
        enter = "nsenter", f"--net=/proc/{self.client.pid}/ns/net"
        command = *enter, sys.executable, "-c", WATCHER, "--json", "--interval", "0.2"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return Stream(self.machine.spawn(*command, cwd=REPOSITORY, **pipes))


@pytest.fixture
def open_machine():
    """pytest's own temporary directories are closed to other users."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        machine = Machine(Path(directory))
        yield machine
        machine.close()


def by_verdict(snapshot):
    return {job["verdict"]: job for job in snapshot["jobs"]}


def test_which_of_two_tasks_used_its_gpu(open_machine):
    volunteer = Volunteer(open_machine)
    volunteer.driver.run(1, (volunteer.workers[0].pid, 8 * GIB, 31))
    stream = volunteer.watch()
    jobs = by_verdict(stream.until(lambda each: len(each["jobs"]) == 2))
    assert (jobs["used"]["assigned_devices"], jobs["used"]["devices"]) == ([uuid(1)], [uuid(1)])
    assert (jobs["never_opened"]["assigned_devices"], jobs["never_opened"]["devices"]) == (
        [uuid(0)],
        [],
    )
    assert {job["name"] for job in jobs.values()} == {"task0", "task1"}
    described = "boinc", "Demo", "Demo app", str(CLIENT_UID)
    assert (
        tuple(jobs["used"][key] for key in ("kind", "project", "application", "user")) == described
    )

    volunteer.driver.run(1)
    (volunteer.data / "fail").touch()
    ended = stream.until(lambda each: [job["state"] for job in each["jobs"]] == ["finished"] * 2)
    assert {job["verdict"]: job["exit_status"] for job in ended["jobs"]} == {
        "used": 42,
        "never_opened": 42,
    }
    assert SECRET not in json.dumps(stream.seen)


def test_without_its_port_the_clients_files_are_read(open_machine):
    volunteer = Volunteer(open_machine, "--no_gui_rpc")
    open_machine.link("/var/lib/boinc", volunteer.data)
    volunteer.driver.run(1, (volunteer.workers[0].pid, GIB, 31))
    stream = volunteer.watch()
    snapshot = stream.until(lambda each: len(each["jobs"]) == 2)
    assert {(job["name"], job["application"]) for job in snapshot["jobs"]} == {
        ("task0", "Demo app"),
        ("task1", "Demo app"),
    }
    assert by_verdict(snapshot)["used"]["assigned_devices"] == [uuid(1)]
    assert by_verdict(snapshot)["never_opened"]["assigned_devices"] == [uuid(0)]
    assert "its files are read" in snapshot["job_sources"][0]["detail"]
    assert SECRET not in json.dumps(stream.seen)
