"""The part of a World that differs between databases.

`StoreWorld` makes a World of a `Store`, and adds what all of them share: checks of arguments, group
commit, recognising a repeated append, and hints within the process. Each method here keeps the
rules of the `world.contract` method that it serves, gets checked arguments, and raises the
contract's errors only.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from world import (
    DUE,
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
    inbox_topic,
    run_topic,
)


@dataclass(frozen=True, slots=True)
class StreamWrite:
    lease: Lease
    name: str
    after: int
    payloads: Sequence[bytes]


class Store(ABC):
    """`create`, `append` and `write` take a group, which should share one round trip and one sync.

    They return an outcome for each member, in order, and raise only when the whole group's fate is
    unknown. No two members of a group name the same run. A repeated append needs no care: refuse it
    like any stale one.
    """

    persistent: bool = True

    location: str
    """Where the data is, for people, with no password or token."""

    @abstractmethod
    async def open(self, namespace: str, hints: Hints) -> None:
        """Connect and migrate, leaving nothing open on failure.

        Publish other processes' hints to `hints`, if you can.

        The `*_topics` functions of this module say which hints each write should give.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def destroy(self) -> None: ...

    async def warnings(self) -> Sequence[str]:
        return ()

    @abstractmethod
    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        """New runs list in the order of the group."""

    @abstractmethod
    async def get(self, id: str) -> Run | None: ...

    @abstractmethod
    async def get_by_uid(self, uid: str) -> Run | None: ...

    @abstractmethod
    async def list_runs(self, query: RunQuery) -> RunPage: ...

    @abstractmethod
    async def delete(self, uid: str) -> None: ...

    @abstractmethod
    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]: ...

    @abstractmethod
    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]: ...

    @abstractmethod
    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]: ...

    @abstractmethod
    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage: ...

    @abstractmethod
    async def close_stream(self, lease: Lease, name: str) -> None: ...

    @abstractmethod
    async def drop_stream(self, lease: Lease, name: str) -> None: ...

    @abstractmethod
    async def send(self, uid: str, message: NewMessage) -> Receipt: ...

    @abstractmethod
    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]: ...

    @abstractmethod
    async def claim(
        self, definitions: Sequence[str], limit: int, lease_ms: int
    ) -> Sequence[Claim]: ...

    @abstractmethod
    async def claim_run(self, id: str, lease_ms: int) -> Claim | None: ...

    @abstractmethod
    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        """`leases` may name one run twice, under an old token and a new one."""

    @abstractmethod
    async def release(self, lease: Lease, release: Release) -> None: ...


def create_topics(new: NewRun) -> list[str]:
    return [DUE] if new.message is not None and new.lease_ms is None else []


def release_topics(release: Release | None) -> list[str]:
    """A release that a late message overrides gives no hint: that message's own reached the holder."""
    return [DUE] if release is not None and release.delay_ms == 0 else []


def append_topics(batch: Batch) -> list[str]:
    return (
        [run_topic(batch.lease.uid), *release_topics(batch.release)]
        if batch.hint
        else release_topics(batch.release)
    )


def send_topics(uid: str) -> list[str]:
    return [DUE, inbox_topic(uid)]


def change_topics(uid: str) -> list[str]:
    """For a write to a stream, its closing or dropping, and a deletion."""
    return [run_topic(uid)]
