"""A World in local files, which several processes can share.

On Linux and macOS no operation takes a lock that another process waits for, so a process that is
stopped or killed holds nobody up. `docs/local.md` describes the format, and how Windows differs.
Each module builds on those before it:

- `posix` and `windows` have the operations that differ between systems. `parallel` serves `posix`,
  and `win32` serves `windows`.
- `disk` and `trees` have the file operations, and `frames` the layout of a log's bytes.
- `state` folds a run's commits, and `packing` compresses them.
- `log` keeps that fold in step with the run's file.
- `buckets` decides in which directory a new run lies.
- `wakes` is the index of due runs, and `index` the one for listing.
- `folder` is the directory of a namespace, which has one of the two `formats`.
- `reading`, `listing`, `writing`, `lifecycle`, `leases` and `scrubbing` carry out the contract's
  operations. `checking` restores lost entries of the indexes.
- `store` runs those operations on threads. `upgrade` is the command that changes the format.
"""

import os
from contextlib import suppress
from pathlib import Path

from backends.settings import setting
from backends.store_world import StoreWorld
from world import Invalid, World

__all__ = ["create_world"]

DATA_DIR_VARIABLE = "WORKFLOW_LOCAL_DATA_DIR"
DEFAULT_DATA_DIR = ".workflow-data"


def create_world(*, namespace: str, data_dir: str | os.PathLike[str] | None = None) -> World:
    """Return a World in `data_dir`, or else in WORKFLOW_LOCAL_DATA_DIR or `.workflow-data`."""
    # The store is imported late, so that `holds_runs` costs a user of another backend nothing.
    from backends.local.store import LocalStore

    directory = data_directory(data_dir or setting(DATA_DIR_VARIABLE))
    store = LocalStore(directory, is_default_name=directory.name == DEFAULT_DATA_DIR)
    return StoreWorld(store, namespace)


def data_directory(chosen: str | os.PathLike[str] | None) -> Path:
    try:
        return Path(chosen or DEFAULT_DATA_DIR).expanduser().absolute()
    except (OSError, RuntimeError, TypeError) as error:
        remedy = f"Set {DATA_DIR_VARIABLE} to a full path."
        raise Invalid(f"Cannot find the data directory ({error}). {remedy}") from None


def holds_runs(namespace_directory: Path) -> bool:
    """Return whether a namespace has an undeleted run, without opening or creating anything."""
    # A glob would read every id before it gave the first.
    with suppress(OSError, ValueError), os.scandir(namespace_directory / "ids") as ids:
        return any(any(Path(each).glob("*")) for each in ids)
    return False
