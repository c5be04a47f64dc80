"""Making names deep in a tree of directories, and knowing which directories to sync for them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from backends.local import disk

_REMEMBERED = 1024


class Tree:
    """The directories below `base`, which any process may make, and prune when they are empty.

    A new name needs every directory above it synced, because whoever made one may have died before
    syncing it. But a directory that still holds a durable name has not been pruned and made anew,
    so its own sync is enough. Names are paths from `base`, with slashes.
    """

    def __init__(self, base: Path) -> None:
        self._base = base
        self._durable: dict[str, str] = {}
        """For some directories, a name in them whose whole path this process has synced."""

    def add(self, name: str, make: Callable[[Path], None]) -> list[Path]:
        """Call `make` on the name's path, and return the directories to sync."""
        directories = disk.make_below(self._base, name, make)
        directory, _, last = name.rpartition("/")
        earlier = self._durable.get(directory, last)
        # This comes second, because the new name now keeps the directory from being pruned.
        if earlier != last and disk.exists(directories[-1], earlier):
            return directories[-1:]
        return directories

    def synced(self, names: Iterable[str]) -> None:
        """Note that what `add` returned for these names is synced."""
        if len(self._durable) > _REMEMBERED:
            self._durable = {}
        for name in names:
            directory, _, last = name.rpartition("/")
            self._durable[directory] = last
