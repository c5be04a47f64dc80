"""The queue: each run's inbox, and the leases on due runs, which use the server's clock."""

from collections.abc import Sequence

from backends import refusals
from backends.mongodb import pieces
from backends.mongodb.client import Document, Update
from backends.mongodb.documents import (
    HAS_ROOM,
    IS_DUE,
    LIVE,
    NOW,
    RECORD,
    ROOM,
    from_now,
    held_by,
    is_full,
    new_mark,
    released,
    uid_of,
)
from backends.mongodb.errors import damaged
from backends.mongodb.namespace import Namespace
from world import Claim, Lease, Message, NewMessage, NotFound, Receipt, Release


class PackedMessage:
    """A new message as the `fields` of an inbox entry, with the `weight` that it adds."""

    def __init__(self, key: str, message: NewMessage) -> None:
        self.key = message.key
        self.mark = new_mark()
        self.packed = pieces.Packed([message.payload], pieces.inbox_path(key), self.mark)
        self.fields = {"key": message.key, "digest": message.digest, **self.packed.fields}
        self.weight = self.packed.weight + len((message.key + message.digest).encode())
        if self.packed.blob:
            # This fills the document, so that the message is spilled before it can be acknowledged.
            # `free_acknowledged` then finds its blob among the pieces.
            self.weight = ROOM + 1


async def send(namespace: Namespace, uid: str, message: NewMessage) -> Receipt:
    key = namespace.key(uid)
    new = PackedMessage(key, message)
    receipt = None
    spilled = await _guess_spilled(namespace, key, new)
    if spilled is None:
        receipt, spilled = await _find_receipt(namespace, uid, message.key)
    if receipt is not None:
        return receipt
    await pieces.stage(namespace, [new.packed])
    while receipt is None:
        # The key is not among the first `spilled` messages, and the filter checks the rest.
        is_new = {"spilled": spilled, "inbox.key": {"$ne": message.key}}
        update = Update({"_id": key, "state": LIVE, **HAS_ROOM, **is_new}, [{"$set": _sent(new)}])
        sent = await namespace.runs.update_and_get(update, {"inbox_length": True})
        if sent is not None:
            return Receipt(int(sent["inbox_length"]), message.digest)
        try:
            receipt, spilled = await _find_receipt(namespace, uid, message.key)
        except NotFound:
            await new.packed.discard(namespace)
            raise
    await new.packed.discard(namespace)
    return receipt


async def _guess_spilled(namespace: Namespace, key: str, new: PackedMessage) -> int | None:
    """Return how many messages the run is thought to have spilled, none of which has the new key.

    Return None if the run's document has to be read. A blob is not staged on a guess.
    """
    guess = namespace.guesses.get(key)
    if guess is None or new.packed.blob is not None:
        return None
    receipt = {"_id": pieces.receipt_path(key, new.key)}
    if guess.spilled and await namespace.pieces.exists(receipt):
        return None
    return guess.spilled


async def _find_receipt(
    namespace: Namespace, uid: str, message_key: str
) -> tuple[Receipt | None, int]:
    """Return the key's receipt, if it has one, and the number of messages that are spilled.

    If the key is new, this also makes room in the run's document for its message.
    """
    key = namespace.key(uid)
    where = {"_id": key, "state": LIVE}
    fields = {
        "state": True,
        "carried": True,
        "spilled": True,
        "shelf_mark": True,
        "inbox": {"$elemMatch": {"key": message_key}},
    }
    document = await namespace.runs.find_one(where, fields)
    if document is not None and (is_full(document) or "inbox" in document):
        document = await namespace.read_durable(where)
    if document is None:
        raise refusals.no_run(uid)
    namespace.guesses.note(document)
    entries = document.get("inbox", ())
    first = next((entry for entry in entries if entry["key"] == message_key), None)
    if first is None and document["spilled"]:
        first = await namespace.pieces.find_one({"_id": pieces.receipt_path(key, message_key)})
    if first is not None:
        return Receipt(int(first["position"]), first["digest"]), int(document["spilled"])
    await pieces.spill(namespace, [document])
    return None, int(document["spilled"])


