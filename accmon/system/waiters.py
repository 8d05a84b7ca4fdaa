"""Who waits for devices, and in which place, for the collector, `queue` and the waiters."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from accmon import system
from accmon.formatting import units
from accmon.formatting.text import shorten
from accmon.formatting.words import ordinal, plural
from accmon.model.snapshot import Job
from accmon.model.times import instant
from accmon.system.claims import ARRIVING, ClaimOwner, Claims, WaitingRun, seconds_of
from accmon.system.job_ids import opaque_key
from accmon.system.job_names import job_name
from accmon.system.run_arguments import command_text, run_arguments

# The name of a run whose command line cannot be read from here.
_UNSEEN_NAME = "accmon run"
_LONGEST_NAME = 256
_MOST_USERS_NAMED = 3


class Waiter(Struct, frozen=True):
    ticket: int
    # None for one of accmon 0.2.
    notice: WaitingRun | None
    depth: int
    # The ids of the devices that it is in line for. None are, while it is passed over.
    device_ids: frozenset[str]
    # 1 more than the number of earlier waiters for any of those.
    position: int | None

    def process(self) -> system.Stat | None:
        """That of its `accmon run`, unless that is hidden or in another container."""
        stat = system.stat(self.notice.process.pid) if self.notice else None
        return stat if stat and self.notice and self.notice.process.is_process(stat) else None

    @property
    def since_boot(self) -> float:
        """When it began to wait."""
        return seconds_of(self.ticket)

    def asked_for(self, kind: str) -> str:
        """`kind` is such as "GPU"."""
        if not (notice := self.notice):
            return f"some {kind}s"
        devices, size = plural(notice.count, kind), units.size(notice.memory_bytes)
        if not notice.memory_bytes:
            return devices
        return f"{size} of {devices}" if notice.share else f"{devices} with {size} to spare"

    def as_job(self, kind: str, boot_time: float) -> Job:
        """All that is known without its process."""
        detail = f"waits for {self.asked_for(kind)}"
        if self.position is None:
            detail += ", but is stopped, or can use none just now"
        return Job(
            f"process:waiting-{opaque_key(self.ticket, self.depth)}",
            "process",
            _UNSEEN_NAME,
            started=instant(boot_time + self.since_boot),
            state="waiting",
            detail=detail,
            queue_position=self.position,
        )


def read_waiters(claims: Claims, device_ids: Sequence[str]) -> list[Waiter]:
    """The earliest first."""
    notices = {(each.ticket, each.process.depth): each for each in claims.notices(WaitingRun)}
    lines: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
    # One that has yet to learn which devices there are may want any.
    for ticket in claims.tickets(ARRIVING, 0):
        lines[ticket, 0] = {ARRIVING, *device_ids}
    for depth in {0, *(depth for _, depth in notices)}:
        for id in device_ids:
            for ticket in claims.tickets(id, depth):
                lines[ticket, depth].add(id)
    waiters = []
    earlier: Counter[tuple[int, frozenset[str]]] = Counter()
    for ticket, depth in sorted({*lines, *notices}):
        ids = frozenset(lines[ticket, depth])
        before = sum(count for (at, its), count in earlier.items() if at == depth and its & ids)
        earlier[depth, ids] += 1
        notice = notices.get((ticket, depth))
        waiters.append(Waiter(ticket, notice, depth, ids, before + 1 if ids else None))
    return waiters


def place_in_words(ticket: int, waiters: Sequence[Waiter]) -> str | None:
    """Such as "3rd in line, after ml02 and ml05". None while it is passed over."""
    own = next((each for each in waiters if each.ticket == ticket), None)
    if own is None or own.position is None:
        return None
    place = f"{ordinal(own.position)} in line"
    earlier = [
        each
        for each in waiters
        if each.ticket < ticket and each.depth == own.depth and each.device_ids & own.device_ids
    ]
    if not earlier:
        return place
    ids = [system.user_id(stat.pid) if (stat := each.process()) else None for each in earlier]
    users = [id for id in dict.fromkeys(ids) if id is not None][:_MOST_USERS_NAMED]
    names = list(map(system.user_name, users))
    if not names:
        return place
    if not set(ids) <= set(users):
        names.append("others")
    listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    runs = "" if len(earlier) == len(users) else f"{len(earlier)} runs of "
    return f"{place}, after {runs}{listed}"


def name_of_run(arguments: Sequence[str]) -> str | None:
    """From those of an `accmon run`, with their secrets hidden."""
    run = run_arguments(arguments)
    return shorten(run.name or job_name(run.command), _LONGEST_NAME) if run else None


def own_command(arguments: Sequence[str], user_id: int | None) -> str | None:
    """From those of an `accmon run` of that user, with their secrets hidden."""
    run = run_arguments(arguments) if user_id == system.own_user_id() else None
    return command_text(run.command) if run else None


def unseen_claim(owner: ClaimOwner) -> Job:
    """The job of a claim whose command cannot be found."""
    id = f"process:claim-{opaque_key(owner.pid, owner.start_ticks)}"
    detail = "its command has left processes running, is in another container, or is hidden"
    return Job(id, "process", _UNSEEN_NAME, detail=detail, missing={"verdict": "gone"})
