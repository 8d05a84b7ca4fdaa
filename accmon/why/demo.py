"""Made-up threads, stacks and server figures for `--demo`. The real rule judges them."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from accmon.accounts.limit.readings import HostReadings, ServerReadings, ThreadUse
from accmon.model.snapshot import Job, Process
from accmon.why.answer import Gathered
from accmon.why.places import Group, locations_of
from accmon.why.processes import ProcessInfo
from accmon.why.sampler import NoStacks
from accmon.why.stacks import Frame, ProcessStacks, Stack, Thread

_FOLDER = "/home/ml/project"
_TORCH = "/opt/conda/lib/python3.12/site-packages/torch"
_NEXT = Frame("__next__", f"{_TORCH}/utils/data/dataloader.py", 725)
_CALL = Frame("_call_impl", f"{_TORCH}/nn/modules/module.py", 1762)
_SOURCES = {
    41: "for batch in loader",
    43: "loss = model(batch)",
    44: "loss.backward()",
    47: "losses.append(loss.item())",
}
# Each is a share of the samples, a line of the job's script, and the frames under that.
_TRAINING = (58, 47, ()), (26, 44, (_CALL,)), (15, 43, (_CALL,)), (1, 41, (_NEXT,))
# A device with time to spare is seldom waited for in `item()`.
_LAUNCHING = (51, 44, (_CALL,)), (42, 43, (_CALL,)), (6, 47, ()), (1, 41, (_NEXT,))
_STARVED = (73, 41, (_NEXT,)), (18, 47, ()), (9, 44, (_CALL,))
_DECODING = Counter[Stack]({(Frame("__getitem__", f"{_FOLDER}/data.py", 17),): 91, (): 9})
_SATURATED_PERCENT = 85
_QUIET_SERVER, _BUSY_SERVER = ServerReadings(96, 0, 0, 4), ServerReadings(412, 8, 0, 61)
_NOT_SIMULATED = NoStacks("unsupported", "none are simulated for this job")


class SimulatedProbe:
    """It stands in for a `Probe`. The loader's workers are those that the snapshots tell of."""

    family = ()

    def __init__(self, job: Job, rows: Sequence[Process]) -> None:
        self._job, self._rows, self._with_stacks = job, {row.pid: row for row in rows}, False

    def sample_stacks(self, *_: object) -> None:
        self._with_stacks = True

    def poll(self) -> None:
        pass

    stop = close = poll

    def gathered(self) -> Gathered:
        rows, cpu_percent = self._rows.values(), 0 if self._job.limit == "idle" else 99
        threads = tuple(ThreadUse(row.pid, cpu_percent, 0, 0) for row in rows)
        server = _QUIET_SERVER if self._job.limit == "requests" else _BUSY_SERVER
        found = Gathered(
            HostReadings(threads, throttled_percent=0, allowed_cores=16, free_cores=12),
            server if self._job.server else None,
        )
        if not self._with_stacks:
            return found
        words = (word for row in rows for word in (row.command or "").split())
        if script := next((word for word in words if word.endswith(".py")), None):
            return self._with_lines_of(script, found)
        return replace(found, no_stacks=_NOT_SIMULATED)

    def _with_lines_of(self, script: str, found: Gathered) -> Gathered:
        loaders = [row.loader for row in self._rows.values() if row.loader]
        is_starved = any(each.cpu_percent >= _SATURATED_PERCENT for each in loaders)
        is_busy = self._job.limit != "unknown"
        samples = Counter[Stack]()
        for count, line, under in _STARVED if is_starved else _TRAINING if is_busy else _LAUNCHING:
            samples[(Frame("train", f"{_FOLDER}/{script}", line), *under)] = count
        ranks = {pid: ProcessStacks(pid, [Thread(True, samples)]) for pid in self._rows}
        pids = range(max(ranks) + 1, max(ranks) + 1 + loaders[0].workers) if is_starved else ()
        workers = [ProcessStacks(pid, [Thread(True, _DECODING)]) for pid in pids]
        where = locations_of(ranks, workers, dict.fromkeys(ranks, ProcessInfo(folder=_FOLDER)))
        stacks = tuple(each.main_stack(None) for each in ranks.values())
        return replace(
            found,
            host=found.host and replace(found.host, stacks=stacks),
            locations=replace(where, groups=tuple(map(_with_sources, where.groups))),
        )


def _with_sources(group: Group) -> Group:
    spots = (replace(each, source=_SOURCES.get(each.place.line or 0)) for each in group.spots)
    return Group(group.name, tuple(spots))
