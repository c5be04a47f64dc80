"""The database of this example: an ordered key-value store in a SQLite file."""

import json
import sqlite3
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from world import Unavailable


class Shelf:
    """One transaction on a namespace. A key is a group and a number; a value is JSON or bytes."""

    def __init__(self, connection: sqlite3.Connection, namespace: str) -> None:
        self._execute = connection.execute
        self._namespace = namespace

    def put(self, group: str, number: int, value: Any) -> None:
        text = json.dumps(value, default=lambda data: {"\0": b64encode(data).decode()})
        self._execute(
            "REPLACE INTO shelf VALUES (?, ?, ?, ?)", (self._namespace, group, number, text)
        )

    def scan(self, group: str, after: int = 0, limit: int = -1) -> list[tuple[int, Any]]:
        sql = (
            "SELECT number, value FROM shelf WHERE space = ? AND name = ? AND number > ? ORDER "
            "BY number LIMIT ?"
        )
        return [
            (n, _parse(value))
            for n, value in self._execute(sql, (self._namespace, group, after, limit))
        ]

    def get(self, group: str, number: int = 1) -> Any:
        return dict(self.scan(group, number - 1, 1)).get(number)

    def remove(self, group: str, number: int | None = None) -> None:
        sql = "DELETE FROM shelf WHERE space = ? AND name = ? AND number = coalesce(?, number)"
        self._execute(sql, (self._namespace, group, number))

    def clear(self, prefix: str) -> None:
        sql = "DELETE FROM shelf WHERE space = ?1 AND substr(name, 1, length(?2)) = ?2"
        self._execute(sql, (self._namespace, prefix))


def _parse(text: str) -> Any:
    return json.loads(text, object_hook=_decode_bytes)


def _decode_bytes(fields: dict[str, Any]) -> Any:
    # No label or stream has NUL for a name, so that key can only mark bytes.
    if "\0" in fields:
        return b64decode(fields["\0"])
    return fields


@contextmanager
def transaction(path: str, namespace: str) -> Iterator[Shelf]:
    """Open a transaction that excludes all other processes, and is synced when it ends.

    The driver's errors become the contract's.
    """
    try:
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS shelf (space, name, number, value, UNIQUE (space, "
                "name, number))"
            )
            yield Shelf(connection, namespace)
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot use {path}: {error}") from None
