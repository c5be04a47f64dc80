"""A World on an ordered key-value store.

Written to be read: it scans where a real one has indexes.
"""

import os

from backends import StoreWorld
from shelf_world.store import ShelfStore
from world import Invalid, World


def create_world(*, namespace: str, path: str | None = None) -> World:
    if not (path := path or os.environ.get("SHELF_PATH")):
        raise Invalid("Set SHELF_PATH to the file that the runs are to be kept in.")
    return StoreWorld(ShelfStore(path), namespace)
