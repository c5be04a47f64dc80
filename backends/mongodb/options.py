"""The backend's settings, and their checks.

No message repeats a wrong value, which may hold a password.
"""

import re
from dataclasses import dataclass
from typing import Any

from pymongo import AsyncMongoClient
from pymongo.uri_parser import split_options

from backends.settings import redact
from world import Invalid

CONNECT_SECONDS = 4.0
CLOSE_SECONDS = 1.0

# Strict enough that no piece of a password can be taken for a host or a database, and shown as one.
_URL = re.compile(r"mongodb(\+srv)?://([^@/?#]*@)?[^@/?#]+(/[^@/?#]*)?(\?[^@#]*)?")
_DATABASE = re.compile(r'[^\x00-\x20/\\."$\ud800-\udfff]{1,63}')


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    url: str | None
    client: Any
    database: str | None
    timeout: float
    allow_data_loss: bool

    @property
    def location(self) -> str:
        server = "the application's MongoDB client" if self.url is None else redact(self.url)
        return server if self.database is None else f"{server}, database {self.database}"


def check_url(url: str) -> None:
    if not isinstance(url, str) or not _URL.fullmatch(url):
        raise Invalid(
            "WORKFLOW_MONGODB_URI must look like mongodb://user:password@host:27017/database. "
            "Percent-encode any of @ : / ? # % in the password and the options."
        )
    if query := url.partition("?")[2]:
        try:
            # The driver would only warn, quoting the value, and go on without the option.
            split_options(query, warn=False)
        except Exception:
            raise Invalid(
                "An option in WORKFLOW_MONGODB_URI is unknown or has a wrong value. Correct it."
            ) from None


def check_client(client: object) -> None:
    is_motor = any(kind.__name__ == "AsyncIOMotorClient" for kind in type(client).__mro__)
    if not is_motor and not isinstance(client, AsyncMongoClient):
        raise Invalid(
            "The client must be an AsyncMongoClient or an AsyncIOMotorClient, not "
            f"{type(client).__name__}."
        )


def check_database(name: str) -> None:
    if not isinstance(name, str) or not _DATABASE.fullmatch(name):
        raise Invalid(
            'WORKFLOW_MONGODB_DATABASE_NAME must have 1 to 63 characters, with no space or any of / \\ . " $'
        )
