"""Which GPUs a scheduler means by its numbers.

Slurm with AutoDetect counts as the driver's index does. Without it, N is /dev/nvidiaN, the minor
number. Where the two orders differ, only the GPUs on which jobs are seen to run tell which holds.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from accmon.model.device import Device

# Device ids by number.
_Order = dict[int, str]


class Given(Struct, frozen=True):
    """The ids of one job's devices."""

    surely: tuple[str, ...]
    # Those that it has in one of the possible orders, and not in the other.
    perhaps: tuple[str, ...] = ()


class Numbering:
    def __init__(self) -> None:
        # The orders that the latest evidence speaks for.
        self._believed = {"index", "minor"}

    def resolve(
        self,
        words_by_job: Mapping[str, Sequence[str]],
        opened_by_job: Mapping[str, Collection[str]],
        gpus: Sequence[Device],
        minors: Mapping[str, int],
        own: Sequence[str],
    ) -> dict[str, Given]:
        """`words_by_job` are the scheduler's names, and `own` those of the job that we are in."""
        orders = _orders(gpus, minors, own)
        choices = {
            job: {name: _device_ids(words, gpus, order) for name, order in orders.items()}
            for job, words in words_by_job.items()
        }
        proven = {}
        for job, by_order in choices.items():
            opened = opened_by_job.get(job, ())
            fitting = {name for name, ids in by_order.items() if set(opened) <= set(ids)}
            if 0 < len(fitting) < len(orders):
                proven[job] = fitting
        if proven:
            self._believed = set().union(*proven.values())
        believed = self._believed & orders.keys() or orders.keys()
        return {
            job: _common([by_order[name] for name in sorted(proven.get(job, believed))])
            for job, by_order in choices.items()
        }


def _orders(
    gpus: Sequence[Device], minors: Mapping[str, int], own: Sequence[str]
) -> dict[str, _Order]:
    if any(each.partitions for each in gpus):
        # A scheduler then counts instances, in an order that the driver does not tell.
        return {"none": {}}
    if len(own) == len(gpus) and all(each.isdecimal() for each in own):
        # Inside a job that is confined to its GPUs, the driver numbers just those, from 0.
        return {"own": dict(zip(sorted(map(int, own)), (each.id for each in gpus), strict=True))}
    by_index = {each.index: each.id for each in gpus}
    by_minor = {minors[each.id]: each.id for each in gpus if each.id in minors}
    # Where jobs are not confined, as ours is not, the number only goes into CUDA_VISIBLE_DEVICES.
    if own or by_minor.items() <= by_index.items():
        return {"index": by_index}
    return {"index": by_index, "minor": by_minor}


def _device_ids(words: Sequence[str], gpus: Sequence[Device], order: _Order) -> tuple[str, ...]:
    ids: list[str | None] = []
    for word in words:
        if number := re.fullmatch("(?i)(?:gpu|cuda)?([0-9]{1,4})", word):
            ids.append(order.get(int(number[1])))
        else:
            # HTCondor gives only the start of a UUID.
            found = [
                gpu.id
                for gpu in gpus
                if gpu.id.startswith(word) or any(each.id == word for each in gpu.instances)
            ]
            ids.append(found[0] if len(found) == 1 else None)
    return tuple(dict.fromkeys(filter(None, ids)))


def _common(choices: Sequence[tuple[str, ...]]) -> Given:
    every = dict.fromkeys(id for ids in choices for id in ids)
    surely = tuple(id for id in every if all(id in ids for ids in choices))
    return Given(surely, tuple(id for id in every if id not in surely))
