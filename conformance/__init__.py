"""The suite that every World must pass.

Subclass `WorldSuite` in a pytest suite. Without pytest, `await check.run(target, settings)` for
each of `CHECKS`.
"""

from typing import TYPE_CHECKING

from conformance.checks import CHECKS
from conformance.context import Check, Context, open_context
from conformance.expect import Violation

if TYPE_CHECKING:
    from conformance.suite import WorldSuite

__all__ = ["CHECKS", "Check", "Context", "Violation", "WorldSuite", "open_context"]


def __getattr__(name: str) -> object:
    # Only the suite needs pytest, so it is imported on first use.
    if name == "WorldSuite":
        from conformance.suite import WorldSuite

        return WorldSuite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
