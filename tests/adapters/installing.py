"""The tests' own copies of programs that their makers ship inside wheels."""

import sys
from pathlib import Path

from conformance.servers import cache


def wheel(package: str, version: str) -> Path:
    """The directory that holds the wheel's files, without what it depends on."""
    options = ["--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir", "--target=."]
    command = [sys.executable, "-m", "pip", "install", *options, f"{package}=={version}"]
    return cache.installed(f"pypi-{package}-{version}", lambda _: command)
