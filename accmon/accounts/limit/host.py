"""What the host's readings show of a job whose devices have time to spare.

One busy core shows nothing by itself: a CUDA program spins while it waits for its device.
"""

from collections.abc import Sequence
from typing import NamedTuple

from accmon.accounts.findings.rule_input import SATURATED_PERCENT
from accmon.accounts.limit.readings import Diagnosis, HostReadings, ThreadUse
from accmon.accounts.limit.use import JobUse, mean
from accmon.accounts.limit.wording import in_words

# Of a thread's time.
_AT_WORK_PERCENT = 5
_LONG_WAIT_PERCENT = 45
# Of its main thread's stacks.
_MOSTLY_PERCENT = 60
_SELDOM_PERCENT = 20
# Of a cgroup's periods.
_THROTTLED_PERCENT = 50
# Of a device's time. The gaps between a healthy job's steps come to less.
_SPARE_PERCENT = 25
# Bytes a second. A job that writes less than this is only logging, so its disk waits are reads.
_LOGGING_BYTES = 1 << 20

_SLOW_STORAGE = Diagnosis(
    "input",
    "waiting for its data, from slow storage",
    "the data on a faster or a local disk, or in fewer and larger files",
)


class Workers(NamedTuple):
    """The loader workers that are at work, and their mean shares of the time."""

    number: int
    cpu_percent: float
    queue_percent: float
    disk_percent: float = 0

    @property
    def busy_percent(self) -> float:
        return self.cpu_percent + self.queue_percent + self.disk_percent


def workers_of(use: JobUse, host: HostReadings) -> Workers | None:
    """The loader's workers as `host` measured them, or else the busiest rank's in the snapshots."""
    if threads := host.loader_workers:
        return _mean_of([each for each in threads if _busy(each) >= _AT_WORK_PERCENT] or threads)
    found = [
        Workers(
            stats.most_loader_workers,
            stats.loader_cpu_sum / stats.cpu_samples,
            stats.loader_queue_sum / stats.cpu_samples,
        )
        for each in use.devices
        if (stats := each.stats).most_loader_workers
    ]
    return max(found, key=lambda each: each.busy_percent, default=None)


def _mean_of(threads: Sequence[ThreadUse]) -> Workers:
    return Workers(
        len(threads),
        mean(each.cpu_percent for each in threads),
        mean(each.queue_percent or 0 for each in threads),
        mean(each.disk_percent or 0 for each in threads),
    )


def _busy(thread: ThreadUse) -> float:
    return thread.cpu_percent + (thread.queue_percent or 0) + (thread.disk_percent or 0)


def waits_in_collective(use: JobUse, host: HostReadings) -> Diagnosis | None:
    waiting = [each for each in host.stacks if each.collective_percent >= _MOSTLY_PERCENT]
    odd = [each for each in host.stacks if each.collective_percent <= _SELDOM_PERCENT]
    # A barrier in which all wait for their devices is no more than a synchronize.
    if not waiting or (not odd and use.working_percent >= _MOSTLY_PERCENT):
        return None
    if not odd:
        advice = "the ranks on other hosts, and the network between them (NCCL_DEBUG=INFO)"
        return Diagnosis("waiting", "waiting in a collective", f"checking {advice}")
    if len(odd) > 1:
        advice = "finding what keeps the ranks that are outside the collective"
        return Diagnosis("waiting", f"waiting for {len(odd)} of its ranks", advice)
    who = f"pid {odd[0].pid}" if odd[0].rank is None else f"rank {odd[0].rank}"
    advice = f"finding what keeps {who} from the collective that the others are in"
    return Diagnosis("waiting", f"waiting for {who}", advice)


