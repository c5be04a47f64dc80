"""Runs that are not live where they are stored.

A prefix on the definition name keeps every worker from them.
"""

from world import NotFound, Run

RETIRED = "moved:"
STAGED = "copying:"
DOOMED = "deleting:"

ORIGINAL_ID = "durable-world.id"
"""The label with the id of a deleted ancestor that was moved: another run may have taken that id
since.
"""


def home_definition(run: Run) -> str:
    return run.definition.removeprefix(RETIRED).removeprefix(STAGED)


def check_live(run: Run) -> Run:
    if run.deleted or run.definition.startswith(DOOMED):
        raise deleted(run)
    if run.definition.startswith(RETIRED):
        raise NotFound(
            f"The run {run.id!r} was moved to another World; `durable-world show` says which."
        )
    if run.definition.startswith(STAGED):
        raise NotFound(
            f"The run {run.id!r} is being copied here. Wait for the copy, or run it again to "
            "finish it."
        )
    return run


def deleted(run: Run) -> NotFound:
    return NotFound(f"The run {run.id!r} was deleted.")
