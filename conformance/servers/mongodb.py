"""MongoDB with its journal on: standalone, as a replica set of one member, or as a cluster."""

import signal
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from conformance.servers import conda
from conformance.servers.certificates import Certificates
from conformance.servers.server import HOST, Container, Process, Runner, Server, docker_answers

VERSION = "8"


class MongoDB(Server):
    """A throwaway MongoDB server, standalone or as a replica set of one member.

    `options` are arguments of mongod, such as `--auth`. Without that one, it asks for no password.
    With `tls` it takes only TLS connections, and does not run in Docker. Members of a larger
    replica set need `docker=False`, and `--replSet` in `options`. `set_name` names the replica set
    of one member.
    """

    def __init__(
        self,
        *,
        replica_set: bool = False,
        options: Sequence[str] = (),
        tls: Certificates | None = None,
        docker: bool = True,
        set_name: str = "test",
    ) -> None:
        self.set_name = set_name
        self._tls = tls
        self._docker = docker and tls is None
        self._replica_set = replica_set
        self._options = ["--wiredTigerCacheSizeGB=0.5"]
        if replica_set:
            self._options.append(f"--replSet={set_name}")
        self._options += options

    @property
    def url(self) -> str:
        # In a container, the member knows itself by an address that is not ours.
        url = f"mongodb://{HOST}:{self.port}/?directConnection=true"
        if self._tls is not None:
            url += f"&tls=true&tlsCAFile={self._tls.authority}"
        return url

    def prepare(self) -> Runner:
        if self._docker and docker_answers():
            self._inner_port = 27017
            return Container(
                f"mongo:{VERSION}", self._options, environment={}, inner_port=27017, port=self.port
            )
        self._inner_port = self.port
        local = [
            "--dbpath=.",
            f"--bind_ip={HOST}",
            f"--port={self.port}",
            "--nounixsocket",
            "--quiet",
        ]
        if self._tls is not None:
            files = self._tls.copy_to(self.directory)
            local += ["--tlsMode=requireTLS", f"--tlsCertificateKeyFile={files.server}"]
            local += [f"--tlsCAFile={files.authority}", "--tlsAllowConnectionsWithoutCertificates"]
        # The data is thrown away, and an orderly stop of a replica set takes 15 seconds.
        command = [*self._program(), *local, *self._options]
        return Process(command, self.directory, stop_signal=signal.SIGKILL)

    def _program(self) -> list[str | Path]:
        """Return the start of the command that runs a local server."""
        return [conda.install("mongodb", VERSION) / "mongod"]

    def is_ready(self) -> bool:
        from pymongo import MongoClient
        from pymongo.errors import PyMongoError

        # The driver would wait half a second before it tried again.
        socket.create_connection((HOST, self.port), timeout=2).close()
        client: MongoClient[Any]
        with MongoClient(self.url, serverSelectionTimeoutMS=2000) as client:
            try:
                hello = client.admin.command("hello")
                if self._replica_set and "setName" not in hello:
                    members = [{"_id": 0, "host": f"{HOST}:{self._inner_port}"}]
                    configuration = {"_id": self.set_name, "members": members}
                    client.admin.command("replSetInitiate", configuration)
            except PyMongoError:
                return False
        return bool(hello["isWritablePrimary"]) or not self._replica_set


class MongoDBCluster(Server):
    """A throwaway sharded cluster, which never runs in Docker.

    This server is the mongos, so `kill` and `start` act on that alone. Each of `shards` is a
    replica set of one member with its own `kill` and `start`. `options` are arguments of mongos.
    """

    def __init__(self, *, shards: int = 2, options: Sequence[str] = ()) -> None:
        self._options = options
        self._configuration = _member("configuration", "--configsvr")
        self.shards = [_member(f"shard{number}", "--shardsvr") for number in range(shards)]

    @property
    def url(self) -> str:
        return f"mongodb://{HOST}:{self.port}/?directConnection=true"

    def prepare(self) -> Runner:
        command: list[str | Path] = [
            conda.install("mongodb", VERSION) / "mongos",
            f"--configdb={_address(self._configuration)}",
            f"--bind_ip={HOST}",
            f"--port={self.port}",
            "--nounixsocket",
            "--quiet",
            *self._options,
        ]
        return Process(command, self.directory, stop_signal=signal.SIGKILL)

    def is_ready(self) -> bool:
        from pymongo import MongoClient
        from pymongo.errors import PyMongoError

        socket.create_connection((HOST, self.port), timeout=2).close()
        client: MongoClient[Any]
        with MongoClient(self.url, serverSelectionTimeoutMS=2000) as client:
            try:
                added = {shard["_id"] for shard in client.admin.command("listShards")["shards"]}
                for shard in self.shards:
                    if shard.set_name not in added:
                        client.admin.command("addShard", _address(shard))
            except PyMongoError:
                return False
        return True

    def __enter__(self) -> Self:
        conda.install("mongodb", VERSION)
        with ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                list(threads.map(stack.enter_context, [self._configuration, *self.shards]))
            super().__enter__()
            self._members = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._members:
            super().__exit__(*exc_info)


def _member(set_name: str, role: str) -> MongoDB:
    return MongoDB(replica_set=True, set_name=set_name, options=[role], docker=False)


def _address(member: MongoDB) -> str:
    return f"{member.set_name}/{HOST}:{member.port}"
