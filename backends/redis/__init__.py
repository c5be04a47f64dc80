"""A World in Redis or Valkey, through redis-py. docs/redis.md is its manual.

`store` turns each operation into a call of a script in lua/, with a request that `scripts` builds.
`client` sends the call and receives hints, and `durability` checks the server's settings.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qs, urlsplit

from redis.asyncio.connection import parse_url

from backends.durability import allows_data_loss
from backends.redis.client import Options
from backends.redis.durability import ALLOW_EVICTION
from backends.redis.errors import URL
from backends.redis.store import RedisStore
from backends.settings import check_timeout, redact, required_url, switch
from backends.store_world import StoreWorld
from world import Invalid, World
from world.limits import check_number

__all__ = ["RedisStore", "create_world"]

# The driver's other options would re-send writes, decode payloads or cut requests short.
_URL_OPTIONS = ("db", "username", "password", "client_name")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    allow_eviction: bool | None = None,
    allow_data_loss: bool | None = None,
    pool_size: int = 10,
    timeout: float = 30.0,
) -> World:
    """Return a World at `url` (or WORKFLOW_REDIS_URI): one server, or any node of a cluster.

    `allow_eviction` (or WORKFLOW_REDIS_ALLOW_EVICTION) accepts a server that evicts keys.
    `allow_data_loss` (or WORKFLOW_ALLOW_DATA_LOSS) accepts any server that can lose acknowledged
    writes. `timeout` is the seconds that a request may take.
    """
    url = required_url(url, URL, "redis://localhost:6379")
    address = _parse_address(url)
    check_number("pool_size", pool_size, 1, 10_000)
    check_timeout(timeout)
    options = Options(
        location=_location(url),
        address=address,
        allow_eviction=switch("allow_eviction", allow_eviction, ALLOW_EVICTION),
        allow_data_loss=allows_data_loss(allow_data_loss),
        pool_size=pool_size,
        timeout=timeout,
    )
    return StoreWorld(RedisStore(options), namespace)


def _location(url: str) -> str:
    # Redacting drops the query, and two databases of one server must not read alike.
    database = re.search(r"[?&](db=[0-9]+)(?:&|$)", url)
    if database is None:
        return redact(url)
    return f"{redact(url)}?{database[1]}"


def _parse_address(url: str) -> Mapping[str, Any]:
    """Return the driver's arguments for a connection to the URL, or raise `Invalid`."""
    try:
        url = re.sub("^valkey", "redis", url)
        parts = urlsplit(url)
        address = parse_url(url)
        is_well_formed = _is_well_formed(parts, address)
    except (ValueError, TypeError):
        is_well_formed = False
    if not is_well_formed:
        raise Invalid(
            f"{URL} must look like redis://user:password@host:6379/0, or start with rediss://, "
            "valkey://, valkeys:// or unix://. Percent-encode any of @ / ? # [ ] in the password."
        )
    allowed = set(_URL_OPTIONS)
    if parts.scheme == "rediss":
        allowed.update(_TLS_OPTIONS)
    if not allowed.issuperset(parse_qs(parts.query)):
        raise Invalid(
            f"{URL} has an option that durable-world does not take. It takes "
            f"{', '.join(_URL_OPTIONS)}, and with rediss:// also {', '.join(_TLS_OPTIONS)}."
        )
    return address


def _is_well_formed(parts: SplitResult, address: Mapping[str, Any]) -> bool:
    """Return False also if part of the password could be shown as the host or an option."""
    if parts.fragment or "@" in parts.path + parts.query:
        return False
    if parts.scheme == "unix":
        return "path" in address and not parts.hostname
    return "host" in address and re.fullmatch("(/[0-9]*)?", parts.path) is not None
