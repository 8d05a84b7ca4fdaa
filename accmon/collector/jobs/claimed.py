"""The commands to which `accmon run --gpus` has given devices."""

from collections.abc import Container, Sequence

from msgspec import Struct

from accmon.collector.jobs import trees
from accmon.collector.processes import ProcessTable, TrackedProcess
from accmon.model.snapshot import Device, Job
from accmon.system.claims import ClaimOwner, Claims

_UNSEEN = "its command has left processes running, is in another container, or is hidden"


class Claimant(Struct, frozen=True):
    owner: ClaimOwner
    devices: tuple[str, ...]
    # None where it cannot be seen from here.
    process: TrackedProcess | None

    @property
    def roots(self) -> list[int]:
        """The pids whose descendants are its work. `accmon run` adopts its command's orphans."""
        parents = self.process.ancestors[:1] if self.process else []
        runs = (each for each in parents if each.program == "accmon")
        return [self.owner.pid, *(each.stat.pid for each in runs)]

    def unseen_job(self, opened: Container[str]) -> Job | None:
        """What is on a device already has a job, which is likely this one."""
        id = f"process:claim-{trees.opaque_key(self.owner.pid, self.owner.start_ticks)}"
        unopened = tuple(each for each in self.devices if each not in opened)
        job = Job(id, "process", "accmon run", detail=_UNSEEN, assigned_devices=unopened)
        return job if unopened else None


def claimants(
    claims: Claims, devices: Sequence[Device], table: ProcessTable, only: int | None
) -> list[Claimant]:
    """A claim within another is part of the outer one's job. `only` asks for that pid's."""
    given: dict[ClaimOwner, list[str]] = {}
    for device in devices if claims.are_there_any() else ():
        owners = [each for each in claims.owners(device) if each.pid and only in (None, each.pid)]
        if owners:
            given.setdefault(owners[0], []).append(device.id)
    found = []
    for owner, ids in given.items():
        process = table.get(owner.pid)
        if process and owner.is_process(process.stat):
            found.append(Claimant(owner, tuple(ids), process))
        elif not table.ended_among([owner.pid]):
            found.append(Claimant(owner, tuple(ids), None))
    return found
