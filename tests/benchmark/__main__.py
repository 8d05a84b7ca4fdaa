"""`make benchmark`, with parts in ARGS. docs/contributing.md has the figures and the method."""

import argparse
import platform
import tempfile
from importlib import import_module
from pathlib import Path

import psutil

PARTS = ("peers", "commands", "mi300", "hosts", "faults", "recording", "soak")


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmark")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    chosen = parser.parse_args().parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    print(f"Python {platform.python_version()}, {psutil.cpu_count()} cores, {platform.platform()}")
    for part in chosen:
        print(f"\n## {part}\n", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            import_module(f"tests.benchmark.{part}").run(Path(directory))


if __name__ == "__main__":
    main()
