"""Putting a record into a run's inbox, once for each key."""

from harness.client.whereabouts import deleted
from harness.errors import Unencodable
from harness.host import Host
from harness.log.classes import NO_CLASSES, Classes
from harness.log.codec import Packed, digest, pack
from harness.log.encoding import encode
from harness.log.encryption import check_readable
from harness.log.events import Record
from harness.log.patience import CLIENT_PATIENCE, patiently
from world import Conflict, NewMessage, NotFound, Run, check_name


def pack_input(what: str, value: object, classes: Classes = NO_CLASSES) -> Packed:
    try:
        return pack(value, classes)
    except Unencodable as error:
        raise Unencodable(f"{what} cannot be stored. {error}") from None


def inbox_key(kind: str, key: str) -> str:
    """A digest, so that keys of different kinds never collide and a caller's key can use the whole
    length limit.
    """
    check_name("key", key)
    return f"{kind}:{digest(key)}"


def new_message(host: Host, key: str, record: Record, content: Packed) -> NewMessage:
    """`content` is what must be the same for a second message with this key to count as a repeat."""
    record.at = host.now()
    return NewMessage(key, digest(content), encode(record))


async def send(host: Host, run: Run, key: str, record: Record, content: Packed) -> int:
    """Return the message's position once it is stored.

    Raises `Conflict` if the key was used for other content.
    """
    message = new_message(host, inbox_key(record.type, key), record, content)
    try:
        receipt = await patiently(lambda: host.world.queue.send(run.uid, message))
    except NotFound:
        raise deleted(run) from None
    if check_readable(receipt.digest) != message.digest:
        raise Conflict(
            f"The key {key!r} was used for another {record.type} to {run.id!r}. Use a new key."
        )
    return receipt.position


async def first_digest(host: Host, run: Run, patience: float = CLIENT_PATIENCE) -> str:
    """Of what the run was created with.

    Reading it also shows that this process has the run's encryption key.
    """
    try:
        [first] = await patiently(lambda: host.world.queue.inbox(run.uid, 0, 1), patience)
        # A run from before encryption shows the key only in its later messages.
        if run.inbox_length > 1:
            [last] = await patiently(
                lambda: host.world.queue.inbox(run.uid, run.inbox_length - 1, 1), patience
            )
            check_readable(last.digest)
    except NotFound:
        raise deleted(run) from None
    return check_readable(first.digest)
