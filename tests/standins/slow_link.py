"""A ProxyCommand to a port on loopback, which carries so many bytes a second towards the client."""

import os
import socket
import sys
import threading
import time


def send_upwards(link):
    while data := os.read(0, 1 << 16):
        link.sendall(data)
    os._exit(0)


def main(port, rate):
    link = socket.create_connection(("127.0.0.1", port))
    threading.Thread(target=send_upwards, args=(link,), daemon=True).start()
    while data := link.recv(rate // 10):
        os.write(1, data)
        time.sleep(len(data) / rate)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
