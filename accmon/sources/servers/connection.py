"""Gets one page from a process of this machine, and from nothing else.

There is no URL here, so no proxy, name lookup or redirect can lead elsewhere.
"""

import io
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import cast

import psutil

# vLLM's page takes 50 KB for each of its engines.
MOST_BYTES = 4 << 20
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ACCEPT_POLL_SECONDS = 0.005


class Unreadable(Exception):
    """A server cannot be read. The text says why, and what would work."""


class _Received(io.BytesIO):
    """HTTPResponse reads what its socket's `makefile` gives."""

    def makefile(self, mode: str) -> "_Received":
        return self


def listening_addresses(process: psutil.Process) -> dict[int, str]:
    """By port, where to reach it. psutil lists only the sockets of our own network namespace."""
    sockets = process.net_connections("tcp")
    addresses = (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN)
    return {each.port: _LOOPBACK.get(each.ip, each.ip) for each in addresses}


def get(process: psutil.Process, ip: str, port: int, path: str, until: float) -> tuple[int, bytes]:
    """The status and the body. `until` is by time.monotonic(). Raises Unreadable or OSError."""
    with socket.create_connection((ip, port), _seconds_left(until)) as connection:
        _wait_until_accepted(process, port, connection.getsockname()[1], until)
        host = f"[{ip}]" if ":" in ip else ip
        request = f"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
        connection.sendall(request.encode())
        # http.client would time each read alone, so a slow answer could outlast any deadline.
        received = bytearray()
        while len(received) <= MOST_BYTES:
            connection.settimeout(_seconds_left(until))
            if not (part := connection.recv(1 << 16)):
                return _parsed(received)
            received += part
    raise Unreadable(f"its answer is larger than {MOST_BYTES >> 20} MiB")


def _parsed(received: bytearray) -> tuple[int, bytes]:
    response = HTTPResponse(cast(socket.socket, _Received(received)))
    try:
        response.begin()
        return response.status, response.read()
    except (HTTPException, OverflowError):
        raise Unreadable("its answer is cut short, or is not HTTP") from None


def _wait_until_accepted(process: psutil.Process, port: int, own_port: int, until: float) -> None:
    """Wait until this very process holds the connection: several can listen on one port."""
    while True:
        time.sleep(min(_ACCEPT_POLL_SECONDS, _seconds_left(until)))
        for each in _with_children(process):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                connected = (one for one in each.net_connections("tcp") if one.raddr)
                if any((one.laddr.port, one.raddr.port) == (port, own_port) for one in connected):
                    return


def _with_children(process: psutil.Process) -> Iterator[psutil.Process]:
    """Several workers may answer on their parent's socket. Listing them is slow, and comes last."""
    yield process
    yield from process.children()


def _seconds_left(until: float) -> float:
    if (seconds := until - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
