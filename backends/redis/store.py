"""Each operation of a `Store` as a call of a script in lua/."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import orjson

from backends import paging
from backends.redis import durability, scripts, wire
from backends.redis.client import Client
from backends.redis.errors import translate
from backends.redis.listener import Listener
from backends.redis.options import CONNECT_SECONDS, Options
from backends.redis.scripts import Script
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
    Chunk,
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

logger = logging.getLogger("durable_world")


class RedisStore(Store):
    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options

    async def open(self, namespace: str, hints: Hints) -> None:
        # The braces put all the namespace's keys in one slot of a cluster.
        prefix = f"durable_world:{{{namespace}}}:"
        self._names_key = f"{prefix}names".encode()
        self._client = Client(self._options)
        self._listener = Listener(self._client, f"{prefix}hints", hints)
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self.close)
            await self._check_server()
            while destruction := await self._run(scripts.OPEN, {}):
                await self._sweep(destruction.decode())
            await self._listener.start()
            on_failure.pop_all()

    async def _check_server(self) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                # On a cluster this leads to the node whose settings count.
                await self._client.ask([b"EXISTS", self._names_key])
        except TimeoutError as error:
            raise translate(error, self.location) from None
        settings = await durability.read_settings(self._client)
        durability.check(
            settings,
            self.location,
            allow_eviction=self._options.allow_eviction,
            allow_data_loss=self._options.allow_data_loss,
        )

    async def close(self) -> None:
        try:
            await self._listener.close()
        finally:
            await self._client.close()

    async def destroy(self) -> None:
        destruction = secrets.token_hex(8)
        await self._run(scripts.CONDEMN, {"destruction": destruction})
        await self._sweep(destruction)

    async def _sweep(self, destruction: str) -> None:
        request = {"destruction": destruction, "cursor": "0"}
        while (cursor := await self._run(scripts.SWEEP, request)) != b"0":
            request["cursor"] = cursor.decode()

    async def warnings(self) -> Sequence[str]:
        return durability.risks(await durability.read_settings(self._client))

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        uids = [secrets.token_hex(16) for _ in group]
        reply = await self._run(
            scripts.CREATE,
            list(map(wire.create_request, group, uids)),
            list({topic for new in group for topic in create_topics(new)}),
            [new.message.payload for new in group if new.message],
        )
        return list(map(self._created, orjson.loads(reply), uids))

    def _created(self, outcome: str | list[Any], uid: str) -> Created | WorldError:
        if isinstance(outcome, str):
            return wire.refusal(outcome, self.location)
        run = wire.run_from(outcome)
        if run.uid != uid:
            return Created(run, new=False)
        return Created(run, new=True, lease=Lease(uid, run.token) if run.held else None)

    async def get(self, id: str) -> Run | None:
        return await self._one_run(scripts.GET, {"id": id})

    async def get_by_uid(self, uid: str) -> Run | None:
        return await self._one_run(scripts.GET, {"uid": uid})

    async def list_runs(self, query: RunQuery) -> RunPage:
        last = paging.cursor_ordinal(query)
        matches: list[tuple[int, Run]] = []
        while True:
            request = wire.list_request(query, last, wanted=query.limit + 1 - len(matches))
            last, *found = orjson.loads(await self._run(scripts.LIST, request))
            matches += ((number, wire.run_from(fields)) for number, fields in found)
            if not last:
                return paging.page(query, matches)

    async def delete(self, uid: str) -> None:
        while await self._run(scripts.DELETE, {"uid": uid}, change_topics(uid)):
            pass

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        requests, topics, entries = [], [], []
        for batch in group:
            requests.append(wire.append_request(batch))
            topics += append_topics(batch)
            entries += wire.entries(batch.lease, batch.payloads)
        return self._refusals(await self._run(scripts.APPEND, requests, topics, entries))

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        entries, _ = await self._read(scripts.READ_EVENTS, {"uid": uid}, after, limit)
        return [
            Event(seq, *wire.token_and_payload(entry))
            for seq, entry in enumerate(entries, after + 1)
        ]

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        requests, topics, entries = [], [], []
        for write in group:
            details = {"name": write.name, "after": write.after, "count": len(write.payloads)}
            requests.append(wire.lease_request(write.lease) | details)
            topics += change_topics(write.lease.uid)
            entries += wire.entries(write.lease, write.payloads)
        return self._refusals(await self._run(scripts.WRITE, requests, topics, entries))

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        entries, ended = await self._read(
            scripts.READ_STREAM, {"uid": uid, "name": name}, after, limit
        )
        return ChunkPage(
            [
                Chunk(at, *wire.token_and_payload(entry))
                for at, entry in enumerate(entries, after + 1)
            ],
            ended,
        )

    async def close_stream(self, lease: Lease, name: str) -> None:
        await self._run(
            scripts.CLOSE_STREAM,
            wire.lease_request(lease) | {"name": name},
            change_topics(lease.uid),
        )

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await self._run(
            scripts.DROP_STREAM,
            wire.lease_request(lease) | {"name": name},
            change_topics(lease.uid),
        )

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        request = {"uid": uid, "key": message.key, "digest": message.digest}
        position, stored = await self._run(
            scripts.SEND, request, send_topics(uid), [message.payload]
        )
        return Receipt(position, wire.key_and_digest(stored)[1])

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        messages, _ = await self._read(scripts.READ_INBOX, {"uid": uid}, after, limit)
        return [
            Message(position, *wire.key_and_digest(stored), payload)
            for position, (stored, payload) in enumerate(messages, after + 1)
        ]

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        request = {"definitions": definitions, "limit": limit, "lease_ms": lease_ms}
        claims = []
        for outcome in orjson.loads(await self._run(scripts.CLAIM, request))[1:]:
            if isinstance(outcome, str):
                logger.error(
                    "A due run was taken out of the queue. %s", wire.refusal(outcome, self.location)
                )
            else:
                claims.append(_claim_of(wire.run_from(outcome)))
        return claims

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        run = await self._one_run(scripts.CLAIM_RUN, {"id": id, "lease_ms": lease_ms})
        return None if run is None else _claim_of(run)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        reply = await self._run(
            scripts.RENEW, {"leases": list(map(wire.lease_request, leases)), "lease_ms": lease_ms}
        )
        return [None if length is False else length for length in orjson.loads(reply)]

    async def release(self, lease: Lease, release: Release) -> None:
        request = wire.lease_request(lease) | {"release": wire.release_request(release)}
        await self._run(scripts.RELEASE, request, release_topics(release))

    async def _run(
        self,
        script: Script,
        request: object,
        topics: Sequence[str] = (),
        payloads: Sequence[bytes] = (),
    ) -> Any:
        """The script's reply. Raises its refusal."""
        hint = self._listener.message(topics)
        command = [
            b"EVALSHA",
            script.digest,
            b"1",
            self._names_key,
            orjson.dumps(request),
            hint,
            *payloads,
        ]
        reply = await self._client.ask(command, script.source)
        if isinstance(reply, bytes) and reply.startswith(b"!"):
            raise wire.refusal(reply.decode(), self.location)
        return reply

    async def _one_run(self, script: Script, request: wire.Request) -> Run | None:
        fields = orjson.loads(await self._run(script, request))
        return wire.run_from(fields) if fields else None

    async def _read(
        self, script: Script, request: wire.Request, after: int, limit: int
    ) -> tuple[list[Any], bool]:
        """The next `limit` items, and whether they end a closed stream.

        Large ones take several calls.
        """
        items: list[Any] = []
        while True:
            rest = {"after": after + len(items), "limit": limit - len(items)}
            length, closed, some = await self._run(script, request | rest)
            items += some
            if after + len(items) >= length:
                return items, bool(closed)
            if len(items) == limit:
                return items, False

    def _refusals(self, reply: bytes) -> list[WorldError | None]:
        return [
            wire.refusal(outcome, self.location) if outcome else None
            for outcome in orjson.loads(reply)
        ]


def _claim_of(run: Run) -> Claim:
    return Claim(run, Lease(run.uid, run.token))
