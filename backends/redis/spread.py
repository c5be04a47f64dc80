"""The layout of a namespace that is spread over the shards of a cluster.

Each partition is laid out like a namespace in one slot, and holds its runs whole. So a write to a
run is still one script on one shard. This module has what takes more than one partition.
"""

import asyncio
import copy
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import orjson

from backends.redis import scripts
from backends.redis.client import Options
from backends.redis.forks import Forks
from backends.redis.layout import (
    CreateOutcome,
    Fields,
    Layout,
    Match,
    Member,
    scrub_leftovers,
    sweep,
)
from backends.redis.partitions import Partitions
from backends.redis.scripts import Call, Creation, checked
from backends.redis.shards import Shards
from world import Hints, NewRun, RunQuery, WorldError

_OVERTAKEN = "overtaken"
"""The outcome of a fork whose number was ruled out while it was on its way."""


class Spread(Layout):
    """A namespace in a fixed number of partitions, each in a slot of its own."""

    def __init__(
        self, options: Options, partitions: Partitions, generation: int, hints: Hints
    ) -> None:
        self._partitions = partitions
        self._generation = {"generation": generation}
        self._shards = Shards(options, hints)
        self._forks = Forks(self._shards, partitions)

    # The namespace

    async def connect(self) -> None:
        await self._shards.open([self._partitions.home, *self._partitions.keys])

    async def listen(self) -> None:
        await self._shards.listen()

    async def close(self) -> None:
        await self._shards.close()

    async def make(self) -> None:
        """Make the partitions, and then mark the namespace as ready. Many may do so at once."""
        has_runs = any(await _all(map(self._make_partition, self._partitions.keys)))
        await self._call_home(scripts.FINISH_MAKING, has_runs=has_runs)

    async def _make_partition(self, key: bytes) -> bool:
        """Return whether the partition has runs already."""
        send = partial(self._shards.call, key)
        while True:
            found = orjson.loads(await send(Call(scripts.MAKE_PARTITION, self._generation)))
            if "destruction" not in found:
                return bool(found["has_runs"])
            await sweep(send, found["destruction"])

    async def destroy(self) -> None:
        await self._call_home(scripts.CONDEMN)
        await _all(map(self._destroy_partition, self._partitions.keys))
        await self._call_home(scripts.REMOVE_RECORD)

    async def _destroy_partition(self, key: bytes) -> None:
        send = partial(self._shards.call, key)
        destruction = str(self._generation["generation"])
        await send(Call(scripts.BEGIN_DESTROY, self._generation | {"destruction": destruction}))
        await sweep(send, destruction)

    async def scrub(self) -> None:
        for key in self._partitions.keys:
            await self._forks.scrub(key)
        for key in self._partitions.keys:
            await scrub_leftovers(partial(self._shards.call, key))

    async def warnings(self) -> Sequence[str]:
        return await self._shards.warnings()

    async def _call_home(self, script: scripts.Script, **request: object) -> Any:
        call = Call(script, request | self._generation)
        return await self._shards.call(self._partitions.home, call)

    # Runs

    def lane_of(self, uid: str) -> Hashable:
        return self._shards.holder_of(self._partitions.of_uid(uid))

    async def call(self, call: Call) -> Any:
        if "uid" in call.request:
            return await self._shards.call(self._partitions.of_uid(call.request["uid"]), call)
        return await self._shards.call(self._partitions.of_id(call.request["id"]), call)

    async def call_for_each(
        self,
        call_of: Callable[[Sequence[Member]], Call],
        group: Sequence[Member],
        uid_of: Callable[[Member], str],
    ) -> list[Any]:
        places_by_key: dict[bytes, list[int]] = defaultdict(list)
        for place, member in enumerate(group):
            places_by_key[self._partitions.of_uid(uid_of(member))].append(place)
        calls = [
            (key, call_of([group[place] for place in places]))
            for key, places in places_by_key.items()
        ]
        replies = await self._shards.call_all(calls)
        outcomes: list[Any] = [None] * len(group)
        for places, reply in zip(places_by_key.values(), replies, strict=True):
            if isinstance(reply, WorldError):
                # One instance raised in many tasks would collect all their tracebacks.
                some = [copy.copy(reply) for _ in places]
            else:
                some = orjson.loads(reply)
            for place, outcome in zip(places, some, strict=True):
                outcomes[place] = outcome
        return outcomes

    async def delete(self, uid: str) -> None:
        await self._forks.delete(uid)

    async def is_needed(self, uid: str) -> bool:
        return await self._forks.is_needed(uid)

    # Creating

    async def create(self, group: Sequence[NewRun]) -> Sequence[CreateOutcome]:
        # The shards' clocks may differ, so only one counter can give the order of creation.
        first = await self._call_home(scripts.TAKE_NUMBERS, count=len(group))
        creations = [
            Creation(new, self._partitions.new_uid(new.id), number)
            for number, new in enumerate(group, first)
        ]
        forks = [creation for creation in creations if creation.new.parent is not None]
        unpinned = await asyncio.gather(*map(self._pin, forks))
        outcomes = {each[0].uid: each for each in unpinned if each is not None}
        ready = [creation for creation in creations if creation.uid not in outcomes]
        replies = await self.call_for_each(scripts.create_call, ready, attrgetter("uid"))
        for creation, reply in zip(ready, replies, strict=True):
            outcomes[creation.uid] = creation, reply
            if creation.new.parent is not None:
                outcomes[creation.uid] = await self._conclude_fork(creation, reply)
        return [outcomes[creation.uid] for creation in creations]

    async def _pin(self, fork: Creation) -> CreateOutcome | None:
        """Pin a fork's parent. Return the fork's outcome if that fails, and otherwise None."""
        try:
            await self._forks.pin(fork)
        except WorldError as refusal:
            # A run that has the id is the answer, whatever is wrong with the parent.
            try:
                taken = orjson.loads(await self.call(Call(scripts.GET, {"id": fork.new.id})))
            except WorldError as failure:
                return fork, failure
            return fork, taken or refusal
        return None

    async def _conclude_fork(self, fork: Creation, reply: Any) -> CreateOutcome:
        """Return the outcome of a pinned fork, and unpin it if it was not created."""
        # After a failure the fork may exist, so its pin must stay.
        if isinstance(reply, WorldError):
            return fork, reply
        if isinstance(reply, list) and scripts.run_from(reply).uid == fork.uid:
            return fork, reply
        await self._forks.unpin(fork)
        if reply != _OVERTAKEN:
            return fork, reply
        try:
            [outcome] = await self.create([fork.new])
        except WorldError as failure:
            return fork, failure
        return outcome

    # Listing

    async def matches(self, query: RunQuery, last: int | None) -> list[Match]:
        """Merge the partitions' matches. Each is asked for its share, and again if it has more."""
        wanted = query.limit + 1
        share = min(math.ceil(1.25 * wanted / len(self._partitions.keys)) + 1, wanted)
        sign = 1
        if query.newest_first:
            sign = -1
        matches: list[Match] = []
        looked_up_to = dict.fromkeys(self._partitions.keys, last)
        while looked_up_to:
            calls = [
                (key, scripts.list_call(query, number, share))
                for key, number in looked_up_to.items()
            ]
            unfinished = {}
            for key, reply in zip(looked_up_to, await self._shards.call_all(calls), strict=True):
                number, *found = orjson.loads(checked(reply))
                matches += found
                if number:
                    unfinished[key] = number
            matches.sort(key=lambda match: sign * match[0])
            del matches[wanted:]
            end = math.inf
            if len(matches) == wanted:
                end = sign * matches[-1][0]
            looked_up_to = {
                key: number for key, number in unfinished.items() if sign * number < end
            }
            share = min(2 * share, wanted)
        return matches

    # Claiming

    async def claim(
        self, definitions: Sequence[str], limit: int, lease_ms: int
    ) -> list[Fields | str]:
        """Ask all partitions what is due, and then claim from those that have the longest due.

        A partition that fails is left out. Its error is raised only if nothing was leased, since
        the caller must not take that to mean that nothing is due.
        """
        outcomes: list[Fields | str] = []
        failures: dict[bytes, WorldError] = {}
        wanted = limit
        while wanted:
            due = await self._peek(definitions, wanted, failures)
            counts = Counter(key for _, key in due[:wanted])
            calls = {
                key: scripts.claim_call(definitions, count, lease_ms)
                for key, count in counts.items()
            }
            for reply in (await self._call_each(calls, failures)).values():
                outcomes += orjson.loads(reply)[1:]
            has_seen_all = len(due) < wanted
            wanted = limit - sum(isinstance(outcome, list) for outcome in outcomes)
            if has_seen_all:
                break
        if failures and not outcomes:
            raise next(iter(failures.values()))
        return outcomes

    async def _peek(
        self, definitions: Sequence[str], limit: int, failures: dict[bytes, WorldError]
    ) -> list[tuple[int, bytes]]:
        """Return the due time and the partition of up to `limit` runs of each, oldest first."""
        call = Call(scripts.PEEK, {"definitions": definitions, "limit": limit})
        calls = {key: call for key in self._partitions.keys if key not in failures}
        replies = await self._call_each(calls, failures)
        return sorted((time, key) for key, times in replies.items() for time in times)

    async def _call_each(
        self, calls: dict[bytes, Call], failures: dict[bytes, WorldError]
    ) -> dict[bytes, Any]:
        """Return the replies of the partitions that answer, and add the others to `failures`."""
        replies = {}
        for key, reply in zip(calls, await self._shards.call_all(list(calls.items())), strict=True):
            if isinstance(reply, WorldError):
                failures[key] = reply
            else:
                replies[key] = reply
        return replies


async def _all(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Return the results of steps that run at once. If one fails, raise once all have ended."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
