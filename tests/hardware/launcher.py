"""The packed kit's `__main__`: unpacks the wheels for this Python, and runs the checks.

A wheel is a zip file, so this needs neither pip nor venv.
"""

import glob
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import zipfile

CONTENTS = "contents.json"


def main() -> int:
    version = "{}.{}".format(*sys.version_info)
    with zipfile.ZipFile(os.path.dirname(__file__)) as kit:
        contents = json.loads(kit.read(CONTENTS))
        if version not in contents["wheels"] or platform.machine() != contents["machine"]:
            sys.exit(
                f"This kit is for Python {', '.join(contents['wheels'])} on {contents['machine']}, "
                f"and this is {version} on {platform.machine()}."
            )
        with tempfile.TemporaryDirectory(prefix="accmon-kit-") as folder:
            # One check runs accmon as another user, who must be able to read it.
            os.chmod(folder, 0o755)
            mask = os.umask(0o022)
            kit.extractall(folder, [n for n in kit.namelist() if n.startswith("tests/")])
            for name in contents["wheels"][version]:
                with kit.open(f"wheels/{name}") as file, zipfile.ZipFile(file) as wheel:
                    wheel.extractall(folder)
            os.umask(mask)
            return _run_checks(folder)


def _run_checks(folder: str) -> int:
    environment = dict(os.environ, PYTHONPATH=folder, PYTHONNOUSERSITE="1")
    # py-spy's wheel holds a program, which has lost its mode in the unpacking.
    for program in glob.glob(os.path.join(glob.escape(folder), "*.data", "scripts", "*")):
        os.chmod(program, 0o755)
        environment["PATH"] = os.pathsep.join(
            [os.path.dirname(program), *os.get_exec_path(environment)]
        )
    # accmon is started some fifty times, and would otherwise be compiled for each.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # By its path: with -m, a `tests` in the working directory would be run instead.
    words = [sys.executable, os.path.join(folder, "tests", "hardware"), *sys.argv[1:]]
    checks = subprocess.Popen(words, env=environment, start_new_session=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: checks.send_signal(received))
    return checks.wait()


if __name__ == "__main__":
    sys.exit(main())
