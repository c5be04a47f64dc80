"""Small file systems that a test can really fill."""

import os
import subprocess
from contextlib import contextmanager

import pytest


def on_a_private_disk(folder, options):
    """Return the words that make the command after them run with a tmpfs at `folder`.

    This needs no root. The command is root in a namespace of its own, and the mount ends with it.
    """
    script = 'mount -t tmpfs -o "$0" tmpfs "$1" && shift && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, options, folder]


@contextmanager
def shared_disk(folder, options):
    """Mount a tmpfs at `folder` for every process, the test's own too. This needs root.

    It is for Postgres, which refuses to run as the root of a namespace, and for a database that
    the test's own process opens.
    """
    mount = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    mounted = subprocess.run(mount, capture_output=True, text=True)
    if mounted.returncode and not os.environ.get("CI"):
        pytest.skip(f"Cannot mount a small file system: {mounted.stderr}")
    mounted.check_returncode()
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
