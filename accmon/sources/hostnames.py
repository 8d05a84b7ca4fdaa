"""Host lists as people write them: on the command line, or in a file."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from accmon.errors import UsageError
from accmon.formatting.words import ranges
from accmon.hostnames import _TOO_MANY, MAX_HOSTS, expand
from accmon.sources import host_files

# Repeats of a line, or within one, are not counted.
_MOST_MENTIONS = 100_000


def gather(lists: list[str], paths: list[str]) -> list[str]:
    """Each host once, in the order given."""
    return gather_placed([("--host", text) for text in lists], paths)


def gather_placed(lists: Iterable[tuple[str, str]], paths: list[str]) -> list[str]:
    """Each list comes after the place where it was written, which a refusal names."""
    hosts: dict[str, None] = {}
    for place, found in _listed(lists, paths):
        hosts |= dict.fromkeys(found)
        if len(hosts) > MAX_HOSTS:
            raise UsageError(f"{place}: {_TOO_MANY}")
    if not hosts:
        raise UsageError(f"{paths[0] if paths else '--host'} names no host to reach by ssh")
    return list(hosts)


def _listed(lists: Iterable[tuple[str, str]], paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Hosts, with where they were named."""
    left = _MOST_MENTIONS

    def expand_within_limit(text: str) -> list[str]:
        nonlocal left
        hosts = list(islice(expand(text), left + 1))
        left -= len(hosts)
        if left < 0:
            repeated = f"hosts are named more than {_MOST_MENTIONS:,} times"
            raise ValueError(_TOO_MANY if len(set(hosts)) > MAX_HOSTS else repeated)
        return hosts

    for place, text in lists:
        try:
            yield place, expand_within_limit(text)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
    for path in paths:
        for number, hosts in host_files.hosts_in(path, expand_within_limit):
            yield f"{path}, line {number}", hosts


def compress(hosts: Iterable[str]) -> str:
    """a, gpu01, gpu02, gpu07 as a,gpu[01-02,07], which `expand` reads back."""
    # By what stands before and after the last number, and the width to which that is padded.
    families: dict[tuple[str, str, int], list[int]] = {}
    for host in sorted(hosts, key=lambda each: not re.search(r"(?<![0-9])0[0-9]+[^0-9]*$", each)):
        match = re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", host)
        if match is None:
            families[host, "", 0] = []
            continue
        start, digits, end = match.groups()
        is_padded = digits != str(int(digits)) or (start, end, len(digits)) in families
        families.setdefault((start, end, len(digits) if is_padded else 1), []).append(int(digits))
    return ",".join(_family(*key, numbers) for key, numbers in sorted(families.items()))


def _family(start: str, end: str, width: int, numbers: list[int]) -> str:
    listed = re.sub("[0-9]+", lambda match: match[0].zfill(width), ranges(numbers))
    return f"{start}[{listed}]{end}" if len(numbers) > 1 else f"{start}{listed}{end}"
