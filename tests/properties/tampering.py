"""Changing bytes where each backend keeps them, without going through the backend's code."""

import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import pymongo
import redis


async def replace_stored(variables, old, new):
    """Replace `old` in every payload of the namespace, and return how many places held it."""
    replace = {
        "local": _in_files,
        "postgres": _in_postgres,
        "turso": _in_sqlite,
        "mongodb": _in_mongodb,
        "redis": _in_redis,
    }
    return await replace[variables["WORKFLOW_TARGET_WORLD"]](variables, old, new)


async def _in_files(variables, old, new):
    files = [
        path
        for path in Path(variables["WORKFLOW_LOCAL_DATA_DIR"]).rglob("*")
        if path.is_file() and old in path.read_bytes()
    ]
    for path in files:
        path.write_bytes(path.read_bytes().replace(old, new))
    return len(files)


async def _in_postgres(variables, old, new):
    connection = await asyncpg.connect(variables["WORKFLOW_POSTGRES_URL"])
    count = 0
    try:
        for table in ("events", "messages", "chunks"):
            changed = await connection.fetch(
                f"UPDATE durable_world_{variables['WORKFLOW_NAMESPACE']}.{table} SET payload = "
                "overlay(payload PLACING $2::bytea FROM position($1::bytea IN payload)) "
                "WHERE position($1::bytea IN payload) > 0 RETURNING 1",
                old,
                new,
            )
            count += len(changed)
    finally:
        await connection.close()
    return count


async def _in_sqlite(variables, old, new):
    path = variables["WORKFLOW_TURSO_DATABASE_URL"].removeprefix("file:")
    count = 0
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.create_function("changed", 1, lambda payload: payload.replace(old, new))
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE '%payload%'"
        for (table,) in connection.execute(tables).fetchall():
            change = f'UPDATE "{table}" SET payload = changed(payload) WHERE instr(payload, ?)'
            count += connection.execute(change, [old]).rowcount
    return count


def _replaced(value, old, new):
    if isinstance(value, bytes):
        return value.replace(old, new)
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    return value


async def _in_mongodb(variables, old, new):
    count = 0
    with pymongo.MongoClient(variables["WORKFLOW_MONGODB_URI"]) as client:
        database = client[variables["WORKFLOW_MONGODB_DATABASE_NAME"]]
        collections = [database[name] for name in database.list_collection_names()]
        for collection in collections:
            for document in list(collection.find()):
                changed = _replaced(document, old, new)
                if changed != document:
                    count += collection.replace_one({"_id": document["_id"]}, changed).matched_count
    return count


async def _in_redis(variables, old, new):
    count = 0
    with redis.Redis.from_url(variables["WORKFLOW_REDIS_URI"]) as client:
        for key in list(client.scan_iter(f"*{variables['WORKFLOW_NAMESPACE']}*")):
            kind = client.type(key)
            if kind == b"list":
                items, store = enumerate(client.lrange(key, 0, -1)), client.lset
            elif kind == b"hash":
                items, store = client.hgetall(key).items(), client.hset
            else:
                continue
            for place, value in items:
                if old in value:
                    store(key, place, value.replace(old, new))
                    count += 1
    return count
