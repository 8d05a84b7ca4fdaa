"""Which compiled code runs on which GPU."""

import re
from collections.abc import Iterable

Version = tuple[int, ...]

# Jetson's GPUs run only code that was built for them, until the CUDA version given.
_JETSON_UNTIL: dict[Version, Version | None] = {
    (5, 3): None,
    (6, 2): None,
    (7, 2): (13, 2),
    (8, 7): (13, 2),
    (10, 1): None,
}
# The first CUDA that builds for any GPU of a major version.
_FIRST_CUDA = {6: (8, 0), 7: (9, 0), 8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}


def _of_kind(targets: Iterable[str], kind: str) -> list[tuple[Version, bool]]:
    """Each version, and whether it runs on that very version alone, as sm_90a does."""
    matches = (re.fullmatch(f"{kind}_([0-9]{{1,2}})([0-9])([af]?)", each) for each in targets)
    return [((int(each[1]), int(each[2])), each[3] == "a") for each in matches if each]


def is_jetson(capability: Version) -> bool:
    return capability in _JETSON_UNTIL


def has_machine_code(targets: Iterable[str], capability: Version, cuda: Version) -> bool:
    """Code for X.y runs on X.z where z is at least y, and on no other major version."""
    until = _JETSON_UNTIL.get(capability)
    needs_its_own = is_jetson(capability) and (until is None or cuda < until)
    return any(
        version == capability
        or (
            not is_exact
            and not needs_its_own
            and version[0] == capability[0]
            and version < capability
        )
        for version, is_exact in _of_kind(targets, "sm")
    )


def has_ptx(targets: tuple[str, ...], capability: Version) -> bool:
    """PTX is compiled at load for any newer GPU. PTX for a build's older targets is no rescue."""
    newest = max((version for version, _ in _of_kind(targets, "sm")), default=())
    return not is_jetson(capability) and any(
        newest <= version <= capability and not is_exact
        for version, is_exact in _of_kind(targets, "compute")
    )


def cuda_needed(cuda: Version, capability: Version) -> Version | None:
    """The first CUDA for that GPU, where `cuda` predates its whole major version."""
    first = _FIRST_CUDA.get(capability[0]) if capability else None
    # Where only the major version is known, it may be the latest of them.
    return first if first and cuda and cuda < first[: len(cuda)] else None


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
