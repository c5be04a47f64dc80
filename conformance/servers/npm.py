"""Programs from npm, fetched by npm itself so that the user's registry and credentials apply.

No script is run.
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
npm install --prefix . --ignore-scripts --no-audit --loglevel=error --cache=downloads "$@" && rm -rf downloads
"""


def unpack(package: str, version: str) -> Path:
    """The directory that holds the package's files.

    On a machine with no npm, Node comes from conda-forge.
    """

    def command(_: Path) -> list[str]:
        path = os.environ.get("PATH", os.defpath)
        if shutil.which("npm") is None:
            path = f"{conda.install('nodejs', NODE_VERSION)}{os.pathsep}{path}"
        return ["sh", "-c", _UNPACK, "sh", path, f"{package}@{version}"]

    return (
        cache.installed(f"npm-{package.lstrip('@').replace('/', '-')}-{version}", command)
        / "package"
    )


def node() -> Path:
    return conda.install("nodejs", NODE_VERSION) / "node"


def install(name: str, *packages: str) -> Path:
    """The `node_modules` that has these packages, each given as NAME@VERSION, and what they depend
    on.
    """
    path = f"{node().parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    script = _INSTALL
    versions = "-".join(package.rpartition("@")[2] for package in packages)
    return (
        cache.installed(
            f"npm-{name}-{versions}", lambda _: ["sh", "-c", script, "sh", path, *packages]
        )
        / "node_modules"
    )
