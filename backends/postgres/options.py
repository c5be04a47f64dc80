"""The backend's settings, once checked."""

from dataclasses import dataclass
from urllib.parse import urlsplit

import asyncpg

from backends.settings import redact
from world import Invalid

CONNECT_SECONDS = 5.0
CLOSE_SECONDS = 2.0


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    url: str | None
    pool: "asyncpg.Pool[asyncpg.Record] | None"
    listen_url: str | None
    pool_size: int
    timeout: float
    pooler: bool | None
    allow_data_loss: bool

    @property
    def location(self) -> str:
        return "the application's Postgres pool" if self.url is None else redact(self.url)


def check_url(variable: str, url: str) -> None:
    """Refuse a URL in which a piece of the password could be taken for a host or a database, and
    shown as one.
    """
    try:
        parts = (
            urlsplit(url)
            if isinstance(url, str) and url.startswith(("postgresql://", "postgres://"))
            else None
        )
    except ValueError:
        parts = None
    if parts is None or parts.netloc.count("@") > 1 or "@" in parts.path or parts.fragment:
        raise Invalid(
            f"{variable} must look like postgresql://user:password@host:5432/database. "
            "Percent-encode any of @ / ? # [ ] in the password."
        )
