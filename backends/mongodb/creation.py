"""Creating runs. The unique index on the id decides who wins.

A fork, or a run whose first message is a blob, begins as a draft that no reader sees, and commits
by replacing it. The draft lets a deletion of the parent call the fork off, and lets the sweep find
the blob of a creator that died.
"""

import uuid
from collections.abc import Sequence

from pymongo import InsertOne, ReplaceOne

from backends import refusals, transitions
from backends.mongodb import deletion, payloads, records
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import DRAFT, LIVE, RECORD, document_of, live_run
from backends.mongodb.inbox import Letter
from backends.mongodb.space import Space
from world import Corrupt, Created, Invalid, Lease, NewRun, NotFound, Run, Unavailable, WorldError

Outcome = Created | WorldError | None
"""None means that the id was taken."""


class _Creation:
    def __init__(self, space: Space, new: NewRun, ordinal: int, now: int) -> None:
        self._space, self._new, self._ordinal, self._now = space, new, ordinal, now
        self._uid = uuid.uuid4().hex
        self._key = space.key(self._uid)
        self._letter = None if new.message is None else Letter(self._key, new.message)
        self.needs_draft = bool(new.parent or (self._letter and self._letter.packed.blob))

    def build(self, parent: Run | None = None) -> tuple[Document, Created]:
        run = transitions.created(self._new, self._uid, parent, self._now)
        document = document_of(run, self._key, self._space.name, self._ordinal)
        if self._letter is not None:
            document.update(
                inbox=[{"position": 1, **self._letter.fields}], carried=self._letter.weight
            )
        return document, Created(
            run, new=True, lease=Lease(run.uid, run.token) if run.held else None
        )

    async def through_draft(self) -> Outcome:
        space, parent = self._space, self._new.parent
        if await space.runs.find_one(records.with_id(space, self._new.id), {"_id": True}):
            return None
        draft = {
            "_id": self._key,
            "ns": space.name,
            "state": DRAFT,
            "sweep_at": self._now + deletion.GRACE_MS,
        }
        await space.runs.insert([{**draft, "parent_uid": parent.uid} if parent else draft])
        if self._letter is not None:
            await payloads.stage(space, [self._letter.packed])
        outcome = await self._replace_draft()
        if not isinstance(outcome, Created):
            await space.free(self._key)
            await space.runs.delete_all({"_id": self._key})
        return outcome

    async def _replace_draft(self) -> Outcome:
        space, parent = self._space, self._new.parent
        found = None
        if parent is not None:
            # If the parent is live now, whoever deletes it will find the flag, and then the draft
            # or the fork.
            flag = Update({"_id": space.key(parent.uid), "state": LIVE}, {"$set": {"forked": True}})
            found = await space.runs.change(flag, RECORD)
        try:
            document, created = self.build(live_run(found))
        except (NotFound, Invalid) as refusal:
            return refusal
        matched, taken = await space.runs.write_unique(
            [ReplaceOne({"_id": self._key, "state": DRAFT}, document)]
        )
        if matched or taken:
            return None if taken else created
        if parent and not await space.runs.find_one(
            {"_id": space.key(parent.uid), "state": LIVE}, {"_id": True}
        ):
            return refusals.no_parent(parent)
        return Unavailable(
            f"Creating the run {self._new.id!r} took so long that it was given up. Send it again."
        )


async def create(space: Space, group: Sequence[NewRun]) -> list[Created | WorldError]:
    first, now = await _draw_ordinals(space, len(group))
    creations = [_Creation(space, new, ordinal, now) for ordinal, new in enumerate(group, first)]
    plain = [(creation, *creation.build()) for creation in creations if not creation.needs_draft]
    outcomes: dict[_Creation, Outcome] = {}
    if plain:
        _, taken = await space.runs.write_unique([InsertOne(document) for _, document, _ in plain])
        outcomes = {
            creation: None if n in taken else created
            for n, (creation, _, created) in enumerate(plain)
        }
    return [
        await _settle(
            space,
            new,
            await creation.through_draft() if creation.needs_draft else outcomes[creation],
        )
        for new, creation in zip(group, creations, strict=True)
    ]


async def _settle(space: Space, new: NewRun, outcome: Outcome) -> Created | WorldError:
    """A run that has the id comes before any refusal."""
    if isinstance(outcome, Created):
        return outcome
    if existing := await space.durable(records.with_id(space, new.id), RECORD):
        return Created(await records.describe(space, existing), new=False)
    return outcome or (await create(space, [new]))[0]


async def _draw_ordinals(space: Space, count: int) -> tuple[int, int]:
    """The first of `count` places in the order of creation, and the server's time."""
    draw = Update(
        {"_id": space.name}, {"$inc": {"ordinal": count}, "$currentDate": {"drawn_at": True}}
    )
    if (counter := await space.namespaces.change(draw)) is None:
        raise Corrupt(
            f"The namespace {space.name} was destroyed ({space.location}). Open the World again."
        )
    return int(counter["ordinal"]) - count + 1, int(counter["drawn_at"])
