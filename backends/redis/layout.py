"""`Layout`, the part of a store that differs between a namespace in one slot and a spread one."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, TypedDict, TypeVar

from backends.redis import scripts
from backends.redis.scripts import Call, Creation, Script
from world import NewRun, RunQuery, WorldError

Member = TypeVar("Member")

Caller = Callable[[Call], Awaitable[Any]]
"""Sends a call to one slot, and returns the reply or raises the refusal."""

Fields = list[Any]
"""A run's record, as `describe` in lua/common.lua gives it."""


class Unreadable(TypedDict):
    """What a listing has in place of the record of a damaged run."""

    uid: str
    refusal: str


Match = tuple[int, Fields | Unreadable]
"""A listed run, with its number in the order of creation."""

CreateOutcome = tuple[Creation, Fields | str | WorldError]
"""A creation with the run that has its id now, or with its refusal."""


class Layout(ABC):
    """Knows where the keys of an open namespace are, and sends each call of a script there."""

    @abstractmethod
    async def call(self, call: Call) -> Any:
        """Send a call whose request names one run, by `uid` or `id`. Raise its refusal."""

    @abstractmethod
    async def call_for_each(
        self,
        call_of: Callable[[Sequence[Member]], Call],
        group: Sequence[Member],
        uid_of: Callable[[Member], str],
    ) -> list[Any]:
        """Return the script's outcome for each member of a group.

        If only some members cannot be served, the outcome of those is a `WorldError`.
        """

    @abstractmethod
    async def create(self, group: Sequence[NewRun]) -> Sequence[CreateOutcome]:
        """Give each run a uid and try to create it."""

    @abstractmethod
    async def matches(self, query: RunQuery, last: int | None) -> list[Match]:
        """Return the next `query.limit + 1` matches past the number `last`. Damaged runs count."""

    @abstractmethod
    async def claim(
        self, definitions: Sequence[str], limit: int, lease_ms: int
    ) -> list[Fields | str]:
        """Return each run that was leased, and a refusal for each that left the queue damaged."""

    @abstractmethod
    async def delete(self, uid: str) -> None:
        """Delete a run, and purge what no fork needs any longer."""

    @abstractmethod
    async def is_needed(self, uid: str) -> bool:
        """Return whether an undeleted fork descends from a deleted run that is still stored."""

    @abstractmethod
    async def scrub(self) -> None: ...

    @abstractmethod
    async def destroy(self) -> None: ...

    @abstractmethod
    async def warnings(self) -> Sequence[str]: ...

    @abstractmethod
    async def close(self) -> None: ...

    def lane_of(self, uid: str) -> Hashable:
        """Return a value that is equal for the runs whose writes can share a round trip."""
        return None


async def sweep(send: Caller, destruction: str) -> None:
    """Remove the keys of a slot that is being destroyed, a few at a time."""
    await _scan(send, scripts.SWEEP, {"destruction": destruction})


async def scrub_leftovers(send: Caller) -> None:
    """Remove from one slot what a deletion could not find, or an earlier release left."""
    for section in ("label", "status"):
        await _scan(send, scripts.SCRUB_INDEX, {"section": section})
    await _scan(send, scripts.SCRUB_KEYS, {})


async def _scan(send: Caller, script: Script, request: scripts.Request) -> None:
    """Call a script with each cursor that it returns, from "0" until that comes again."""
    cursor = b"0"
    while True:
        cursor = await send(Call(script, request | {"cursor": cursor.decode()}))
        if cursor == b"0":
            return
