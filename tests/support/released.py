"""The real 0.1.0, built from its commit, for tests in which it shares a store with this code."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

COMMIT = "228b5338ea974cedefebcfbcd5bca8c3e597e60f"
ROOT = Path(__file__).parents[2]
INSTALLED = Path(sys.prefix) / "released" / COMMIT


def released_environment():
    """Return the variables under which this interpreter imports 0.1.0 instead of the checkout."""
    INSTALLED.parent.mkdir(exist_ok=True)
    with FileLock(INSTALLED.with_suffix(".lock")):
        if not INSTALLED.exists():
            _install()
    # Without PYTHONSAFEPATH, a process that starts in the checkout would import from there.
    return {**os.environ, "PYTHONPATH": str(INSTALLED), "PYTHONSAFEPATH": "1"}


def _install():
    with tempfile.TemporaryDirectory(dir=INSTALLED.parent) as scratch:
        source, target = Path(scratch, "source.tar.gz"), Path(scratch, "target")
        archive = ["git", "archive", "--prefix=source/", "--output", source, COMMIT]
        subprocess.run(archive, cwd=ROOT, check=True)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", target, source], check=True)
        target.rename(INSTALLED)
