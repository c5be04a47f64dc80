"""A World in Redis or Valkey, through redis-py. docs/redis.md is its manual."""

import math
import re

from backends.durability import allows_data_loss
from backends.redis.options import ALLOW_EVICTION, URL, Options, parse_address
from backends.redis.store import RedisStore
from backends.settings import redact, required_url, switch
from backends.store_world import StoreWorld
from world import Invalid, World
from world.limits import check_number

__all__ = ["RedisStore", "create_world"]


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    allow_eviction: bool | None = None,
    allow_data_loss: bool | None = None,
    pool_size: int = 10,
    timeout: float = 30.0,
) -> World:
    """A World at `url` (or WORKFLOW_REDIS_URI), which is one server or any node of a cluster.

    `allow_eviction` (or WORKFLOW_REDIS_ALLOW_EVICTION) accepts a server that evicts keys.
    `allow_data_loss` (or WORKFLOW_ALLOW_DATA_LOSS) accepts any server that can lose acknowledged
    writes. `timeout` is the seconds that a request may take.
    """
    url = required_url(url, URL, "redis://localhost:6379")
    address = parse_address(url)
    check_number("pool_size", pool_size, 1, 10_000)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise Invalid(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    # Redacting drops the query, and two databases of one server must not read alike.
    database = "".join(re.findall(r"[?&](db=[0-9]+)(?:&|$)", url)[:1])
    options = Options(
        location=redact(url) + (database and f"?{database}"),
        address=address,
        allow_eviction=switch("allow_eviction", allow_eviction, ALLOW_EVICTION),
        allow_data_loss=allows_data_loss(allow_data_loss),
        pool_size=pool_size,
        timeout=timeout,
    )
    return StoreWorld(RedisStore(options), namespace)
