"""Real, throwaway database servers for tests, on Linux and macOS: `with Postgres() as server: ...
server.url`.

To add one, subclass `Server` in a module of its own and list it here.
"""

from conformance.servers.errors import CannotStart
from conformance.servers.fixtures import running
from conformance.servers.mongodb import MongoDB
from conformance.servers.pgbouncer import PgBouncer
from conformance.servers.postgres import Postgres
from conformance.servers.redis import Redis
from conformance.servers.server import Server
from conformance.servers.turso import Turso

__all__ = ["CannotStart", "MongoDB", "PgBouncer", "Postgres", "Redis", "Server", "Turso", "running"]