def _sent(new: PackedMessage) -> Document:
    """Return the fields that a new message sets, for a pipeline."""
    position = {"$add": ["$inbox_length", 1]}
    message = {
        "position": position,
        **{name: {"$literal": value} for name, value in new.fields.items()},
    }
    return {
        "inbox": {"$concatArrays": ["$inbox", [message]]},
        "inbox_length": position,
        "carried": {"$add": ["$carried", new.weight]},
        "mark": new.mark,
        "updated_at": "$$NOW",
        # $min passes over a null.
        "due_at": {"$cond": ["$held", "$due_at", {"$min": ["$due_at", NOW]}]},
    }


def acknowledged(position: int) -> Document:
    """Return the fields that an acknowledgement sets, for a pipeline."""
    bare = {name: f"$$this.{name}" for name in ("position", "key", "digest")}
    each = {"$cond": [{"$lte": ["$$this.position", position]}, bare, "$$this"]}
    return {
        "acknowledged": {"$max": ["$acknowledged", position]},
        "inbox": {"$map": {"input": "$inbox", "in": each}},
    }


async def free_acknowledged(namespace: Namespace, keys: Sequence[str]) -> None:
    """Free the payloads of the spilled messages that these runs have acknowledged.

    If a crash interrupts this, the run's next acknowledgement finishes it.
    """
    freeable = {"$min": ["$acknowledged", "$spilled"]}
    behind = {"state": LIVE, "$expr": {"$lt": ["$freed", freeable]}}
    fields = {"freed": True, "freeable": freeable}
    for found in await namespace.runs.find({"_id": {"$in": keys}, **behind}, {"_id": True}):
        key = found["_id"]
        document = await namespace.read_durable({"_id": key, **behind}, fields)
        if document is None:
            continue
        last = document["freeable"]
        messages = pieces.between(pieces.messages_path(key), document["freed"], last)
        for message in await namespace.pieces.find({**messages, "blob": {"$exists": True}}):
            await namespace.delete_pieces(message["blob"])
        drop_payloads = {"$unset": {"payloads": "", "blob": "", "sizes": ""}}
        await namespace.pieces.update_all(Update(messages, drop_payloads))
        await namespace.runs.update(Update({"_id": key, "state": LIVE}, {"$max": {"freed": last}}))


async def read_inbox(namespace: Namespace, uid: str, after: int, limit: int) -> Sequence[Message]:
    fields = {"inbox": True, "inbox_length": True, "spilled": True, "acknowledged": True}
    failed_at = None
    while True:
        # Without a durable read, a worker could acknowledge a position that a crash of the server
        # has since given to another message.
        document = await namespace.read_durable({"_id": namespace.key(uid), "state": LIVE}, fields)
        if document is None:
            raise refusals.no_run(uid)
        # Only a newer acknowledgement can explain a missing payload.
        if document["acknowledged"] == failed_at:
            raise damaged(namespace.location, f"messages of the run {uid} are missing")
        last = min(after + limit, document["inbox_length"])
        try:
            return await _messages(namespace, document, after, last)
        except pieces.Missing:
            failed_at = document["acknowledged"]


async def _messages(
    namespace: Namespace, document: Document, after: int, last: int
) -> list[Message]:
    """Return the messages from `after + 1` to `last`, or raise `Missing`."""
    entries = []
    last_spilled = min(last, document["spilled"])
    if after < last_spilled:
        spilled = pieces.between(pieces.messages_path(document["_id"]), after, last_spilled)
        entries += await namespace.pieces.find(spilled, sort=[("_id", 1)])
    entries += (entry for entry in document["inbox"] if after < entry["position"] <= last)
    waiting = [entry for entry in entries if entry["position"] > document["acknowledged"]]
    have_payloads = all("payloads" in entry or "blob" in entry for entry in waiting)
    if len(entries) < last - after or not have_payloads:
        raise pieces.Missing
    loaded = await pieces.load(namespace, [(entry, 0, 1) for entry in waiting])
    payloads = {
        entry["position"]: payload for entry, [payload] in zip(waiting, loaded, strict=True)
    }
    messages = []
    for entry in entries:
        position = int(entry["position"])
        messages.append(Message(position, entry["key"], entry["digest"], payloads.get(position)))
    return messages


