"""Each operation of a `Store` as a call of a script in lua/."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import orjson

from backends import paging, refusals
from backends.redis import scripts
from backends.redis.client import Options
from backends.redis.layout import Fields
from backends.redis.opening import open_layout
from backends.redis.scripts import Call, Creation, Script
from backends.redis.spread import Spread
from backends.store import Store, StreamWrite, change_topics, release_topics, send_topics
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

_uid_of_write = attrgetter("lease.uid")


class RedisStore(Store):
    """A `Store` in the keys of one Redis namespace.

    Each write, and each group of writes to one slot, is one call of a Lua script, which Redis runs
    atomically. Work that could keep the server busy for long is split over several calls.
    """

    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options

    async def open(self, namespace: str, hints: Hints) -> None:
        self._layout = await open_layout(self._options, namespace, hints)

    @property
    def is_spread(self) -> bool:
        return isinstance(self._layout, Spread)

    def lane_of(self, uid: str) -> Hashable:
        """Return a value that is equal for the runs whose writes can share a round trip."""
        return self._layout.lane_of(uid)

    async def close(self) -> None:
        await self._layout.close()

    async def destroy(self) -> None:
        await self._layout.destroy()

    async def scrub(self) -> None:
        await self._layout.scrub()

    async def warnings(self) -> Sequence[str]:
        return await self._layout.warnings()

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        return [self._created(*each) for each in await self._layout.create(group)]

    def _created(
        self, creation: Creation, outcome: Fields | str | WorldError
    ) -> Created | WorldError:
        if isinstance(outcome, WorldError):
            return outcome
        if isinstance(outcome, str):
            return scripts.refusal(outcome, self.location)
        run = scripts.run_from(outcome)
        if run.uid != creation.uid:
            return Created(run, new=False)
        if run.held:
            return Created(run, new=True, lease=Lease(run.uid, run.token))
        return Created(run, new=True)

    async def get(self, id: str) -> Run | None:
        return await self._one_run(scripts.GET, {"id": id})

    async def get_by_uid(self, uid: str) -> Run | None:
        run = await self._one_run(scripts.GET, {"uid": uid})
        if run is not None and run.deleted and not await self._layout.is_needed(uid):
            return None
        return run

    async def list_runs(self, query: RunQuery) -> RunPage:
        runs: list[tuple[int, Run]] = []
        unreadable: dict[str, str] = {}
        last = paging.cursor_ordinal(query)
        # A damaged run takes the place of a match, so one request may not fill the page.
        while len(runs) <= query.limit:
            matches = await self._layout.matches(query, last)
            for number, found in matches:
                last = number
                if isinstance(found, dict):
                    unreadable[found["uid"]] = str(scripts.refusal(found["refusal"], self.location))
                    logger.warning("Not listed: %s", unreadable[found["uid"]])
                else:
                    runs.append((number, scripts.run_from(found)))
            if len(matches) <= query.limit:
                break
        return replace(paging.page(query, runs), unreadable=unreadable)

    async def delete(self, uid: str) -> None:
        await self._layout.delete(uid)

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        outcomes = await self._layout.call_for_each(scripts.append_call, group, _uid_of_write)
        return list(map(self._refusal, outcomes))

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        entries, _ = await self._read(scripts.READ_EVENTS, {"uid": uid}, after, limit)
        return [
            Event(seq, *scripts.token_and_payload(entry))
            for seq, entry in enumerate(entries, after + 1)
        ]

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        outcomes = await self._layout.call_for_each(scripts.write_call, group, _uid_of_write)
        return list(map(self._refusal, outcomes))

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        entries, ended = await self._read(
            scripts.READ_STREAM, {"uid": uid, "name": name}, after, limit
        )
        chunks = [
            Chunk(position, *scripts.token_and_payload(entry))
            for position, entry in enumerate(entries, after + 1)
        ]
        return ChunkPage(chunks, ended)

    async def close_stream(self, lease: Lease, name: str) -> None:
        request = scripts.lease_request(lease) | {"name": name}
        await self._run(scripts.CLOSE_STREAM, request, change_topics(lease.uid))

    async def drop_stream(self, lease: Lease, name: str) -> None:
        request = scripts.lease_request(lease) | {"name": name}
        await self._run(scripts.DROP_STREAM, request, change_topics(lease.uid))

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        request = {"uid": uid, "key": message.key, "digest": message.digest}
        position, stored = await self._run(
            scripts.SEND, request, send_topics(uid), [message.payload]
        )
        return Receipt(position, scripts.key_and_digest(stored)[1])

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        messages, _ = await self._read(scripts.READ_INBOX, {"uid": uid}, after, limit)
        return [
            Message(position, *scripts.key_and_digest(stored), payload)
            for position, (stored, payload) in enumerate(messages, after + 1)
        ]

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        claims = []
        for outcome in await self._layout.claim(definitions, limit, lease_ms):
            if isinstance(outcome, str):
                logger.error(
                    "A due run was taken out of the queue. %s",
                    scripts.refusal(outcome, self.location),
                )
            else:
                claims.append(_claim_of(scripts.run_from(outcome)))
        return claims

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        run = await self._one_run(scripts.CLAIM_RUN, {"id": id, "lease_ms": lease_ms})
        if run is None:
            return None
        return _claim_of(run)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        call_of = partial(scripts.renew_call, lease_ms)
        outcomes = await self._layout.call_for_each(call_of, leases, attrgetter("uid"))
        # A lease on a shard that is down is not lost, so only an error can answer for it. The
        # leases on the other shards are renewed even so.
        lengths = map(scripts.checked, outcomes)
        # A Lua array cannot hold nil, so the script gives false for a lost lease.
        return [None if length is False else length for length in lengths]

    async def release(self, lease: Lease, release: Release) -> None:
        request = scripts.lease_request(lease) | {"release": scripts.release_request(release)}
        await self._run(scripts.RELEASE, request, release_topics(release))

    async def _run(
        self,
        script: Script,
        request: scripts.Request,
        topics: Sequence[str] = (),
        payloads: Sequence[bytes] = (),
    ) -> Any:
        """Call a script about one run, and return its reply or raise its refusal."""
        return await self._layout.call(Call(script, request, topics, payloads))

    async def _one_run(self, script: Script, request: scripts.Request) -> Run | None:
        fields = orjson.loads(await self._run(script, request))
        if not fields:
            return None
        return scripts.run_from(fields)

    async def _read(
        self, script: Script, request: scripts.Request, after: int, limit: int
    ) -> tuple[list[Any], bool]:
        """Return the next `limit` items, and whether they end a closed stream.

        A script stops early once it has read a few MiB, so large items take several calls.
        """
        items: list[Any] = []
        while True:
            rest = {"after": after + len(items), "limit": limit - len(items)}
            length, closed, some, is_deleted = await self._run(script, request | rest)
            if is_deleted and not await self._layout.is_needed(request["uid"]):
                raise refusals.no_run(request["uid"])
            items += some
            if after + len(items) >= length:
                return items, bool(closed)
            if len(items) == limit:
                return items, False

    def _refusal(self, outcome: str | WorldError | Literal[False]) -> WorldError | None:
        if not outcome:
            return None
        if isinstance(outcome, WorldError):
            return outcome
        return scripts.refusal(outcome, self.location)


def _claim_of(run: Run) -> Claim:
    return Claim(run, Lease(run.uid, run.token))
