"""Regenerates report.png: the top of the page of `report --demo`, in Chromium."""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from accmon.cli.main import main as accmon
from tests.browser import chromium

MONDAY = 1779062400.0


def main():
    os.environ["TZ"] = "UTC"
    time.tzset()
    target = Path(__file__).with_suffix(".png")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "a.html")
        with patch("time.time", lambda: MONDAY):
            if accmon(["report", "--demo", "--price", "€0.25", "--html", str(page)]):
                raise SystemExit(1)
        chromium(page, Path(folder, "profile"), f"--screenshot={target}", "--window-size=1130,1712")
    print(target.name)


if __name__ == "__main__":
    main()
