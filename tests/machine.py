"""A machine for the installed command: a stand-in driver, its own /sys, real processes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from accmon import system
from tests.standins.cuda import build_libcuda
from tests.standins.nvml import Driver, compile_library
from tests.terminal import PATIENCE, Terminal, wait_for

ACCMON = Path(sys.executable).with_name("accmon")
REPOSITORY = Path(__file__).parent.parent
IS_WINDOWS = sys.platform == "win32"
SLEEP = "import time; time.sleep(600)"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants(pid, where=lambda _: True):
    """Those for which `where` holds. One that ends while it is being asked is left out."""
    found = []
    for each in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if where(each):
                found.append(each)
    return found


def can_unshare(*flags):
    with suppress(OSError):
        return subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0
    return False


def line_with(words, process):
    """The next such line of its stderr. On a slow machine, notes of its progress come first."""
    pipe, line, earlier = process.stderr.fileno(), b"", []
    # A byte at a time, so that no line waits in a buffer while the pipe is waited for.
    while not (line.endswith(b"\n") and words.encode() in line):
        if line.endswith(b"\n"):
            earlier, line = [*earlier, line], b""
        byte = system.wait_for_input([pipe], PATIENCE) and os.read(pipe, 1)
        assert byte, f"no line has {words!r}: {[*earlier, line]}"
        line += byte
    return line.decode()


class Stream:
    """A running `accmon --json`."""

    def __init__(self, process):
        self.process = process
        self.seen = []
        self._buffer = b""

    def next(self):
        while b"\n" not in self._buffer:
            assert system.wait_for_input([self.process.stdout.fileno()], PATIENCE), (
                "no snapshot came"
            )
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, f"accmon ended: {self.process.stderr.read()}"
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        self.seen.append(json.loads(line))
        return self.seen[-1]

    def until(self, condition):
        def matching():
            while True:
                if condition(snapshot := self.next()):
                    return snapshot
                if b"\n" not in self._buffer:
                    return None

        return wait_for(matching, "a snapshot", lambda: json.dumps(self.seen[-1]))


class Machine:
    def __init__(self, directory):
        self.directory = directory
        self.root = directory / "root"
        (self.root / "dev" / "shm").mkdir(parents=True)
        self.env = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "VIRTUAL_ENV": str(directory / "venv"),
            "ACCMON_TEST_ROOT": str(self.root),
            "ACCMON_DEBUG": "1",
            "ACCMON_BOINC_PORT": "0",
        }
        if IS_WINDOWS:
            self.env = {**os.environ, **self.env, "PATH": os.environ["PATH"]}
            # The tests read their files as UTF-8. accmon gets the code page, as it does for users.
            self.env |= {"PYTHONUTF8": "0", "WIN_PD_OVERRIDE_LOCAL_APPDATA": str(directory)}
        elif forced := os.environ.get("ACCMON_TEST_SYSTEM"):
            self.env["ACCMON_TEST_SYSTEM"] = forced
        self._cleanups = []
        # Ahead of any real driver, and the same as having none.
        self.gpus(0).fault(None, "nvmlInitWithFlags", 9)

    def gpus(self, count=2, branch=550, directory=None):
        self.driver = Driver(directory or self.directory, count, branch)
        self.env.update(self.driver.env)
        if not IS_WINDOWS:
            self.env["LD_LIBRARY_PATH"] += f":{build_libcuda()}"
        return self.driver

    def preload(self, source, **variables):
        """Put one of the stand-ins for a slow system ahead of the C library."""
        library = compile_library(source, "preload.so") / "preload.so"
        self.env |= {"LD_PRELOAD": str(library)} | {k: str(v) for k, v in variables.items()}

    def without_library(self):
        del self.env["LD_LIBRARY_PATH"]

    def write(self, path, content=""):
        """A file under the machine's own root."""
        target = self.root / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content if isinstance(content, bytes) else content.encode())
        return target

    def link(self, path, target):
        link = self.root / path.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def pci(self, address, vendor="0x10de", driver="nvidia", **files):
        files = {"vendor": vendor, "class": "0x030200", "device": "0x20b0"} | files
        for name, content in files.items():
            self.write(f"/sys/bus/pci/devices/{address}/{name.replace('__', '/')}", f"{content}\n")
        if driver:
            self.link(f"/sys/bus/pci/devices/{address}/driver", f"../../drivers/{driver}")

    def enter_container(self):
        self.write("/.dockerenv")
        self.link("/proc/self/ns/pid", "pid:[4026532999]")

    def on_exit(self, cleanup):
        self._cleanups.append(cleanup)

    def spawn(self, *command, env=None, **options):
        """A process in a session of its own. It and its descendants end with the test."""
        command = [
            each.decode(errors="surrogateescape") if isinstance(each, bytes) else str(each)
            for each in command
        ]
        process = subprocess.Popen(
            command, env=self.env | (env or {}), start_new_session=True, **options
        )

        def end():
            family = []
            # It may be ending just now.
            with suppress(psutil.NoSuchProcess):
                family = descendants(process.pid) if process.poll() is None else []
            for each in family:
                with suppress(psutil.Error):
                    each.kill()
            with suppress(ProcessLookupError):
                process.kill() if IS_WINDOWS else os.killpg(process.pid, signal.SIGKILL)
            with suppress(OSError), process:
                pass

        self.on_exit(end)
        return process

    def sleeper(self, *arguments, **options):
        """The pid of a process that does nothing, with these words on its command line."""
        command = [sys.executable, "-c", SLEEP, *arguments] if arguments else ["sleep", "600"]
        if IS_WINDOWS:
            command = ["sleep", *arguments]
        return self.spawn(*command, **options).pid

    def interpreters(self, process):
        """Of a running accmon: its own, which on Windows is behind launchers, and its children."""
        own = psutil.Process(process.pid)
        while IS_WINDOWS and "venv" in own.cmdline()[0] and (children := own.children()):
            if "-c" in children[0].cmdline():
                break
            own = children[0]
        return own, descendants(own.pid)

    def accmon(self, *arguments, status=0, before=(), **options):
        command = [*before, ACCMON, *map(str, arguments)]
        options.setdefault("capture_output", "stdout" not in options)
        done = subprocess.run(command, env=self.env, text=True, timeout=60, **options)
        assert "Traceback" not in (done.stderr or "")
        assert status is None or done.returncode == status, done
        return done

    def json(self, *arguments, **options):
        done = self.accmon(*arguments, "--json", **options)
        assert done.stdout, done
        return json.loads(done.stdout)

    def snapshot(self, *arguments, **options):
        return self.json("--once", *arguments, **options)

    def start(self, *arguments, before=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.spawn(*before, ACCMON, *arguments, **(pipes | options))

    def stream(self, *arguments):
        return Stream(self.start("--json", "--interval", "0.1", *arguments))

    def terminal(self, *arguments, size=(120, 36)):
        if IS_WINDOWS:
            pytest.skip("Windows has no pty")
        terminal = Terminal([ACCMON, *arguments], self.env, size)
        self.on_exit(terminal.close)
        return terminal

    def close(self):
        for cleanup in reversed(self._cleanups):
            cleanup()
