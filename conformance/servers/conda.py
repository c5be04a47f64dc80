"""Programs from conda-forge.

The installer is this file run as a script, clear of the tests' event loop and umask.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from conformance.servers import cache


def install(package: str, version: str) -> Path:
    """The directory that holds the package's programs."""
    spec = f"{package} {version}.*"
    return (
        cache.installed(
            f"{package}-{version}", lambda to: [sys.executable, "-P", __file__, spec, str(to)]
        )
        / "bin"
    )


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
