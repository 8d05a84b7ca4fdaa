"""Which processes a signal may go to. The dialog that asks is in screens/signal.py."""

from collections.abc import Iterable

from accmon.model.metrics import explain
from accmon.model.snapshot import Process, Snapshot
from accmon.tui.screens.base import Page, bind

SIGNAL_KEY = bind("k,f9", "signal", "k signal")


def processes_of_job(whole: Snapshot | None, job_id: str | None) -> list[Process]:
    """Those on a device, after the launcher that would otherwise start them again.

    The top process of a scheduler's job, a container or a task is not the user's to end.
    """
    if whole is None or job_id is None:
        return []
    found = [each for each in whole.processes if each.job == job_id]
    job = next((each for each in whole.jobs if each.id == job_id), None)
    if job is None or job.kind != "process" or any(each.pid == job.pid for each in found):
        return found
    labels = (label.partition(" ") for each in found for label in each.parents)
    name = next((name for pid, _, name in labels if pid == str(job.pid)), None)
    if name is None or job.pid is None or job.started is None:
        return found
    command = f"{name} (the launcher)"
    return [Process(job.pid, "", "C", user=job.user, command=command, started=job.started), *found]


async def ask_to_signal(page: Page, processes: Iterable[Process], why_none: str) -> None:
    """Open the dialog, or say on the page why not."""
    targets = list({each.pid: each for each in processes}.values())
    unsure = next((each for each in targets if each.started is None), None)
    if not page.state.is_local:
        page.say("No signals: these are not this machine's live processes.")
    elif not page.state.may_signal:
        page.say("No signals: --readonly is on.")
    elif not targets:
        page.say(why_none)
    elif unsure:
        page.say(f"No signal for {unsure.pid}: {explain(unsure.missing.get('started'))}.")
    else:
        from accmon.tui.screens.signal import SignalDialog

        await page.app.push_screen(SignalDialog(targets), lambda outcome: page.say(outcome or ""))
