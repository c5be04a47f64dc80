"""Finding runs."""

from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import replace
from functools import partial

from harness.client.views import RunInfo
from harness.kin.labels import OWNER, under
from harness.log.patience import CLIENT_PATIENCE, patiently
from harness.replay.program import stored_name
from harness.status import Status
from world import MAX_BATCH, Invalid, Run, RunQuery, World
from world.limits import check_number

KINDS = ("workflow", "agent", "entity", "schedule")


async def list_runs(
    world: World,
    status: str | Iterable[str] | None,
    name: str | None,
    labels: Mapping[str, str],
    limit: int | None,
) -> list[RunInfo]:
    if limit is not None:
        check_number("limit", limit, 1)
    wanted = statuses_of(status)
    # A session with unread mail is stored as idle and shown as pending.
    stored = wanted | {Status.IDLE} if Status.PENDING in wanted else wanted
    query = RunQuery(
        definitions=definitions_named(name),
        statuses=sorted(each.value for each in stored),
        labels=labels,
        newest_first=True,
        limit=min(limit or MAX_BATCH, MAX_BATCH),
    )
    found: list[RunInfo] = []
    async for run in all_runs(world, query):
        if (info := RunInfo.of(run)).status in wanted:
            found.append(info)
        if len(found) == limit:
            break
    return found


async def all_runs(
    world: World, query: RunQuery, patience: float = CLIENT_PATIENCE
) -> AsyncIterator[Run]:
    while True:
        page = await patiently(partial(world.runs.list, query), patience)
        for run in page.runs:
            yield run
        if page.cursor is None:
            return
        query = replace(query, cursor=page.cursor)


async def children_of(world: World, run: Run) -> list[Run]:
    queries = RunQuery(parent_uid=run.uid), RunQuery(labels={**under(run), OWNER: run.id})
    found = {
        child.uid: child
        for query in queries
        for child in [each async for each in all_runs(world, query)]
    }
    return sorted(found.values(), key=lambda child: child.created_at)


def definitions_named(name: str | None) -> list[str] | None:
    return None if name is None else [stored_name(kind, name) for kind in KINDS]


def statuses_of(status: str | Iterable[str] | None) -> set[Status]:
    try:
        return (
            set(Status)
            if status is None
            else set(map(Status, [status] if isinstance(status, str) else status))
        )
    except (TypeError, ValueError) as error:
        raise Invalid(f"{error}. The statuses are: {', '.join(Status)}.") from None
