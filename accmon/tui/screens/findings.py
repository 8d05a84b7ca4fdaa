"""Every finding and fault in full, for when a page has room only for their starts."""

from collections.abc import Iterator

from accmon.accounts.hosts import HostState
from accmon.model.text import clean
from accmon.output import phrases
from accmon.output.job_columns import job_differences, job_title_with_name
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.tui.drawing.notes import Note
from accmon.tui.screens.documents import WIDEST_PROSE, DocumentPage


def _notes_of(host_state: HostState) -> Iterator[Note]:
    if reason := notes.outage(host_state):
        yield reason, BAD
    if (latest := host_state.latest) is None:
        return
    yield from notes.of_devices(latest.devices)
    jobs = [job for job in latest.jobs if job.findings or job.detail]
    told = job_differences(latest) if jobs else {}
    for job in jobs:
        whose = " ".join(filter(None, (job.user, job_title_with_name(job), told.get(job.id))))
        for text in filter(None, (job.detail, *(each.summary for each in job.findings))):
            yield clean(f"{whose}: {text}"), WARN
    yield from ((text, WARN) for text in phrases.host_notes(latest))


class FindingsScreen(DocumentPage):
    IS_TAB = False

    def content(self, width: int, height: int) -> list[Line]:
        drawn: list[Line] = []
        for host_state in self.state.shown_watches:
            found = sorted(_notes_of(host_state), key=notes.gravest_first)
            if found and not self.state.host_state:
                drawn += [EMPTY, span(f" {clean(host_state.host)}", TITLE)]
            for text, style in found:
                drawn += [EMPTY, *lines.paragraph(text, min(width, WIDEST_PROSE), style)]
        nothing = "No finding or fault has been seen. The Doctor tab checks the setup."
        return drawn or [EMPTY, *lines.paragraph(nothing, width, DIM)]
