"""A World on an ordered key-value store.

This backend is written to be read, so it scans where a real one would have indexes.
"""

import os

from backends import StoreWorld
from shelf_world.store import ShelfStore
from world import Invalid, World


def create_world(*, namespace: str, path: str | None = None) -> World:
    path = path or os.environ.get("SHELF_PATH")
    if not path:
        raise Invalid("Set SHELF_PATH to the file that the runs are to be kept in.")
    return StoreWorld(ShelfStore(path), namespace)
