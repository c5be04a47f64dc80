"""A World in local files, which several processes can share. `docs/local.md` describes the format.

Nothing here takes a lock that another process waits for, so a process that is stopped or killed holds nobody up.
"""

import os
from pathlib import Path

from backends.settings import setting
from backends.store_world import StoreWorld
from world import Invalid, World

__all__ = ["create_world"]


def create_world(*, namespace: str, data_dir: str | os.PathLike[str] | None = None) -> World:
    if os.name != "posix":
        raise Invalid("The local backend needs Linux or macOS. Use WSL, or set WORKFLOW_TARGET_WORLD to a database.")
    # Imported late, as it needs modules that only POSIX has.
    from backends.local.store import LocalStore

    try:
        chosen = os.fspath(data_dir or setting("WORKFLOW_LOCAL_DATA_DIR") or ".workflow-data")
        directory = Path(chosen).expanduser().absolute()
    except (OSError, RuntimeError, TypeError) as error:
        raise Invalid(
            f"Cannot find the data directory ({error}). Set WORKFLOW_LOCAL_DATA_DIR to a full path."
        ) from None
    return StoreWorld(LocalStore(directory), namespace)
