"""A cluster's node in private namespaces, and a real Slurm on it.

accmon lists a batch job that holds a GPU wherever it finds one, so these must not be among the
processes that other tests see.
"""

import os
import shutil
import subprocess

from accmon import system
from accmon.system.files import link_target
from tests.machine import can_unshare, descendants
from tests.terminal import PATIENCE, wait_for

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
HAS_NAMESPACES = os.geteuid() == 0 and can_unshare("-mnupf", "--mount-proc")
HAS_SLURM = all(
    shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")
)
# Without root's capabilities the jobs' environments are closed, as they are to another user.
AS_ANOTHER_USER = "setpriv", "--bounding-set", "-all", "--inh-caps", "-all"


class Node:
    def __init__(self, machine):
        self.machine = machine
        # Slurm resolves no address, not even 127.0.0.1, unless the host has a second one.
        setup = "hostname node1; ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo"
        unshare = "unshare", "-mnupf", "--kill-child", "--mount-proc"
        script = f"{setup}; while :; do sleep 600; done"
        options = {"env": {"PATH": _PATH}, "stdout": subprocess.PIPE}
        self._outer = machine.spawn(*unshare, "bash", "-ec", script, **options)
        assert self._outer.stdout.readline() == b"\n"
        self._init = descendants(self._outer.pid)[0].pid
        self.enter = "nsenter", "-t", str(self._init), "-m", "-n", "-u", "-p"

    def spawn(self, *command, **options):
        return self.machine.spawn(*self.enter, *command, **options)

    def run(self, *command):
        env = self.machine.env | {"PATH": _PATH}
        words = [*self.enter, *map(str, command)]
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done
        return done.stdout.strip()

    def sleeper(self, seconds):
        """The pid that `sleep SECONDS` has on the node."""

        def find():
            for pid in system.all_pids():
                program, *rest = system.arguments(pid) or [""]
                if program.endswith("sleep") and rest == [str(seconds)] and self._holds(pid):
                    return system.innermost_pid(pid)
            return None

        return wait_for(find, f"sleep {seconds}")

    def _holds(self, pid):
        return link_target(f"/proc/{pid}/ns/pid") == os.readlink(f"/proc/{self._init}/ns/pid")


def start_slurm(node, gpus):
    """With no cgroups, which would need a kernel that may be written to."""
    folder = node.machine.directory / "slurm"
    folder.mkdir()
    settings = f"""
        ClusterName=test SlurmctldHost=node1(127.0.0.1) SlurmUser=root MailProg=/bin/true
        StateSaveLocation=/run/state SlurmdSpoolDir=/run/spool
        SlurmctldLogFile={folder}/controller.log SlurmdLogFile={folder}/node.log
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none GresTypes=gpu
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
    """.split()
    settings.append(f"NodeName=node1 NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:a100:{gpus}")
    settings.append("PartitionName=all Nodes=node1 Default=YES State=UP")
    (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File=/run/nvidia[0-{gpus - 1}]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text("127.0.0.1 localhost node1\n")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    node.machine.env["SLURM_CONF"] = str(folder / "slurm.conf")
    script = f"""
        mount -t tmpfs none /run
        mount -t tmpfs none /sys/fs/cgroup; mkdir /run/{{munge,state,spool}}
        mount --bind {folder}/hosts /etc/hosts
        for n in $(seq 0 {gpus - 1}); do ln -s /dev/null /run/nvidia$n; done
        munged -f --key-file {folder}/key --log-file /run/munge/log --seed-file /run/munge/seed
        slurmctld; slurmd
    """
    node.run("bash", "-ec", script)
    wait_for(lambda: node.run("sinfo", "-h", "-o", "%t") == "idle", "the node")
