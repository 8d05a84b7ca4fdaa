"""What one of the doctor's checks is given, and what it returns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from accmon.model.snapshot import Snapshot

Status = Literal["fail", "warn", "note", "skip", "pass"]
GRAVEST_FIRST: tuple[Status, ...] = ("fail", "warn", "note", "skip", "pass")

# What a result says to the question "will a job start on these devices?":
#   ran      a computation ran there, which outweighs whatever was only inferred
#   starts   what a job needs first was seen to work
#   stops    a job fails there; if that leaves no device, the check has failed
#   in_use   another job has them, which is no fault of the machine
#   unknown  it cannot be told
Effect = Literal["ran", "starts", "stops", "in_use", "unknown"]


class Fix(Struct, frozen=True):
    """A fix that depends on where the user is. A text for that place replaces `text`."""

    text: str
    needs_root: bool = False
    in_container: str | None = None
    in_slurm_job: str | None = None
    on_wsl: str | None = None
    on_windows: str | None = None


class Result(Struct, frozen=True):
    status: Status
    # What was seen, and then why it matters. The doctor's answer quotes the first sentence.
    summary: str
    fix: Fix | str | None = None
    effect: Effect | None = None
    # The ids of the devices that `effect` is about. A card that no driver lists has none.
    devices: tuple[str, ...] = ()
    # Words that go before `summary`, and are said once for several results, as in "In ~/venv, ".
    lead: str = ""


def in_words(results: Iterable[Result]) -> str:
    parts, lead = [], ""
    for result_lead, summary in dict.fromkeys((each.lead, each.summary) for each in results):
        parts.append(summary if result_lead == lead else result_lead + summary)
        lead = result_lead
    return " ".join(parts)


class Request(Struct, frozen=True, kw_only=True):
    """What the user has asked the doctor to do on this machine."""

    # A reading of time.monotonic(), by which trials must end.
    deadline: float
    # The ids of the devices that --device leaves.
    devices: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    python: str | None = None
    may_try: bool = False
    may_wake: bool = False


# One result, or one for each thing that was looked at. None where the check does not apply.
# A check that raises OSError is reported as not made, with the reason.
Outcome = Result | Iterable[Result] | None
Check = Callable[[Snapshot], Outcome]
MachineCheck = Callable[[Snapshot, Request], Outcome]
ProcessCheck = Callable[[Snapshot, int], Outcome]


class Checks(Struct, frozen=True):
    """Checks by their public ids. All the results for one id are joined, whoever gave them."""

    # These need only a snapshot, and so also work on another host or a recording.
    of_snapshot: Mapping[str, Check] = {}
    of_this_machine: Mapping[str, MachineCheck] = {}
    of_process: Mapping[str, ProcessCheck] = {}
    # These may run a program, and take until the request's deadline.
    trials: Mapping[str, MachineCheck] = {}
    # Of those that look at this machine or a process, the ids that are made beyond Linux too.
    portable: Collection[str] = ()


def as_root(text: str) -> Fix:
    """For what only the host's administrator can do."""
    return Fix(text, needs_root=True)
