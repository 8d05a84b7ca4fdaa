"""What people write around their hosts: titles, headers, numbering and remarks.

Almost any word is a valid host name. So what is certainly no host is taken out, and what may be
none is refused, since ssh would offer the user's keys to whatever answers to it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from accmon.errors import UsageError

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


def is_title(line: str) -> bool:
    return bool(_TITLE.fullmatch(line))


def without_notes(path: str, lines: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Without titles, headers and numbering. Of a table's rows, only the host's cell is left."""
    kept: list[tuple[int, str]] = []
    host_cell, follows_title = None, False
    for number, line in lines:
        if header := _host_cell_under(line):
            if host_cell is None:
                kept = [each for each in kept if not re.match(_ABOVE_A_TABLE, each[1])]
            host_cell = header
        follows_title = bool(
            header or is_title(line) or (follows_title and _UNDERLINE.fullmatch(line))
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


class Doubts:
    """Takes the lines of one file in order."""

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
            raise may_be_no_host(name)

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


def may_be_no_host(word: str) -> ValueError:
    return ValueError(
        f"{word[:80]!r} may be no host; if it is one, give it its own line, "
        "and else put a # before it"
    )
