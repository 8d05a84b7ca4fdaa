"""Run under a server's name, with a folder as its last argument.

It answers with the bytes of the folder's `answer`, and notes each request in `requests`. It listens
on --port, or on any; `--rendezvous` adds a port that must hear nothing. Then it prints its ports.
"""

import os
import select
import socket
import sys
import time

folder = sys.argv[-1]
port = int(sys.argv[sys.argv.index("--port") + 1]) if "--port" in sys.argv else 0
host = sys.argv[sys.argv.index("--host") + 1] if "--host" in sys.argv else "127.0.0.1"
listeners = [socket.create_server(("127.0.0.1", 0))] if "--rendezvous" in sys.argv else []
listeners.append(socket.create_server((host, port), reuse_port=True))
if "--workers" in sys.argv and os.fork():
    time.sleep(600)
print(*(each.getsockname()[1] for each in listeners), flush=True)
while True:
    listener = select.select(listeners, [], [])[0][0]
    with listener.accept()[0] as client, open(f"{folder}/requests", "a") as log:
        line = client.recv(4096).decode().partition(" HTTP")[0]
        print(line if listener is listeners[-1] else "rendezvous", file=log, flush=True)
        with open(f"{folder}/answer", "rb") as answer:
            try:
                while part := answer.read(1 if "--slow" in sys.argv else -1):
                    client.sendall(part)
                    time.sleep(0.05 if "--slow" in sys.argv else 0)
            except ConnectionError:
                continue
