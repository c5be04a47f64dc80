"""Sending messages, reading them, and freeing the payloads of those that are acknowledged."""

from collections.abc import Sequence

from backends import refusals
from backends.mongodb import paths, payloads
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import HAS_ROOM, LIVE, NOW, ROOM, is_full, new_mark
from backends.mongodb.errors import damaged
from backends.mongodb.space import Space, between
from backends.mongodb.spill import spill
from world import Message, NewMessage, NotFound, Receipt


class Letter:
    """A message on its way into an inbox."""

    def __init__(self, key: str, message: NewMessage) -> None:
        self.mark = new_mark()
        self.packed = payloads.Packed([message.payload], paths.inbox(key), self.mark)
        self.fields = {"key": message.key, "digest": message.digest, **self.packed.fields}
        # One with a blob fills the document. So it is spilled before it can be acknowledged, and
        # freed from there.
        self.weight = (
            ROOM + 1
            if self.packed.blob
            else self.packed.weight + len((message.key + message.digest).encode())
        )


async def send(space: Space, uid: str, message: NewMessage) -> Receipt:
    key = space.key(uid)
    letter = Letter(key, message)
    spilled = await _look(space, uid, message.key)
    if isinstance(spilled, Receipt):
        return spilled
    await payloads.stage(space, [letter.packed])
    while not isinstance(spilled, Receipt):
        # The key is in neither place: not among the first `spilled` messages, and not in the
        # document.
        where = {
            "_id": key,
            "state": LIVE,
            **HAS_ROOM,
            "spilled": spilled,
            "inbox.key": {"$ne": message.key},
        }
        if sent := await space.runs.change(
            Update(where, [{"$set": _sent(letter)}]), {"inbox_length": True}
        ):
            return Receipt(int(sent["inbox_length"]), message.digest)
        try:
            spilled = await _look(space, uid, message.key)
        except NotFound:
            await letter.packed.discard(space)
            raise
    await letter.packed.discard(space)
    return spilled


async def _look(space: Space, uid: str, message_key: str) -> Receipt | int:
    """The key's receipt, or else the number of spilled messages, none of which has it.

    Makes room for one more.
    """
    key = space.key(uid)
    where = {"_id": key, "state": LIVE}
    fields = {
        "state": True,
        "carried": True,
        "spilled": True,
        "inbox": {"$elemMatch": {"key": message_key}},
    }
    document = await space.runs.find_one(where, fields)
    if document is not None and (is_full(document) or "inbox" in document):
        document = await space.durable(where)
    if document is None:
        raise refusals.no_run(uid)
    first = next((one for one in document.get("inbox", ()) if one["key"] == message_key), None)
    if first is None and document["spilled"]:
        first = await space.pieces.find_one({"_id": paths.receipt(key, message_key)})
    if first is not None:
        return Receipt(int(first["position"]), first["digest"])
    await spill(space, [document])
    return int(document["spilled"])


def _sent(letter: Letter) -> Document:
    position = {"$add": ["$inbox_length", 1]}
    message = {
        "position": position,
        **{name: {"$literal": value} for name, value in letter.fields.items()},
    }
    return {
        "inbox": {"$concatArrays": ["$inbox", [message]]},
        "inbox_length": position,
        "carried": {"$add": ["$carried", letter.weight]},
        "mark": letter.mark,
        "updated_at": "$$NOW",
        # $min passes over a null.
        "due_at": {"$cond": ["$held", "$due_at", {"$min": ["$due_at", NOW]}]},
    }


def acknowledged(position: int) -> Document:
    """The fields that acknowledging sets, for a pipeline."""
    bare = {name: f"$$this.{name}" for name in ("position", "key", "digest")}
    each = {"$cond": [{"$lte": ["$$this.position", position]}, bare, "$$this"]}
    return {
        "acknowledged": {"$max": ["$acknowledged", position]},
        "inbox": {"$map": {"input": "$inbox", "in": each}},
    }


async def free_acknowledged(space: Space, keys: Sequence[str]) -> None:
    """Free the payloads of spilled messages.

    What a crash leaves here, the next acknowledgement frees.
    """
    freeable = {"$min": ["$acknowledged", "$spilled"]}
    behind = {"state": LIVE, "$expr": {"$lt": ["$freed", freeable]}}
    for found in await space.runs.find({"_id": {"$in": keys}, **behind}, {"_id": True}):
        key = found["_id"]
        if document := await space.durable(
            {"_id": key, **behind}, {"freed": True, "freeable": freeable}
        ):
            messages = between(paths.messages(key), document["freed"], document["freeable"])
            for message in await space.pieces.find({**messages, "blob": {"$exists": True}}):
                await space.free(message["blob"])
            await space.pieces.update_all(
                Update(messages, {"$unset": {"payloads": "", "blob": "", "sizes": ""}})
            )
            await space.runs.update(
                Update({"_id": key, "state": LIVE}, {"$max": {"freed": document["freeable"]}})
            )


async def read(space: Space, uid: str, after: int, limit: int) -> Sequence[Message]:
    fields = {"inbox": True, "inbox_length": True, "spilled": True, "acknowledged": True}
    failed_at = None
    # Durable, or a worker could acknowledge a position that a crash has since given to another
    # message.
    while document := await space.durable({"_id": space.key(uid), "state": LIVE}, fields):
        if document["acknowledged"] == failed_at:
            raise damaged(space.location, f"messages of the run {uid} are missing")
        try:
            return await _messages(
                space, document, after, min(after + limit, document["inbox_length"])
            )
        except payloads.Missing:
            failed_at = document["acknowledged"]
    raise refusals.no_run(uid)


async def _messages(space: Space, document: Document, after: int, last: int) -> list[Message]:
    found = []
    if after < (spilled := min(last, document["spilled"])):
        found += await space.pieces.find(
            between(paths.messages(document["_id"]), after, spilled), sort=[("_id", 1)]
        )
    found += (one for one in document["inbox"] if after < one["position"] <= last)
    waiting = [one for one in found if one["position"] > document["acknowledged"]]
    if len(found) < last - after or not all("payloads" in one or "blob" in one for one in waiting):
        raise payloads.Missing
    loaded = await payloads.load(space, [(one, 0, 1) for one in waiting])
    by_position = {
        one["position"]: payload for one, (payload,) in zip(waiting, loaded, strict=True)
    }
    return [
        Message(int(one["position"]), one["key"], one["digest"], by_position.get(one["position"]))
        for one in found
    ]
