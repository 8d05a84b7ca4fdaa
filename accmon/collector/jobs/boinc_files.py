"""BOINC's data directory, for when its RPC port does not answer.

Other users cannot list the slots, but can open a file in one by name.
"""

import os
import re
from collections.abc import Iterable

from accmon import system
from accmon.collector.jobs import boinc_xml as xml
from accmon.collector.processes import ProcessTable, TrackedProcess
from accmon.system.files import read_system, read_text, system_path

_INIT_DATA_BYTES = 1 << 20
_SETUP_KEY = r"SOFTWARE\Space Sciences Laboratory, U.C. Berkeley\BOINC Setup"


def is_client(process: system.Stat) -> bool:
    return process.name in ("boinc", "boinc_client")


def data_directory(processes: Iterable[TrackedProcess] = ()) -> str | None:
    """`processes` may descend from a client that runs somewhere unusual."""
    candidates = [os.environ.get("ACCMON_BOINC_DIR")]
    for client in (each for one in processes for each in one.ancestors if is_client(each.stat)):
        words = client.arguments
        candidates.append(system.working_folder(client.stat.pid))
        candidates.append(words[words.index("--dir") + 1] if "--dir" in words[:-1] else None)
    for line in (read_system("/etc/boinc-client/config.properties") or "").splitlines():
        if line.startswith("data_dir="):
            candidates.append(line.partition("=")[2].strip())
    candidates += [system_path("/var/lib/boinc"), system_path("/var/lib/boinc-client")]
    if system.IS_WINDOWS:
        candidates.append(system.registry_text(_SETUP_KEY, "DATADIR"))
        candidates.append(os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "BOINC"))
    return next((c for c in candidates if c and os.path.isfile(f"{c}/client_state.xml")), None)


def read(directory: str, name: str) -> str:
    return read_text(f"{directory}/{name}", xml.MAX_BYTES) or ""


def slot_facts(directory: str, task: xml.Result) -> tuple[int | None, str, int | None]:
    """The CUDA ordinal that a task was given, the GPU's type, and the client's pid."""
    text = read_text(f"{directory}/slots/{task.slot}/init_data.xml", _INIT_DATA_BYTES) or ""
    if xml.value(text, "result_name") != task.name:
        return None, "", None
    ordinal = xml.integer(text, "gpu_device_num")
    ordinal = ordinal if ordinal is not None and ordinal >= 0 else None
    return ordinal, xml.value(text, "gpu_type"), xml.integer(text, "client_pid")


def started_tasks(directory: str, state: xml.State, table: ProcessTable) -> list[xml.Result]:
    """The files name no pid, so each task is looked for among its client's children."""
    started = [each for each in state.results.values() if each.task_state is not None]
    facts = [slot_facts(directory, task) for task in started]
    # The files outlive the client, and its pid may have been reused.
    clients = {pid for *_, pid in facts if pid and (c := system.stat(pid)) and "boinc" in c.name}
    stats = filter(None, map(system.stat, system.all_pids() if clients else ()))
    children = [k for stat in stats if stat.parent in clients and (k := table.get(stat.pid))]
    return [
        task._replace(
            pid=_pid_of(directory, task, started, children),
            gpu=None if ordinal is None else f"{kind or 'NVIDIA'} GPU",
            ordinals=() if ordinal is None else (ordinal,),
        )
        for task, (ordinal, kind, client) in zip(started, facts, strict=True)
        if client in clients
    ]


def _pid_of(
    directory: str, task: xml.Result, tasks: list[xml.Result], children: list[TrackedProcess]
) -> int | None:
    slot = os.path.realpath(f"{directory}/slots/{task.slot}")
    pids = [child.stat.pid for child in children]
    for pid in pids:
        if os.path.normcase(system.working_folder(pid) or "") == os.path.normcase(slot):
            return pid
    # Every BOINC application locks a file in its slot.
    if (locker := system.holder_of_lock(f"{slot}/boinc_lockfile")) in pids:
        return locker
    folder = f"projects/{project_folder(task.url)}/"
    runners = [child.stat.pid for child in children if folder in (child.command or "")]
    peers = [each for each in tasks if each.url == task.url and each.task_state == xml.EXECUTING]
    return runners[0] if len(runners) == 1 and peers == [task] else None


def project_folder(url: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", url.partition("://")[2] or url).rstrip("_")
