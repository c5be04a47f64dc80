"""Finding runs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from harness.client.views import RunInfo
from harness.log.patience import patiently
from harness.replay.program import stored_name
from harness.status import Status
from world import MAX_BATCH, Invalid, RunQuery, World
from world.limits import check_number

KINDS = ("workflow", "agent")


async def list_runs(
    world: World, status: str | Iterable[str] | None, name: str | None, labels: Mapping[str, str], limit: int | None
) -> list[RunInfo]:
    if limit is not None:
        check_number("limit", limit, 1)
    try:
        wanted = set(Status) if status is None else set(map(Status, [status] if isinstance(status, str) else status))
    except (TypeError, ValueError) as error:
        raise Invalid(f"{error}. The statuses are: {', '.join(Status)}.") from None
    # A session with unread mail is stored as idle and shown as pending.
    stored = wanted | {Status.IDLE} if Status.PENDING in wanted else wanted
    query = RunQuery(
        definitions=None if name is None else [stored_name(kind, name) for kind in KINDS],
        statuses=sorted(each.value for each in stored),
        labels=labels,
        newest_first=True,
        limit=min(limit or MAX_BATCH, MAX_BATCH),
    )
    found: list[RunInfo] = []
    while True:
        page = await patiently(partial(world.runs.list, query))
        found += (info for info in map(RunInfo.of, page.runs) if info.status in wanted)
        if page.cursor is None or (limit is not None and len(found) >= limit):
            return found[:limit]
        query = replace(query, cursor=page.cursor)
