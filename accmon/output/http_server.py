"""An HTTP server that clients cannot fill up: when it is full, an idle one makes room."""

import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from accmon import log

MOST_CONNECTIONS = 32


class _Phase(NamedTuple):
    """How many seconds a connection may spend in it: when the server is full, and at most."""

    when_full: float
    at_most: float


_ASKING = _Phase(0.1, 10.0)
_ANSWERING = _Phase(1.0, 60.0)
_CLOSING = _Phase(0.0, float("inf"))


class _Handler(WSGIRequestHandler):
    server: "HttpServer"

    def parse_request(self) -> bool:
        return super().parse_request() and self.server.begin_answer(self.request)

    def log_message(self, format: str, *args: Any) -> None:
        """A client must not be able to fill the log, or a pipe that nobody reads."""


class HttpServer(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 1024
    # On Windows it would let a second server take a port that is in use.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, host: str, port: int, app: Callable[..., Any]) -> None:
        """Raises OSError, or UnicodeError for what is no host name."""
        self._open: dict[socket.socket, tuple[_Phase, float]] = {}
        self._changed = threading.Condition()
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        self.address_family = found[0][0]
        super().__init__((str(found[0][4][0]), port), _Handler)
        self.set_app(app)

    def server_bind(self) -> None:
        # The inherited one asks DNS for this host's name.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def get_request(self) -> tuple[socket.socket, Any]:
        with self._changed:
            while len(self._open) >= MOST_CONNECTIONS:
                self._make_room()
        try:
            connection, address = self.socket.accept()
        except OSError as error:
            # As when the descriptors run out first.
            log.exception("accepting a connection", error)
            with self._changed:
                self._make_room()
            raise
        with self._changed:
            self._open[connection] = _ASKING, time.monotonic()
        return connection, address

    def _make_room(self) -> None:
        """Close the oldest of those that have not asked yet, or else of all, and wait a little."""
        if self._open:
            connection = min(self._open, key=self._open.__getitem__)
            phase, began = self._open[connection]
            if time.monotonic() - began >= phase.when_full:
                self._cut_off(connection)
        self._changed.wait(0.02)

    def _cut_off(self, connection: socket.socket) -> None:
        self._open[connection] = _CLOSING, time.monotonic()
        # The client may have left first.
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def service_actions(self) -> None:
        with self._changed:
            for connection, (phase, began) in self._open.items():
                if time.monotonic() - began > phase.at_most:
                    self._cut_off(connection)

    def begin_answer(self, connection: socket.socket) -> bool:
        """False for one that was cut off, whose request only seems to have ended."""
        with self._changed:
            if is_open := self._open[connection][0] != _CLOSING:
                self._open[connection] = _ANSWERING, time.monotonic()
        return is_open

    def close_request(self, request: Any) -> None:
        with self._changed:
            self._open.pop(request, None)
            request.close()
            self._changed.notify()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if error := sys.exc_info()[1]:
            log.exception("answering a client", error)
