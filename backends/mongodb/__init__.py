"""A World in MongoDB, through PyMongo's async client or the application's own. docs/mongodb.md is
its manual.
"""

import math
from typing import Any

from backends.durability import allows_data_loss
from backends.mongodb.options import Options, check_client, check_database, check_url
from backends.mongodb.store import MongoStore
from backends.settings import required_url, setting
from backends.store_world import StoreWorld
from world import Invalid, World

__all__ = ["MongoStore", "create_world"]


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    database: str | None = None,
    client: Any = None,
    timeout: float = 30.0,
    allow_data_loss: bool | None = None,
) -> World:
    """A World at `url` (or WORKFLOW_MONGODB_URI), or on the application's PyMongo or motor
    `client`, never closed.

    `database` (or WORKFLOW_MONGODB_DATABASE_NAME) defaults to the URL's, and then to
    `durable_world`. `timeout` is the seconds that one request to the server may take.
    `allow_data_loss` (or WORKFLOW_ALLOW_DATA_LOSS) accepts a server that can lose acknowledged
    writes.
    """
    if client is None:
        url = required_url(
            url, "WORKFLOW_MONGODB_URI", "mongodb://user:password@localhost/database"
        )
        check_url(url)
    elif url is not None:
        raise Invalid("Give the MongoDB backend a url or a client, not both.")
    else:
        check_client(client)
    if database is None:
        database = setting("WORKFLOW_MONGODB_DATABASE_NAME")
    if database is not None:
        check_database(database)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise Invalid(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    options = Options(url, client, database, timeout, allows_data_loss(allow_data_loss))
    return StoreWorld(MongoStore(options), namespace)
