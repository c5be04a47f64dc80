"""A group commit for each shard, so that a slow shard delays only the writes that go to it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence

from backends.group_commit import GroupCommit, Reply, Request
from backends.redis.store import RedisStore
from backends.store_world import StoreWorld
from world import WorldError


class Lanes(GroupCommit[Request, Reply]):
    """Passes each write to the group commit of its run's lane. Lanes commit independently."""

    def __init__(
        self,
        commit: Callable[[Sequence[Request]], Awaitable[Sequence[Reply | WorldError]]],
        lane_of: Callable[[str], Hashable],
    ) -> None:
        super().__init__(commit)
        self._lane_of = lane_of
        self._lanes: dict[Hashable, GroupCommit[Request, Reply]] = {}

    def submit(self, request: Request, run: str, size: int) -> asyncio.Future[Reply]:
        name = self._lane_of(run)
        if name not in self._lanes:
            self._lanes[name] = GroupCommit(self._commit)
        return self._lanes[name].submit(request, run, size)

    async def close(self) -> None:
        while self._lanes:
            _, lane = self._lanes.popitem()
            await lane.close()


class RedisWorld(StoreWorld):
    """A `StoreWorld` that commits events and chunks in lanes if its namespace is spread."""

    def __init__(self, store: RedisStore, namespace: str) -> None:
        super().__init__(store, namespace)
        self._redis = store

    async def open(self) -> None:
        await super().open()
        if self._redis.is_spread and not isinstance(self.events.group, Lanes):
            lane_of = self._redis.lane_of
            self.events.group = Lanes(lambda group: self.store.append(group), lane_of)
            self.streams.group = Lanes(lambda group: self.store.write(group), lane_of)
