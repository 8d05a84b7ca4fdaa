"""A terminal monitor for GPUs and TPUs. The names in `__all__` are its whole Python API."""

# Importing `typing` for this would take longer than all the rest.
TYPE_CHECKING = False

__version__ = "0.3.0"
__all__ = [
    "AccmonError",
    "Backend",
    "Device",
    "Finding",
    "Host",
    "Instance",
    "Job",
    "JobReport",
    "Process",
    "Snapshot",
    "Timing",
    "Tracked",
    "Xid",
    "free_devices",
    "snapshot",
    "stream",
    "track",
]

if TYPE_CHECKING:
    from accmon.api import AccmonError, Tracked, free_devices, snapshot, stream, track
    from accmon.model.device import Device, Instance, Timing, Xid
    from accmon.model.job_report import JobReport
    from accmon.model.snapshot import Backend, Finding, Host, Job, Process, Snapshot
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'accmon' has no attribute {name!r}")
        from accmon import api
        from accmon.model import device, snapshot

        return next(getattr(each, name) for each in (api, snapshot, device) if hasattr(each, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
