"""The trace viewer: its page, and the routes that only it uses."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from harness.client import approvals, retrying
from harness.client.client import definitions_named, statuses_of
from harness.client.family_tree import family_tree
from harness.client.session import Session
from harness.log.patience import patiently
from harness.runs.labels import ASKING, ORIGINAL_ID, under
from harness.runs.lifecycle import Status, check_live
from harness.runs.reading import read_log
from harness.runs.views import RunInfo
from harness.runtime import Runtime
from harness.transfer.into_world import place
from harness.web.access import operator_grant
from harness.web.chat import MAX_BODY, ChatRoutes
from harness.web.problems import be_impatient, body_of, query_of, reply
from harness.web.trace import row
from world import Invalid, NotFound, Run, RunQuery

WINDOW = 300
PAGE = 50
_MAX_TREE = 200


class _Filter(BaseModel):
    id: str | None = None
    status: str | None = None
    name: str | None = None
    label: str | None = None
    cursor: str | None = None


class _About(BaseModel):
    id: str
    after: int | None = Field(None, ge=0)
    before: int | None = Field(None, ge=1)
    force: bool = False


def viewer_routes(runtime: Runtime) -> list[BaseRoute]:
    viewer = _Viewer(runtime)
    chat = ChatRoutes(runtime, None, lambda access: operator_grant("viewer"), MAX_BODY)

    def get(
        path: str, handler: Callable[[Any], Awaitable[object]], model: type[BaseModel]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            be_impatient()
            return reply(await handler(query_of(request, model)))

        return Route(f"/api/{path}", endpoint)

    async def retry(request: Request) -> Response:
        about = await body_of(request, _About, MAX_BODY)
        await retrying.retry(
            runtime._host, check_live(await viewer.find(about.id)), force=about.force
        )
        return reply({})

    return [
        *(get("runs", viewer.runs, _Filter), get("trace", viewer.trace, _About)),
        *(
            get("tree", viewer.tree, _About),
            get("diff", viewer.diff, _About),
            get("approvals", viewer.approvals, _About),
        ),
        Route("/api/retry", retry, methods=["POST"]),
        Mount("/api/chat", routes=chat.routes()),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]


class _Viewer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def find(self, id: str) -> Run:
        return await patiently(lambda: self._runtime._host.world.runs.get(id))

    async def runs(self, wanted: _Filter) -> object:
        world = self._runtime._host.world

        async def page(**filters: Any) -> tuple[list[RunInfo], str | None]:
            found = await patiently(
                lambda: world.runs.list(RunQuery(newest_first=True, limit=PAGE, **filters))
            )
            return list(map(RunInfo.of, found.runs)), found.cursor

        statuses = (
            None if wanted.status is None else [each.value for each in statuses_of(wanted.status)]
        )
        if wanted.label is not None and "=" not in wanted.label:
            raise Invalid("Filter by a label as NAME=VALUE.")
        labels = dict([wanted.label.split("=", 1)]) if wanted.label else {}
        runs, cursor = await page(
            statuses=statuses,
            definitions=definitions_named(wanted.name),
            labels=labels,
            cursor=wanted.cursor,
        )
        if wanted.id is not None:
            runs = [each for each in runs if wanted.id in each.id and each.id != wanted.id]
            with suppress(NotFound):
                runs[:0] = [] if wanted.cursor else [RunInfo.of(await self.find(wanted.id))]
        attention = (await page(labels={ASKING: "yes"}))[0] + (
            await page(statuses=[Status.BLOCKED.value])
        )[0]
        return {"runs": runs, "cursor": cursor, "attention": attention, "world": place(world)}

    async def trace(self, about: _About) -> object:
        """A window of events: those past `after`, those ahead of `before`, or the last."""
        run = await self.find(about.id)
        until = min(
            run.last_seq,
            about.before - 1
            if about.before
            else run.last_seq
            if about.after is None
            else about.after + WINDOW,
        )
        after = max(0, until - WINDOW) if about.after is None else about.after
        return {
            "run": RunInfo.of(run),
            "rows": list(map(row, await read_log(self._runtime._host.world, run, after, until))),
        }

    async def approvals(self, about: _About) -> object:
        host, run = self._runtime._host, await self.find(about.id)
        return await approvals.waiting_in(host, run) + await approvals.waiting(host, under(run))

    async def tree(self, about: _About) -> object:
        found = []
        async for run, ends in family_tree(self._runtime._host.world, await self.find(about.id)):
            info, id = RunInfo.of(run), run.labels.get(ORIGINAL_ID, run.id)
            status, at = "deleted" if run.deleted else info.status, run.parent and run.parent.seq
            found.append(
                {
                    "id": id,
                    "depth": len(ends),
                    "status": status,
                    "forkedAt": at,
                    "owner": info.owner,
                }
            )
            if len(found) == _MAX_TREE:
                break
        return found

    async def diff(self, about: _About) -> object:
        """Of the event that follows `after`."""
        session, seq = await self._runtime.get(about.id), about.after or 0
        if not isinstance(session, Session):
            raise Invalid("Only a session has files.")
        return (await (await session.files(at=seq + 1)).diff(await session.files(at=seq)))[:200_000]
