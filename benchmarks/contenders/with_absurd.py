"""Absurd, in the fastest set-up that we found.

It runs on Postgres only, with the schema that absurdctl bundles.

A client has one connection, so several sync clients take the runs in turn, each on a thread and a
queue of its own. A client spawns a task, works it with work_batch and reads the stored result. So
nothing polls, as start_worker and await_task_result would.
"""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from queue import SimpleQueue

import psycopg
from absurd_sdk import Absurd, TaskContext
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.work import Run, effect


def steps(count: int, context: TaskContext) -> int:
    return sum(len(context.step(f"work-{number}", effect)) for number in range(count))


@asynccontextmanager
async def contender(backend: str, url: str, width: int) -> AsyncIterator[Run]:
    with psycopg.connect(url) as connection:
        connection.execute(BUNDLED_SCHEMA_SQL)
    idle: SimpleQueue[Absurd] = SimpleQueue()

    def spawn_and_work(count: int) -> int:
        client = idle.get()
        try:
            task = client.spawn("steps", count)
            client.work_batch()
            return client.fetch_task_result(task["task_id"]).result
        finally:
            idle.put(client)

    with ExitStack() as stack:
        for number in range(width):
            client = stack.enter_context(closing(Absurd(url, queue_name=f"bench_{number}")))
            client.create_queue()
            client.register_task("steps")(steps)
            idle.put(client)
        threads = stack.enter_context(ThreadPoolExecutor(width))

        async def run(count: int) -> int:
            return await asyncio.wrap_future(threads.submit(spawn_and_work, count))

        yield run
