"""Whose process it is, across users and PID namespaces."""

import os
import pwd
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tests.hardware import accmon_cli
from tests.hardware.commands import CommandError, Record, describe, run, status_number
from tests.hardware.findings import Finding, Skip, judged, skipped
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.checks import job_figures
from tests.hardware.nvidia.checks.job_runs import run_jobs
from tests.hardware.nvidia.rig import Rig

_NOBODY = 65534
_LOAD_MODULE = "tests.hardware.nvidia.load_main"


def job_of_another_user(rig: Rig) -> Iterator[Finding]:
    if os.geteuid() != 0:
        yield _owner_of_a_neighbour(rig)
        return
    _require_another_user(["true"])
    with rig.load("hold", uid=_NOBODY) as load:
        yield _names_the_load(rig, accmon_cli.ask("--once"), load.pid, _NOBODY)


def accmon_as_another_user(rig: Rig) -> Iterator[Finding]:
    _require_another_user(accmon_cli.words("--version"))
    _require_another_user(["nvidia-smi", "-L"])
    with rig.load("hold") as load:
        if run("test", ["test", "-r", f"/proc/{load.pid}/cmdline"], uid=_NOBODY).status != 0:
            raise Skip("/proc hides other users' processes")
        snapshot = accmon_cli.ask("--once", uid=_NOBODY)
        yield _names_the_load(rig, snapshot, load.pid, os.geteuid())


def job_in_a_namespace(rig: Rig) -> Iterator[Finding]:
    """As for a container's job, seen from the host."""
    with rig.load("hold", prefix=_namespace()) as load:
        pid = _last_descendant(load.command.pid)
        yield _names_the_load(rig, accmon_cli.ask("--once"), pid, os.geteuid())


def accmon_in_a_namespace(rig: Rig) -> Iterator[Finding]:
    """A job outside has no pid there. accmon must neither name it nor show an empty GPU."""
    prefix = _namespace()
    with rig.load("hold"):
        snapshot = accmon_cli.ask("--once", prefix=prefix)
    device = accmon_cli.device_in(snapshot, rig.gpu)
    rows = accmon_cli.processes_on(snapshot, rig.gpu)
    named = [pid for pid, row in rows.items() if row["command"] is not None]
    text = f"{len(rows)} listed, {len(named)} named, hidden_processes {device['hidden_processes']}"
    yield judged("", not named and bool(rows or device["hidden_processes"]), text)


def both_in_a_namespace(rig: Rig) -> Iterator[Finding]:
    """As for `accmon run` in a container. Some drivers translate pids there, and some do not."""
    prefix = _namespace()
    with rig.load("hold", prefix=prefix) as load:
        # nvidia-smi cannot enter that namespace, so a new one shows whether outside pids are kept.
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        pids = run("nvidia-smi", [*prefix, *query]).output.split()
        outer_pid = _last_descendant(load.command.pid)
        gives_host_pids = str(outer_pid) in pids
        is_listed = outer_pid in smi.compute_processes(rig.gpu)
    rig.report.record("the driver gives the host's pids in a namespace", gives_host_pids)
    (job,) = run_jobs(rig, ["spin"], rig.seconds(5), prefix)
    if job.account["verdict"] == "unknown" and gives_host_pids:
        yield Finding("verdict", "pass", "unknown, as the driver gives the host's pids")
    else:
        yield job_figures.verdict(replace(job, is_listed=is_listed))


def _names_the_load(rig: Rig, snapshot: Record, pid: int, uid: int) -> Finding:
    listed = smi.compute_processes(rig.gpu)
    rows = accmon_cli.processes_on(snapshot, rig.gpu)
    rig.report.record(f"the job is pid {pid}", {"nvidia-smi": list(listed), "accmon": list(rows)})
    if pid not in listed:
        return skipped("", "the driver does not list the job by its pid here")
    if pid not in rows:
        return Finding("", "fail", f"accmon does not list pid {pid}")
    row = rows[pid]
    if row["command"] is None and row["missing"].get("command") == "other_namespace":
        return skipped("", "the kit is in a PID namespace itself, where accmon will not guess")
    has_owner = row["user"] == _user_name(uid)
    has_command = _LOAD_MODULE in (row["command"] or "")
    text = f"the right owner: {has_owner}; the right command: {has_command}"
    return judged("", has_owner and has_command, text)


def _owner_of_a_neighbour(rig: Rig) -> Finding:
    """Only root can start a job as someone else, but one may be there already."""
    rows = accmon_cli.processes_on(accmon_cli.ask("--once"), rig.gpu)
    owners = {pid: _owner(pid) for pid, row in rows.items() if row["user"] is not None}
    others = {pid: uid for pid, uid in owners.items() if uid is not None and uid != os.getuid()}
    if not others:
        return skipped("", "needs root, or another user's job on the GPU")
    wrong = [pid for pid, uid in others.items() if rows[pid]["user"] != _user_name(uid)]
    return judged("", not wrong, f"{len(wrong)} of {len(others)} have the wrong owner")


def _require_another_user(words: list[str]) -> None:
    if os.geteuid() != 0:
        raise Skip("needs root")
    try:
        reply = run(Path(words[0]).name, words, uid=_NOBODY)
    except CommandError as error:
        raise Skip(f"as uid {_NOBODY}: {error}") from error
    if reply.status != 0:
        raise Skip(f"as uid {_NOBODY}, {Path(words[0]).name} fails: {describe(reply)}")


def _namespace() -> list[str]:
    """The words that run a command in a new PID namespace."""
    if not shutil.which("unshare"):
        raise Skip("needs the unshare command")
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # The shell stays as pid 1, which ignores signals that it has no handler for.
    words = ["unshare", *as_root, "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@"; exit', "sh"]
    reply = run("unshare", [*words, "true"])
    if reply.status != 0:
        raise Skip(f"no PID namespace can be made: {describe(reply)}")
    return words


def _last_descendant(pid: int) -> int:
    children = {status_number(each, "PPid"): each for each in _all_pids()}
    while pid in children:
        pid = children[pid]
    return pid


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _owner(pid: int) -> int | None:
    return status_number(pid, "Uid")


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
