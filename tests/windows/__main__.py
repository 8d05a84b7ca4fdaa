"""`make test-windows`: installs accmon for a Windows Python under Wine, and runs the tests there.

All of it is kept in build/wine, about 1 GB. Arguments go to pytest, in place of those below.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.machine import ACCMON, REPOSITORY, Machine
from tests.standins.cuda import cuda_header
from tests.standins.nvml import nvml_header
from tests.standins.sshd import SSHD, Sshd
from tests.windows.relay import Relay

PYTHON = os.environ.get("WINDOWS_PYTHON", "3.12")
COMPILER = "x86_64-w64-mingw32-gcc"
FOLDER = REPOSITORY / "build" / "wine" / PYTHON
DRIVE_C = FOLDER / "prefix" / "drive_c"
TESTS = Path(__file__).parent.parent
TOOLS = ["pytest", "pytest-asyncio", "hypothesis", "pyte", "flit_core"]
# `pip download` weighs markers by the Python that runs it, and would leave these out.
BY_MARKER = ["colorama", "tzdata", "exceptiongroup", "tomli"]
if PYTHON == "3.10":
    BY_MARKER.append("backports-asyncio-runner")
_FILES = """portable accounts availability event_finder findings model outputs report report_files
    report_summary replay view host_files compatibility"""
_LEFT_OUT = (
    "test_json_keeps_a_command_as_it_is",  # A command is text there, and not bytes.
    "test_the_text_has_jobs_devices_and_totals",  # It expects more than ASCII in a pipe.
    "test_the_live_view_starts_from_the_default_recording",  # os.uname
    "test_a_recording_is_appended_to_and_its_past_stays",  # SIGTERM
    "test_more_files_than_the_soft_limit_on_descriptors",  # ulimit
)
APPLICABLE = [
    *(
        "tests/windows",
        *(
            str(next(TESTS.rglob(f"test_{name}.py")).relative_to(TESTS.parent))
            for name in _FILES.split()
        ),
    ),
    *("-q", "-k", f"not ({' or '.join(_LEFT_OUT)})"),
]
VARIABLES = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "TZ": "UTC",
    "PYTHONUTF8": "1",
    "WINEDEBUG": "-all",
    # Wine would otherwise offer to download Mono and Gecko, and add entries to the desktop's menu.
    # Python 3.12 crashes in Wine 8's WMI, and does without one that is absent.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,wbemprox=",
    "WINEPATH": r"C:\standins;C:\python\Library\bin",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": r"C:\pycache",
}


def run(*command):
    subprocess.run(list(map(str, command)), check=True, cwd=REPOSITORY)


def wine(*command, check=True):
    """Through pipes, since under Wine 8 Python cannot start with a stream on a plain file."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    words, variables = ["wine", *map(str, command)], os.environ | VARIABLES
    with subprocess.Popen(words, cwd=REPOSITORY, env=variables, **streams) as process:
        # Wine's own services inherit the pipe, so its end would come much later than the exit.
        subprocess.Popen(["cat"], stdin=process.stdout)
        status = process.wait()
    if check and status:
        sys.exit(f"{command[0]} ended with status {status}")
    return status


def install():
    stamp, project = FOLDER / "installed", (REPOSITORY / "pyproject.toml").read_text()
    if stamp.exists() and stamp.read_text() == project:
        return
    if not (DRIVE_C / "venv" / "Scripts" / "pip.exe").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        wine("winecfg", "-v", "win10")
        conda = "micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"
        run(*conda, "--platform", "win-64", "-p", DRIVE_C / "python", f"python={PYTHON}")
        # It holds pip as Linux would lay it out, and Wine could take it for Lib.
        shutil.rmtree(DRIVE_C / "python" / "lib", ignore_errors=True)
        wine(r"C:\python\python.exe", "-m", "venv", r"C:\venv")
    download = sys.executable, "-m", "pip", "download", "-q", "--only-binary", ":all:"
    for_windows = "--platform", "win_amd64", "--python-version", PYTHON
    run(*download, *for_windows, "--dest", DRIVE_C / "wheels", ".", *TOOLS, *BY_MARKER)
    pip = r"C:\venv\Scripts\python.exe", "-m", "pip", "--isolated", "install", "-q"
    wine(
        *pip, "--no-index", "--no-compile", "--find-links", r"C:\wheels", "--editable", ".", *TOOLS
    )
    stamp.write_text(project)


def build_stand_ins():
    system32, programs = DRIVE_C / "windows" / "system32", DRIVE_C / "standins"
    programs.mkdir(exist_ok=True)
    compile = COMPILER, "-std=gnu11", "-O1", "-static", "-w"
    headers = f"-I{nvml_header().parent}", f"-I{cuda_header().parent}"
    for source, name in (("nvml.c", "nvml.dll"), ("cuda_start.c", "nvcuda.dll")):
        library = TESTS / "standins" / source, "-pthread", "-o", system32 / name
        run(*compile, *headers, "-shared", "-DBRANCH=550", *library)
    for name in ("program", "ssh"):
        source = TESTS / "windows" / f"{name}.c"
        run(*compile, source, "-lws2_32", "-o", programs / f"{name}.exe")
    shutil.copy(programs / "program.exe", programs / "sleep.exe")


def start_linux_host(stack):
    """A machine with two GPUs and this accmon, which every host name leads to."""
    machine = Machine(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(machine.close)
    machine.gpus().run(1, (machine.sleeper("träin.py"), 8 << 30, 90))
    sshd = stack.enter_context(closing(Sshd(machine.directory / "sshd", machine.env)))
    (sshd.home / "bin").mkdir()
    (sshd.home / "bin" / "accmon").symlink_to(ACCMON)
    (sshd.home / "c").symlink_to(DRIVE_C)
    os.environ["FAKE_SSH_PORT"] = str(Relay(sshd.bin / "ssh").server_address[1])


def main():
    needed = ["wine", "wineserver", "micromamba", COMPILER, SSHD or "sshd"]
    if lacking := [name for name in needed if not shutil.which(name)]:
        sys.exit(f"{', '.join(lacking)}: not installed. docs/contributing.md lists what is needed.")
    with ExitStack() as stack:
        # It ends the programs of our own prefix, and no others.
        stack.callback(subprocess.run, ["wineserver", "--kill"], env=os.environ | VARIABLES)
        install()
        build_stand_ins()
        start_linux_host(stack)
        pytest = r"C:\venv\Scripts\python.exe", "-m", "pytest", "-p", "no:cacheprovider"
        status = wine(*pytest, *(sys.argv[1:] or APPLICABLE), check=False)
    sys.exit(status)


main()
