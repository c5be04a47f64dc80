"""Installing programs from conda-forge.

The installer is this file, run as a script, so that the tests' event loop and umask do not affect
it.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from conformance.servers import cache


def install(package: str, version: str) -> Path:
    """Install the package once, and return the directory that holds its programs."""
    command = [sys.executable, "-P", __file__, f"{package} {version}.*"]
    prefix = cache.installed(f"{package}-{version}", lambda to: [*command, str(to)])
    return prefix / "bin"


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    with tempfile.TemporaryDirectory(dir=prefix) as downloads:
        gateway = rattler.Gateway(cache_dir=Path(downloads, "index"))
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=gateway,
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            target_prefix=prefix,
            cache_dir=Path(downloads, "packages"),
            show_progress=False,
        )


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
