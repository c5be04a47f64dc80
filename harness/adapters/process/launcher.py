"""A script for the sandbox: it starts a program, and forwards a port to the worker's socket."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress


def _forward(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _serve(server: socket.socket, path: str) -> None:
    while True:
        inner, _ = server.accept()
        outer = socket.socket(socket.AF_UNIX)
        inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outer.connect(path)
        for pair in ((inner, outer), (outer, inner)):
            threading.Thread(target=_forward, args=pair, daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    threading.Thread(target=_serve, args=(listener, sys.argv[2]), daemon=True).start()
    sys.exit(subprocess.call(sys.argv[3:]))
