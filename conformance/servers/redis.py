"""Redis or Valkey, set to sync each write to its append-only file."""

import itertools
import secrets
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from conformance.servers import conda
from conformance.servers.certificates import Certificates
from conformance.servers.server import (
    HOST,
    Container,
    Process,
    Runner,
    Server,
    docker_answers,
    write_file,
)

Product = Literal["redis-8", "redis-7.0", "valkey-9"]

_DURABLE = {"appendonly": "yes", "appendfsync": "always", "save": ""}
_SLOTS = 16384
_IMAGES = {"redis": "redis", "valkey": "valkey/valkey"}


class Redis(Server):
    """A throwaway Redis or Valkey server, alone or as a cluster of one node.

    `settings` are server parameters with underscores for hyphens, such as
    `maxmemory_policy="allkeys-lru"`. With `tls` it takes only TLS connections, and does not run in
    Docker. Servers that must reach each other need `docker=False`.
    """

    def __init__(
        self,
        product: Product = "redis-8",
        *,
        cluster: bool = False,
        tls: Certificates | None = None,
        docker: bool = True,
        **settings: str,
    ) -> None:
        self.password = settings.get("requirepass") or secrets.token_hex(12)
        self._product = product
        self._cluster = cluster
        self._tls = tls
        self._docker = docker and tls is None
        self._settings = {**_DURABLE, "requirepass": self.password, **settings}

    @property
    def url(self) -> str:
        if self._tls is not None:
            return (
                f"rediss://:{self.password}@{HOST}:{self.port}?ssl_ca_certs={self._tls.authority}"
            )
        return f"redis://:{self.password}@{HOST}:{self.port}"

    def prepare(self) -> Runner:
        settings = self._settings
        if self._cluster:
            # The default, 10,000 above the server's own port, may be taken or past the last port.
            settings = {"cluster_enabled": "yes", "cluster_port": str(_free_port()), **settings}
        if self._tls is not None:
            files = self._tls.copy_to(self.directory)
            settings = {
                "port": "0",
                "tls_port": str(self.port),
                "tls_cert_file": str(files.server),
                "tls_key_file": str(files.server),
                "tls_ca_cert_file": str(files.authority),
                "tls_auth_clients": "no",
                **settings,
            }
        options = [
            word
            for name, value in settings.items()
            for word in (f"--{name.replace('_', '-')}", value)
        ]
        name, version = self._product.split("-")
        if self._docker and docker_answers():
            image = f"{_IMAGES[name]}:{version}"
            return Container(image, options, environment={}, inner_port=6379, port=self.port)
        programs = conda.install(f"{name}-server", version)
        return self._process(
            [programs / f"{name}-server", "--bind", HOST, "--port", str(self.port), *options]
        )

    def _process(self, command: Sequence[str | Path]) -> Process:
        return Process(command, self.directory)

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
        tls = None
        if self._tls is not None:
            tls = ssl.create_default_context(cafile=self._tls.authority)
            tls.load_cert_chain(self._tls.client)
        return _ask(self.port, self.password, command, tls)


class ClusterNode(Redis):
    """One server of a `RedisCluster`. It can be killed and started again like any other."""

    def __init__(self, product: Product, **settings: str) -> None:
        super().__init__(product, cluster=True, tls=None, docker=False, **settings)

    def is_ready(self) -> bool:
        return self._ask("PING") == b"+PONG\r\n"

    def ask(self, command: str) -> str:
        """Return the reply to a command if that is a string, or else its first line."""
        return self._ask(command).decode()

    def description(self) -> list[str]:
        """Return the words of this node's own line in CLUSTER NODES."""
        [line] = [line for line in self.ask("CLUSTER NODES").splitlines() if "myself" in line]
        return line.split()


