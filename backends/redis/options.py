"""The backend's settings, once checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.asyncio.connection import parse_url

from world import Invalid

URL = "WORKFLOW_REDIS_URI"
ALLOW_EVICTION = "WORKFLOW_REDIS_ALLOW_EVICTION"
CONNECT_SECONDS = 5.0

# The driver's other options would re-send writes, decode payloads or cut requests short.
_URL_OPTIONS = ("db", "username", "password", "client_name")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    location: str
    address: Mapping[str, Any]
    """The driver's arguments for a connection, with the password."""
    allow_eviction: bool
    allow_data_loss: bool
    pool_size: int
    timeout: float


def parse_address(url: str) -> Mapping[str, Any]:
    """Refuses a URL in which a piece of the password could be taken for a host or an option, and
    shown as one.
    """
    try:
        url = re.sub("^valkey", "redis", url)
        parts = urlsplit(url)
        address = parse_url(url)
        if parts.scheme == "unix":
            whole = "path" in address and not parts.hostname
        else:
            whole = "host" in address and re.fullmatch("(/[0-9]*)?", parts.path) is not None
        whole = whole and not parts.fragment and "@" not in parts.path + parts.query
    except (ValueError, TypeError):
        whole = False
    if not whole:
        raise Invalid(
            f"{URL} must look like redis://user:password@host:6379/0, or start with rediss://, "
            "valkey://, valkeys:// or unix://. Percent-encode any of @ / ? # [ ] in the password."
        )
    if not parse_qs(parts.query).keys() <= {
        *_URL_OPTIONS,
        *(_TLS_OPTIONS if parts.scheme == "rediss" else ()),
    }:
        raise Invalid(
            f"{URL} has an option that durable-world does not take. It takes "
            f"{', '.join(_URL_OPTIONS)}, and with rediss:// also {', '.join(_TLS_OPTIONS)}."
        )
    return address
