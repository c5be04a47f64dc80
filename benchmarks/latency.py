"""From `send` to the first streamed token, with the worker in another process, beside a bare
commit.
"""

import asyncio
import time
from contextlib import aclosing
from statistics import median

from benchmarks import chat
from benchmarks.child import Child
from benchmarks.contenders import bare
from benchmarks.report import at_most, ms
from benchmarks.storage import world_at
from harness import Runtime

AGENT = chat.agent()
COMMITS = 20


async def measure(url: str, rounds: int) -> list[str]:
    commits, tokens = [], []
    with Child("benchmarks.workers:worker", "benchmarks.latency:AGENT", "postgres", url):
        async with (
            Runtime(world=world_at("postgres", url), worker=False) as client,
            bare.contender("postgres", url) as insert,
        ):
            session = await client.session(AGENT)
            for _ in range(rounds * 10):
                began = time.perf_counter()
                await insert(COMMITS)
                commits.append((time.perf_counter() - began) / COMMITS)
                began = time.perf_counter()
                turn = await session.send(chat.text())
                async with aclosing(turn.stream()) as chunks:
                    await anext(chunks)
                    tokens.append(time.perf_counter() - began)
                await turn.result()
                # Each message finds the session at rest.
                while (await client.world.runs.get(session.id)).held:
                    await asyncio.sleep(0.001)
    return [ms(median(commits)), ms(median(tokens)), at_most(median(tokens) / median(commits), 5)]
