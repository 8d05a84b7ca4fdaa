"""Fixtures for the tests of AMD's and Intel's GPUs."""

import os

import pytest

from tests.standins.drm import Tree

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs another user")
# The capability only lets it read this checkout, wherever that is. os.access ignores it.
AS_STRANGER = (
    *("setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)


def empty_tree(machine):
    tree = Tree(machine.root, machine.spawn)
    yield tree
    tree.close()


class FaultyFiles:
    """Makes files fail or block, and notes which are opened."""

    def __init__(self, machine):
        self._log = machine.write("/opened.log")
        machine.preload("faulty_files.c", FAULTY_ROOT=machine.root, FAULTY_LOG=self._log)

    def fail(self, path, number):
        (marker := path.with_name(f"{path.name}.errno")).write_text(str(number))
        return marker

    def block(self, path):
        (marker := path.with_name(f"{path.name}.blocks")).touch()
        return marker

    def opened(self):
        """Each time, and the real path."""
        pairs = (line.split(" ", 1) for line in self._log.read_text().split("\n")[:-1])
        return [(float(time), os.path.realpath(path)) for time, path in pairs]


def part(record, expected):
    """Asserts that the record has those values."""
    assert {key: record[key] for key in expected} == expected
