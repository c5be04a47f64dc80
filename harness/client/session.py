"""The handle of a session."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar, overload

from harness.agents.adapting import AdaptedAgent
from harness.agents.agent import Agent
from harness.agents.content import checked_files, pack_files, pack_message
from harness.agents.fold import FULL_CONVERSATION, SESSION, SessionFold
from harness.agents.model_calls import continues_reply, is_model_call
from harness.agents.replies import Output, OutputT
from harness.agents.state import SessionState
from harness.agents.turn_views import TurnView
from harness.client.branching import branches_of, create_branch, find_turn
from harness.client.handle import Handle
from harness.client.turn import Turn
from harness.client.watching import read_turns
from harness.durations import Duration, instant
from harness.engine.folding import read_tail
from harness.engine.scope import PLAIN_CONTEXT, capture
from harness.errors import Busy
from harness.log.codec import digest, pack, unpack
from harness.log.events import (
    Applied,
    CancelRequested,
    Corrected,
    ForkPoint,
    Input,
    Record,
    Result,
)
from harness.models import File, Image, Message, Usage
from harness.runs.delivery import inbox_key
from harness.runs.lifecycle import stored_name
from harness.runs.reading import last_entry, last_of, position_of, read_current, started_of
from harness.runs.storage import Storage
from harness.workspace.files import Files, seeded_at
from harness.workspace.manifest import stored_overlay
from harness.workspace.merging import Merged, OnConflict, check_on_conflict
from harness.workspace.paths import with_folders
from world import Invalid, NotFound, Run, check_name
from world.limits import check_number

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One message of a session's history, with what the log says about it."""

    message: Message
    stop: str | None = None
    """For a response of the model, why the model stopped."""
    is_correction: bool = False
    """Whether the message tells the model that its reply did not fit the agent's output type.

    Such a message can quote the exception of a validator.
    """


