"""Run as a script inside the sandbox: starts a program, and carries a loopback port to the worker's
Unix socket.
"""

import socket
import subprocess
import sys
import threading
from contextlib import suppress


def _carry(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _serve(server: socket.socket, path: str) -> None:
    while True:
        inner, outer = server.accept()[0], socket.socket(socket.AF_UNIX)
        inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outer.connect(path)
        for pair in ((inner, outer), (outer, inner)):
            threading.Thread(target=_carry, args=pair, daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    threading.Thread(target=_serve, args=(listener, sys.argv[2]), daemon=True).start()
    sys.exit(subprocess.call(sys.argv[3:]))
