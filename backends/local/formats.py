"""The two formats of a namespace's directory, and the step from the first to the second.

Format 1 is what 0.1.0 writes, and a 0.1.0 process may have such a directory open at any time. It
leaves no sign of itself, and would not keep an index for listing up to date. Format 1 therefore has
no such index. 0.1.0 refuses to open format 2, which has one.

Format 2 has other names for the two directories that every creation and every claim needs. That
shuts out a process which opened the namespace before it was upgraded.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from backends import refusals
from backends.local import disk
from world import Corrupt


@dataclass(frozen=True, slots=True)
class Format:
    """What differs between the formats."""

    version: int
    creating: str
    """The name of the directory of creations in progress."""
    due: str
    """The name of the directory of wake-ups and leases."""
    has_buckets: bool
    has_index: bool
    packs_commits: bool


FIRST = Format(1, "creating", "due", has_buckets=False, has_index=False, packs_commits=False)
LATEST = Format(2, "staging", "queue", has_buckets=True, has_index=True, packs_commits=True)

_RENAMED = ((FIRST.creating, LATEST.creating), (FIRST.due, LATEST.due))


def read(root: Path) -> Format:
    """Return the format of a namespace, and refuse a newer one."""
    path = root / "format"
    found = path.read_bytes().strip()
    if not re.fullmatch(b"[1-9][0-9]{0,8}", found):
        raise Corrupt(f"{path} does not hold a format version. Restore it from a backup.")
    for known in (FIRST, LATEST):
        if int(found) == known.version:
            return known
    raise refusals.newer_format(str(root), int(found), LATEST.version)


def create(root: Path) -> None:
    """Make a namespace in the latest format, unless another process makes it first."""
    missing = [parent for parent in root.parents if not parent.exists()]
    parts = [root / part for part in ("runs", "ids", "trash", LATEST.creating, LATEST.due)]
    for directory in (*reversed(missing), root, *parts):
        disk.make_directory(directory)
    draft = _draft(root)
    # A directory that was there may have been made a moment ago by another process, so all are
    # synced.
    parents = [up for up in root.parents if disk.can_sync(up)]
    disk.sync_paths([draft, root, *parents])
    with suppress(FileExistsError):
        os.link(draft, root / "format")
    disk.unlink(draft)


def begin_upgrade(root: Path) -> None:
    """Commit a namespace of format 1 to format 2. Whoever opens it next finishes the step."""
    for _, new in _RENAMED:
        # A process that lost the race to create the namespace leaves these, and they are empty.
        if (root / new).exists():
            (root / new).rmdir()
    draft = _draft(root)
    disk.sync_paths([draft, root])
    disk.rename(draft, root / "format")
    disk.sync_paths([root])


def finish_upgrade(root: Path) -> None:
    """Rename the directories that still have their names of format 1. The caller syncs `root`."""
    for old, new in _RENAMED:
        if not (root / new).exists():
            with suppress(FileNotFoundError):
                disk.rename(root / old, root / new)
            # A second upgrade, running at the same time, may have taken it for a leftover.
            disk.make_directory(root / new)


def _draft(root: Path) -> Path:
    draft = root / "trash" / os.urandom(8).hex()
    with disk.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
        disk.append(fd, [b"%d\n" % LATEST.version], 0)
    return draft
