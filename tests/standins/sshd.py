"""A real sshd on loopback, and an `ssh` for the PATH that knows only it."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.terminal import wait_for

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:" + os.environ.get("PATH", ""))
needs_sshd = pytest.mark.skipif(not SSHD, reason="sshd is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Sshd:
    """Every host name leads here. Its sessions get `environment`, and a HOME of their own."""

    def __init__(self, directory, environment):
        self.directory = directory = Path(directory)
        self.home = directory / "home"
        self.home.mkdir(parents=True)
        self.port = free_port()
        for key in ("host", "user"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key]
            subprocess.run(command, check=True)
        (directory / "banner").write_text("Authorised use only.\n")
        variables = {**environment, "HOME": self.home, "PATH": "/usr/bin:/bin"}
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (directory / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {directory}/host\n"
            f"AuthorizedKeysFile {directory}/user.pub\nBanner {directory}/banner\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPermitUserRC no\nMaxStartups 100\n"
            "AcceptEnv BROKEN\n"
            f"PasswordAuthentication yes\nPermitRootLogin yes\nSetEnv {settings}\n"
        )
        (directory / "known_hosts").write_text("here " + (directory / "host.pub").read_text())
        self.configure("")
        real = shutil.which("ssh")
        self.bin = write_script(
            directory / "bin" / "ssh", f'exec {real} -F {directory}/ssh_config "$@"'
        ).parent
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        command = [SSHD, "-D", "-f", directory / "sshd_config", "-E", directory / "sshd.log"]
        self.process = subprocess.Popen(command)
        wait_for(lambda: accepts(self.port), "sshd")

    def configure(self, special_hosts):
        (self.directory / "ssh_config").write_text(
            f"{special_hosts}\nHost *\nHostName 127.0.0.1\nPort {self.port}\nHostKeyAlias here\n"
            f"IdentityFile {self.directory}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.directory}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
        )

    def close(self):
        self.process.terminate()
        self.process.wait()
