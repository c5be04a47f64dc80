"""The handle of a session."""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Literal

from harness.agent.agent import Agent
from harness.agent.content import pack_message
from harness.agent.fold import SESSION
from harness.agent.state import SessionState
from harness.client.handle import Handle
from harness.client.messages import inbox_key
from harness.client.turn import Turn
from harness.durations import Duration, instant
from harness.errors import Busy
from harness.host import Host
from harness.log.events import CancelRequested, Input
from harness.log.lineage import read_tail
from harness.log.patience import patiently
from harness.log.reader import last_entry, read_current
from harness.models import Image, Message, Usage
from harness.replay.program import stored_name
from harness.status import Status
from harness.workspace.files import Files
from harness.workspace.merging import Merged
from world import MAX_BATCH, MAX_NUMBER, Invalid, NotFound, Run
from world.limits import check_number


class Session(Handle):
    def __init__(self, host: Host, run: Run, agent: object = None) -> None:
        super().__init__(host, run)
        self._agent: Agent | None = (
            agent if isinstance(agent, Agent) else host.definitions.get(run.definition)
        )

    async def send(
        self,
        text: str,
        *,
        key: str | None = None,
        images: Iterable[Image] = (),
        when_busy: Literal["queue", "steer", "reject"] = "queue",
        delay: Duration | datetime | None = None,
    ) -> Turn:
        """Store a message, and return its turn. The same key is the same turn.

        If a turn is open, the message waits behind it, joins it before its next model call
        (`steer`), or raises `Busy`. With `delay`, a duration or a time, it is held back until then.
        """
        if when_busy not in ("queue", "steer", "reject") or (
            when_busy == "reject" and delay is not None
        ):
            raise Invalid(
                'when_busy= is "queue", "steer" or, for a message with no delay=, "reject".'
            )
        packed, pictures = pack_message(text, images)
        not_before = (
            0 if delay is None else round(instant("delay=", delay, self._host.clock()) * 1000)
        )
        if when_busy == "reject" and await self._open_ids(due_only=True):
            with suppress(NotFound):
                if key is not None and await self.turn(key):
                    return await self._begin(Input(key, packed, pictures))
            raise Busy(f"The session {self.id!r} has an open turn. Wait for it, or cancel it.")
        id = self._host.ids() if key is None else key
        return await self._begin(Input(id, packed, pictures, when_busy, not_before))

    async def turn(self, id: str) -> Turn:
        """An earlier turn, by its `id`, which is its key if it was sent with one.

        Raises `NotFound`.
        """
        key, run = inbox_key(Input.type, id), await self._refresh()
        for after in range(run.inbox_length // MAX_BATCH * MAX_BATCH, -1, -MAX_BATCH):
            for message in await patiently(partial(self._host.world.queue.inbox, run.uid, after)):
                if message.key == key:
                    return Turn(self, id, await self._before(id, message.position))
        raise NotFound(f"The session {self.id!r} has no turn {id!r}.")

    async def open_turns(self) -> list[Turn]:
        """The turn that is running and those that are queued, in order."""
        return [await self.turn(id) for id in await self._open_ids(due_only=False)]

    async def cancel(self, *, queued: bool = False) -> None:
        """Stop the running turn, or else the next that is due, with its sub-tasks.

        `queued` stops all that wait.
        """
        if queued:
            await self._send(self._host.ids(), CancelRequested(), None)
        elif ids := await self._open_ids(due_only=True):
            await Turn(self, ids[0], 0).cancel()

    async def messages(self, *, full: bool = False) -> list[Message]:
        """The transcript as the model gets it, or with `full` as if it had never been compacted."""
        if not full:
            return (await self._state()).transcript()
        run, state = await self._refresh(), SessionState(keeps_all=True)
        for record in (
            await read_tail(self._host.world, run, run.last_seq, lambda snapshot: None)
        ).records:
            SESSION.apply(state, record)
        return state.transcript()

    async def usage(self, *, subtasks: bool = True) -> Usage:
        """Of the model calls that have finished here, and in the sub-tasks that have replied.

        A fork starts at zero.
        """
        state = await self._state()
        return state.usage + state.subtask_usage if subtasks else state.usage

    async def compact(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Have the conversation summarised, as a turn behind any that are open.

        The log loses nothing.
        """
        turn = await self._begin(Input(self._host.ids(), None))
        if wait:
            await turn.result(timeout)

    async def fork(
        self, *, at: int | None = None, id: str | None = None, agent: Agent | str | None = None
    ) -> "Session":
        """A new, idle session with this one's conversation up to the seq `at`, or up to now.

        Nothing is copied.
        """
        if not isinstance(agent, Agent | str | None):
            raise Invalid(f"agent= takes an Agent or its name, not {agent!r}.")
        name = (
            None
            if agent is None
            else stored_name(Agent.kind, agent if isinstance(agent, str) else agent.name)
        )
        return Session(
            self._host, await self._fork(at, id, name, Status.IDLE), agent or self._agent
        )

    async def files(self, *, at: int | None = None) -> Files:
        """Its workspace's files as of the seq `at`, or now. It needs no worker."""
        run = await self._refresh()
        if at is not None:
            check_number("seq", at, 0, run.last_seq)
        return Files(self._host.world, run, (await SESSION.read(self._host.world, run, at)).files)

    async def merge(self, fork: "Session", *, timeout: Duration | None = None) -> Merged:
        """Bring in what a fork has done to its files so far, as a turn behind any that are open."""
        if not isinstance(fork, Session):
            raise Invalid(f"merge() takes the handle of a fork, not {fork!r}.")
        turn = await self._begin(
            Input(self._host.ids(), None, merge=[fork.id, (await fork._refresh()).last_seq])
        )
        return Merged(**json.loads((await turn.result(timeout)).text))

    async def _begin(self, sent: Input) -> Turn:
        before = self._run
        position = await self._send(
            sent.turn, sent, [sent.text, sent.images] if sent.images else sent.text
        )
        if (
            before.acknowledged < position <= self._run.acknowledged
            and self._run.last_seq - before.last_seq < 100
        ):
            return Turn(self, sent.turn, before.last_seq)
        return Turn(self, sent.turn, await self._before(sent.turn, position))

    async def _before(self, id: str, position: int) -> int:
        """A seq ahead of the turn.

        It is looked for from the end, so a recent turn is found in a short read.
        """
        run = self._run
        if position > run.acknowledged:
            return run.last_seq
        entry = await last_entry(
            self._host.world, run, lambda record: isinstance(record, Input) and record.turn == id
        )
        return 0 if entry is None else entry.seq

    async def _open_ids(self, *, due_only: bool) -> list[str]:
        run, mail = await read_current(self._host.world, await self._refresh())
        state = await SESSION.read(self._host.world, run)
        for record in mail:
            if isinstance(record, Input | CancelRequested):
                SESSION.apply(state, record)
        running = (
            [state.turn.id] if state.turn and not (due_only and state.turn.is_cancelled) else []
        )
        return running + [
            sent.turn for sent in state.ready(self._host.now() if due_only else MAX_NUMBER * 100)
        ]

    async def _state(self) -> SessionState:
        return await SESSION.read(self._host.world, await self._refresh())
