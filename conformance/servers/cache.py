"""The directory in which installed servers are kept between test runs."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from conformance.servers.server import CannotStart, is_root

VARIABLE = "DURABLE_WORLD_SERVER_CACHE"
INSTALL_SECONDS = 600


def installed(name: str, command: Callable[[Path], Sequence[str]]) -> Path:
    """Return the directory that `command(directory)` filled, running the command if need be.

    The command runs once, however many processes ask at the same time. Conda writes a directory's
    path into its files, so the directory cannot be built aside and renamed. A marker is written
    last instead, and a directory without one is built again.
    """
    import fcntl  # Only POSIX has it, and this module must import anywhere.

    root = _root()
    prefix = root / name
    marker = prefix / ".complete"
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            _make_public(prefix)
            _install(name, command(prefix), prefix, lock.fileno())
            marker.touch()
    return prefix


def _install(name: str, command: Sequence[str], prefix: Path, lock: int) -> None:
    try:
        # The installer inherits the lock, so that one which outlives this process still keeps the
        # next out.
        done = subprocess.run(
            command,
            cwd=prefix,
            umask=0o022,
            pass_fds=[lock],
            capture_output=True,
            text=True,
            timeout=INSTALL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotStart(f"Cannot install {name}: {error}") from None
    if done.returncode:
        raise CannotStart(f"Cannot install {name}:\n{done.stderr[-1000:]}")


def _root() -> Path:
    # Root's home is closed to the servers' user, and in a shared temporary directory anyone could
    # plant a program.
    if is_root():
        base = Path("/var/cache")
    else:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get(VARIABLE) or base / "durable-world-servers").absolute()
    try:
        _make_public(root)
    except OSError as error:
        raise CannotStart(
            f"Cannot make {root}: {error.strerror}. Set {VARIABLE} to another directory."
        ) from None
    status = root.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise CannotStart(
            f"Other users can write to {root}. Set {VARIABLE} to a directory of your own."
        )
    return root


def _make_public(directory: Path) -> None:
    if not directory.is_dir():
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        directory.chmod(0o755)
