"""PostgreSQL, with its durability settings left on."""

import secrets
import signal
import socket
import struct
import subprocess
from contextlib import suppress

from conformance.servers import account, conda, process
from conformance.servers.container import Container, docker_answers
from conformance.servers.server import HOST, Runner, Server

VERSION = "18"


class Postgres(Server):
    """`settings` are server parameters, such as `max_connections="20"`."""

    def __init__(self, **settings: str) -> None:
        self.password = secrets.token_hex(12)
        self._settings = {"max_connections": "300", **settings}

    @property
    def url(self) -> str:
        return f"postgresql://postgres:{self.password}@{HOST}:{self.port}/postgres"

    def prepare(self) -> Runner:
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        if docker_answers():
            environment = {"POSTGRES_PASSWORD": self.password}
            return Container(
                f"postgres:{VERSION}",
                options,
                environment=environment,
                inner_port=5432,
                port=self.port,
            )
        programs = conda.install("postgresql", VERSION)
        account.write_file(self.directory / "password", self.password)
        initdb = (
            "-D data -U postgres --pwfile=password -A scram-sha-256 -E UTF8 --locale=C --no-sync"
        )
        # Few rounds of password hashing keep connecting cheap.
        process.run(
            [programs / "initdb", *initdb.split(), "-c", "scram_iterations=16"], self.directory
        )
        # With mmap, shared memory lies in the data directory, so a killed server leaves none in
        # /dev/shm.
        local = [
            f"--listen_addresses={HOST}",
            "--unix_socket_directories=",
            "--dynamic_shared_memory_type=mmap",
        ]
        return process.Process(
            [programs / "postgres", "-D", "data", f"--port={self.port}", *local, *options],
            self.directory,
            stop_signal=signal.SIGQUIT,
        )

    def is_ready(self) -> bool:
        return asks_for_password(self.port)

    def kill(self) -> None:
        super().kill()
        # A killed server leaves a System V segment, and the machine has only so many. The pid file
        # names it.
        with suppress(OSError, IndexError):
            lock = self.directory / "data" / "postmaster.pid"
            segment = lock.read_text().splitlines()[6].split()[1]
            lock.unlink()
            subprocess.run(["ipcrm", "-m", segment], capture_output=True)


def asks_for_password(port: int) -> bool:
    """A server that is still starting or recovering answers a start-up message with an error
    instead.
    """
    body = b"\0\3\0\0user\0postgres\0database\0postgres\0\0"
    with socket.create_connection((HOST, port), timeout=2) as connection:
        connection.sendall(struct.pack("!i", len(body) + 4) + body)
        return connection.recv(1024).startswith(b"R")
