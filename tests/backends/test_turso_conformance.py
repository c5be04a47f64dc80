"""The conformance suite on each transport."""

import libsql_client
import pytest

from conformance import WorldSuite


class TestFile(WorldSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return "turso", {"url": f"file:{tmp_path}/world.db"}


class TestTursodb(WorldSuite):
    @pytest.fixture
    def backend(self, turso_url):
        return "turso", {"url": turso_url}


class TestLibsqlClient(WorldSuite):
    @pytest.fixture
    async def backend(self, tmp_path):
        async with libsql_client.create_client(f"file:{tmp_path}/world.db") as client:
            yield "turso", {"client": client}
