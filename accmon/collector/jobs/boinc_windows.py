"""The two things that keep BOINC off a GPU only on Windows: service mode, and Remote Desktop."""

from accmon import system
from accmon.collector.jobs import boinc_files as files
from accmon.collector.jobs import boinc_xml as xml
from accmon.model.checks import BOINC_LACKS_GPU

_AS_SERVICE = (
    f"{BOINC_LACKS_GPU} a GPU, because it runs as a Windows service and so looks for none. "
    "Run BOINC's installer again, and turn Service Install off under Advanced."
)
_END_REMOTE_DESKTOP = (
    "Sign in at the machine itself, or set no_rdp_check to 1 in BOINC's cc_config.xml and "
    "restart it."
)
_IN_REMOTE_DESKTOP = (
    f"{BOINC_LACKS_GPU} a GPU, because it stops using them in a Remote Desktop session such as "
    f"this one. {_END_REMOTE_DESKTOP}"
)
_LIKE_REMOTE_DESKTOP = (
    f"{BOINC_LACKS_GPU} the GPU that it had, as happens during and after a Remote Desktop session, "
    f"or a switch to another user. {_END_REMOTE_DESKTOP}"
)


def obstacle(state: xml.State, tasks: list[xml.Result]) -> str | None:
    """The cause and the fix. None where a GPU task runs, or neither cause is seen."""
    if any(task.gpu and task.task_state == xml.EXECUTING for task in tasks):
        return None
    if system.service_runs("BOINC"):
        return _AS_SERVICE
    has_lost_one = bool(state.cuda_addresses) and any(
        task.lacks_gpu and "NVIDIA" in (task.gpu or "") for task in tasks
    )
    is_remote = system.session_is_remote()
    if not (has_lost_one or is_remote) or _ignores_remote_desktop():
        return None
    return _IN_REMOTE_DESKTOP if is_remote else _LIKE_REMOTE_DESKTOP


def _ignores_remote_desktop() -> bool:
    directory = files.data_directory()
    config = files.read(directory, "cc_config.xml") if directory else ""
    return "<no_rdp_check/>" in config or bool(xml.integer(config, "no_rdp_check"))
