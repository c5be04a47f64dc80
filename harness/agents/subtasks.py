"""Sub-tasks: the child sessions that the `subtask` tool starts, and what comes of them."""

from dataclasses import dataclass

from harness.engine.journal import Journal
from harness.errors import describe
from harness.log.codec import digest, pack, unpack
from harness.log.events import Input, Replied, Started
from harness.runs.delivery import Address, create_child, deliver
from harness.runs.lifecycle import Status
from world import Conflict, Invalid, NotFound, Parent

TASK = "task"
"""The id of the turn in which a sub-task does its task."""


@dataclass(slots=True)
class SubTask:
    """One task that was handed to a child session, and that session's reply once it has come."""

    text: str
    reply: Replied | None = None

    def report(self) -> dict[str, object]:
        """Return what the model is told of how the task ended."""
        reply = self.reply
        assert reply is not None
        if reply.status == Status.COMPLETED:
            return {"task": self.text[:200], "answer": unpack(reply.value)["text"]}
        return {"task": self.text[:200], "error": f"{reply.error}: {reply.message}"}


@dataclass(slots=True)
class StartSubtask:
    """An outbox entry that creates a child session of the same agent, and sends it its task."""

    child: str
    text: str
    depth: int
    fork_at: int | None
    """The seq at which the child is forked from its owner, or None if it starts empty."""
    allowance: int | None
    files_only: bool

    async def send(self, journal: Journal, key: str) -> Replied | None:
        storage, owner = journal.held.storage, journal.held.run
        seed = digest([journal.seed, self.child])
        started = Started(seed, journal.context, depth=self.depth, files_only=self.files_only)
        parent = None
        if self.fork_at is not None:
            parent = Parent(owner.uid, self.fork_at)
        reply_to = Address.of(owner, self.child).stored
        task = Input(TASK, pack(self.text), reply_to=reply_to, allowance=self.allowance)
        try:
            child = await create_child(
                storage, owner, self.child, owner.definition, started, parent
            )
            await deliver(storage, child, TASK, task)
        except (Conflict, Invalid, NotFound) as error:
            return Replied(self.child, Status.FAILED, None, type(error).__name__, describe(error))
        return None
