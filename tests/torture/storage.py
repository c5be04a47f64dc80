"""A throwaway database of each backend. One that has a server is reached through a proxy."""

from contextlib import asynccontextmanager
from typing import NamedTuple

from conformance.servers import MongoDB, Postgres, Redis, Server, Turso
from tests.torture.proxy import HOST, Proxy

SERVERS = {
    "postgres": (Postgres, "WORKFLOW_POSTGRES_URL"),
    "mongodb": (MongoDB, "WORKFLOW_MONGODB_URI"),
    "redis": (Redis, "WORKFLOW_REDIS_URI"),
    "turso": (Turso, "WORKFLOW_TURSO_DATABASE_URL"),
}
BACKENDS = ["local", "sqlite", *SERVERS]


class Storage(NamedTuple):
    variables: dict[str, str]
    server: Server | None = None
    proxy: Proxy | None = None


@asynccontextmanager
async def storage_for(backend, folder, enter_server):
    target = {"WORKFLOW_TARGET_WORLD": backend}
    if backend == "local":
        yield Storage(target | {"WORKFLOW_LOCAL_DATA_DIR": str(folder / "data")})
    elif backend == "sqlite":
        yield Storage(target | {"WORKFLOW_TURSO_DATABASE_URL": f"file:{folder / 'data.db'}"})
    else:
        make, variable = SERVERS[backend]
        with enter_server(make()) as server:
            async with Proxy(server.port) as proxy:
                url = server.url.replace(f"{HOST}:{server.port}", f"{HOST}:{proxy.port}")
                assert url != server.url
                yield Storage(target | {variable: url}, server, proxy)
