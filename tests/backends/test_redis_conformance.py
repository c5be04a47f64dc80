"""The conformance suite on the other servers that the Redis backend supports."""

import pytest

from conformance import WorldSuite
from conformance.servers import running
from conformance.servers.redis import Redis, RedisCluster


@pytest.fixture(scope="module")
def oldest_url():
    with running(Redis("redis-7.0")) as server:
        yield server.url


@pytest.fixture(scope="module")
def valkey_cluster_url():
    with running(Redis("valkey-9", cluster=True)) as server:
        yield server.url.replace("redis", "valkey", 1)


@pytest.fixture(scope="module")
def three_shards_url():
    with running(RedisCluster()) as cluster:
        yield cluster.url


class TestRedis(WorldSuite):
    @pytest.fixture
    def backend(self, redis_url):
        return "redis", {"url": redis_url}


class TestRedis7(WorldSuite):
    @pytest.fixture
    def backend(self, oldest_url):
        return "redis", {"url": oldest_url}


class TestValkeyCluster(WorldSuite):
    @pytest.fixture
    def backend(self, valkey_cluster_url):
        return "valkey", {"url": valkey_cluster_url, "partitions": 1}


@pytest.mark.slow
class TestThreeShards(WorldSuite):
    @pytest.fixture
    def backend(self, three_shards_url):
        return "redis", {"url": three_shards_url}


@pytest.mark.slow
@pytest.mark.repeated
class TestSpreadOnValkey(WorldSuite):
    @pytest.fixture
    def backend(self, valkey_cluster_url):
        return "valkey", {"url": valkey_cluster_url}


@pytest.mark.slow
@pytest.mark.repeated
class TestSpreadOnTheOldestServer(WorldSuite):
    @pytest.fixture
    def backend(self, oldest_url):
        return "redis", {"url": oldest_url, "partitions": 4}
