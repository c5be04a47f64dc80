"""A World in Redis or Valkey, through redis-py. docs/redis.md is its manual.

`store` turns each operation into a call of a script in lua/, with a request that `scripts` builds.
The namespace's `layout` says where the call goes: to its `one_slot`, or to one of the `partitions`
over which it is `spread`. `shards` finds the node that holds a partition, `forks` ties a fork to a
parent in another one, and `lanes` gives each shard its own group commit.

`client` sends the call and receives hints, and `durability` checks the server's settings.
`address` reads the URL, and `sentinel` finds the primary if the URL names Sentinels.
"""

from backends.durability import allows_data_loss
from backends.redis.address import parse_address
from backends.redis.client import Options
from backends.redis.durability import ALLOW_EVICTION
from backends.redis.errors import URL
from backends.redis.lanes import RedisWorld
from backends.redis.partitions import MOST_PARTITIONS
from backends.redis.store import RedisStore
from backends.settings import check_timeout, required_url, setting, switch
from world import Invalid, World
from world.limits import check_number

__all__ = ["RedisStore", "create_world"]

_REPLICAS = "WORKFLOW_REDIS_REPLICAS"
_PARTITIONS = "WORKFLOW_REDIS_PARTITIONS"
_UPGRADE = "WORKFLOW_REDIS_UPGRADE"


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    allow_eviction: bool | None = None,
    allow_data_loss: bool | None = None,
    replicas: int | None = None,
    pool_size: int | None = None,
    timeout: float | None = None,
    partitions: int | None = None,
    upgrade: bool | None = None,
) -> World:
    """Return a World at `url` (or WORKFLOW_REDIS_URI): a server, a cluster's node or Sentinels.

    `allow_eviction` (or WORKFLOW_REDIS_ALLOW_EVICTION) accepts a server that evicts keys.
    `allow_data_loss` (or WORKFLOW_ALLOW_DATA_LOSS) accepts any server that can lose acknowledged
    writes. `replicas` (or WORKFLOW_REDIS_REPLICAS) is how many replicas must have a write before it
    is acknowledged. `timeout` is the seconds that a request may take.

    `partitions` (or WORKFLOW_REDIS_PARTITIONS) is how many slots a new namespace is spread over: by
    default 16 on a cluster, and otherwise 1. `upgrade` (or WORKFLOW_REDIS_UPGRADE) adds the index
    by status to a namespace that release 0.1.0 made, after which that release refuses it.

    The URL's options give the defaults. Without them, `pool_size` is 10 and `timeout` is 30.
    """
    address = parse_address(required_url(url, URL, "redis://localhost:6379"))
    if pool_size is None:
        pool_size = address.pool_size or 10
    if timeout is None:
        timeout = address.request_seconds or 30.0
    if replicas is None:
        replicas = _count_from_setting(_REPLICAS) or 0
    if partitions is None:
        partitions = _count_from_setting(_PARTITIONS)
    if partitions is not None:
        check_number("number of partitions", partitions, 1, MOST_PARTITIONS)
    check_number("number of replicas", replicas, 0, 1000)
    check_number("pool_size", pool_size, 1, 10_000)
    check_timeout(timeout)
    options = Options(
        address=address,
        allow_eviction=switch("allow_eviction", allow_eviction, ALLOW_EVICTION),
        allow_data_loss=allows_data_loss(allow_data_loss),
        replicas=replicas,
        pool_size=pool_size,
        timeout=timeout,
        partitions=partitions,
        upgrade=switch("upgrade", upgrade, _UPGRADE),
    )
    return RedisWorld(RedisStore(options), namespace)


def _count_from_setting(variable: str) -> int | None:
    text = setting(variable)
    if not text:
        return None
    if not (text.isascii() and text.isdigit()):
        raise Invalid(f"{variable} must be a whole number, such as 1.")
    return int(text)
