"""A real pty with a terminal emulator behind it."""

import os
import select
import struct
import subprocess
import sys
import time

import pyte

if sys.platform != "win32":
    import fcntl
    import termios

PATIENCE = 30


def wait_for(condition, what="the condition", explain=str):
    """Its first true value. The limit only keeps a failure from hanging the suite."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{explain()}"
        time.sleep(0.02)
    return value


class _Screen(pyte.Screen):
    def select_graphic_rendition(self, *attributes, private=False):
        super().select_graphic_rendition(*attributes)


class Terminal:
    def __init__(self, command, env, size=(120, 36), emulate=True):
        self.master, self.slave = os.openpty()
        self.screen = _Screen(*size)
        self._stream = pyte.ByteStream(self.screen) if emulate else None
        self.received = bytearray()
        self._set_size(*size)
        self.modes_before = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**env, "TERM": "xterm-256color"},
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def _set_size(self, width, height):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", height, width, 0, 0))

    def resize(self, width, height):
        self.screen.resize(height, width)
        self._set_size(width, height)

    def stop_emulating(self):
        self._stream = None

    def pump(self, timeout=0.0):
        # More than a pty holds. On a busy machine, a view can write faster than this reads.
        enough = len(self.received) + (128 << 10)
        while len(self.received) < enough and select.select([self.master], [], [], timeout)[0]:
            data, timeout = os.read(self.master, 1 << 16), 0
            self.received += data
            # Any terminal says where its cursor is, and gpustat would wait 5 s to be told.
            if b"\x1b[6n" in data:
                self.send("\x1b[1;1R")
            if self._stream:
                # pyte does not know the kitty keyboard protocol, and would print its tail.
                self._stream.feed(data.replace(b"\x1b[<u", b"").replace(b"\x1b[>25u", b""))

    @property
    def text(self):
        self.pump()
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        columns = range(self.screen.columns)
        return "\n".join("".join(row[x].data for x in columns).rstrip() for row in rows)

    def wait_until(self, condition, what="the screen"):
        return wait_for(lambda: condition(text := self.text) and text, what, lambda: self.text)

    def wait_for(self, *words):
        return self.wait_until(lambda text: all(word in text for word in words), words)

    def send(self, keys):
        os.write(self.master, keys.encode())

    def click(self, word):
        """A terminal reports no click before Textual is up, which the footer shows."""
        rows = self.wait_until(lambda text: word in text and text[-1] != "\n", word).split("\n")
        y, line = next((y, each) for y, each in enumerate(rows) if word in each)
        place = f"0;{line.index(word) + 1};{y + 1}"
        self.send(f"\x1b[<{place}M\x1b[<{place}m")

    def exit_status(self):
        wait_for(lambda: self.pump() or self.process.poll() is not None, "the exit")
        self.pump()
        return self.process.returncode

    def hang_up(self):
        os.close(self.master)
        self.master = os.open(os.devnull, os.O_WRONLY)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)
