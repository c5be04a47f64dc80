"""A view that saves a row and starts a workflow in a Postgres transaction of its own.

It stops before its commit, or between its commit and its reply. Each attempt starts a run with a
new id, so a run that outlives a transaction which did not commit is one too many.
"""

import os
import uuid
from functools import partial

import asyncpg
from starlette.responses import JSONResponse
from starlette.routing import Route

from harness import current_call, step, workflow
from tests.support.processes import note
from tests.torture.features.client import as_json
from tests.torture.features.effects import pass_point
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import noted
from tests.torture.insisting import insist
from world import NotFound, Unavailable

_LOST = (OSError, asyncpg.InterfaceError, asyncpg.PostgresConnectionError)
_STARTING = asyncpg.OperatorInterventionError


@step(replay="safe")
async def greet(job: str) -> None:
    note("greeted", job=job, run=current_call().run_id)


@workflow
async def welcome(job: str) -> str:
    await greet(job)
    return job


async def sign_up(runtime, request):
    job = request.path_params["job"]
    try:
        connection = await asyncpg.connect(os.environ["WORKFLOW_POSTGRES_URL"])
        try:
            await _save(runtime, connection, job, "regret" in request.query_params)
            run = await connection.fetchval("SELECT run FROM users WHERE job = $1", job)
        finally:
            connection.terminate()
    except (*_LOST, _STARTING) as error:
        raise Unavailable(str(error)) from None
    return JSONResponse({"run": run})


async def _save(runtime, connection, job, regrets):
    id, transaction = uuid.uuid4().hex, connection.transaction()
    await transaction.start()
    insert = "INSERT INTO users VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING run"
    if await connection.fetchval(insert, job, id):
        note("tried", job=job, run=id)
        await runtime.start(welcome.options(connection=connection), job, id=id)
    if regrets:
        await transaction.rollback()
        return
    await pass_point(job, 0)
    await transaction.commit()
    await pass_point(job, 1)


class JoinedStart(Kind):
    only_on = ("postgres",)

    def definitions(self):
        return [welcome]

    def routes(self, runtime):
        return [Route("/sign-up/{job}", partial(sign_up, runtime), methods=["POST"])]

    async def prepare(self, client):
        await client.sql("CREATE TABLE users (job text PRIMARY KEY, run text)")

    async def do(self, client, job):
        await client.post(as_json, f"/sign-up/{job}?regret")
        id = (await client.post(as_json, f"/sign-up/{job}"))["run"]
        run = await _find(client, id)
        if run is not None:
            await insist(run.result)
        return {"result": id}

    async def read_back(self, client, job):
        rows = await client.sql(f"SELECT run FROM users WHERE job = '{job}'")
        tried = noted(client.effects(job), "tried", "run")
        return {
            "rows": [row[0] for row in rows],
            "runs": [id for id in tried if await _find(client, id)],
        }

    def judge(self, job, effects, outcome):
        rows, greeted = set(outcome["rows"]), set(noted(effects, "greeted", "run"))
        return {
            "run with no row": not greeted.union(outcome["runs"]) <= rows,
            "row lost, or its run": outcome["result"] not in rows & greeted,
        }


async def _find(client, id):
    try:
        return await insist(lambda: client.runtime.run(id))
    except NotFound:
        return None
