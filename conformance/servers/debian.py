"""Debian packages, unpacked and not installed: that needs no root and starts no system service."""

import shutil
from pathlib import Path

from conformance.servers import cache
from conformance.servers.errors import CannotStart

_UNPACK = """
apt-get download "$1" $(apt-cache depends "$1" | sed -n 's/^ *Depends: //p' | grep -E "$2") ||
    { echo 'If the package lists are missing or old, run: apt-get update' >&2; exit 1; }
for package in *.deb; do dpkg -x "$package" . && rm "$package" || exit 1; done
"""


def unpack(package: str, libraries: str) -> tuple[Path, dict[str, str]]:
    """The root of the unpacked files, and the environment in which their programs find the
    libraries.

    `libraries` is a pattern for the dependencies to unpack too, as their names differ between
    Debian's releases.
    """
    if shutil.which("apt-get") is None:
        raise CannotStart(f"There is no {package} on PATH. Install it.")
    root = cache.installed(
        f"debian-{package}", lambda _: ["sh", "-c", _UNPACK, "sh", package, libraries]
    )
    return root, {"LD_LIBRARY_PATH": ":".join(map(str, root.glob("usr/lib/*-linux-*")))}
