"""The handle of one entity."""

from collections.abc import AsyncGenerator
from typing import Generic, TypeVar

from harness.client.handle import BaseHandle
from harness.durations import Duration
from harness.entities.definition import execute_command
from harness.entities.reading import EntityEvent, count_events, log_position, logs_of, read_events
from harness.entities.rules import EntityRules, Executed
from harness.runs.labels import ORIGINAL_ID
from harness.runs.storage import Storage
from harness.runs.views import Ancestor
from world import Invalid, Run
from world.limits import check_number

S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")


class EntityHandle(BaseHandle, Generic[S, E, C]):
    """The handle of one entity, as `Runtime.entity` returns it.

    Every seq here counts the entity's domain events, and is 0 before the first.
    """

    def __init__(self, storage: Storage, run: Run, rules: EntityRules) -> None:
        super().__init__(storage, run)
        self._rules = rules

    async def execute(
        self,
        command: C,
        *,
        key: str | None = None,
        expected_seq: int | None = None,
        timeout: Duration | None = None,
    ) -> Executed[E]:
        """Have a worker decide a command, and wait. Raises the `Refused` that `decide` raises.

        Args:
            command: What `decide` is given.
            key: A second command with the same key is not decided, and gets the first outcome.
            expected_seq: Raise `Conflict` unless the entity has exactly this many events.
            timeout: How long to wait. After a timeout the command may still be executed.
        """
        if expected_seq is not None:
            check_number("expected seq", expected_seq)
        if key is None:
            key = self._storage.ids()
        async with self._tracked.within(timeout):
            return await execute_command(self._tracked, self._rules, command, key, expected_seq)

    async def state(self, *, at: int | None = None) -> S:
        """Return the state now, or after the event `at`. This needs no worker."""
        run = await self._tracked.refresh()
        if at is None:
            state = await self._rules.read(self._storage, run)
        else:
            state = await self._rules.read(self._storage, *await self._locate(run, at))
            # The seq may be in the middle of one command's events.
            if state.seq < at:
                for found in await self.events(after=state.seq, limit=at - state.seq):
                    state.value = self._rules.evolve(state.value, found.event)
        value: S = state.value
        return value

    async def seq(self) -> int:
        """Return the seq of the latest event. With `state(at=seq)` it gives an `expected_seq`."""
        run = await self._tracked.refresh()
        return await count_events(self._storage, run, run.last_seq)

    async def events(self, *, after: int = 0, limit: int | None = None) -> list[EntityEvent[E]]:
        """Return the domain events past `after`, including those that a fork inherits."""
        check_number("seq to read after", after)
        check_number("limit", limit or 0)
        run = await self._tracked.refresh()
        found: list[EntityEvent[E]] = []
        async for each in read_events(self._storage, run, self._rules.events, after):
            if len(found) == limit:
                break
            found.append(each)
        return found

    async def follow(self, *, after: int = 0) -> AsyncGenerator[EntityEvent[E], None]:
        """Yield the events past `after`, and then each new one as it is stored.

        Raises `NotFound` once the entity is deleted.
        """
        check_number("seq to read after", after)
        seen = -1
        with self._storage.watch(self._tracked.run) as changes:
            while True:
                run = await self._tracked.refresh()
                if run.last_seq > seen:
                    seen = run.last_seq
                    async for each in read_events(self._storage, run, self._rules.events, after):
                        after = each.seq
                        yield each
                await changes.wait()

    async def fork(
        self, *, at: int | None = None, id: str | None = None
    ) -> "EntityHandle[S, E, C]":
        """Return a new entity with this one's events up to `at`, or all. Nothing is copied."""
        position = None
        if at is not None:
            run = await self._tracked.refresh()
            found, position = await self._locate(run, at)
            if found.uid != run.uid or await count_events(self._storage, run, position) != at:
                raise Invalid(
                    f"Seq {at} of {self.id!r} is inherited, or is in the middle of one command's "
                    "events."
                )
        return EntityHandle(self._storage, await self._fork(position, id, None, at), self._rules)

    async def ancestry(self) -> list[Ancestor]:
        """Return the entities that this one was forked from, parent first."""
        *above, _ = await logs_of(self._storage, await self._tracked.refresh())
        return [
            Ancestor(
                run.labels.get(ORIGINAL_ID, run.id), await count_events(self._storage, run, end)
            )
            for run, end in reversed(above)
        ]

    async def _locate(self, run: Run, seq: int) -> tuple[Run, int]:
        """Return the log, and the latest place in it, where the entity has at most `seq` events."""
        storage = self._storage
        check_number("seq", seq, 0, await count_events(storage, run, run.last_seq))
        logs = await logs_of(storage, run)
        while len(logs) > 1 and await count_events(storage, *logs[-2]) > seq:
            logs.pop()
        log, until = logs[-1]
        return log, await log_position(storage, log, until, seq)
