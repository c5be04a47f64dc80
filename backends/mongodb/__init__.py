"""A World in MongoDB, through PyMongo's async client or the application's own.

It uses no transactions, so a standalone server serves as well as a replica set. Every write commits
in one conditional update of its run's document. Read `documents` first, which describes that
document, and then `pieces`, which describes what does not fit in it. `sharding` describes how
both lie on a cluster. docs/mongodb.md is the manual.
"""

import re
from typing import Any

from pymongo import AsyncMongoClient
from pymongo.uri_parser import split_options

from backends.durability import allows_data_loss
from backends.mongodb.client import Options
from backends.mongodb.store import MongoStore
from backends.settings import check_timeout, required_url, setting
from backends.store_world import StoreWorld
from backends.url_options import option_refusal
from world import Invalid, World

__all__ = ["MongoStore", "create_world"]

# This is strict enough that no part of a password can be shown as the host or the database. For the
# same reason, no message in this module repeats a wrong value.
_URL = re.compile(r"mongodb(\+srv)?://([^@/?#]*@)?[^@/?#]+(/[^@/?#]*)?(\?[^@#]*)?")
_DATABASE = re.compile(r'[^\x00-\x20/\\."$\ud800-\udfff]{1,63}')


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    database: str | None = None,
    client: Any = None,
    timeout: float = 30.0,
    allow_data_loss: bool | None = None,
) -> World:
    """Return a World at `url` (or WORKFLOW_MONGODB_URI), or on the application's `client`.

    The client may be PyMongo's or motor's, and the World never closes it. `database` (or
    WORKFLOW_MONGODB_DATABASE_NAME) defaults to the URL's, and then to `durable_world`. `timeout` is
    the seconds that one request to the server may take. `allow_data_loss` (or
    WORKFLOW_ALLOW_DATA_LOSS) accepts a server that can lose acknowledged writes.
    """
    if client is None:
        url = required_url(
            url, "WORKFLOW_MONGODB_URI", "mongodb://user:password@localhost/database"
        )
        _check_url(url)
    elif url is not None:
        raise Invalid("Give the MongoDB backend a url or a client, not both.")
    else:
        _check_client(client)
    if database is None:
        database = setting("WORKFLOW_MONGODB_DATABASE_NAME")
    if database is not None:
        _check_database(database)
    check_timeout(timeout)
    options = Options(url, client, database, timeout, allows_data_loss(allow_data_loss))
    return StoreWorld(MongoStore(options), namespace)


def _check_url(url: str) -> None:
    if not isinstance(url, str) or not _URL.fullmatch(url):
        raise Invalid(
            "WORKFLOW_MONGODB_URI must look like mongodb://user:password@host:27017/database. "
            "Percent-encode any of @ : / ? # % in the password and the options."
        )
    _, _, query = url.partition("?")
    for option in filter(None, re.split("[&;]", query)):
        if not _is_accepted(option):
            name, has_value, _ = option.partition("=")
            if not has_value:
                name = ""
            why = "The driver does not know it, or its value is wrong, or its file is missing."
            raise option_refusal("WORKFLOW_MONGODB_URI", name, why)
    if query and not _is_accepted(query):
        raise Invalid(
            "The options in WORKFLOW_MONGODB_URI contradict each other, or one is empty. Check "
            "tls, ssl, tlsInsecure and the tlsAllow options."
        )


def _is_accepted(query: str) -> bool:
    try:
        # The driver would only warn, quoting the value, and go on without the option.
        split_options(query, warn=False)
    except Exception:
        return False
    return True


def _check_client(client: object) -> None:
    is_motor = any(kind.__name__ == "AsyncIOMotorClient" for kind in type(client).__mro__)
    if not is_motor and not isinstance(client, AsyncMongoClient):
        raise Invalid(
            "The client must be an AsyncMongoClient or an AsyncIOMotorClient, not "
            f"{type(client).__name__}."
        )


def _check_database(name: str) -> None:
    if not isinstance(name, str) or not _DATABASE.fullmatch(name):
        raise Invalid(
            "WORKFLOW_MONGODB_DATABASE_NAME must have 1 to 63 characters, with no space or any "
            'of / \\ . " $'
        )
