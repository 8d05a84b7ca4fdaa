"""Host names, and ranges of them: Slurm's gpu[01-03,07] and Ansible's gpu[01:03]."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product

from accmon.formatting.words import ranges

MAX_HOSTS = 256
TOO_MANY = f"more than {MAX_HOSTS} hosts; for a fleet, use `accmon serve` and Prometheus"

# Nothing that a shell or ssh would read as anything but a name. ssh pastes the name into a
# ProxyCommand, so this matters although accmon itself starts no shell.
_USER = r"\w[\w.@+-]{0,127}"
_HOST = r"\w[\w.-]{0,252}"
_IPV6 = r"[0-9a-f]{0,4}:[0-9a-f]{0,4}:[0-9a-f:.]{1,40}"
_NAME = re.compile(f"({_USER}@)?({_HOST}|{_IPV6})", re.ASCII | re.IGNORECASE)
# One item of a list. Commas and spaces part the items, except inside brackets.
_ITEM = re.compile(r"(?:[^\s,;\[]|\[[^\[\]]*\]|\[)+")
_SLURM_RANGE = re.compile(r"\[([^\[\]]*)\]")
ANSIBLE_RANGE = re.compile(
    r"\[((?:[0-9]{0,9}|[a-zA-Z]):(?:[0-9]{1,9}|[a-zA-Z])(?::[1-9][0-9]{0,8})?)\]"
)
_LONGEST_ITEM = 2048
_LONGEST_ANSIBLE_PATTERN = 300


def expand(text: str, most: int = MAX_HOSTS) -> Iterator[str]:
    """a,gpu[01-03,07] as a, gpu01, gpu02, gpu03, gpu07. Raises ValueError.

    `most` is the limit for each item of the list.
    """
    if ";" in text:
        raise ValueError(f"{text[:80]!r} is not a host name")
    for item in dict.fromkeys(_ITEM.findall(text)):
        if len(item) > _LONGEST_ITEM:
            raise ValueError(f"{item[:80]!r}... is too long for a host name")
        if (hosts := _spelled_out(item, _SLURM_RANGE, _slurm_values, most)) is None:
            raise ValueError(TOO_MANY)
        for host in hosts:
            if not _NAME.fullmatch(host):
                hint = " (a port belongs in ~/.ssh/config)" if re.search(r":\d+$", host) else ""
                raise ValueError(f"{host[:80]!r} is not a host name{hint}")
            yield host


def expand_ansible(pattern: str, most: int) -> list[str]:
    """r[a:b]n[01:03:2] as ran01, ran03, rbn01 and rbn03, not yet checked. Raises ValueError."""
    is_too_long = len(pattern) > _LONGEST_ANSIBLE_PATTERN and ANSIBLE_RANGE.search(pattern)
    if is_too_long or not (names := _spelled_out(pattern, ANSIBLE_RANGE, _ansible_values, most)):
        raise ValueError(f"{pattern[:80]!r} is too long, or is too many hosts")
    return names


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


def _spelled_out(
    text: str, brackets: re.Pattern[str], values_of: Callable[[str], Iterator[str]], most: int
) -> list[str] | None:
    """With each value in place of each range. None where that makes more than `most`."""
    # Plain text and the insides of brackets alternate.
    parts = brackets.split(text)
    choices, count = [], 1
    for n, part in enumerate(parts):
        choices.append(list(islice(values_of(part), most + 1)) if n % 2 else [part])
        if (count := count * len(choices[-1])) > most:
            return None
    return ["".join(each) for each in product(*choices)]


def _slurm_values(inside: str) -> Iterator[str]:
    for part in inside.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"[{inside[:80]}] is not a range such as [01-04,07]")
        yield from _numbers(match[1], match[2] or match[1])


def _ansible_values(inside: str) -> Iterator[str]:
    first, last, step, *_ = *inside.split(":"), "1"
    first = first or "0"
    if first.isdigit() and last.isdigit() and int(first) <= int(last):
        return _numbers(first, last, int(step))
    if first.isalpha() and last.isalpha() and first <= last:
        return map(chr, range(ord(first), ord(last) + 1, int(step)))
    raise ValueError(f"[{inside}] is not a range such as [01:04] or [a:d]")


def _numbers(first: str, last: str, step: int = 1) -> Iterator[str]:
    """Each is as wide as the first, at least."""
    return (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1, step))


def _family(start: str, end: str, width: int, numbers: list[int]) -> str:
    listed = re.sub("[0-9]+", lambda match: match[0].zfill(width), ranges(numbers))
    return f"{start}[{listed}]{end}" if len(numbers) > 1 else f"{start}{listed}{end}"
