"""Reads one job's threads, stacks and inference server, over a window."""

import sys
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.accounts.limit.readings import HostReadings
from accmon.model.snapshot import Job, Process
from accmon.system.tasks import Failed, Task
from accmon.why import sampler
from accmon.why.answer import Gathered
from accmon.why.places import CodeLocations, locations_of
from accmon.why.processes import ProcessInfo, ProcessTree, info_of
from accmon.why.sampler import NoStacks, Runner, Sampler
from accmon.why.stacks import ProcessStacks

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.why.cpu import CpuMeter

_INFO_SECONDS, _SOURCE_SECONDS, _SERVER_SECONDS = 0.3, 0.5, 1.2
# How many processes are sampled besides the ranks. A loader's workers all do the same.
_OTHERS_SAMPLED = 8
_OUT_OF_SIGHT = NoStacks("gone", "its processes are hidden from here. Run this where it runs")


class Probe:
    """Call `poll` often, then `stop`, then `gathered`, and `close` in any case."""

    def __init__(self, job: Job, rows: Sequence[Process], tree: ProcessTree) -> None:
        """A job with no `rows` is on no device, and is found by its `pid`."""
        self._tree = tree
        # A row without a start is of a pid that was not found here, and may be another's.
        pids = {row.pid for row in rows if row.started} if rows else {job.pid}
        self._on_devices = {pid for pid in pids if pid}
        self._roots = tree.roots_of(self._on_devices, job.pid)
        self.family = tree.family(self._roots)
        self._has_rows, launchers = bool(rows), set(self._roots) - self._on_devices
        # Those that may be ranks, although they are on no device.
        self._launched = [
            pid for pid in self.family if not rows or tree.parent_of(pid) in launchers
        ]
        self._info = Task("reading a job's processes", self._read_info)
        self._info.start()
        self._sampler: Sampler | None = None
        # The processes that need no py-spy any more, and how many more may get one.
        self._sampled, self._room = launchers, 0
        self._meter = None
        if sys.platform == "linux" and system.IS_LINUX:
            self._meter = CpuMeter(self.family, self._on_devices)
        self._server = None
        if job.server:
            # Imported late, since it brings http.client.
            from accmon.sources.servers import ServerReader

            self._server = Task("asking a server", ServerReader(job, rows).read)
            self._server.start()

    def _read_info(self) -> dict[int, ProcessInfo]:
        return {pid: info_of(pid) for pid in {*self._on_devices, *self._launched}}

    def sample_stacks(self, seconds: float, below: tuple[Runner, int] | None) -> None:
        """`below` is an ancestor that is to run py-spy, and a pid that has the job below it."""
        self._sampler = Sampler(seconds)
        if below:
            self._sampler.add(below[1], below[0])
            return
        beside = set(self._launched) - self._on_devices
        self._room = len(self._on_devices) + min(len(beside), _OTHERS_SAMPLED) + _OTHERS_SAMPLED
        self._sample_more(self._sampler)

    def _sample_more(self, stacks: Sampler) -> None:
        """Start py-spy on new processes, ranks first. A loader may start workers at each epoch."""
        order = self._on_devices, self._launched, self._workers({}), self.family
        for pid in (pid for pids in order for pid in pids):
            if self._room and pid not in self._sampled:
                self._sampled.add(pid)
                if not sampler.refusal(pid):
                    self._room -= 1
                    stacks.add(pid)

    def poll(self) -> None:
        self.family = self._tree.family(self._roots)
        if self._meter:
            self._meter.poll(self.family)
        if self._sampler and self._room:
            self._sample_more(self._sampler)

    def stop(self) -> None:
        """End the window. It does not wait, so that several jobs' py-spys finish together."""
        if self._meter:
            self._meter.stop()
        if self._sampler:
            self._sampler.stop()
        if self._server:
            self._server.start()

    def gathered(self) -> Gathered:
        threads = self._sampler.threads() if self._sampler else {}
        stacks = {pid: ProcessStacks(pid, each) for pid, each in threads.items()}
        self._info.wait(_INFO_SECONDS)
        known = self._info.outcome
        info = (
            dict.fromkeys(self._on_devices, ProcessInfo()) if isinstance(known, Failed) else known
        )
        workers = self._workers(stacks)
        ranks = sorted(self._ranks(info) - workers)
        of_ranks = {pid: stacks[pid] for pid in ranks if pid in stacks}
        host = HostReadings()
        if self._meter:
            # An older PyTorch does not name its workers, so any child that was not read may be one.
            unread = set(self._tree.family(ranks)) - {*ranks, *stacks}
            host = self._meter.readings(ranks, workers if workers or not unread else None)
        mixed = [each for pid in ranks if (each := info[pid].has_mixed_precision) is not None]
        host = replace(
            host,
            stacks=tuple(each.main_stack(info[pid].rank) for pid, each in of_ranks.items()),
            has_mixed_precision=any(mixed) if mixed else None,
        )
        # One that is at no line belongs to a loader that is not in use.
        of_workers = [each for pid, each in stacks.items() if pid in workers and each.lines]
        found = Gathered(
            host,
            locations=_locations_by_deadline(of_ranks, of_workers, info),
            no_stacks=self._why_no_stacks([pid for pid in ranks if pid not in stacks], info),
        )
        if self._server and self._server.wait(_SERVER_SECONDS):
            reading = self._server.outcome
            if not isinstance(reading, Failed):
                return replace(found, server=reading.figures, server_text=reading.text)
        return found

    def _workers(self, stacks: Mapping[int, ProcessStacks]) -> set[int]:
        """The pids of the loader's workers, known by their stacks or their names."""
        named = self._meter.named_as_workers() if self._meter else set[int]()
        return named | {pid for pid, each in stacks.items() if each.is_worker}

    def _ranks(self, info: Mapping[int, ProcessInfo]) -> set[int]:
        """Those on a device, and the ranks that were launched beside them and have opened none."""
        launched = {pid: info[pid] for pid in self._launched if pid in info}
        ranked = {pid for pid, each in launched.items() if each.rank is not None}
        if self._has_rows:
            return self._on_devices | ranked
        # It may be a launcher, or a script around the program.
        pythons = [pid for pid, each in launched.items() if each.is_python]
        return ranked or set(pythons[:1]) or self._on_devices

    def _why_no_stacks(
        self, unread: Collection[int], info: Mapping[int, ProcessInfo]
    ) -> NoStacks | None:
        if not self._sampler:
            return None
        if not self._on_devices:
            return _OUT_OF_SIGHT
        if not unread:
            return None
        pid = min(unread)
        return sampler.why_unread(pid, info[pid], self._sampler.problem)

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()


def _locations_by_deadline(
    ranks: Mapping[int, ProcessStacks],
    workers: Sequence[ProcessStacks],
    info: Mapping[int, ProcessInfo],
) -> CodeLocations:
    """Leave out the source lines if they are slow: they may be on the storage that hangs."""
    task = Task("reading source lines", lambda: locations_of(ranks, workers, info))
    task.start()
    task.wait(_SOURCE_SECONDS)
    if not isinstance(found := task.outcome, Failed):
        return found
    # A file is read only if it is known to be older than its process.
    undated = {pid: replace(each, started=None) for pid, each in info.items()}
    return locations_of(ranks, workers, undated)
