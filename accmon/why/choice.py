"""Which jobs `accmon why` is asked about."""

from accmon import system
from accmon.errors import Failure
from accmon.model import secrets
from accmon.model.snapshot import Job, Snapshot
from accmon.output.wording import device_noun, job_title_with_name, why_no_device
from accmon.why.answer import rows_of
from accmon.why.processes import ProcessTree

_OTHERS_NAMED = 5


def jobs_of_caller(snapshot: Snapshot) -> list[Job]:
    """The caller's compute jobs, so no browser or desktop. Raises Failure if there is none."""
    computing = [
        (job, rows)
        for job in snapshot.jobs
        if (rows := [row for row in rows_of(job, snapshot) if row.type != "G"])
    ]
    user = system.user_name(system.own_user_id())
    if own := [
        job
        for job, rows in computing
        if snapshot.simulated or user in (job.user, *(row.user for row in rows))
    ]:
        return own
    if not snapshot.devices:
        raise Failure("\n".join(why_no_device(snapshot)))
    noun = device_noun({device.kind for device in snapshot.devices})
    lines = [f"no job of yours is seen on a {noun}. To start one: accmon why -- COMMAND"]
    for job, rows in computing[:_OTHERS_NAMED]:
        lines.append(f"  accmon why {rows[0].pid}  for {job_title_with_name(job)} of {job.user}")
    raise Failure("\n".join(lines))


def jobs_of_pid(pid: int, snapshot: Snapshot) -> list[Job]:
    """The job that the process is part of, or else the jobs that it has started.

    A process on no device is a job of its own, since its stacks show what it does instead.
    """
    pids = {job: {row.pid for row in rows_of(job, snapshot)} for job in snapshot.jobs}
    if found := [job for job, own in pids.items() if pid in own or pid == job.pid]:
        return found
    process = None if snapshot.simulated else system.process_of_thread(pid) or pid
    if not process or not (stat := system.stat(process)):
        raise Failure(f"there is no process {pid}, or it is hidden from this user")
    tree = ProcessTree()
    # A terminal may draw on a device, and a job that it has started is no part of it.
    computing = {row.pid for row in snapshot.processes if row.type != "G"}
    for relatives in tree.family([process]), tree.ancestors(process):
        among = computing.intersection(relatives)
        if found := [job for job, own in pids.items() if own & among]:
            return found
    return [Job(f"process:pid-{process}", "process", secrets.hide(stat.name), pid=process)]
