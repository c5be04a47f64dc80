"""The layout of a namespace that has all its keys in one slot."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import orjson

from backends.redis import durability, scripts
from backends.redis.client import Client, Command, Options, RedisListener
from backends.redis.layout import (
    CreateOutcome,
    Fields,
    Layout,
    Match,
    Member,
    scrub_leftovers,
    sweep,
)
from backends.redis.partitions import channel_of, names_key
from backends.redis.scripts import Call, Creation
from backends.store import change_topics
from world import Hints, NewRun, RunQuery


class OneSlot(Layout):
    """A namespace on a single server, or in one slot of a cluster. One script sees all of it."""

    def __init__(self, options: Options, namespace: str, hints: Hints) -> None:
        self.key = names_key(namespace)
        self.client = Client(options)
        self._listener = RedisListener(self.client, "SUBSCRIBE", [channel_of(self.key)], hints)

    async def listen(self) -> None:
        self._listener.start()
        await self._listener.first_attempt()

    async def close(self) -> None:
        try:
            await self._listener.close()
        finally:
            await self.client.close()

    async def call(self, call: Call) -> Any:
        words = call.words(self.key, self._listener.sender)
        reply = await self.client.execute(Command(words, call.script.source, call.script.writes))
        return scripts.checked(scripts.outcome_of(reply, self.client.location))

    async def call_for_each(
        self,
        call_of: Callable[[Sequence[Member]], Call],
        group: Sequence[Member],
        uid_of: Callable[[Member], str],
    ) -> list[Any]:
        outcomes: list[Any] = orjson.loads(await self.call(call_of(group)))
        return outcomes

    async def create(self, group: Sequence[NewRun]) -> Sequence[CreateOutcome]:
        creations = [Creation(new, secrets.token_hex(16)) for new in group]
        outcomes = orjson.loads(await self.call(scripts.create_call(creations)))
        return list(zip(creations, outcomes, strict=True))

    async def matches(self, query: RunQuery, last: int | None) -> list[Match]:
        matches: list[Match] = []
        while len(matches) <= query.limit:
            call = scripts.list_call(query, last, wanted=query.limit + 1 - len(matches))
            last, *found = orjson.loads(await self.call(call))
            matches += found
            if not last:
                break
        return matches

    async def claim(
        self, definitions: Sequence[str], limit: int, lease_ms: int
    ) -> list[Fields | str]:
        reply = await self.call(scripts.claim_call(definitions, limit, lease_ms))
        outcomes: list[Fields | str] = orjson.loads(reply)[1:]
        return outcomes

    async def delete(self, uid: str) -> None:
        # The script says whether it has more deleted ancestors to remove.
        while await self.call(Call(scripts.DELETE, {"uid": uid}, change_topics(uid))):
            pass

    async def is_needed(self, uid: str) -> bool:
        # The deletion of a run's last fork purges the run too.
        return True

    async def scrub(self) -> None:
        while await self.call(Call(scripts.PURGE_WAITING, {})):
            pass
        await scrub_leftovers(self.call)

    async def destroy(self) -> None:
        destruction = secrets.token_hex(8)
        await self.call(Call(scripts.BEGIN_DESTROY, {"destruction": destruction}))
        await sweep(self.call, destruction)

    async def warnings(self) -> Sequence[str]:
        return durability.risks(await durability.read_settings(self.client))
