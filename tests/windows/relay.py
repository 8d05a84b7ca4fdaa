"""The Linux end of ssh.c: it runs the real ssh, against a real sshd, for each connection."""

import os
import select
import socketserver
import struct
import subprocess
import threading
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, ssh):
        super().__init__(("127.0.0.1", 0), _Session)
        self.ssh = ssh
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Session(socketserver.BaseRequestHandler):
    def handle(self):
        words = b""
        while not words.endswith(b"\0\0"):
            if not (part := self.request.recv(4096)):
                return
            words += part
        command = [self.server.ssh, *words[:-2].split(b"\0")]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes) as ssh:
            with suppress(ConnectionError):
                self._pass_on(ssh)
            ssh.kill()

    def _pass_on(self, ssh):
        streams = {ssh.stdout: 1, ssh.stderr: 2}
        while streams:
            for each in select.select([self.request, *streams], [], [])[0]:
                if each is self.request:
                    return
                if data := os.read(each.fileno(), 1 << 16):
                    self._send(streams[each], data)
                else:
                    del streams[each]
        self._send(0, bytes([ssh.wait() % 256]))

    def _send(self, stream, data):
        self.request.sendall(struct.pack("<bi", stream, len(data)) + data)