class RedisCluster(Server):
    """A throwaway cluster whose shards hold equal ranges of slots. It does not run in Docker.

    `shards[n]` are the nodes of one shard: the one that starts as its primary, and then its
    `replicas`. The URL is that of the first node. `settings` apply to every node, as for `Redis`.
    While a shard is down, the others go on serving.
    """

    def __init__(
        self, product: Product = "redis-8", *, shards: int = 3, replicas: int = 0, **settings: str
    ) -> None:
        self.password = secrets.token_hex(12)
        settings = {
            "requirepass": self.password,
            "masterauth": self.password,
            "cluster_require_full_coverage": "no",
            "cluster_allow_replica_migration": "no",
            "repl_diskless_sync_delay": "0",
            **settings,
        }
        self.shards = [
            [ClusterNode(product, **settings) for _ in range(1 + replicas)] for _ in range(shards)
        ]
        self.nodes = [node for shard in self.shards for node in shard]
        self._unattached = {replica: shard[0] for shard in self.shards for replica in shard[1:]}

    @property
    def url(self) -> str:
        return self.nodes[0].url

    def prepare(self) -> Runner:
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            for number, (primary, *_) in enumerate(self.shards):
                first = number * _SLOTS // len(self.shards)
                end = (number + 1) * _SLOTS // len(self.shards)
                primary.ask(f"CLUSTER SET-CONFIG-EPOCH {number + 1}")
                primary.ask(f"CLUSTER ADDSLOTSRANGE {first} {end - 1}")
            # Gossip would introduce the rest, but takes seconds.
            for node, other in itertools.combinations(self.nodes, 2):
                bus_port = other.description()[1].partition("@")[2].partition(",")[0]
                node.ask(f"CLUSTER MEET {HOST} {other.port} {bus_port}")
            return _Nodes(self.nodes, stack.pop_all())

    def is_ready(self) -> bool:
        for replica, primary in list(self._unattached.items()):
            # This is refused until the replica has met its primary.
            if replica.ask(f"CLUSTER REPLICATE {primary.description()[0]}").startswith("+OK"):
                del self._unattached[replica]
        return not self._unattached and all(map(self._is_in_step, self.nodes))

    def _is_in_step(self, node: ClusterNode) -> bool:
        """Return whether a node serves, knows every slot and replica, and is up to date."""
        state, view = node.ask("CLUSTER INFO"), node.ask("CLUSTER NODES")
        return (
            "cluster_state:ok" in state
            and f"cluster_slots_ok:{_SLOTS}" in state
            and view.count("slave") == len(self.nodes) - len(self.shards)
            and "master_link_status:down" not in node.ask("INFO replication")
        )


class _Nodes:
    """Runs the nodes of a cluster as one server."""

    def __init__(self, nodes: Sequence[ClusterNode], started: ExitStack) -> None:
        self._nodes = nodes
        self._started = started

    def start(self) -> None:
        for node in self._nodes:
            node.start()

    def is_running(self) -> bool:
        return all(node._runner.is_running() for node in self._nodes)

    def kill(self) -> None:
        for node in self._nodes:
            node.kill()

    def close(self) -> None:
        # A primary that is asked to stop waits for its replicas, which may be gone.
        self.kill()
        self._started.close()

    def log(self) -> str:
        return "".join(node._runner.log()[-300:] for node in self._nodes)


class Sentinel(Server):
    """A throwaway Redis Sentinel with a quorum of one, which watches the service `test`.

    `primary` must be running, with `docker=False`. The URL leads to the primary of the moment.
    """

    def __init__(self, primary: Redis) -> None:
        self.password = secrets.token_hex(12)
        self._primary = primary

    @property
    def url(self) -> str:
        server = f"redis+sentinel://:{self._primary.password}@{HOST}:{self.port}"
        return f"{server}/test?sentinel_password={self.password}"

    def prepare(self) -> Runner:
        lines = [
            f"bind {HOST}",
            f"port {self.port}",
            f"requirepass {self.password}",
            f"sentinel monitor test {HOST} {self._primary.port} 1",
            f"sentinel auth-pass test {self._primary.password}",
            "sentinel down-after-milliseconds test 1500",
            "sentinel failover-timeout test 5000",
        ]
        configuration = write_file(self.directory / "sentinel.conf", "\n".join(lines) + "\n")
        program = conda.install("redis-server", "8") / "redis-server"
        return Process([program, configuration, "--sentinel"], self.directory)

    def is_ready(self) -> bool:
        return _ask(self.port, self.password, "PING") == b"+PONG\r\n"


def _ask(port: int, password: str, command: str, tls: ssl.SSLContext | None = None) -> bytes:
    """Send a command, and return the reply's text if it is a string, or else its first line."""
    connection = socket.create_connection((HOST, port), timeout=2)
    if tls is not None:
        connection = tls.wrap_socket(connection, server_hostname=HOST)
    with connection, connection.makefile("rb") as replies:
        connection.sendall(f"AUTH {password}\r\n{command}\r\n".encode())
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
