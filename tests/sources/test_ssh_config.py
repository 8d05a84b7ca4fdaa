"""Whatever the user's ssh config says, and however old their ssh is."""

import os
import shutil
import socket
import subprocess
import tempfile

import pytest

from tests.machine import descendants, is_gone
from tests.sources.test_hosts import (
    far_accmons,
    hosts_once,
    sshd,  # noqa: F401
)
from tests.standins.sshd import needs_sshd, write_script
from tests.terminal import wait_for

pytestmark = needs_sshd
# Debian's openssh-client-ssh1 is OpenSSH 7.5, which like 7.4 has no RemoteCommand.
OLD_SSH = shutil.which("ssh1")


@pytest.fixture
def sockets(sshd):  # noqa: F811
    """The folder of the masters' sockets, whose paths must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sshd.configure(
            "Host behind\nProxyJump first,second\nHost proxied\nProxyCommand ssh -W %h:%p third\n"
            "Host second-factor\nPubkeyAuthentication no\n"
            f"Host *\nControlMaster auto\nControlPath {folder}/%n"
        )
        yield folder


def test_no_ssh_of_ours_becomes_a_master_even_on_the_way(machine, sockets):
    stream = machine.stream("--host", "direct,behind,proxied", "--interval", "5")
    assert [len(stream.next()["devices"]) for _ in range(3)] == [2, 2, 2]
    assert os.listdir(sockets) == []


def test_a_master_is_used_and_outlives_us(machine, sshd, sockets):  # noqa: F811
    login = "ssh", "-o", "PubkeyAuthentication=yes", "second-factor", "cat"
    master = machine.spawn(*login, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    wait_for(lambda: os.listdir(sockets), "the master")
    stream = machine.stream("--host", "second-factor")
    assert stream.next()["devices"]
    ours = far_accmons(sshd) + descendants(stream.process.pid)
    stream.process.terminate()
    wait_for(lambda: all(is_gone(each.pid) for each in ours), "them to end")
    master.stdin.write(b"still here\n")
    assert master.stdout.readline() == b"still here\n"


def assert_every_command_reaches(machine, host):
    assert hosts_once(machine, "--host", host)[host]["devices"]
    assert machine.json("topo", "--host", host)["devices"]
    checks = machine.json("doctor", "--host", host, status=None)["checks"]
    assert "devices" in {each["id"] for each in checks}


def test_a_config_made_for_other_uses_does_not_stop_it(machine, sshd):  # noqa: F811
    sshd.configure(
        "IgnoreUnknown UseKeychain\nUseKeychain yes\nRemoteCommand tmux attach\nRequestTTY force\n"
        "Host tunnel\nSessionType none\nForkAfterAuthentication yes"
    )
    assert_every_command_reaches(machine, "tunnel")


@pytest.mark.skipif(not OLD_SSH, reason="ssh1 is not installed")
def test_an_ssh_from_before_remote_command_works(machine, sshd):  # noqa: F811
    write_script(sshd.bin / "ssh", f'exec {OLD_SSH} -F {sshd.directory}/ssh_config "$@"')
    sshd.configure("IgnoreUnknown UseKeychain\nUseKeychain yes")
    assert_every_command_reaches(machine, "a")
    # What the config itself gets wrong is reported, and not tried for ever.
    sshd.configure("RemoteCommand tmux")
    assert (
        "bad configuration" in hosts_once(machine, "--host", "a", status=1)["a"]["host"]["detail"]
    )


def test_an_inventory_says_where_to_log_in(machine, sshd):  # noqa: F811
    path = machine.write("/hosts", f"[gpu]\nbig ansible_host=a ansible_port={sshd.port}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sshd.configure(f"Port {closed.getsockname()[1]}")
        assert hosts_once(machine, "--hostfile", path)[f"a:{sshd.port}"]["devices"]
