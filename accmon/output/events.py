"""An event as a line of text, and as the object that scripts get."""

from msgspec import Struct

from accmon.model.events import KINDS, Event
from accmon.model.snapshot import SCHEMA
from accmon.model.text import clean
from accmon.model.times import Instant, instant, local

# It keeps a message within what every service takes, whatever a job or a host is called.
_LONGEST_TEXT = 800
_FAULT_KINDS = frozenset({"xid", "state", "hot"})
_KIND_WIDTH = max(map(len, KINDS))


class Notice(Struct, frozen=True):
    """An event as `accmon events` gives it out. The keys are public."""

    schema: int
    time: Instant
    simulated: bool
    host: str
    kind: str
    device: str | None
    job: str | None
    job_name: str | None
    user: str | None
    pid: int | None
    text: str
    exit_status: int | None

    @property
    def is_urgent(self) -> bool:
        return self.kind in _FAULT_KINDS or bool(self.exit_status)

    @property
    def message(self) -> str:
        """For a person who has no other context."""
        return _cut(clean(f"{'SIMULATED ' if self.simulated else ''}{self.host}: {self.text}"))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def notice_of(event: Event, simulated: bool) -> Notice:
    job = event.job
    return Notice(
        schema=SCHEMA,
        time=instant(event.time),
        simulated=simulated,
        host=event.host,
        kind=event.kind,
        device=event.device,
        job=job.id if job else None,
        job_name=_cut(job.name) if job else None,
        user=job.user if job else None,
        pid=job.pid if job else None,
        text=_cut(event.text),
        exit_status=job.exit_status if job and event.kind == "job_ended" else None,
    )


def line_of(event: Event, simulated: bool) -> str:
    return (
        f"{local(event.time)}  {event.kind:<{_KIND_WIDTH}}  {notice_of(event, simulated).message}"
    )
