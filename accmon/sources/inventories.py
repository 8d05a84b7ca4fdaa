"""Ansible's inventories, in their INI form."""

import re
from collections import defaultdict
from collections.abc import Callable

from accmon.hostnames import ANSIBLE_RANGE, expand_ansible
from accmon.model.text import is_port

_SECTION = re.compile(r"\[\s*(?![0-9,-]+\])([^\s:\[\]]+)(?::(\w+))?\s*\]\s*(?:[#;].*)?")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s#])+|#.*""")
_WITH_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([^:]+)):([0-9]+)")
_VARIABLE = re.compile(r"(?i)ansible_(?:ssh_)?(host|user|port|connection)")
_HAS_VARIABLE = re.compile(r"(?i)\sansible_\w+\s*=")
_OVER_SSH = "ssh", "smart", "paramiko", "paramiko_ssh"
_MOST_NESTED_GROUPS = 300
_MOST_HOSTS = 1000

# Those that say where to log in, without their prefix.
_Variables = dict[str, str]


def marks_inventory(line: str) -> bool:
    """Whether only an inventory would hold this line."""
    line = line.partition("#")[0]
    marks = _SECTION.fullmatch, ANSIBLE_RANGE.search, _HAS_VARIABLE.search
    return any(mark(line) for mark in marks)


class Inventory:
    """Its methods raise ValueError for what cannot be read."""

    def __init__(self, expand: Callable[[str], list[str]]) -> None:
        """`expand` turns a list in Slurm's notation into checked names."""
        self._expand = expand
        self._group, self._kind = "ungrouped", "hosts"
        self._seen: set[tuple[str, str, str]] = set()
        # By a host's name: the line that first lists it, its groups and its own variables.
        self.lines: dict[str, int] = {}
        self._groups: defaultdict[str, set[str]] = defaultdict(set)
        self._own: defaultdict[str, _Variables] = defaultdict(dict)
        # By a group's name.
        self._shared: defaultdict[str, _Variables] = defaultdict(dict)
        self._parents: defaultdict[str, set[str]] = defaultdict(set)
        self._depths: dict[str, int] = {}
        self._nested = 0

    def add(self, number: int, line: str) -> None:
        if line[0] == "[" and (section := _SECTION.fullmatch(line)):
            self._group, self._kind = section[1], (section[2] or "hosts").lower()
            if self._kind not in ("hosts", "vars", "children"):
                raise ValueError(f"{line[:80]!r} is no section of hosts, vars or children")
            return
        if (self._group, self._kind, line) in self._seen:
            return
        self._seen.add((self._group, self._kind, line))
        words = _WORD.findall(re.sub(r"(?<!\s)\s*=\s*", "=", line))
        first, *settings = (word for word in words if word[0] != "#")
        if self._kind == "vars":
            self._shared[self._group] |= _variables([first])
        elif self._kind == "children":
            self._parents[first].add(self._group)
            self._nested += 1
            if self._nested > _MOST_NESTED_GROUPS:
                raise ValueError(f"more than {_MOST_NESTED_GROUPS} groups within groups")
        else:
            self._add_hosts(number, first, _variables(settings))

    def _add_hosts(self, number: int, pattern: str, variables: _Variables) -> None:
        for listed in expand_ansible(pattern.strip("\"'"), _MOST_HOSTS):
            names = listed
            if match := _WITH_PORT.fullmatch(listed):
                names, variables = match[1] or match[2], {"port": match[3]} | variables
            for name in self._expand(names):
                self.lines.setdefault(name, number)
                self._groups[name].add(self._group)
                self._own[name] |= variables
            if len(self.lines) > _MOST_HOSTS:
                raise ValueError(f"more than {_MOST_HOSTS} hosts")

    def destination(self, name: str) -> str | None:
        """As [USER@]ADDRESS[:PORT]. None for a host that Ansible does not reach by ssh."""
        variables: _Variables = {}
        for group in self._groups_of(name):
            variables |= self._shared[group]
        variables |= self._own[name]
        if variables.get("connection", "ssh").rpartition(".")[2].lower() not in _OVER_SSH:
            return None
        address, port = variables.get("host", name), variables.get("port", "22")
        user = f"{variables['user']}@" if variables.get("user") and "@" not in address else ""
        if self._expand(user + address) != [user + address]:
            raise ValueError(f"{(user + address)[:80]!r} is not one host's name")
        if not (is_port(port) and int(port)):
            raise ValueError(f"{port[:80]!r} is not a port")
        if port == "22":
            return user + address
        return f"{user}[{address}]:{port}" if ":" in address else f"{user}{address}:{port}"

    def _groups_of(self, name: str) -> list[str]:
        """In the order in which they override one another: a parent first, and then by name."""
        found, added = set(self._groups[name]), self._groups[name]
        while added := {parent for each in added for parent in self._parents[each]} - found:
            found |= added
        setting = [group for group in found - {"all"} if self._shared[group]]
        return ["all", *sorted(setting, key=lambda group: (self._depth(group), group))]

    def _depth(self, group: str) -> int:
        if group not in self._depths:
            # Set first, so that groups which hold each other end the search.
            self._depths[group] = 0
            parents = self._parents[group] - {"all"}
            self._depths[group] = 1 + max(map(self._depth, parents), default=0)
        return self._depths[group]


def _variables(words: list[str]) -> _Variables:
    variables = {}
    for word in words:
        key, is_setting, value = word.partition("=")
        if not is_setting:
            raise ValueError(f"an Ansible inventory would have KEY=VALUE here, not {word[:80]!r}")
        if match := _VARIABLE.fullmatch(key):
            variables[match[1].lower()] = value.strip("\"'")
    return variables
