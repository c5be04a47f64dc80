"""The command that upgrades a namespace to format 2: `python -m backends.local.upgrade PATH`.

It rewrites no run. It can be killed at any point, and repeated.
"""

import argparse
from pathlib import Path

from backends.local import disk, formats
from backends.local.folder import Folder
from backends.local.listing import IndexFiller
from world import WorldError


def upgrade(root: Path) -> None:
    """Upgrade the namespace in this directory, and fill its index for listing."""
    if formats.read(root) is formats.FIRST:
        # No writer of format 1 has kept an index up to date.
        disk.remove(root / "index")
        formats.begin_upgrade(root)
    folder = Folder(root)
    folder.open(is_default_name=False)
    filler = IndexFiller(folder)
    while not folder.index.is_complete():
        filler.step()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m backends.local.upgrade",
        description="Upgrade a local store that 0.1.0 made, so that listings use an index. Stop "
        "the processes that use it first. 0.1.0 cannot open it afterwards.",
    )
    parser.add_argument("path", type=Path, help="a namespace, such as .workflow-data/default")
    path = parser.parse_args().path.absolute()
    if not (path / "format").is_file():
        parser.error(f"{path} is not a namespace. Give a directory such as .workflow-data/default.")
    try:
        upgrade(disk.namespace_path(path.parent, path.name))
    except (OSError, WorldError) as error:
        parser.exit(1, f"{disk.contract_error(error, path)}\n")
    print(f"{path} has format {formats.LATEST.version}.")


if __name__ == "__main__":
    main()
