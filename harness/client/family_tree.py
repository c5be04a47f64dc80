"""A run among its ancestors, forks and sub-tasks."""

from collections.abc import AsyncIterator
from contextlib import suppress

from harness.client.listing import children_of
from harness.kin.labels import OWNER, is_under
from world import NotFound, Run, World


async def family_tree(world: World, run: Run) -> AsyncIterator[tuple[Run, list[bool]]]:
    """Depth first from the root.

    With each run comes, for each level down to it, whether that is its last branch.
    """
    below: dict[str, Run] = {}
    while (above := await _above(world, run)) is not None:
        below[above.uid], run = run, above
    pending, seen = [(run, list[bool]())], {run.uid}
    while pending:
        run, ends = pending.pop()
        yield run, ends
        # A deleted ancestor is in no listing.
        found = [*await children_of(world, run), *filter(None, [below.get(run.uid)])]
        children = list({child.uid: child for child in found if child.uid not in seen}.values())
        seen.update(child.uid for child in children)
        pending += ((child, [*ends, not index]) for index, child in enumerate(reversed(children)))


async def _above(world: World, run: Run) -> Run | None:
    if run.parent is not None:
        return await world.runs.get_by_uid(run.parent.uid)
    with suppress(NotFound):
        if OWNER in run.labels and is_under(run, owner := await world.runs.get(run.labels[OWNER])):
            return owner
    return None
