import pytest

from conformance.servers import Postgres, running

pytest_plugins = ["tests.support.worlds"]


@pytest.fixture(scope="session")
def postgres_url():
    """A server that all tests share. Use a namespace of your own, and leave the server running."""
    with running(Postgres()) as server:
        yield server.url


@pytest.fixture
def own_postgres():
    """A server that this test may `kill()` and `start()`."""
    with running(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def mongodb_url():
    from conformance.servers.mongodb import MongoDB

    with running(MongoDB()) as server:
        yield server.url


@pytest.fixture(scope="session")
def redis_url():
    from conformance.servers.redis import Redis

    with running(Redis()) as server:
        yield server.url


@pytest.fixture(scope="session")
def turso_url():
    from conformance.servers.turso import Turso

    with running(Turso()) as server:
        yield server.url
