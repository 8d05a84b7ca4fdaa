"""--exec: runs a shell command for each event."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable

from msgspec.structs import asdict

from accmon import system
from accmon.actions.base import Action, Clock
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.output.events import Notice

# A command has this long before the next starts beside it. None is killed: it may be a training.
HEAD_START_SECONDS = 5.0
MOST_AT_ONCE = 16


def _variables(notice: Notice) -> dict[str, str]:
    encoding = sys.getfilesystemencoding()
    texts = {
        key: "" if value is None else clean(value) if isinstance(value, str) else encode(value)
        for key, value in asdict(notice).items()
    }
    if system.IS_WINDOWS:
        # cmd.exe puts a variable's value into the command before it reads the command.
        texts = {key: re.sub(r'[&|<>^"%!()]', "_", text) for key, text in texts.items()}
    return {
        f"ACCMON_{key.upper()}": text.encode(encoding, "replace").decode(encoding)
        for key, text in texts.items()
    }


class Command(Action):
    def __init__(self, command: str, complain: Callable[[str], None]) -> None:
        self._command = command
        self._places = threading.Semaphore(MOST_AT_ONCE)
        super().__init__("--exec", complain, Clock())

    def _act(self) -> None:
        self._places.acquire()
        runner = threading.Thread(target=self._run, args=(self._waiting[0].notice,), daemon=True)
        try:
            runner.start()
        except RuntimeError:
            self._places.release()
            raise
        self._waiting.popleft()
        runner.join(HEAD_START_SECONDS)

    def _run(self, notice: Notice) -> None:
        try:
            status = subprocess.run(
                self._command,
                shell=True,
                input=f"{encode(notice)}\n".encode(),
                # stdout has the events, and nothing else.
                stdout=sys.stderr or subprocess.DEVNULL,
                env=os.environ | _variables(notice),
            ).returncode
            if status:
                how = f"exited with {status}" if status > 0 else f"died of signal {-status}"
                self._fail(f"the command {how}, for {notice.kind} on {notice.host}")
        except (OSError, ValueError) as error:
            self._fail(f"the command could not be started: {error}")
        finally:
            self._places.release()
            self._note_finished(1)