def waits_for_data(use: JobUse, host: HostReadings) -> Diagnosis | None:
    workers = workers_of(use, host)
    # A worker rests once its queue is full, so one that never rests is being waited for.
    is_saturated = workers is not None and workers.busy_percent >= SATURATED_PERCENT
    if host.stacks:
        loading = max(each.loader_percent for each in host.stacks)
        # The device works on while the next batch is fetched, so that must explain its rests.
        needed = max((100 - use.working_percent) / 2, _SPARE_PERCENT) if use.is_measured else 80
        if loading < (_SELDOM_PERCENT / 2 if is_saturated else needed):
            return None
    elif not is_saturated:
        return None
    if workers is None:
        return Diagnosis("input", in_words("input"), _advice_without_workers(host))
    if workers.disk_percent >= _LONG_WAIT_PERCENT:
        return _SLOW_STORAGE
    # Not every kernel counts all of a throttled thread's wait as one for a core.
    if _is_throttled(host) or (is_saturated and workers.queue_percent >= _LONG_WAIT_PERCENT):
        summary = "waiting for its data, as its loader workers wait for cores"
        return Diagnosis("cpu", summary, f"{_more_cores(host)}; more workers would not help")
    if not is_saturated:
        advice = "finding what its workers wait for: they mostly sleep, as on a network or a lock"
    elif host.free_cores is None:
        advice = "more loader workers, if there are cores for them, or less work for each sample"
    elif host.free_cores >= 1:
        advice = "more loader workers"
    else:
        advice = "less work for each sample, or more cores and more loader workers"
    return Diagnosis("input", in_words("input"), advice)


def _advice_without_workers(host: HostReadings) -> str:
    if host.main_threads and (_mean_of(host.main_threads).disk_percent >= _LONG_WAIT_PERCENT):
        return "the data on a faster or a local disk, and loader workers (num_workers)"
    if host.loader_workers is None:
        return "more loader workers, or less work for each sample"
    return "loader workers (num_workers): it loads its data in its main thread"


def waits_for_host(use: JobUse, host: HostReadings) -> Diagnosis | None:
    """Blame the main thread or its storage, for a job that waits for no loader or collective."""
    spare = _spare_percent(use)
    if spare < _SPARE_PERCENT or not host.main_threads:
        return None
    main = _mean_of(host.main_threads)
    if host.stacks and max(each.save_percent for each in host.stacks) >= spare / 3:
        advice = "looking again once it has saved; or saving less often, or to a faster disk"
        return Diagnosis("unknown", "saving a checkpoint for much of the time", advice)
    written = host.write_bytes_per_second
    if main.disk_percent >= spare / 2 and written is not None and written < _LOGGING_BYTES:
        return _SLOW_STORAGE
    # It cannot be waiting for a device that rests, so at least this much is work of its own.
    own_percent = main.cpu_percent + main.queue_percent - (100 - spare)
    if own_percent < spare / 2 or not _stacks_allow_own_work(host, spare):
        return None
    lacks_cores = _is_throttled(host) or main.queue_percent >= _LONG_WAIT_PERCENT
    # Its devices' utilisation if it never waited for a core. Cores are the cause if that is high.
    with_whole_core = (100 - spare) * (1 + main.queue_percent / max(main.cpu_percent, 1))
    if lacks_cores and with_whole_core >= 100 - _SPARE_PERCENT:
        return Diagnosis("cpu", "waiting for CPU cores", _more_cores(host))
    if not host.stacks:
        # Its main thread may be loading its data.
        return None
    summary = "waiting for its own main thread"
    if mean(each.own_code_percent for each in host.stacks) >= _MOSTLY_PERCENT:
        advice = "moving the work of its busiest lines to the device, or out of the loop"
    else:
        advice = "larger batches, torch.compile or CUDA graphs, so that each call does more"
    if lacks_cores:
        summary += ", which also waits for a core"
        advice += f"; then {_more_cores(host)}"
    return Diagnosis("cpu", summary, advice)


def _stacks_allow_own_work(host: HostReadings, spare: float) -> bool:
    """False if a loader, collective, checkpoint or sync explains much of the spare time."""
    for each in host.stacks:
        other_waits = each.loader_percent + each.collective_percent + each.save_percent
        if other_waits >= spare / 3 or 100 - other_waits - each.synchronize_percent < spare / 2:
            return False
    return True


def _spare_percent(use: JobUse) -> float:
    """The share of the time in which its devices surely did no work, for any job."""
    if not use.is_measured:
        return 0
    percents = [(each.percent or 0) + each.others_percent for each in use.devices]
    # The layers of one process's model may take turns on them.
    return 100 - (sum(percents) if len(use.pids) < len(percents) else max(percents))


def _is_throttled(host: HostReadings) -> bool:
    return (host.throttled_percent or 0) >= _THROTTLED_PERCENT


def _more_cores(host: HostReadings) -> str:
    if _is_throttled(host):
        return "a higher CPU limit for its container or job"
    has = f" (it may use {host.allowed_cores:g})" if host.allowed_cores else ""
    return f"more cores{has}, or less other work on them"
