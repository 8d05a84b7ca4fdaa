"""A stand-in for the BOINC client's RPC port, and the text that it sends."""

import re
import socket
import threading
from contextlib import suppress

URL = "https://proj.invalid/demo/"
SECRET = "c0ffee5ec2e7"


def result(name, pid=0, state=1, resources="0.9 CPUs + 1 NVIDIA GPU (device 0)", slot=0):
    return (
        f"<result>\n<name>{name}</name>\n<wu_name>wu_{name}</wu_name>\n"
        f"<project_url>{URL}</project_url>\n<state>2</state>\n<exit_status>0</exit_status>\n"
        "<estimated_cpu_time_remaining>5400.2</estimated_cpu_time_remaining>\n"
        f"<active_task>\n<active_task_state>{state}</active_task_state>\n<slot>{slot}</slot>\n"
        f"<pid>{pid}</pid>\n<fraction_done>0.25</fraction_done>\n<elapsed_time>1800</elapsed_time>\n"
        f"</active_task>\n<resources>{resources}</resources>\n</result>\n"
    )


def state(results, buses):
    cards = "".join(
        f"<pci_info><bus_id>{bus}</bus_id><device_id>0</device_id><domain_id>0</domain_id></pci_info>"
        for bus in buses
    )
    units = "".join(
        f"<workunit><name>{name}</name><app_name>acemd</app_name></workunit>"
        for name in re.findall("<wu_name>(.*)</wu_name>", results)
    )
    return (
        f"<client_state><host_info><coproc_cuda>{cards}</coproc_cuda></host_info><project>"
        f"<master_url>{URL}</master_url><project_name>R&amp;D Grid</project_name>"
        f"<user_name>{SECRET}</user_name><authenticator>{SECRET}</authenticator></project>"
        "<app><name>acemd</name><user_friendly_name>Molecules</user_friendly_name></app>"
        f"{units}{results}</client_state>"
    )


class BoincServer:
    """CUDA's order is the reverse of the driver's, as where the second card is the faster."""

    def __init__(self, machine):
        self.results, self.status, self.old_results = "", "", ""
        # Results that were never started, and so are only in the whole state.
        self.queued = ""
        self.buses = [0x30, 0x2F]
        # Sent in place of every reply.
        self.raw = None
        self.requests = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        machine.env["ACCMON_BOINC_PORT"] = str(self._listener.getsockname()[1])
        machine.on_exit(self.close)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        # It ends the accepting on Linux, and Windows refuses it.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, connection):
        with suppress(OSError), connection:
            while request := connection.recv(4096).decode():
                name = re.findall(r"<(\w+)", request)[1]
                self.requests.add(name)
                body = {
                    "get_results": self.results,
                    "get_cc_status": self.status,
                    "get_old_results": self.old_results,
                    "get_state": state(self.results + self.queued, self.buses),
                }[name]
                reply = f"<boinc_gui_rpc_reply>\n{body}</boinc_gui_rpc_reply>\n\x03".encode()
                connection.sendall(reply if self.raw is None else self.raw)
