"""A World in local files, which several processes can share. `docs/local.md` describes the format.

Nothing here takes a lock that another process waits for, so a process that is stopped or killed
holds nobody up.
"""

import os
from pathlib import Path

from backends.settings import setting
from backends.store_world import StoreWorld
from world import Invalid, World

__all__ = ["create_world"]

DATA_DIR_VARIABLE = "WORKFLOW_LOCAL_DATA_DIR"
DEFAULT_DATA_DIR = ".workflow-data"


def create_world(*, namespace: str, data_dir: str | os.PathLike[str] | None = None) -> World:
    if os.name != "posix":
        raise Invalid(
            "The local backend needs Linux or macOS. Use WSL, or set WORKFLOW_TARGET_WORLD to a "
            "database."
        )
    # Imported late, as it needs modules that only POSIX has.
    from backends.local.store import LocalStore

    directory = data_directory(data_dir or setting(DATA_DIR_VARIABLE))
    return StoreWorld(LocalStore(directory), namespace)


def data_directory(chosen: str | os.PathLike[str] | None) -> Path:
    try:
        return Path(chosen or DEFAULT_DATA_DIR).expanduser().absolute()
    except (OSError, RuntimeError, TypeError) as error:
        remedy = f"Set {DATA_DIR_VARIABLE} to a full path."
        raise Invalid(f"Cannot find the data directory ({error}). {remedy}") from None


def holds_runs(namespace_directory: Path) -> bool:
    """Whether a namespace has a run that is not deleted. Nothing is opened or created."""
    return any(namespace_directory.glob("ids/*/*"))
