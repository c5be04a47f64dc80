"""A throwaway database of each backend, with the parts of it that a fault can strike."""

from collections.abc import Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from pymongo import MongoClient

from backends.mongodb.namespace import SHARDED
from conformance.servers import (
    MongoDB,
    MongoDBCluster,
    Postgres,
    Redis,
    RedisCluster,
    Server,
    Turso,
)
from tests.torture.proxy import HOST, Proxy

SERVERS = {
    "postgres": (Postgres, "WORKFLOW_POSTGRES_URL"),
    "mongodb": (MongoDB, "WORKFLOW_MONGODB_URI"),
    "redis": (Redis, "WORKFLOW_REDIS_URI"),
    "turso": (Turso, "WORKFLOW_TURSO_DATABASE_URL"),
    "mongodb-cluster": (MongoDBCluster, "WORKFLOW_MONGODB_URI"),
    "redis-cluster": (RedisCluster, "WORKFLOW_REDIS_URI"),
}
CLUSTERS = ["mongodb-cluster", "redis-cluster"]
BACKENDS = ["local", "sqlite", *SERVERS]


class Storage(NamedTuple):
    variables: dict[str, str]
    servers: Sequence[Server] = ()
    """The one server, or each shard of a cluster."""
    proxy: Proxy | None = None
    """What all connections go through."""


@asynccontextmanager
async def storage_for(backend, folder, enter_server):
    target = {"WORKFLOW_TARGET_WORLD": backend.removesuffix("-cluster")}
    if backend == "local":
        yield Storage(target | {"WORKFLOW_LOCAL_DATA_DIR": str(folder / "data")})
        return
    if backend == "sqlite":
        yield Storage(target | {"WORKFLOW_TURSO_DATABASE_URL": f"file:{folder / 'data.db'}"})
        return
    make, variable = SERVERS[backend]
    with enter_server(make()) as server:
        if isinstance(server, RedisCluster):
            # Its nodes give clients their own addresses, which lead past any proxy.
            yield Storage(target | {variable: server.url}, server.nodes)
            return
        servers = [server]
        if isinstance(server, MongoDBCluster):
            servers = server.shards
        async with Proxy(server.port) as proxy:
            url = server.url.replace(f"{HOST}:{server.port}", f"{HOST}:{proxy.port}")
            assert url != server.url
            yield Storage(target | {variable: url}, servers, proxy)


def holds_data(shard):
    if isinstance(shard, MongoDB):
        with MongoClient(shard.url) as client:
            return client.durable_world[SHARDED].find_one() is not None
    return shard.ask("DBSIZE").strip() != ":0"


def faults_of(backend):
    """Return the names under which a report counts the faults that the backend can have."""
    faults = {"SIGKILL", "SIGSTOP past the lease"}
    if backend in CLUSTERS:
        faults.add("shard killed")
    elif backend in SERVERS:
        faults.add("database killed")
    if backend in SERVERS and backend != "redis-cluster":
        faults |= {"connections cut", "replies swallowed"}
    return faults
