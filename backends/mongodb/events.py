"""Appending to a log, and reading it."""

from collections.abc import Sequence

from backends import refusals, transitions
from backends.mongodb import inbox, paths, sequences
from backends.mongodb.collection import Document, Update
from backends.mongodb.commit import REFUSALS, Change, commit
from backends.mongodb.documents import READABLE, label_list, live_run, released
from backends.mongodb.errors import damaged
from backends.mongodb.payloads import Missing, Packed
from backends.mongodb.space import Space
from world import Batch, Event, WorldError


class _Append(Change):
    packed: Packed

    def __init__(self, space: Space, batch: Batch) -> None:
        super().__init__(space, batch.lease)
        self._batch = batch
        self.packed = Packed(batch.payloads, paths.log(self.key), self.mark)

    def update(self) -> Update:
        batch = self._batch
        where = {**self.fence, "last_seq": batch.after}
        entry = sequences.entry(batch.after, len(batch.payloads), batch.lease.token, self.packed)
        values: Document = {"last_seq": entry["last"], "mark": self.mark}
        if batch.status is not None:
            values["status"] = batch.status
        if batch.labels is not None:
            values["labels"] = label_list(batch.labels)
        if batch.definition is not None:
            values["definition"] = batch.definition
        if not batch.acknowledge and batch.release is None:
            # Operators cost the server less than a pipeline, which rebuilds the document.
            operators = {"$push": {"log": entry}, "$inc": {"carried": self.packed.weight}}
            return Update(
                where, {"$set": values, "$currentDate": {"updated_at": True}, **operators}
            )
        fields = {
            **{name: {"$literal": value} for name, value in values.items()},
            "log": {"$concatArrays": ["$log", {"$literal": [entry]}]},
            "carried": {"$add": ["$carried", self.packed.weight]},
            "updated_at": "$$NOW",
        }
        if batch.acknowledge:
            where["inbox_length"] = {"$gte": batch.acknowledge}
            fields.update(inbox.acknowledged(batch.acknowledge))
        if batch.release is not None:
            fields.update(released(batch.release))
        return Update(where, [{"$set": fields}])

    async def reconsider(self, document: Document | None) -> WorldError | None:
        try:
            transitions.appended(live_run(document), self._batch, now=0)
        except REFUSALS as refusal:
            return refusal
        return None


async def append(space: Space, group: Sequence[Batch]) -> Sequence[WorldError | None]:
    outcomes = await commit(space, [_Append(space, batch) for batch in group])
    if keys := [space.key(batch.lease.uid) for batch in group if batch.acknowledge]:
        await inbox.free_acknowledged(space, keys)
    return outcomes


async def read(space: Space, uid: str, after: int, limit: int) -> Sequence[Event]:
    key = space.key(uid)
    where = {"_id": key, "state": READABLE}
    if document := await space.runs.find_one(
        where, {"last_seq": True, "log": sequences.carried("log", after)}
    ):
        last = min(after + limit, document["last_seq"])
        try:
            return [
                Event(*row)
                for row in await sequences.read(space, paths.log(key), document["log"], after, last)
            ]
        except Missing:
            if await space.runs.find_one(where, {"_id": True}):
                raise damaged(space.location, f"events of the run {uid} are missing") from None
    raise refusals.no_run(uid)