async def claim(
    namespace: Namespace, definitions: Sequence[str], limit: int, lease_ms: int
) -> Sequence[Claim]:
    claimant = new_mark()
    # A short lease may expire before the last round, and must not be taken twice.
    due = {"definition": {"$in": definitions}, **IS_DUE, "claimant": {"$ne": claimant}}
    take = _new_lease(lease_ms, claimant)
    taken: list[Document] = []
    while len(taken) < limit:
        wanted = limit - len(taken)
        found = await namespace.runs.find(
            {"ns": namespace.name, **due},
            {"_id": True},
            sort=[("due_at", 1)],
            limit=wanted,
            hint="due",
        )
        these = {"_id": {"$in": [document["_id"] for document in found]}}
        if len(found) == 1:
            document = await namespace.runs.update_and_get(Update({**these, **due}, take), RECORD)
            if document is not None:
                taken.append(document)
        elif found and await namespace.runs.update_all(Update({**these, **due}, take)):
            mine = await namespace.runs.find({**these, "claimant": claimant, "held": True}, RECORD)
            places = {document["_id"]: place for place, document in enumerate(found)}
            taken += sorted(mine, key=lambda document: places[document["_id"]])
        if len(found) < wanted:
            break
    return [await _claim(namespace, document) for document in taken]


async def claim_run(namespace: Namespace, id: str, lease_ms: int) -> Claim | None:
    run = namespace.with_id(id)
    unheld = {**run, "$or": [{"held": False}, IS_DUE]}
    take = _new_lease(lease_ms, new_mark())
    document = await namespace.runs.update_and_get(Update(unheld, take), RECORD)
    if document is not None:
        return await _claim(namespace, document)
    if not await namespace.runs.exists(run):
        raise refusals.no_run(id)
    return None


async def renew(
    namespace: Namespace, leases: Sequence[Lease], lease_ms: int
) -> Sequence[int | None]:
    extend = [{"$set": {"due_at": from_now(lease_ms)}}]
    keys = [namespace.key(lease.uid) for lease in leases]
    updates = (Update(held_by(key, lease), extend) for key, lease in zip(keys, leases, strict=True))
    if not await namespace.runs.update(*updates):
        return [None] * len(leases)
    # A lost lease never comes back, so one that stands now stood at the update.
    found = await namespace.runs.find(
        {"_id": {"$in": keys}, "held": True}, {"token": True, "inbox_length": True}
    )
    lengths = {
        Lease(uid_of(document), document["token"]): int(document["inbox_length"])
        for document in found
    }
    return [lengths.get(lease) for lease in leases]


async def release(namespace: Namespace, lease: Lease, release: Release) -> None:
    update = Update(held_by(namespace.key(lease.uid), lease), [{"$set": released(release)}])
    if not await namespace.runs.update(update):
        raise refusals.lease_lost(lease)


def _new_lease(lease_ms: int, claimant: str) -> list[Document]:
    """Return the pipeline that leases a run. `claimant` lets a claim find the runs it won."""
    fields = {
        "token": {"$add": ["$token", 1]},
        "held": True,
        "due_at": from_now(lease_ms),
        "claimant": claimant,
    }
    return [{"$set": fields}]


async def _claim(namespace: Namespace, document: Document) -> Claim:
    namespace.guesses.note(document)
    run = await pieces.describe(namespace, document)
    return Claim(run, Lease(run.uid, run.token))