class Session(Handle, Generic[OutputT]):
    """The handle of one conversation with an agent, as `Runtime.session` returns it."""

    def __init__(self, storage: Storage, run: Run, agents: Mapping[str, Agent]) -> None:
        """`agents` has the agents that this process knows, by their stored names."""
        super().__init__(storage, run)
        self._agents = agents
        self._output: Output | None = None
        self._message_type = PLAIN_CONTEXT
        if run.definition in agents:
            self._output = agents[run.definition].output
            self._message_type = agents[run.definition].message_type

    async def send(
        self,
        text: str,
        *,
        key: str | None = None,
        images: Iterable[Image] = (),
        files: Iterable[File] = (),
        when_busy: Literal["queue", "steer", "reject"] = "queue",
        delay: Duration | datetime | None = None,
        context: object = None,
    ) -> Turn[OutputT]:
        """Store a message, and return its turn. The message survives any crash from then on.

        Args:
            text: What the user says.
            key: The turn's id. A second message with the same key is the same turn.
            images: Images that go with the text.
            files: Files that go with the text, of up to 20 MiB in all. One that the agent's model
                is known not to read raises `Invalid`.
            when_busy: What happens if a turn is open. The message waits behind it (`queue`), joins
                it before its next model call (`steer`), or raises `Busy` (`reject`).
            delay: A duration or a time until which the message is held back.
            context: Data for this message's turn alone, as `current_call().message_context`.
        """
        is_known = when_busy in ("queue", "steer", "reject")
        if not is_known or (when_busy == "reject" and delay is not None):
            raise Invalid(
                'when_busy= is "queue", "steer" or, for a message with no delay=, "reject".'
            )
        files = checked_files(files)
        attachments = pack_files(files)
        packed, pictures = pack_message(text, images, attachments)
        message = Input("", packed, pictures, variables=capture(self._storage.carried))
        message.attachments = attachments
        await self._check_files(files)
        if context is not None:
            message.context = self._message_type.pack(context)
        not_before = 0
        if delay is not None:
            not_before = round(instant("delay=", delay, self._storage.clock()) * 1000)
        if when_busy == "reject" and await self._open_turn_ids(due_only=True):
            with suppress(NotFound):
                if key is not None and await self.turn(key):
                    return await self._begin(replace(message, turn=key))
            raise Busy(f"The session {self.id!r} has an open turn. Wait for it, or cancel it.")
        if key is None:
            key = self._storage.ids()
        return await self._begin(
            replace(message, turn=key, when_busy=when_busy, not_before=not_before)
        )

    async def turn(self, id: str) -> Turn[OutputT]:
        """Return an earlier turn by its id, which is its key if it had one. Raises `NotFound`."""
        key = inbox_key(Input.type, id)
        position = await position_of(self._storage, await self._tracked.refresh(), key)
        if position is None:
            raise NotFound(f"The session {self.id!r} has no turn {id!r}.")
        return self._turn(id, await self._seq_before(id, position))

    async def turns(self) -> list[TurnView]:
        """Return the whole conversation as a person is shown it, with the messages that are queued.

        A response that the model is still writing is not in it. `Turn.watch` shows that.
        """
        return await read_turns(self._storage, await self._tracked.refresh())

    async def open_turns(self) -> list[Turn[OutputT]]:
        """Return the turn that is running and those that are queued, in order."""
        return [await self.turn(id) for id in await self._open_turn_ids(due_only=False)]

    async def current_turn(self) -> Turn[OutputT] | None:
        """Return the turn that is running, or else the next that is due, if there is one."""
        ids = await self._open_turn_ids(due_only=True)
        if not ids:
            return None
        return await self.turn(ids[0])

    async def cancel(self, *, queued: bool = False) -> None:
        """Stop the running turn, or else the next that is due, with its sub-tasks.

        With `queued`, stop every turn that waits as well.
        """
        if queued:
            await self._tracked.send(self._storage.ids(), CancelRequested())
            return
        ids = await self._open_turn_ids(due_only=True)
        if ids:
            await self._turn(ids[0], 0).cancel()

    async def messages(self, *, full: bool = False) -> list[Message]:
        """Return the transcript as the model gets it, or with `full` as if never compacted."""
        fold = SESSION
        if full:
            fold = FULL_CONVERSATION
        return (await fold.read(self._storage, await self._tracked.refresh())).transcript()

    async def history(self) -> list[HistoryEntry]:
        """Return the same messages as `messages(full=True)`, each with how it came about."""
        run = await self._tracked.refresh()
        folded, records = await read_tail(self._storage, run, run.last_seq, FULL_CONVERSATION)
        state = folded.state
        stops = {}
        corrections = set()
        for record in records:
            index = len(state.messages)
            FULL_CONVERSATION.apply(state, record)
            if (
                isinstance(record, Result)
                and is_model_call(record.call)
                and continues_reply(record)
            ):
                stops[index - 1] = record.value["stop"]
            if len(state.messages) == index:
                continue
            if isinstance(record, Corrected):
                corrections.add(index)
            elif isinstance(record, Result) and is_model_call(record.call):
                stops[index] = record.value["stop"]
        return [
            HistoryEntry(message, stops.get(index), index in corrections)
            for index, message in enumerate(state.transcript())
        ]

    async def agent(self) -> str:
        """Return the name of the agent that answers now, which a handoff changes."""
        state = await self._state()
        run = self._tracked.run
        name = state.agent_in_charge(run.definition)
        if not run.acknowledged:
            # A fork's own choice of agent is still in its inbox.
            name = (await started_of(self._storage, run)).handed_to or name
        return name or run.definition.partition(":")[2]

    async def usage(self, *, subtasks: bool = True) -> Usage:
        """Return the tokens of the model calls that have finished. A fork starts at zero.

        With `subtasks`, this includes those of the sub-tasks that have replied.
        """
        state = await self._state()
        if subtasks:
            return state.usage + state.subtask_usage
        return state.usage

    async def compact(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Have the conversation summarised, as a turn behind any that are open.

        The log loses nothing.
        """
        turn = await self._begin(Input(self._storage.ids(), None))
        if wait:
            await turn.result(timeout)

    @overload
    async def fork(
        self, *, at: int | None = None, id: str | None = None, agent: None = None
    ) -> "Session[OutputT]": ...
    @overload
    async def fork(
        self, *, at: int | None = None, id: str | None = None, agent: Agent[T]
    ) -> "Session[T]": ...
    @overload
    async def fork(
        self, *, at: int | None = None, id: str | None = None, agent: Agent | str | None
    ) -> "Session[Any]": ...
    async def fork(
        self, *, at: int | None = None, id: str | None = None, agent: Agent | str | None = None
    ) -> "Session":
        """Return a new, idle session that has this one's conversation. Nothing is copied.

        Args:
            at: The seq up to which it inherits the conversation. The default is all of it so far.
            id: The new session's id. Forking again with the same id gives the same session.
            agent: The agent that goes on with it. The default is this session's. If it cannot read
                the conversation, this raises `Invalid`. If this process knows it only by name,
                the fork's turns fail instead.
        """
        agents = self._agents
        definition = None
        if isinstance(agent, Agent):
            definition = agent.stored_name
            agents = {**agents, definition: agent}
        elif isinstance(agent, str):
            definition = stored_name(Agent.kind, agent)
        elif agent is not None:
            raise Invalid(f"agent= takes an Agent or its name, not {agent!r}.")
        await self._check_history(agents.get(definition or self._tracked.run.definition), at)
        return Session(self._storage, await self._fork(at, id, definition), agents)

    async def _check_history(self, agent: Agent | None, at: int | None) -> None:
        """Raise `Invalid` if the agent cannot go on from a fork at this seq."""
        if not isinstance(agent, AdaptedAgent):
            return
        run = await self._tracked.refresh()
        if at is not None:
            check_number("seq to fork at", at, 0, run.last_seq)
        fold = SessionFold(agent.adapter.fold)
        state = await fold.read(self._storage, run, at)
        fold.apply(state, ForkPoint())
        agent.check_history(state)

    async def branches(self) -> "list[Session[OutputT]]":
        """Return this session and the branches that `edit` has made of it, oldest first.

        The last one is where the conversation goes on.
        """
        runs = await branches_of(self._storage, await self._tracked.refresh())
        return [self, *(Session(self._storage, run, self._agents) for run in runs)]

    async def edit(
        self,
        turn_id: str,
        text: str | None = None,
        *,
        key: str | None = None,
        images: Iterable[Image] = (),
        files: Iterable[File] = (),
    ) -> Turn[OutputT]:
        """Replace a turn and all that follows it, in a new branch. Return the new turn.

        The branch is a fork that this session owns. The turns that it replaces stay in their own
        branch, where those that are open are cancelled. What their tools did is not undone.

        Args:
            turn_id: A turn of the latest branch that has started. Repeating an edit of it gives the
                same new turn.
            text: The new message. Without it the same message is sent again, for another answer.
            key: The new turn's id. The default is derived from `turn_id`.
            images: Images that go with the new text.
            files: Files that go with the new text.
        """
        storage = self._storage
        check_name("turn's id", turn_id)
        if key is None:
            key = digest(["edit", turn_id])
        check_name("key", key)
        if key == turn_id:
            raise Invalid("The new turn needs another key than the turn that it replaces.")
        branches = await self.branches()
        replaced = branches[-1]
        with suppress(NotFound):
            if len(branches) > 1 and await replaced.turn(key):
                replaced = branches[-2]
        old, point = await find_turn(storage, await replaced._tracked.refresh(), turn_id)
        if old.text is None:
            raise Invalid(f"The turn {turn_id!r} is a compaction or a merge, with no message.")
        message = Input(key, old.text, old.images, context=old.context, attachments=old.attachments)
        message.variables = capture(storage.carried)
        if text is not None:
            files = checked_files(files)
            message.attachments = pack_files(files)
            message.text, message.images = pack_message(text, images, message.attachments)
            await replaced._check_files(files)
        elif images or files:
            raise Invalid('Images and files go with a new text. For none, pass "".')
        if point.uid == replaced._tracked.run.uid:
            await replaced._check_history(self._agents.get(self._tracked.run.definition), point.seq)
        branch = await create_branch(
            storage, self._tracked.run, replaced._tracked.run, turn_id, point
        )
        turn = await Session(storage, branch, self._agents)._begin(message)
        if await replaced._open_turn_ids(due_only=False):
            await replaced.cancel(queued=True)
        return turn

    async def files(self, *, at: int | None = None) -> Files:
        """Return its workspace's files as of the seq `at`, or now. This needs no worker."""
        run = await self._tracked.refresh()
        if at is not None:
            check_number("seq", at, 0, run.last_seq)
        state = await SESSION.read(self._storage, run, at)
        return Files(self._storage, run, state.files)

    async def seeded_at(self) -> int:
        """Return the seq at which it got its first files, or 0 if it inherited them."""
        return await seeded_at(self._storage, await self._tracked.refresh())

    async def applied_at(self) -> int:
        """Return the seq that `mark_applied` was last given, or else `seeded_at()`."""
        run, unread = await read_current(self._storage, await self._tracked.refresh())
        for record in [*reversed(unread), await last_of(self._storage, run, Applied)]:
            if isinstance(record, Applied):
                return record.seq
        return await seeded_at(self._storage, run)

    async def mark_applied(self, seq: int, *, skipped: Iterable[str] = ()) -> None:
        """Record that its files as of this seq were written back to the folder that seeded them.

        The paths in `skipped` were not, so `Files.changes_for` goes on offering them.
        """
        run = await self._tracked.refresh()
        check_number("seq", seq, 0, run.last_seq)
        files = (await SESSION.read(self._storage, run, seq)).files
        left = with_folders(skipped)
        entries = {path: files.entries.get(path) for path in files.in_folder.keys() - left}
        await self._tracked.send(self._storage.ids(), Applied(seq, pack(stored_overlay(entries))))

    async def merge(
        self,
        fork: "Session | str",
        *,
        on_conflict: OnConflict = "hold",
        timeout: Duration | None = None,
    ) -> Merged:
        """Bring in what a fork has done to its files so far, as a turn behind any that are open.

        Args:
            fork: The fork. To settle a merge that is held, its id in `Files.unmerged` is enough.
            on_conflict: `hold` applies nothing if there is a conflict, and keeps the changes until
                they are settled. `markers` applies everything, with git's markers in conflicts.
                `ours` and `theirs` do so with one side's lines. `discard` applies nothing at all.
            timeout: How long to wait for the merge.
        """
        check_on_conflict(on_conflict)
        source: list[Any]
        if isinstance(fork, str):
            source = [fork, None, on_conflict]
        elif isinstance(fork, Session):
            source = [fork.id, (await fork.info()).last_seq, on_conflict]
        else:
            raise Invalid(f"merge() takes the handle of a fork, not {fork!r}.")
        turn = await self._begin(Input(self._storage.ids(), None, merge=source))
        return Merged(**json.loads((await turn.result(timeout)).text))

    async def _check_files(self, files: list[File]) -> None:
        """Raise `Invalid` for a file that the agent in charge is known here not to read."""
        agent = self._agents.get(self._tracked.run.definition)
        if agent is None or all(map(agent.can_read, files)):
            return
        # After a handoff, another agent's model reads the files.
        agent = self._agents.get(stored_name(Agent.kind, await self.agent()))
        if agent is not None:
            agent.check_files(files)

    def _turn(self, id: str, after: int) -> Turn:
        return Turn(self._tracked, self._output, id, after)

    async def _begin(self, message: Input) -> Turn:
        content = message.text
        if message.images:
            content = [message.text, message.images]
        if message.attachments:
            content = [message.text, message.images, message.attachments]
        if message.context is not None:
            content = {"message": content, "context": pack(unpack(message.context))}
        before = self._tracked.run
        position = await self._tracked.send(message.turn, message, content)
        after = self._tracked.run
        # A worker may have taken the message already. If few events have come since it was sent,
        # reading them all costs less than searching for it.
        was_just_read = before.acknowledged < position <= after.acknowledged
        if was_just_read and after.last_seq - before.last_seq < 100:
            return self._turn(message.turn, before.last_seq)
        return self._turn(message.turn, await self._seq_before(message.turn, position))

    async def _seq_before(self, id: str, position: int) -> int:
        """Return a seq ahead of the turn. It is sought from the end, where recent turns are."""

        def is_its_message(record: Record) -> bool:
            return isinstance(record, Input) and record.turn == id

        run = self._tracked.run
        if position > run.acknowledged:
            return run.last_seq
        entry = await last_entry(self._storage, run, is_its_message)
        if entry is None:
            return 0
        return entry.seq

    async def _open_turn_ids(self, *, due_only: bool) -> list[str]:
        """Return the running turn and those that wait, counting messages still in the inbox."""
        run, unread = await read_current(self._storage, await self._tracked.refresh())
        state = await SESSION.read(self._storage, run)
        for record in unread:
            if isinstance(record, Input | CancelRequested):
                SESSION.apply(state, record)
        ids = []
        if state.turn is not None and not (due_only and state.turn.is_cancelled):
            ids.append(state.turn.id)
        if due_only:
            return ids + [message.turn for message in state.queue.ready(self._storage.now())]
        return ids + [id for id in state.queue.messages if id not in state.queue.refused]

    async def _state(self) -> SessionState:
        return await SESSION.read(self._storage, await self._tracked.refresh())
