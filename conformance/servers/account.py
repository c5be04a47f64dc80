"""Whom a server runs as. Databases refuse root, so root hands them to `nobody`."""

import os
import tempfile
from pathlib import Path
from typing import Any


def is_root() -> bool:
    return os.geteuid() == 0


def popen_arguments() -> dict[str, Any]:
    if not is_root():
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def make_directory(name: str) -> Path:
    # Root's TMPDIR may lie in its home, which is closed to others.
    directory = Path(
        tempfile.mkdtemp(prefix=f"durable-world-{name}-", dir="/tmp" if is_root() else None)
    )
    _hand_over(directory)
    return directory


def write_file(path: Path, text: str) -> Path:
    path.write_text(text)
    _hand_over(path)
    return path


def _hand_over(path: Path) -> None:
    if account := popen_arguments():
        os.chown(path, account["user"], account["group"])
