"""Installing programs from npm, with npm itself so that the user's registry and login apply.

No package's install script is run.
"""

import os
import shutil
from pathlib import Path

from conformance.servers import cache, conda

NODE_VERSION = "22"

_UNPACK = """
PATH="$1" npm pack --ignore-scripts --loglevel=error --cache=downloads "$2" || exit 1
tar -xzf ./*.tgz --no-same-owner --no-same-permissions && rm -rf ./*.tgz downloads
"""
_INSTALL = """
export PATH="$1"; shift
npm install --prefix . --ignore-scripts --no-audit --loglevel=error --cache=downloads "$@" &&
    rm -rf downloads
"""


def unpack(package: str, version: str) -> Path:
    """Fetch one package without its dependencies, and return the directory of its files.

    On a machine with no npm, Node comes from conda-forge.
    """

    def command(_: Path) -> list[str]:
        path = os.environ.get("PATH", os.defpath)
        if shutil.which("npm") is None:
            path = f"{conda.install('nodejs', NODE_VERSION)}{os.pathsep}{path}"
        return ["sh", "-c", _UNPACK, "sh", path, f"{package}@{version}"]

    name = package.lstrip("@").replace("/", "-")
    return cache.installed(f"npm-{name}-{version}", command) / "package"


def node() -> Path:
    return conda.install("nodejs", NODE_VERSION) / "node"


def install(name: str, *packages: str) -> Path:
    """Install packages, each given as NAME@VERSION, and return their `node_modules`."""
    path = f"{node().parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    command = ["sh", "-c", _INSTALL, "sh", path, *packages]
    versions = "-".join(package.rpartition("@")[2] for package in packages)
    return cache.installed(f"npm-{name}-{versions}", lambda _: command) / "node_modules"
