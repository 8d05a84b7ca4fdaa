"""Host lists, as typed and in the files that schedulers, MPI launchers and people write.

Almost any word is a valid host name. So what is certainly no host is taken out, and what may be
none is refused, since ssh would offer the user's keys to whatever answers to it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, islice

from accmon.errors import UsageError
from accmon.hostnames import MAX_HOSTS, TOO_MANY, expand
from accmon.sources import inventories
from accmon.system.files import encoding_of

# Repeats of a line, or within one, are not counted.
_MOST_MENTIONS = 100_000
_MAX_FILE_BYTES = 1 << 20
# Repeats are not counted. A rank file of 256 nodes with 128 ranks each has 32,768.
_MAX_LINES = 40_000
# A larger number after a colon is a port.
_MOST_SLOTS = 1024

# Commas and spaces part the words, except inside a range or a setting's value.
_WORD = re.compile(r"""(?:\[[^\[\]]*\]|=(?:"[^"]*"|'[^']*'|[0-9]+(?=,[A-Za-z])|\S*)|[^\s,])+""")
# Slurm's node1*4, LSF's 4*node1 and MPICH's node1:4.
_COUNTED = re.compile(r"(?:[0-9]+\*)?([^:*]+)(?:\*[0-9]+|:([0-9]{1,5}))?")
# What Grid Engine writes after the queue.
_PROCESSORS = re.compile(r"(?i)undefined|<null(ptr)?>|[0-9]+,[0-9][0-9,:]*")
_OTHER_FORMATS = {
    "YAML or JSON": r"""---|- |\{|\[\s*(?:["{]|$)|[^\s:]+:(?:\s|$)""",
    "an ssh config": r"(?:Host|HostName|Match|Include)\s",
    "a slurm.conf": r"(?i:NodeName|PartitionName|ClusterName)\s*=",
    "a table": r"(?:.*[\s,;|])?(?i:nodelist|host_?names?)(?:[\s,;|(]|$)",
}
_OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern in _OTHER_FORMATS.values()))

# What people write around their hosts: titles, headers, numbering and remarks.
_PLURAL = "hosts|nodes|servers|machines|computers|workstations"
_HEADING = rf"(?:host|node|server|machine)[ _-]?names?|(?:host|node)[ _]?list|host|names?|{_PLURAL}"
# A header as well, or a real host's name.
_HEADING_OR_HOST = "node|server|machine|computer|address|ip"
_COLUMN = "[cgt]pus?|slots|cores|count|stat(?:e|us)|model|type|mem(?:ory)?|ram|owner|notes?|ip|rack"
_STATUS = (
    "idle|busy|free|up|down|ok|on(?:line)?|off(?:line)?|(?:in)?active|(?:un)?avail(?:able)?|ready"
    "|alloc(?:ated)?|mix(?:ed)?|drain(?:ed|ing)?|reserved|maint(?:enance)?|broken|dead|fail(?:ed)?"
    "|running|closed|unknown|unreachable|in[-_]?use|used|yes|no|true|false|total"
)
_WORDS = r"(?:[^\W\d_]+(?:'s)?\s+){1,8}"
_TITLE = re.compile(
    rf"""(?i)["'*=\s]*(?:{_HEADING}|gpus|(?:{_WORDS}(?:{_PLURAL}|gpus)|(?-i:(?=[A-Z])){_WORDS}"""
    r"""(?:cluster|list|inventory))(?:\s*\([^()]*\))?:?)["'*=,;\s]*"""
)
_LONGEST_HEADER = 2000
_NO_HEADER = r"[0-9.@]|^Host\s+[a-z]|(?i:\b(?:user|username|login|port)\b)"
# A spreadsheet's title, and Excel's note of the separator.
_ABOVE_A_TABLE = r'"?[A-Z][a-z]+[\s,;:"]|sep='
_UNDERLINE = re.compile(r"[-=_*+:|\s]+")
_NUMBERING = re.compile(r"\A\(?(?:[0-9]{1,4}|[a-z](?!:))(?:[.:]\s|\))\s*")
_PLAIN = re.compile("[A-Za-z]{2,}")
_CAPITALISED = re.compile("[A-Z][A-Za-z]+")
_REMARK = re.compile(f"(?i){_STATUS}|{_HEADING}")
_HARDWARE = re.compile(
    r"(?i)(?:[0-9]+x)?(?:[ahbpv][1238]00|a[134]0|a[456]000|l40?s?|t4|g[bh][23]00|mi[0-9]{3}[ax]?"
    r"|[rg]tx-?a?[0-9]{4})(?:-[0-9]+gb?|x[0-9]+)?|[0-9]+(?:x[0-9]*|[gt]i?b|[cg]pus?)|x[0-9]+"
)
# A date, a decimal or 1.gpu01. An address has four parts.
_NUMBER = re.compile(r"[0-9]+(?:[.-][0-9]*){1,2}|[0-9]+\.[^.]+")


