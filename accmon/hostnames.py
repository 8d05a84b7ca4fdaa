"""Lists of hosts, such as gpu[01-03,07]."""

import re
from collections.abc import Iterator
from itertools import islice, product

MAX_HOSTS = 256

# Nothing that a shell or ssh would read as anything but a name. ssh pastes the name into a
# ProxyCommand, so this matters although accmon itself starts no shell.
_USER = r"\w[\w.@+-]{0,127}"
_HOST = r"\w[\w.-]{0,252}"
_IPV6 = r"[0-9a-f]{0,4}:[0-9a-f]{0,4}:[0-9a-f:.]{1,40}"
_NAME = re.compile(f"({_USER}@)?({_HOST}|{_IPV6})", re.ASCII | re.IGNORECASE)
# One item of a list. Commas and spaces part the items, except inside brackets.
_ITEM = re.compile(r"(?:[^\s,;\[]|\[[^\[\]]*\]|\[)+")
_TOO_MANY = f"more than {MAX_HOSTS} hosts; for a fleet, use `accmon serve` and Prometheus"


def expand(text: str, most: int = MAX_HOSTS) -> Iterator[str]:
    """a,gpu[01-03,07] as a, gpu01, gpu02, gpu03, gpu07. Raises ValueError."""
    if ";" in text:
        raise ValueError(f"{text[:80]!r} is not a host name")
    for item in dict.fromkeys(_ITEM.findall(text)):
        if len(item) > 2048:
            raise ValueError(f"{item[:80]!r}... is too long for a host name")
        parts = re.split(r"\[([^\[\]]*)\]", item)
        # Plain text and the insides of brackets alternate.
        choices = [_numbers(part, most) if n % 2 else [part] for n, part in enumerate(parts)]
        hosts = ["".join(each) for each in islice(product(*choices), most + 1)]
        if len(hosts) > most:
            raise ValueError(_TOO_MANY)
        for host in hosts:
            if not _NAME.fullmatch(host):
                hint = " (a port belongs in ~/.ssh/config)" if re.search(r":\d+$", host) else ""
                raise ValueError(f"{host[:80]!r} is not a host name{hint}")
            yield host


def _numbers(text: str, most: int) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"[{text[:80]}] is not a range such as [01-04,07]")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > most:
            raise ValueError(_TOO_MANY)
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers
