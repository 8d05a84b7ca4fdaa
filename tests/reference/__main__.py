"""`make docs`."""

from tests.machine import REPOSITORY
from tests.reference import keys, options

PAGES = {REPOSITORY / "docs" / "options.md": options, REPOSITORY / "docs" / "keys.md": keys}

if __name__ == "__main__":
    for path, module in PAGES.items():
        path.write_text(module.render())
