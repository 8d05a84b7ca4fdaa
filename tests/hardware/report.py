"""The report: a line for each finding, then the raw replies behind them."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

from tests.hardware.findings import Finding

_REPLY_CHARACTERS = 3000
_KIT_FOLDER = str(Path(__file__).resolve().parents[2])


class Report:
    """Checks record only what they have picked out: no command line, user, host or environment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The file that NVML's raw replies went to, once any have.
        self.replies_path: Path | None = None
        self.heading: list[str] = []
        self.check = ""
        self.findings: list[Finding] = []
        self._replies: list[str] = []

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        print(_line(finding), flush=True)

    def begin_section(self, check: str) -> None:
        self.check = check
        self._replies.append(f"\n[{check}]")

    def record(self, source: str, reply: object) -> None:
        text = reply if isinstance(reply, str) else json.dumps(reply, separators=(",", ":"))
        if len(text) > _REPLY_CHARACTERS:
            text = f"{text[:_REPLY_CHARACTERS]}... ({len(text)} characters in all)"
        self._replies.append(f"{source}: " + text.strip("\n").replace("\n", "\n    "))

    def counts(self) -> Counter[str]:
        return Counter(finding.status for finding in self.findings)

    def totals(self) -> str:
        counts = self.counts()
        return f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"

    def write(self) -> None:
        lines = [*self.heading, self.totals(), "", *map(_line, self.findings)]
        text = "\n".join([*lines, "", "Raw replies", *self._replies, ""])
        # The paths in an error message may hold the user's name.
        for folder in (_KIT_FOLDER, sys.prefix, sys.base_prefix, os.path.expanduser("~")):
            if folder != "/":
                text = text.replace(f"{folder}/", ".../")
        self.path.write_text(text, encoding="utf-8")


def _line(finding: Finding) -> str:
    status = "FAIL" if finding.status == "fail" else finding.status
    return f"{status}  {finding.name:<28} {finding.text}"
