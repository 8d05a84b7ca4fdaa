"""--host: runs the doctor on each host, and joins the reports. What a host sends is untrusted."""

import json
import re
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from accmon import log
from accmon.doctor.report import Answer, DoctorReport, Entry, gravest_first, safe_to_paste
from accmon.doctor.results import GRAVEST_FIRST, Status
from accmon.errors import UsageError
from accmon.hostnames import compress
from accmon.model import secrets
from accmon.model.snapshot import SCHEMA
from accmon.model.text import clean
from accmon.sources import ssh_command
from accmon.system import programs, tasks

_TRY_SSH = "See whether `ssh HOST accmon doctor` works."
_UPGRADE = "Upgrade accmon there."
_MOST_CHECKS = 200
_LONGEST_TEXT = 4000
_GRACE_SECONDS = 1.0


class _SentEntry(Struct, frozen=True):
    id: str
    status: str
    summary: str
    fix: str | None = None


class _SentAnswer(Struct, frozen=True):
    can_start: bool | None


class _Sent(Struct, frozen=True):
    schema: int
    checks: tuple[_SentEntry, ...]
    simulated: bool = False
    # accmon 0.1 gives none.
    answer: _SentAnswer | None = None


class HostReport(Struct, frozen=True):
    can_start: bool | None
    entries: tuple[Entry, ...]
    simulated: bool = False

    @property
    def is_in_use(self) -> bool:
        """Whatever else keeps a job from starting is a failure."""
        return self.can_start is False and not any(each.is_alarm for each in self.entries)


def examine(
    hosts: list[str], words: list[str], remote_command: str | None, seconds: float
) -> DoctorReport:
    """`words` are the options for each host's doctor, and `seconds` is how long it may take."""
    reports: dict[str, HostReport] = {}

    def visit(share: list[str]) -> None:
        for host in share:
            reports[host] = _ask(host, ["doctor", "--json", *words], remote_command, seconds)

    count = ssh_command.MOST_LOGINS_AT_ONCE
    shares = [hosts[start::count] for start in range(min(count, len(hosts)))]
    visitors = [tasks.Task("doctor over ssh", partial(visit, share)) for share in shares]
    for visitor in visitors:
        visitor.start()
    for visitor, share in zip(visitors, shares, strict=True):
        visitor.wait(len(share) * (seconds + _GRACE_SECONDS))
        if isinstance(outcome := visitor.outcome, tasks.Failed):
            for host in share:
                reports.setdefault(host, _unexamined(host, f"running ssh {outcome.what_happened}"))
    return joined({host: reports[host] for host in hosts})


def _ask(host: str, words: list[str], remote_command: str | None, seconds: float) -> HostReport:
    command = ssh_command.build(host, words, remote_command)
    try:
        finished = programs.run(command, ssh_command.variables(), seconds)
    except OSError as error:
        log.exception("running ssh", error)
        return _unexamined(host, f"cannot run ssh: {error.strerror}")
    # A login script may print anything, and need not end its last line.
    if (start := finished.stdout.rfind('{"schema"')) >= 0:
        return parse(host, finished.stdout[start:].partition("\n")[0])
    if finished.status is None:
        return _unexamined(host, f"no answer for {seconds:.0f} s")
    if ssh_command.drop_refused_option(command, finished.stderr):
        return _ask(host, words, remote_command, seconds)
    said = finished.last_error_line
    if finished.status == UsageError.status and "unrecognized arguments" in said:
        return _unexamined(host, f"its accmon is too old for these options ({said})", _UPGRADE)
    if finished.status == UsageError.status and said.startswith("accmon: "):
        return _unexamined(host, said.removeprefix("accmon: "), "Give options that suit that host.")
    known = ssh_command.known_failure(finished.status, said)
    return _unexamined(host, known or said or f"exit status {finished.status}")


def _unexamined(host: str, reason: str, fix: str = _TRY_SSH) -> HostReport:
    # Without the host's name, the same trouble on several hosts is said once.
    reason = re.sub(rf"(host |hostname |@){re.escape(host)}(?=[: ])", r"\1HOST", reason).rstrip(".")
    return HostReport(None, (Entry("driver", "fail", _text(f"Not examined: {reason}."), fix),))


def parse(host: str, line: str) -> HostReport:
    try:
        # msgspec's own parser refuses a lone surrogate.
        sent = msgspec.convert(json.loads(line), _Sent)
    except (ValueError, RecursionError) as error:
        return _unexamined(host, f"it sent something unreadable ({error})")
    if sent.schema > SCHEMA or not 0 < len(sent.checks) <= _MOST_CHECKS:
        return _unexamined(host, "it sent a report that this accmon cannot read")
    if sent.answer is None:
        return _unexamined(host, "its accmon is too old to try whether a job starts", _UPGRADE)
    entries = [
        Entry(
            clean(each.id[:40]),
            _status(each.status),
            # accmon 0.2 quotes a framework's error with its secrets.
            _text(secrets.hide(each.summary)),
            each.fix and _text(each.fix),
        )
        for each in sent.checks
    ]
    return HostReport(sent.answer.can_start, tuple(entries), sent.simulated)


def _status(text: str) -> Status:
    """One from a newer accmon is no pass."""
    return next((each for each in GRAVEST_FIRST if each == text), "note")


def _text(text: str) -> str:
    return safe_to_paste(text[:_LONGEST_TEXT])


def joined(reports: dict[str, HostReport]) -> DoctorReport:
    """Each distinct entry once, with its hosts."""
    hosts_of: dict[Entry, list[str]] = {}
    for host, report in reports.items():
        for entry in dict.fromkeys(report.entries):
            hosts_of.setdefault(entry, []).append(host)
    entries = [replace(entry, hosts=tuple(hosts)) for entry, hosts in hosts_of.items()]
    answers = {
        (False, False): "A job cannot start on {}.",
        (False, True): "In use, with no fault found: {}.",
        (None, False): "Whether a job can start could not be checked on {}.",
        (True, False): "A job can start on {}.",
    }
    by_answer = {
        key: hosts
        for key in answers
        if (hosts := [h for h, each in reports.items() if (each.can_start, each.is_in_use) == key])
    }
    summary = " ".join(answers[key].format(compress(hosts)) for key, hosts in by_answer.items())
    can_start, _ = next(iter(by_answer))
    simulated = any(each.simulated for each in reports.values())
    return DoctorReport(SCHEMA, simulated, Answer(can_start, summary, None), gravest_first(entries))
