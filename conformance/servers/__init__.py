"""Real, throwaway database servers for tests, on Linux and macOS.

Enter one to start it, as in `with Postgres() as server:`, and connect to `server.url`. To add one,
subclass `Server` in a module of its own and list it here.
"""

from conformance.servers.certificates import Certificates
from conformance.servers.mongodb import MongoDB, MongoDBCluster
from conformance.servers.postgres import PgBouncer, Postgres
from conformance.servers.redis import Redis, RedisCluster, Sentinel
from conformance.servers.server import CannotStart, Server, running
from conformance.servers.turso import Turso

__all__ = [
    "CannotStart",
    "Certificates",
    "MongoDB",
    "MongoDBCluster",
    "PgBouncer",
    "Postgres",
    "Redis",
    "RedisCluster",
    "Sentinel",
    "Server",
    "Turso",
    "running",
]