def gather(lists: list[str], paths: list[str]) -> list[str]:
    """Each host once, in the order given."""
    return gather_placed([("--host", text) for text in lists], paths)


def gather_placed(lists: Iterable[tuple[str, str]], paths: list[str]) -> list[str]:
    """Each list comes after the place where it was written, which a refusal names."""
    hosts: dict[str, None] = {}
    for place, found in _listed(lists, paths):
        hosts |= dict.fromkeys(found)
        if len(hosts) > MAX_HOSTS:
            raise UsageError(f"{place}: {TOO_MANY}")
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
            raise ValueError(TOO_MANY if len(set(hosts)) > MAX_HOSTS else repeated)
        return hosts

    for place, text in lists:
        try:
            yield place, expand_within_limit(text)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
    for path in paths:
        for number, hosts in _hosts_in(path, expand_within_limit):
            yield f"{path}, line {number}", hosts


def _hosts_in(
    path: str, expand_list: Callable[[str], list[str]]
) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and hosts. `expand_list` turns a list with ranges into checked names."""
    lines = _read(path)
    # Each once, under its first number.
    distinct = {line: number for number, line in reversed(lines)}
    if len(distinct) > _MAX_LINES:
        raise UsageError(f"{path} has over {_MAX_LINES:,} different lines, so it is no host file")
    number = 0
    try:
        if any(map(inventories.marks_inventory, distinct)):
            inventory = inventories.Inventory(expand_list)
            for number, line in dropwhile(lambda each: _TITLE.fullmatch(each[1]), lines):
                if distinct[line] == number and not inventory.lines:
                    _refuse_other_formats(line)
                inventory.add(number, line)
            for name, number in inventory.lines.items():
                if destination := inventory.destination(name):
                    yield number, [destination]
        else:
            texts = ((first, line.partition("#")[0].strip()) for line, first in distinct.items())
            listed = _without_notes(path, sorted(texts))
            doubts = _Doubts([line for _, line in listed])
            for number, line in listed:
                doubts.check(line, names := _names(line))
                yield number, expand_list(" ".join(names))
    except ValueError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None


def _read(path: str) -> list[tuple[int, str]]:
    """The lines that hold more than a comment, with their numbers."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, so it is no host file")
    text = data.decode(encoding_of(data), errors="replace").replace("\ufeff", "")
    lines = enumerate(map(str.strip, text.removesuffix("\x1a").splitlines()), 1)
    return [(number, line) for number, line in lines if line and line[0] not in "#;"]


