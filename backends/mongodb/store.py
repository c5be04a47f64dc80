"""The `Store` for MongoDB, which passes each operation to its module and then sends its hints."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from backends.durability import require_durable
from backends.listener import cancel_and_wait
from backends.mongodb import listing, logs, queue, runs, schema, scrubbing
from backends.mongodb.client import Options, connect
from backends.mongodb.documents import READABLE
from backends.mongodb.listener import MongoListener
from backends.mongodb.namespace import Namespace
from backends.store import (
    Store,
    StreamWrite,
    append_topics,
    change_topics,
    create_topics,
    release_topics,
    send_topics,
)
from world import (
    Batch,
    ChunkPage,
    Claim,
    Created,
    Event,
    Hints,
    Lease,
    Message,
    NewMessage,
    NewRun,
    Receipt,
    Release,
    Run,
    RunPage,
    RunQuery,
    WorldError,
)


class MongoStore(Store):
    """A `Store` in a MongoDB database. While it is open, it also sweeps up after deleted runs."""

    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options

    async def open(self, namespace: str, hints: Hints) -> None:
        async with AsyncExitStack() as stack:
            database, requests, is_cluster = await connect(self._options, stack)
            self._namespace = Namespace(database, requests, namespace)
            risks = await self.warnings()
            require_durable(risks, self.location, allow_data_loss=self._options.allow_data_loss)
            await schema.migrate(self._namespace, is_cluster=is_cluster)
            self._listener = MongoListener(self._namespace, hints)
            self._listener.start()
            stack.push_async_callback(self._listener.close)
            sweeper = asyncio.create_task(
                runs.keep_sweeping(self._namespace), name="durable-world mongodb sweep"
            )
            indexer = asyncio.create_task(
                schema.finish_adding_indexes(self._namespace), name="durable-world mongodb indexes"
            )
            stack.push_async_callback(cancel_and_wait, [sweeper, indexer])
            self._opened = stack.pop_all()

    async def close(self) -> None:
        await self._opened.aclose()

    async def destroy(self) -> None:
        await self._namespace.destroy()

    async def scrub(self) -> None:
        await scrubbing.scrub(self._namespace)

    async def warnings(self) -> Sequence[str]:
        return await self._namespace.warnings()

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        outcomes = await runs.create(self._namespace, group)
        self._listener.notify(topic for new in group for topic in create_topics(new))
        return outcomes

    async def get(self, id: str) -> Run | None:
        return await runs.get(self._namespace, self._namespace.with_id(id))

    async def get_by_uid(self, uid: str) -> Run | None:
        return await runs.get(self._namespace, {"_id": self._namespace.key(uid), "state": READABLE})

    async def list_runs(self, query: RunQuery) -> RunPage:
        return await listing.list_runs(self._namespace, query)

    async def delete(self, uid: str) -> None:
        await runs.delete(self._namespace, uid)
        self._listener.notify(change_topics(uid))

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        outcomes = await logs.append(self._namespace, group)
        self._listener.notify(topic for batch in group for topic in append_topics(batch))
        return outcomes

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        return await logs.read_events(self._namespace, uid, after, limit)

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        outcomes = await logs.write_streams(self._namespace, group)
        self._listener.notify(topic for write in group for topic in change_topics(write.lease.uid))
        return outcomes

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        return await logs.read_stream(self._namespace, uid, name, after, limit)

    async def close_stream(self, lease: Lease, name: str) -> None:
        await logs.close_stream(self._namespace, lease, name)
        self._listener.notify(change_topics(lease.uid))

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await logs.drop_stream(self._namespace, lease, name)
        self._listener.notify(change_topics(lease.uid))

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        receipt = await queue.send(self._namespace, uid, message)
        self._listener.notify(send_topics(uid))
        return receipt

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        return await queue.read_inbox(self._namespace, uid, after, limit)

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        return await queue.claim(self._namespace, definitions, limit, lease_ms)

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        return await queue.claim_run(self._namespace, id, lease_ms)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        return await queue.renew(self._namespace, leases, lease_ms)

    async def release(self, lease: Lease, release: Release) -> None:
        await queue.release(self._namespace, lease, release)
        self._listener.notify(release_topics(release))
