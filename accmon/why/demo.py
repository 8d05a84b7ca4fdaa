"""The costly readings of a simulated job, whose pids are nobody's. The real rule judges them."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from accmon.accounts.limit.readings import HostReadings, ServerReadings, ThreadUse
from accmon.model.snapshot import Job, Process
from accmon.why.answer import Gathered
from accmon.why.places import Group, whereabouts_of
from accmon.why.processes import Traits
from accmon.why.sampler import NoStacks
from accmon.why.stacks import Frame, ProcessStacks, Stack, Thread

_FOLDER = "/home/ml/project"
_TORCH = "/opt/conda/lib/python3.12/site-packages/torch"
_NEXT = Frame("__next__", f"{_TORCH}/utils/data/dataloader.py", 725)
_CALL = Frame("_call_impl", f"{_TORCH}/nn/modules/module.py", 1762)
_DECODE = Frame("__getitem__", f"{_FOLDER}/data.py", 17)
_SOURCES = {
    17: 'image = Image.open(path).convert("RGB")',
    41: "for batch in loader",
    43: "loss = model(batch)",
    44: "loss.backward()",
    47: "losses.append(loss.item())",
}
# A share of the samples, a line of the job's script, and the frames under that.
_Lines = tuple[tuple[int, int, Stack], ...]
_TRAINING: _Lines = ((58, 47, ()), (26, 44, (_CALL,)), (15, 43, (_CALL,)), (1, 41, (_NEXT,)))
_STARVED: _Lines = ((66, 41, (_NEXT, _DECODE)), (7, 41, (_NEXT,)), (18, 47, ()), (9, 44, (_CALL,)))


class SimulatedProbe:
    """It stands in for a `Probe`."""

    family = ()

    def __init__(self, job: Job, rows: Sequence[Process]) -> None:
        self._job, self._rows, self._with_stacks = job, {row.pid: row for row in rows}, False

    def sample_stacks(self, *_: object) -> None:
        self._with_stacks = True

    def poll(self) -> None:
        pass

    stop = close = poll

    def gathered(self) -> Gathered:
        threads = (ThreadUse(pid, row.cpu_percent or 0, 0, 0) for pid, row in self._rows.items())
        host = HostReadings(tuple(threads), (), 0, 16, 14)
        words = " ".join(row.command or "" for row in self._rows.values()).split()
        server = ServerReadings(412, 3, 0, 18) if self._job.server else None
        script = next((word for word in words if word.endswith(".py")), None)
        if not (self._with_stacks and script):
            no_stacks = NoStacks("unsupported", "none are simulated for this job")
            return Gathered(host, server, no_stacks=no_stacks if self._with_stacks else None)
        samples = Counter[Stack]()
        for count, line, under in _STARVED if "--workers 0" in " ".join(words) else _TRAINING:
            stack = (Frame("train", f"{_FOLDER}/{script}", line), *under)
            samples[stack] = count
        ranks = {pid: ProcessStacks(pid, [Thread(True, samples)]) for pid in self._rows}
        found = whereabouts_of(ranks, (), dict.fromkeys(ranks, Traits(folder=_FOLDER)))
        return Gathered(
            replace(host, stacks=tuple(each.main_stack(None) for each in ranks.values())),
            whereabouts=replace(found, groups=tuple(map(_with_sources, found.groups))),
        )


def _with_sources(group: Group) -> Group:
    spots = (replace(each, source=_SOURCES[each.place.line or 0]) for each in group.spots)
    return Group(group.name, tuple(spots))
