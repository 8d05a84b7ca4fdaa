"""Takes the costly readings of one job on this machine, over a window."""

import sys
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.accounts.limit.readings import HostReadings
from accmon.model.snapshot import Job, Process
from accmon.system.tasks import Failed, Task
from accmon.why import sampler
from accmon.why.answer import Gathered
from accmon.why.places import Whereabouts, whereabouts_of
from accmon.why.processes import ProcessTree, Traits, traits_of
from accmon.why.sampler import NoStacks, Runner, Sampler, Sibling
from accmon.why.stacks import ProcessStacks

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.why.cpu import CpuMeter

_SOURCE_SECONDS = 0.5
_SERVER_SECONDS = 1.2
_OUT_OF_SIGHT = NoStacks("gone", "its processes are hidden from here. Run this where it runs")


class Probe:
    """Call `poll` often, then `stop`, then `gathered`, and `close` in any case."""

    def __init__(self, job: Job, rows: Sequence[Process], tree: ProcessTree) -> None:
        """A job with no `rows` is its `pid`."""
        self._tree = tree
        # A row without a start is of a pid that was not found here, and may be another's.
        pids = {row.pid for row in rows if row.started} if rows else {job.pid}
        self._on_devices = {pid for pid in pids if pid}
        self._roots = tree.roots_of(self._on_devices, job.pid)
        self.family = tree.family(self._roots)
        self._launched = [pid for pid in self.family if tree.parent_of(pid) in self._roots]
        self._traits = Task("reading a job's processes", self._read_traits)
        self._traits.start()
        self._sampler: Sampler | None = None
        self._meter = None
        if sys.platform == "linux" and system.IS_LINUX:
            self._meter = CpuMeter(self.family, self._on_devices)
        self._server = None
        if job.server:
            # Imported late, since it brings http.client.
            from accmon.sources.servers import ServerReader

            self._server = Task("asking a server", ServerReader(job, rows).read)
            self._server.start()

    def _read_traits(self) -> dict[int, Traits]:
        """Of those that are or may be ranks."""
        return {pid: traits_of(pid) for pid in {*self._on_devices, *self._launched}}

    def sample_stacks(self, seconds: float, below: tuple[Runner, int] | None) -> None:
        """`below` is what is to run py-spy, and on which pid. By default it is a child of ours."""
        self._sampler = Sampler()
        if not all(map(sampler.refusal, self._on_devices)):
            roots = [below] if below else [(Sibling(), pid) for pid in self._roots]
            self._sampler.start(roots, seconds, len(self.family))

    def poll(self) -> None:
        self.family = self._tree.family(self._roots)
        if self._meter:
            self._meter.poll(self.family)

    def stop(self) -> None:
        """Apart from `gathered`, so that the waits for several jobs overlap."""
        self.poll()
        if self._meter:
            self._meter.stop()
        if self._sampler:
            self._sampler.stop()
        if self._server:
            self._server.start()

    def gathered(self) -> Gathered:
        threads = self._sampler.threads() if self._sampler else {}
        stacks = {pid: ProcessStacks(pid, each) for pid, each in threads.items()}
        known = self._traits.outcome
        traits = dict.fromkeys(self._on_devices, Traits()) if isinstance(known, Failed) else known
        workers = self._workers(stacks)
        ranks = sorted(self._ranks(traits) - workers)
        of_ranks = {pid: stacks[pid] for pid in ranks if pid in stacks}
        host = HostReadings()
        if self._meter:
            # An older PyTorch does not name its workers, so any child that was not read may be one.
            unread = set(self._tree.family(ranks)) - {*ranks, *stacks}
            host = self._meter.readings(ranks, workers if workers or not unread else None)
        mixed = [each for pid in ranks if (each := traits[pid].has_mixed_precision) is not None]
        host = replace(
            host,
            stacks=tuple(each.main_stack(traits[pid].rank) for pid, each in of_ranks.items()),
            has_mixed_precision=any(mixed) if mixed else None,
        )
        of_workers = [stacks[pid] for pid in sorted(workers) if pid in stacks]
        found = Gathered(
            host,
            whereabouts=_in_time(of_ranks, of_workers, traits),
            no_stacks=self._why_lacking([pid for pid in ranks if pid not in stacks], traits),
        )
        if self._server and self._server.wait(_SERVER_SECONDS):
            reading = self._server.outcome
            if not isinstance(reading, Failed):
                return replace(found, server=reading.figures, server_text=reading.text)
        return found

    def _workers(self, stacks: Mapping[int, ProcessStacks]) -> set[int]:
        """By their stacks, or by their names."""
        named = self._meter.named_as_workers() if self._meter else set()
        return named | {pid for pid, each in stacks.items() if each.is_worker}

    def _ranks(self, traits: Mapping[int, Traits]) -> set[int]:
        """Those on a device, and the ranks that were launched beside them and have opened none."""
        below = set(self._tree.family(self._on_devices))
        beside = (pid for pid, each in traits.items() if each.rank is not None and pid not in below)
        return {*self._on_devices, *beside}

    def _why_lacking(
        self, unread: Collection[int], traits: Mapping[int, Traits]
    ) -> NoStacks | None:
        if not self._sampler:
            return None
        if not self._on_devices:
            return _OUT_OF_SIGHT
        for pid in unread:
            found = sampler.refusal(pid) or self._sampler.problem
            return found or sampler.why_unread(pid, traits[pid])
        return None

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()


def _in_time(
    ranks: Mapping[int, ProcessStacks],
    workers: Sequence[ProcessStacks],
    traits: Mapping[int, Traits],
) -> Whereabouts:
    """The job's source may be on the very storage that it waits for."""
    task = Task("reading source lines", lambda: whereabouts_of(ranks, workers, traits))
    task.start()
    task.wait(_SOURCE_SECONDS)
    if not isinstance(found := task.outcome, Failed):
        return found
    # A file is read only if it is known to be older than its process.
    undated = {pid: replace(each, started=None) for pid, each in traits.items()}
    return whereabouts_of(ranks, workers, undated)
