"""Redis or Valkey, set to sync each write to its append-only file."""

import secrets
import socket
from typing import Literal

from conformance.servers import conda
from conformance.servers.server import HOST, Container, Process, Runner, Server, docker_answers

Product = Literal["redis-8", "redis-7.0", "valkey-9"]

_DURABLE = {"appendonly": "yes", "appendfsync": "always", "save": ""}
_IMAGES = {"redis": "redis", "valkey": "valkey/valkey"}


class Redis(Server):
    """A throwaway Redis or Valkey server, alone or as a cluster of one node.

    `settings` are server parameters with underscores for hyphens, such as
    `maxmemory_policy="allkeys-lru"`.
    """

    def __init__(
        self, product: Product = "redis-8", *, cluster: bool = False, **settings: str
    ) -> None:
        self.password = settings.get("requirepass") or secrets.token_hex(12)
        self._product = product
        self._cluster = cluster
        self._settings = {**_DURABLE, "requirepass": self.password, **settings}

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{HOST}:{self.port}"

    def prepare(self) -> Runner:
        settings = self._settings
        if self._cluster:
            # The default, 10,000 above the server's own port, may be taken or past the last port.
            settings = {"cluster_enabled": "yes", "cluster_port": str(_free_port()), **settings}
        options = [
            word
            for name, value in settings.items()
            for word in (f"--{name.replace('_', '-')}", value)
        ]
        name, version = self._product.split("-")
        if docker_answers():
            image = f"{_IMAGES[name]}:{version}"
            return Container(image, options, environment={}, inner_port=6379, port=self.port)
        programs = conda.install(f"{name}-server", version)
        return Process(
            [programs / f"{name}-server", "--bind", HOST, "--port", str(self.port), *options],
            self.directory,
        )

    def is_ready(self) -> bool:
        if self._ask("PING") != b"+PONG\r\n":
            return False
        if not self._cluster:
            return True
        state = self._ask("CLUSTER INFO")
        if b"cluster_slots_assigned:0\r" in state:
            self._ask("CLUSTER ADDSLOTSRANGE 0 16383")
        return b"cluster_state:ok" in state

    def _ask(self, command: str) -> bytes:
        """Send a command, and return the reply's text if it is a string, or else its first line."""
        with (
            socket.create_connection((HOST, self.port), timeout=2) as connection,
            connection.makefile("rb") as replies,
        ):
            connection.sendall(f"AUTH {self.password}\r\n{command}\r\n".encode())
            replies.readline()
            line = replies.readline()
            if line.startswith(b"$"):
                return replies.read(int(line[1:]))
            return line


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port: int = probe.getsockname()[1]
        return port
