"""BOINC's GUI RPC on loopback. Only these four read-only requests exist; none needs a password."""

import socket
import time
from enum import Enum

from accmon.collector.jobs.boinc_xml import MAX_BYTES

DEADLINE_SECONDS = 1.5


class Request(Enum):
    ACTIVE_RESULTS = "<get_results>\n<active_only>1</active_only>\n</get_results>"
    STATUS = "<get_cc_status/>"
    STATE = "<get_state/>"
    OLD_RESULTS = "<get_old_results/>"


class Connection:
    """Every failure is an OSError whose text holds nothing that the client sent."""

    def __init__(self, port: int) -> None:
        self._socket = socket.socket()
        try:
            self._socket.settimeout(DEADLINE_SECONDS)
            self._socket.connect(("127.0.0.1", port))
        except OSError:
            self.close()
            raise

    def ask(self, request: Request, deadline: float) -> str:
        message = f"<boinc_gui_rpc_request>\n{request.value}\n</boinc_gui_rpc_request>\n\x03"
        self._socket.sendall(message.encode())
        reply = bytearray()
        while True:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._socket.settimeout(left)
            part = self._socket.recv(1 << 16)
            if not part:
                raise OSError("it closed the connection")
            reply += part
            if len(reply) > MAX_BYTES:
                raise OSError(f"its reply is over {MAX_BYTES >> 20} MiB")
            if b"\x03" in part:
                break
        if b"<boinc_gui_rpc_reply>" not in reply[:256]:
            raise OSError("the reply is not BOINC's")
        if b"<unauthorized" in reply[:256]:
            raise OSError("it wants a password")
        return reply.decode(errors="replace")

    def close(self) -> None:
        self._socket.close()
