"""Containers and pods as jobs, named from the files this user can read. No socket is asked."""

import os
import re
from functools import cache
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from accmon.collector.cgroups import Origin, origin_of
from accmon.collector.processes import TrackedProcess
from accmon.model.snapshot import Job
from accmon.system.files import list_directory, read_system, read_text, system_path
from accmon.system.job_ids import opaque_key

_MAX_BYTES = 4 << 20
_PODMAN_LIST = "containers/storage/overlay-containers/containers.json"


def job_of(process: TrackedProcess, origin: Origin) -> Job | None:
    if origin.container is None:
        return _job_without_cgroup(process)
    # From inside a container everything is in it, and saying so would name nothing.
    if origin.container == _own_container():
        return None
    top = process
    for ancestor in process.ancestors:
        if origin_of(ancestor.stat.pid) != origin:
            break
        top = ancestor
    if origin.pod:
        namespace, name = _pod_name(origin.pod) or (None, process.variables.get("HOSTNAME"))
        job = Job(f"pod:{origin.pod}", "pod", name or origin.pod[:8], project=namespace)
    else:
        id = origin.container
        job = Job(f"container:{id[:12]}", "container", _container_name(id, process) or id[:12])
    return replace(job, user=process.user, pid=top.stat.pid, started=top.started)


def _job_without_cgroup(process: TrackedProcess) -> Job | None:
    """Podman gives a container no cgroup of its own where its user has no systemd login."""
    if (monitor := _monitor_of(process)) is None:
        return None
    top = [process, *process.ancestors][process.ancestors.index(monitor)]
    ids = (word for word in monitor.arguments if re.fullmatch("[0-9a-f]{64}", word))
    key = next(ids, None) or opaque_key(top.stat.pid, top.stat.start_ticks)
    id, name = f"container:{key[:12]}", _name_from(monitor) or key[:12]
    return Job(id, "container", name, user=process.user, pid=top.stat.pid, started=top.started)


@cache
def _own_container() -> str | None:
    return origin_of(None).container


def _monitor_of(process: TrackedProcess) -> TrackedProcess | None:
    """Podman's monitor, whose command line everybody can read."""
    return next((each for each in process.ancestors if each.stat.name == "conmon"), None)


def _name_from(monitor: TrackedProcess) -> str | None:
    words = [part for word in monitor.arguments for part in word.split("=", 1)]
    return next((value for flag, value in pairwise(words) if flag in ("-n", "--name")), None)


def _container_name(id: str, process: TrackedProcess) -> str | None:
    monitor = _monitor_of(process)
    if monitor and id in monitor.arguments and (name := _name_from(monitor)):
        return name
    data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    config = f"docker/containers/{id}/config.v2.json"
    for text in (
        read_system(f"/var/lib/{config}", _MAX_BYTES),
        read_text(f"{data_home}/{config}", _MAX_BYTES),
    ):
        match _json(text):
            case {"Name": str(name)}:
                return name.lstrip("/")
    for text in (
        read_system(f"/var/lib/{_PODMAN_LIST}", _MAX_BYTES),
        read_text(f"{data_home}/{_PODMAN_LIST}", _MAX_BYTES),
    ):
        entries = _json(text)
        for entry in entries if isinstance(entries, list) else ():
            match entry:
                case {"id": found, "names": [str(name), *_]} if found == id:
                    return name
    return None


def _pod_name(uid: str) -> tuple[str, str] | None:
    """Its namespace and name, from the kubelet's log directory."""
    for entry in list_directory(system_path("/var/log/pods")):
        match entry.split("_"):
            case [namespace, name, found] if found == uid:
                return namespace, name
    return None


def _json(text: str | None) -> object:
    try:
        return msgspec.json.decode(text or "")
    except (msgspec.DecodeError, RecursionError):
        return None
