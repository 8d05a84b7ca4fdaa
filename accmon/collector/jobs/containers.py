"""Names of containers and pods, from the files that this user can read. No socket is asked."""

import os
import re
from itertools import pairwise

from accmon.collector.processes import TrackedProcess
from accmon.system.files import list_directory, read_system, read_text, system_path

_MAX_BYTES = 4 << 20
_PODMAN_LIST = "containers/storage/overlay-containers/containers.json"


def _json(text: str | None) -> object:
    # Imported late, since most machines run no container.
    import json

    try:
        return json.loads(text or "")
    except (ValueError, RecursionError):
        return None


def monitor_of(process: TrackedProcess) -> TrackedProcess | None:
    """Podman's monitor, whose command line everybody can read."""
    return next((each for each in process.ancestors if each.stat.name == "conmon"), None)


def name_from(monitor: TrackedProcess) -> str | None:
    words = [part for word in monitor.arguments for part in word.split("=", 1)]
    return next((value for flag, value in pairwise(words) if flag in ("-n", "--name")), None)


def id_from(monitor: TrackedProcess) -> str | None:
    """For a container that has no cgroup of its own."""
    return next((word for word in monitor.arguments if re.fullmatch("[0-9a-f]{64}", word)), None)


def container_name(id: str, process: TrackedProcess) -> str | None:
    monitor = monitor_of(process)
    if monitor and id in monitor.arguments and (name := name_from(monitor)):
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


def pod_name(uid: str) -> tuple[str, str] | None:
    """Its namespace and name, from the kubelet's log directory."""
    for entry in list_directory(system_path("/var/log/pods")):
        match entry.split("_"):
            case [namespace, name, found] if found == uid:
                return namespace, name
    return None
