"""How a reading is declared. Every output derives its columns, names and help from this."""

from typing import Any

from accmon.model.records import Declaration, Record

# A key ends in its unit. Longer suffixes come first.
UNITS = ("bytes_per_second", "bytes", "percent", "celsius", "watts", "joules", "hertz", "seconds")

REASONS = {
    "unsupported": "this device or driver does not report it",
    "denied": "this user may not read it",
    "error": "the driver returned an error",
    "timeout": "no answer came in time",
    "pending": "not measured yet",
    "off": "measured only with --gpm",
    "lost": "the device is lost",
    "asleep": "the device is asleep, and reading it would wake it",
    "no_samples": "the driver has no samples for it",
    "gone": "the process has ended, or is hidden from this user",
    "other_namespace": "the pid may belong to another PID namespace",
    "no_job": "no job is running",
    "no_metrics": "the job serves no metrics",
    "warming_up": "the job is still warming up",
    "not_answering": "the job's metrics server is not answering",
    "owner_hidden": "the owner is not visible to this user",
    "unmatched": "the runtime's rows cannot be matched to chips",
    "unreported": "the accmon that took this snapshot does not report it",
}


class Metric(Declaration):
    def __init__(self, title: str, help: str, only: str, counter: bool) -> None:
        self.title = title
        self.help = help
        self.only = only
        self.counter = counter

    def __set_name__(self, record: type[Record], key: str) -> None:
        self.key = key
        self.type = record.__annotations__[key]
        self.unit = next((unit for unit in UNITS if key.endswith("_" + unit)), "")

    def applies_to(self, kind: str) -> bool:
        return self.only in ("", kind)


def metric(title: str, help: str, *, only: str = "", counter: bool = False) -> Any:
    """Declare a reading that may be unknown. `only` names the one kind of device that has it."""
    return Metric(title, help, only, counter)


def metrics_of(record: type[Record]) -> dict[str, Metric]:
    return record.declarations


def unknown(record: type[Record], known: dict[str, Any], reason: str) -> dict[str, str]:
    """The `missing` entries for every reading of `record` that has no value in `known`."""
    return {key: reason for key in metrics_of(record) if known.get(key) is None}


def explain(reason: str | None) -> str:
    return REASONS.get(reason or "unreported", reason or "")
