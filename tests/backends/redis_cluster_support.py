"""What the tests of a Redis Cluster share."""

import binascii
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

from backends.redis.partitions import DEFAULT_PARTITIONS, SLOTS, Partitions
from tests.backends.redis_support import admin

SHARDS = 3


def partitions_of(world):
    return Partitions(world.namespace, DEFAULT_PARTITIONS)


def slot_of(key):
    return binascii.crc_hqx(key.partition(b"{")[2].partition(b"}")[0], 0) % SLOTS


def shard_of(key):
    """The shard that a `RedisCluster` of three starts with this key on."""
    return max(shard for shard in range(SHARDS) if shard * SLOTS // SHARDS <= slot_of(key))


def home_shard(world):
    return shard_of(partitions_of(world).home)


def id_on(world, shard, prefix="run"):
    """An id whose run is stored on this shard."""
    partitions = partitions_of(world)
    ids = (f"{prefix} {number}" for number in itertools.count())
    return next(id for id in ids if shard_of(partitions.of_id(id)) == shard)


@asynccontextmanager
async def admins(cluster):
    """A client for each node that started as a primary."""
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(admin(shard[0].url)) for shard in cluster.shards]


async def keys_of(servers, world):
    pattern = f"durable_world:{{{world.namespace}[.}}]*"
    return [key for server in servers for key in await server.keys(pattern)]
