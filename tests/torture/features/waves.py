"""Jobs of every kind start in waves. Once they have stopped at their points, a fault strikes."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx2

from harness import RunFailed
from harness.adapters.langgraph import WorldStore
from tests.support.waiting import until
from tests.torture.features import app
from tests.torture.features.effects import POINTS, UNHELD, gate_of
from tests.torture.features.verdict import judge
from tests.torture.features.web_clients import WebClients
from tests.torture.fleet import SIZE
from tests.torture.rig import insist, open_rig

PATIENCE = 90
"""A job that has not ended this many seconds after its start is stranded."""


async def torture_features(
    backend,
    folder,
    waves,
    seed,
    *,
    enter_server=lambda server: server,
    app="tests.torture.features.app",
):
    """The first wave's fault kills every worker. The later waves get each fault in turn."""
    headers = {"accept": "application/json, text/event-stream"}
    async with (
        asyncio.timeout(60 + waves * PATIENCE),
        open_rig(backend, folder, seed, enter_server, app) as rig,
        httpx2.AsyncClient(trust_env=False, timeout=20, headers=headers) as http,
    ):
        return await _Waves(rig, folder, WebClients(rig, http)).run(waves)


class _Waves:
    def __init__(self, rig, folder, web):
        self._rig = rig
        self._client = rig.client
        self._folder = folder
        self._outcomes = {}
        """What the client was given for each job, or None if that did not end well."""
        self._kinds = {
            "codemode": partial(self._ask, app.programmer),
            "graph": partial(self._ask, app.graph),
            "saver": partial(self._start, app.checkpointed),
            "workspace": self._edit,
            "ai-sdk": web.ai_sdk,
            "ag-ui": web.ag_ui,
            "mcp": web.mcp,
        }
        if self._client.world.transactions is not None:
            self._kinds["transaction"] = partial(self._start, app.debits)

    async def run(self, waves):
        rig, began, deck = self._rig, time.monotonic(), [self._kill_all]
        if "transaction" in self._kinds:
            await self._sql("CREATE TABLE debits (job text, number integer)")
        for wave in range(waves):
            deck = deck or rig.chance.sample(rig.faults, len(rig.faults))
            await self._wave(wave, deck.pop())
        await self._read_back()
        effects = rig.fleet.effects()
        results = [outcome["result"] for outcome in filter(None, self._outcomes.values())]
        rig.report.figures |= {
            "jobs": len(self._outcomes),
            "`never` calls possibly ran": sum("possibly ran" in str(each) for each in results),
            "seconds": round(time.monotonic() - began),
        }
        rig.report.offenders = judge(effects, self._outcomes)
        rig.report.offenders["workers that died unaided"] = rig.fleet.deaths
        return rig.report

    async def _wave(self, wave, strike):
        rig = self._rig
        await until(lambda: len(rig.fleet.serving()) == SIZE)
        jobs = self._begin(wave, POINTS)

        def holders():
            held = (each for each in rig.fleet.effects() if each["name"] == "held")
            return {each["job"]: each["pid"] for each in held if each["job"] in jobs}

        await until(lambda: all(job in holders() or jobs[job].done() for job in jobs), PATIENCE)
        [(busiest, _)] = Counter(holders().values()).most_common(1)
        jobs |= self._begin(wave, [UNHELD])
        await asyncio.sleep(rig.chance.uniform(0, 0.3))
        # A kill is over at once. The other faults go on while the jobs try to store their results.
        striking = rig.tasks.create_task(strike(busiest))
        await asyncio.sleep(0.05)
        gate_of(self._folder, wave).touch()
        await asyncio.wait([striking, *jobs.values()])

    async def _kill_all(self, busiest):
        for pid in self._rig.fleet.serving():
            await self._rig.kill(pid)

    def _begin(self, wave, points):
        return {
            job: self._rig.tasks.create_task(self._do(kind, job))
            for kind in self._kinds
            for job in (f"{kind}-{wave}-{point}" for point in points)
        }

    async def _do(self, kind, job):
        self._outcomes[job] = None
        with suppress(TimeoutError, RunFailed):
            async with asyncio.timeout(PATIENCE):
                self._outcomes[job] = await self._kinds[kind](job)

    async def _ask(self, agent, job):
        session = await insist(lambda: self._client.session(agent.name, id=job))
        turn = await insist(lambda: session.send(job, key=job))
        return {"result": (await insist(turn.result)).text}

    async def _start(self, workflow, job):
        run = await insist(lambda: self._client.start(workflow, job, id=job))
        return {"result": await insist(run.result)}

    async def _edit(self, job):
        await self._ask(app.editor, job)
        session = await insist(lambda: self._client.get(job))
        files = await insist(session.files)
        return {"result": {path: await insist(partial(files.read, path)) for path in files}}

    async def _read_back(self):
        """Add what the application's table and LangGraph's store hold, now that all is calm."""
        store = WorldStore(self._client.world)
        for job, outcome in self._outcomes.items():
            if outcome is not None and job.startswith("saver"):
                outcome["items"] = [item.key for item in await store.asearch((job,))]
            elif outcome is not None and job.startswith("transaction"):
                query = f"SELECT number FROM debits WHERE job = '{job}'"
                outcome["rows"] = [row[0] for row in await insist(partial(self._sql, query))]

    async def _sql(self, statement):
        async with self._client.world.transactions.begin() as transaction:
            connection = transaction.connection
            if not isinstance(connection, sqlite3.Connection):
                return await connection.fetch(statement)
            return connection.execute(statement).fetchall()
