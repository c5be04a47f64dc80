"""Importing this module raises `ImportError` if a user's file hides one of our packages.

`world` and `backends` are common names, and Python prefers a file beside the script. Without this
check the error would come from deep inside `harness`, and would not say what to do.
"""

import importlib.util
import sys
from pathlib import Path


def _refuse_if_hidden(package: str) -> None:
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        # This finds the module without running it.
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    if origin is None:
        return
    found = Path(origin)
    ours = Path(__file__).parent.with_name(package)
    if found.parent == ours or found.parent.resolve() == ours.resolve():
        return
    if found.stem == "__init__":
        found = found.parent
    raise ImportError(
        f"{found} hides the package {package!r} of durable-world, which is in {ours}. "
        "Rename yours, or move it into a package of your own.",
        name=package,
        path=origin,
    )


_refuse_if_hidden("world")
_refuse_if_hidden("backends")
