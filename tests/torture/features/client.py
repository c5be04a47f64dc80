"""The test's side of a job. Each of its requests is repeated until it is answered."""

import asyncio
import random
import sqlite3
from contextlib import suppress
from functools import partial

import httpx2

from tests.support.waiting import until
from tests.torture.features.effects import gate_of
from tests.torture.insisting import insist


class Client:
    def __init__(self, rig, folder, http):
        self.runtime = rig.client
        self.folder = folder
        self.figures = rig.report.figures
        self.figures["requests sent again"] = 0
        self.held = set()
        """The jobs that have stopped here, and not in a worker."""
        self._fleet = rig.fleet
        self._http = http

    def effects(self, job):
        return [each for each in self._fleet.effects() if each.get("job") == job]

    async def pass_point(self, job, point):
        gate = gate_of(self.folder, job)
        if job.endswith(f"-{point}") and not gate.exists():
            self.held.add(job)
            await until(gate.exists, None)

    async def send(self, agent, job):
        """Send the job's name to a session of that name, and return the session and the turn."""
        session = await insist(lambda: self.runtime.session(agent, id=job))
        return session, await insist(lambda: session.send(job, key=job))

    async def ask(self, agent, job):
        _, turn = await self.send(agent, job)
        return {"result": (await insist(turn.result)).text}

    async def start(self, workflow, job):
        run = await insist(lambda: self.runtime.start(workflow, job, id=job))
        return {"result": await insist(run.result)}

    async def files(self, job):
        session = await insist(lambda: self.runtime.get(job))
        files = await insist(session.files)
        return {path: (await insist(partial(files.read, path))).decode() for path in files}

    async def sql(self, statement):
        return await insist(partial(self._sql, statement))

    async def _sql(self, statement):
        async with self.runtime.world.transactions.begin() as transaction:
            connection = transaction.connection
            if not isinstance(connection, sqlite3.Connection):
                return await connection.fetch(statement)
            return connection.execute(statement).fetchall()

    async def get(self, read, path):
        return await self._request(read, "GET", path)

    async def post(self, read, path, **options):
        return await self._request(read, "POST", path, **options)

    async def _request(self, read, method, path, **options):
        """Ask any worker. `read` returns None for an answer that is incomplete."""
        while True:
            serving = self._fleet.serving()
            started = (each for each in self._fleet.effects() if each["name"] == "worker")
            urls = [each["url"] for each in started if each["pid"] in serving]
            if urls:
                with suppress(httpx2.TransportError):
                    url = random.choice(urls) + path
                    response = await self._http.request(method, url, **options)
                    if response.status_code != httpx2.codes.SERVICE_UNAVAILABLE:
                        answer = read(response)
                        if answer is not None:
                            return answer
                self.figures["requests sent again"] += 1
            await asyncio.sleep(0.2)


def as_json(response):
    return response.raise_for_status().json()
