"""Every backend that ships passes the conformance suite."""

import pytest

from conformance import WorldSuite


class TestMemory(WorldSuite):
    @pytest.fixture
    def backend(self):
        return "memory", {}


class TestLocal(WorldSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return "local", {"data_dir": tmp_path}


class TestPostgres(WorldSuite):
    @pytest.fixture
    def backend(self, postgres_url):
        return "postgres", {"url": postgres_url}