def _without_notes(path: str, lines: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Without titles, headers and numbering. Of a table's rows, only the host's cell is left."""
    kept: list[tuple[int, str]] = []
    host_cell, follows_title = None, False
    for number, line in lines:
        if header := _host_cell_under(line):
            if host_cell is None:
                kept = [each for each in kept if not re.match(_ABOVE_A_TABLE, each[1])]
            host_cell = header
        follows_title = bool(
            header or _TITLE.fullmatch(line) or (follows_title and _UNDERLINE.fullmatch(line))
        )
        if not follows_title:
            text = _NUMBERING.sub("", line)
            if host_cell and text.strip(",;| "):
                # A quote that stays open goes on in the next line, which then is no row.
                if text.count('"') % 2 or not (cell := host_cell.match(text)):
                    raise UsageError(f"{path}, line {number}: this is no whole row of the table")
                text = cell[1].strip().strip('"')
            kept.append((number, text))
    return kept


def _host_cell_under(line: str) -> re.Pattern[str] | None:
    """If this is certainly a table's header, what finds the host in a row."""
    # Not a line of hosts, an ssh config, or a table with more that ssh would need.
    if len(line) > _LONGEST_HEADER or re.search(_NO_HEADER, line):
        return None
    separator = next(filter(line.__contains__, ",;|"), None)
    cells = [each.strip().strip('"').lower() for each in line.strip("|").split(separator)]
    for heading in ("host[ _-]?name|host|nodelist", _HEADING, _HEADING_OR_HOST):
        if found := [n for n, cell in enumerate(cells) if re.fullmatch(heading, cell)]:
            break
    else:
        return None
    others = cells[: found[0]] + cells[found[0] + 1 :]
    has_known_column = any(re.fullmatch(_COLUMN, each) for each in others)
    is_certain = has_known_column or (any(others) and separator and heading != _HEADING_OR_HOST)
    # With other separators, a row whose first cell is empty has lost it by now.
    if not is_certain or (found[0] and separator not in (",", "|")):
        return None
    gap = separator or r"\s"
    cell = rf'(?:"[^"]*"|\[[^\[\]]*\]|[^{gap}"\[])*'
    return re.compile(rf"\|?(?:{cell}[{gap}]){{{found[0]}}}({cell})(?:[{gap}]|$)")


def _refuse_other_formats(line: str) -> None:
    if other := _OTHER_FORMAT.match(line):
        what = list(_OTHER_FORMATS)[(other.lastindex or 1) - 1]
        raise ValueError(f"this looks like {what}, which is not read; list the hosts, one a line")


def _names(line: str) -> list[str]:
    _refuse_other_formats(line)
    line = re.sub(r"(?<!\s)\s*=\s*", "=", line)
    if rank := re.match(r"(?i)rank\s+[0-9]+=(\S+)", line):
        return [rank[1]]
    fields = line.split(maxsplit=4)
    if _is_grid_engines(fields) or re.search(r"(?i)\snp=", line):
        # What follows is a queue, or the properties in Torque's list of nodes.
        return _names_among(fields[:1])
    return _names_among(_WORD.findall(line))


def _is_grid_engines(fields: list[str]) -> bool:
    """Host, slots, queue and processors. `a 4 ml@b 4` is two hosts with their counts."""
    if not 3 <= len(fields) <= 4 or not fields[1].isdigit():
        return False
    queue, _, queue_host = fields[2].lower().partition("@")
    is_its_queue = fields[0].lower().partition(".")[0] == queue_host.partition(".")[0]
    return is_its_queue or queue.endswith(".q") or bool(_PROCESSORS.fullmatch(fields[-1]))


def _names_among(words: list[str]) -> list[str]:
    """Counts, and settings such as slots=8, are no hosts."""
    names: list[str] = []
    # What came first after a name: a setting's key, or "" for a count.
    first_detail = None
    for word, following in zip(words, [*words[1:], "none"], strict=False):
        detail = _detail(word)
        if detail is None or (detail and not names):
            if first_detail is not None and _detail(following) != first_detail:
                raise _may_be_no_host(word)
            counted = _COUNTED.fullmatch(word) if ":" in word or "*" in word else None
            names.append(counted[1] if counted and int(counted[2] or 0) <= _MOST_SLOTS else word)
        elif names:
            first_detail = detail if first_detail is None else first_detail
            value = word.partition("=")[2]
            if detail in ("user", "username") and "@" not in names[-1]:
                names[-1] = f"{value}@{names[-1]}"
            elif detail == "port" and value != "22":
                raise ValueError(f"{word[:80]!r}: a port belongs in ~/.ssh/config")
    if words and not names:
        raise ValueError(f"{words[0][:80]!r} is a number, and not a host name")
    return names


def _detail(word: str) -> str | None:
    """A setting's key, "" for a count, and None for what may be a name."""
    if "=" in word:
        return word.partition("=")[0].lower() or None
    return "" if word.isdigit() else None


class _Doubts:
    """Refuses the words that may be no host. It takes the lines of one file in order."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._has_others = len(lines) > 1
        self._first_line = lines[0] if lines else ""
        self._has_lower_case = any(line[:1].islower() for line in lines)
        # By its form without the numbers, the first name that was followed by one of another form.
        self._columns: dict[str, str] = {}

    def check(self, line: str, names: Sequence[str]) -> None:
        """`names` are the words that would be dialled. Raises ValueError."""
        for name in dict.fromkeys(names):
            if _NUMBER.fullmatch(name):
                raise ValueError(f"{name[:80]!r} is a number, and not a host name")
            if self._may_be_title(line, name):
                raise ValueError(
                    f"{name[:80]!r} may be a title; put a # before it, or write a host as "
                    f"USER@{name[:80]}"
                )
        for name in self._remarks(line, names) if len(names) > 1 else ():
            raise _may_be_no_host(name)

    def _may_be_title(self, line: str, name: str) -> bool:
        if line == self._first_line and re.fullmatch(f"(?i){_HEADING_OR_HOST}", line):
            return self._has_others
        # No title has a setting such as slots=8.
        is_bare = self._has_others and line.startswith(name) and "=" not in line
        return is_bare and self._has_lower_case and bool(_CAPITALISED.fullmatch(name))

    def _remarks(self, line: str, names: Sequence[str]) -> Iterator[str]:
        yield from filter(_REMARK.fullmatch, dict.fromkeys(names))
        if re.match(r"[^\s,]+[\s,]+(?:[0-9]+(?![^\s,])|\w+\s*=)", line):
            # Each name has its count or its settings, or the line is refused for that.
            return
        if not _HARDWARE.fullmatch(names[0]):
            yield from filter(_HARDWARE.fullmatch, dict.fromkeys(names))
        # A file of one line has no title, and `echo $HOSTS` writes such a file.
        if self._has_others or not all(map(_PLAIN.fullmatch, names)):
            for words in map(str.split, dict.fromkeys(line.split(","))):
                if len(words) > 1:
                    yield from filter(_PLAIN.fullmatch, words)
        # gpu01,alice and then gpu02,bob are a table without a header.
        first, second = (re.sub("[0-9]+", "0", name) for name in names[:2])
        if first != second and self._columns.setdefault(first, names[0]) != names[0]:
            yield names[1]


def _may_be_no_host(word: str) -> ValueError:
    return ValueError(
        f"{word[:80]!r} may be no host; if it is one, give it its own line, "
        "and else put a # before it"
    )
