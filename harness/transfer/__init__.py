"""Moving runs between Worlds, directly or through an archive, with nothing but the World contract.

A run is first staged under a definition name that no worker claims. Then its source is retired
under another such name, and only then is the copy delivered. So at any instant it is live in one
place at most, and whole in one at least.
"""

from harness.transfer.archive import import_runs, writing
from harness.transfer.into_world import IntoWorld, place
from harness.transfer.out_of_world import move_runs, revive
from harness.transfer.report import Report

__all__ = ["IntoWorld", "Report", "import_runs", "move_runs", "place", "revive", "writing"]
