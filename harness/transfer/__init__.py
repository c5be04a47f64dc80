"""Moving runs between Worlds, directly or through an archive, with nothing but the World contract.

A move has three steps. The run is first *staged*: it is copied under a definition name that no
worker claims. Then its source is *retired* under another such name. Only then is the copy
*delivered*, which makes it live. So at any instant a run is live in one place at most, and whole in
one at least. A move that was cut off goes on when it is started again.
"""

from harness.transfer.archive import import_runs, writing
from harness.transfer.into_world import IntoWorld, place
from harness.transfer.out_of_world import move_runs, revive
from harness.transfer.transit import Report

__all__ = ["IntoWorld", "Report", "import_runs", "move_runs", "place", "revive", "writing"]
