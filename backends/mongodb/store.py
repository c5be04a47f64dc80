"""A `Store` of this package's parts.

It needs no transaction, so a standalone server serves as a replica set does.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack

from backends.durability import require_durable
from backends.mongodb import (
    creation,
    deletion,
    durability,
    events,
    inbox,
    queue,
    records,
    schema,
    streams,
)
from backends.mongodb.connection import connect
from backends.mongodb.documents import READABLE
from backends.mongodb.options import Options
from backends.mongodb.relay import Relay
from backends.mongodb.requests import Requests, end
from backends.mongodb.space import Space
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
    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options

    async def open(self, namespace: str, hints: Hints) -> None:
        requests = Requests(self.location, self._options.timeout)
        async with AsyncExitStack() as stack:
            self._space = Space(await connect(self._options, requests, stack), requests, namespace)
            risks = await self.warnings()
            require_durable(risks, self.location, allow_data_loss=self._options.allow_data_loss)
            await schema.migrate(self._space)
            self._relay = Relay(self._space, hints)
            self._relay.start()
            stack.push_async_callback(self._relay.close)
            sweeper = asyncio.create_task(
                deletion.keep_sweeping(self._space), name="durable-world mongodb sweep"
            )
            stack.push_async_callback(end, [sweeper])
            self._opened = stack.pop_all()

    async def close(self) -> None:
        await self._opened.aclose()

    async def destroy(self) -> None:
        await schema.destroy(self._space)

    async def warnings(self) -> Sequence[str]:
        return await durability.warnings(self._space)

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        outcomes = await creation.create(self._space, group)
        self._relay.tell(topic for new in group for topic in create_topics(new))
        return outcomes

    async def get(self, id: str) -> Run | None:
        return await records.get(self._space, records.with_id(self._space, id))

    async def get_by_uid(self, uid: str) -> Run | None:
        return await records.get(self._space, {"_id": self._space.key(uid), "state": READABLE})

    async def list_runs(self, query: RunQuery) -> RunPage:
        return await records.list_runs(self._space, query)

    async def delete(self, uid: str) -> None:
        await deletion.delete(self._space, uid)
        self._relay.tell(change_topics(uid))

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        outcomes = await events.append(self._space, group)
        self._relay.tell(topic for batch in group for topic in append_topics(batch))
        return outcomes

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        return await events.read(self._space, uid, after, limit)

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        outcomes = await streams.write(self._space, group)
        self._relay.tell(topic for write in group for topic in change_topics(write.lease.uid))
        return outcomes

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        return await streams.read(self._space, uid, name, after, limit)

    async def close_stream(self, lease: Lease, name: str) -> None:
        await streams.close(self._space, lease, name)
        self._relay.tell(change_topics(lease.uid))

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await streams.drop(self._space, lease, name)
        self._relay.tell(change_topics(lease.uid))

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        receipt = await inbox.send(self._space, uid, message)
        self._relay.tell(send_topics(uid))
        return receipt

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        return await inbox.read(self._space, uid, after, limit)

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        return await queue.claim(self._space, definitions, limit, lease_ms)

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        return await queue.claim_run(self._space, id, lease_ms)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        return await queue.renew(self._space, leases, lease_ms)

    async def release(self, lease: Lease, release: Release) -> None:
        await queue.release(self._space, lease, release)
        self._relay.tell(release_topics(release))
