"""The docs' links lead somewhere, and the program takes their command lines."""

import re
import shlex
from itertools import takewhile

import pytest

from accmon.cli import parser
from tests.machine import REPOSITORY
from tests.reference.__main__ import PAGES as REFERENCES
from tests.test_public import PROMISED

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text())):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_to_one_heading():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchors(path).count(anchor) != 1)
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_every_page_that_the_code_names_exists():
    files = [REPOSITORY / "Makefile"]
    for folder in ("accmon", "tests"):
        files += (REPOSITORY / folder).rglob("*.py")
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and not [name for name in named if not (REPOSITORY / name).exists()]


@pytest.mark.parametrize("path", REFERENCES, ids=lambda path: path.name)
def test_the_references_are_current(path):
    assert path.read_text() == REFERENCES[path].render(), "run `make docs`"


def test_the_references_have_every_public_key_kind_and_check():
    words = set(re.findall(r"`([\w.-]+)`", "".join(path.read_text() for path in REFERENCES)))
    starts = "key ", "free key ", "finding key ", "event key ", "event kind ", "check "
    names = [line.split()[-1] for line in PROMISED if line.startswith(starts)]
    assert names and not {name.rpartition(".")[2] for name in names} - words


def test_the_shell_examples_are_accepted():
    examples = [
        example
        for page in PAGES
        for language, block in CODE_BLOCK.findall(page.read_text())
        if language in ("sh", "console", "ini", "cron")
        for example in re.findall(
            r"(?:^|\$ |nohup |=\d |bin/)accmon(?![:\w-]|  S)(.*)", block, re.M
        )
    ]
    assert len(examples) >= 30
    for example in examples:
        words = shlex.split(example.replace("$!", "1"), comments=True)
        parser.parse(list(takewhile(lambda word: word not in ("|", ">", "&"), words)))
