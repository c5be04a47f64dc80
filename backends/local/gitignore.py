"""Keeping a data directory out of git, without hiding a file that the user put there."""

import os
from contextlib import suppress
from pathlib import Path

from backends.local import DEFAULT_DATA_DIR, disk

_NAMESPACE_ENTRIES = (".gitignore", "format", "runs", "ids", "creating", "trash", "due")
_HEADING = "# Written by durable-world: runs hold prompts, results and secrets.\n"


def ignore_in_git(namespace: Path) -> None:
    """Make git ignore a namespace's files by name, and all of a data directory that is ours.

    A full or partly read-only disk must not keep the runs from being read, so a failure is left
    for the next opening to make up.
    """
    with suppress(OSError):
        _write(namespace, "".join(f"/{entry}\n" for entry in _NAMESPACE_ENTRIES))
        data_dir = namespace.parent
        if data_dir.name == DEFAULT_DATA_DIR and _holds_only_namespaces(data_dir):
            _write(data_dir, "*\n")


def _holds_only_namespaces(data_dir: Path) -> bool:
    for name in disk.names(data_dir):
        entry = data_dir / name
        if not entry.is_dir() or not set(disk.names(entry)) <= set(_NAMESPACE_ENTRIES):
            return False
    return True


def _write(directory: Path, patterns: str) -> None:
    """Write a .gitignore, unless there is one. An empty one is what a crash here leaves."""
    path = directory / ".gitignore"
    if not path.exists() or path.stat().st_size == 0:
        with disk.opened(path, os.O_WRONLY | os.O_CREAT) as fd:
            os.write(fd, (_HEADING + patterns).encode())
