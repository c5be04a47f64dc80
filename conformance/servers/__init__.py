"""Real, throwaway database servers for tests, on Linux and macOS: `with Postgres() as server: ... server.url`.

To add one, subclass `Server` in a module of its own and list it here.
"""

from conformance.servers.errors import CannotStart
from conformance.servers.fixtures import running
from conformance.servers.pgbouncer import PgBouncer
from conformance.servers.postgres import Postgres
from conformance.servers.server import Server

__all__ = ["CannotStart", "PgBouncer", "Postgres", "Server", "running"]
