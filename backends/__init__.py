"""The built-in backends, `open_world` to choose one, and the base classes for a new one."""

from backends import paging, refusals, transitions
from backends.select import open_world
from backends.settings import read_settings
from backends.store import Store, StreamWrite
from backends.store_world import StoreWorld

__all__ = [
    "Store",
    "StoreWorld",
    "StreamWrite",
    "open_world",
    "paging",
    "read_settings",
    "refusals",
    "transitions",
]
