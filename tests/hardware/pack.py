"""Packs the checks, accmon and its wheels into one file that Python runs with no network."""

import argparse
import email
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.hardware.launcher import CONTENTS

PYTHON_VERSIONS = ("3.10", "3.11", "3.12", "3.13")
LIMIT_BYTES = 40 << 20
_PACKAGE = Path(__file__).resolve().parent
_REPOSITORY = _PACKAGE.parent.parent


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def _name(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [each for each in archive.namelist() if each.endswith(".dist-info/METADATA")]
        metadata = email.message_from_bytes(archive.read(name))
    return [Requirement(line) for line in metadata.get_all("Requires-Dist", [])]


def conditional_needs(wheels: list[Path], version: str, machine: str) -> set[str]:
    """What the wheels need on that Python and machine, and is not among them."""
    environment = {
        "python_version": version,
        "python_full_version": f"{version}.0",
        "platform_machine": machine,
        "extra": "",
    }
    present = set(map(_name, wheels))
    return {
        f"{each.name}{each.specifier}"
        for wheel in wheels
        for each in _requirements(wheel)
        if canonicalize_name(each.name) not in present
        and (each.marker is None or each.marker.evaluate(environment))
    }


def download(accmon: Path, version: str, machine: str, folder: Path) -> list[Path]:
    """accmon's wheel and all that it needs, as pyproject.toml wrote it into that wheel."""
    target = "--platform", f"manylinux2014_{machine}", "--python-version", version
    wanted = {f"{accmon}[hardware]"}
    while True:
        attempt = Path(tempfile.mkdtemp(dir=folder))
        _pip("download", "--dest", attempt, "--only-binary", ":all:", *target, *sorted(wanted))
        wheels = sorted(attempt.glob("*.whl"))
        # pip judges a marker such as `python_version < "3.11"` by the Python that runs it.
        if not (more := conditional_needs(wheels, version, machine) - wanted):
            return wheels
        wanted |= more


def write(path: Path, wheels: dict[str, list[Path]], machine: str) -> None:
    names = {version: [each.name for each in files] for version, files in wheels.items()}
    distinct = {each.name: each for files in wheels.values() for each in files}
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as kit:
        kit.write(_PACKAGE / "launcher.py", "__main__.py")
        kit.writestr(CONTENTS, json.dumps({"machine": machine, "wheels": names}))
        kit.writestr("tests/__init__.py", "")
        for source in sorted(_PACKAGE.rglob("*.py")):
            if not source.name.startswith("test_"):
                kit.write(source, source.relative_to(_REPOSITORY))
        for name, wheel in sorted(distinct.items()):
            kit.write(wheel, f"wheels/{name}", zipfile.ZIP_STORED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("dist/accmon-hardware-kit.pyz"))
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _pip("wheel", "--no-deps", "--wheel-dir", folder, _REPOSITORY)
        (accmon,) = folder.glob("*.whl")
        wheels = {each: download(accmon, each, options.machine, folder) for each in PYTHON_VERSIONS}
        write(options.output, wheels, options.machine)
    size = options.output.stat().st_size
    print(f"{options.output}: {size / (1 << 20):.1f} MiB")
    if size >= LIMIT_BYTES:
        sys.exit(f"The kit must stay under {LIMIT_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
