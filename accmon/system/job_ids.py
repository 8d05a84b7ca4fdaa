"""The id of a job that a process leads, on which every accmon of a machine agrees."""

import os

from accmon import system

_WORD = 1 << 64
_PRIME_1, _PRIME_2, _PRIME_5 = 11400714785074694791, 14029467366897019727, 2870177450012600261


def tree_id(pid: int, start_ticks: int) -> str:
    return f"process:{opaque_key(pid, start_ticks)}"


def id_of(pid: int) -> str:
    """For this process or a child of it. A child that has ended already gets an id all the same."""
    stat = system.stat(pid) or system.stat(os.getpid())
    return tree_id(pid, stat.start_ticks if stat else 0)


def lives(pid: int, id: str) -> bool:
    """Whether the process that has this `tree_id` is still there."""
    stat = system.stat(pid)
    return stat is not None and tree_id(pid, stat.start_ticks) == id


def opaque_key(pid: int, start_ticks: int) -> str:
    """The same in every collector, and opaque: it is a Prometheus label, and a pid must not be."""
    return f"{_stable_hash(system.boot_id(), pid, start_ticks) & 0xFFFFFFFFFFFF:012x}"


def _stable_hash(*numbers: int) -> int:
    """Rounds of xxHash, as in 64-bit CPython's hash of a tuple, which Python may change.

    Recordings hold ids that were made so, and a job must keep its id across an upgrade.
    """
    state = _PRIME_5
    for number in numbers:
        state = (state + number * _PRIME_2) % _WORD
        state = ((state << 31 | state >> 33) * _PRIME_1) % _WORD
    return (state + (len(numbers) ^ _PRIME_5 ^ 3527539)) % _WORD
