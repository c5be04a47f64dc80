"""What one run does to another. Each is safe to repeat, and outlasts any outage."""

from contextlib import suppress
from functools import partial
from typing import Any

from harness.client.messages import inbox_key, new_message
from harness.host import Host
from harness.kin.labels import address, child_labels, is_under
from harness.log.codec import digest
from harness.log.events import CancelRequested, Record, Replied, Started
from harness.log.patience import FOREVER, patiently
from harness.status import Status
from world import Conflict, NewRun, NotFound, Parent, Run


async def create_child(
    host: Host,
    owner: Run,
    id: str,
    definition: str,
    started: Started,
    fork_of: Parent | None = None,
) -> Run:
    status = Status.PENDING if definition.startswith("workflow:") else Status.IDLE
    message = new_message(host, Started.type, started, started.seed)
    new = NewRun(id, definition, status.value, child_labels(owner, started.depth), message, fork_of)
    created = await patiently(partial(host.world.runs.create, new), FOREVER)
    if not created.new:
        [first] = await patiently(partial(host.world.queue.inbox, created.run.uid, 0, 1), FOREVER)
        if first.digest != message.digest:
            raise Conflict(f"The id {id!r} belongs to another run. Use another id.")
    return created.run


async def find_child(host: Host, owner: Run, id: str) -> Run:
    child = await patiently(partial(host.world.runs.get, id), FOREVER)
    if not is_under(child, owner):
        raise NotFound(f"The run {id!r} is not a child of {owner.id!r}.")
    return child


async def post(host: Host, run: Run, key: str, record: Record) -> None:
    message = new_message(host, inbox_key(record.type, key), record, None)
    await patiently(partial(host.world.queue.send, run.uid, message), FOREVER)


async def cancel_child(host: Host, owner: Run, id: str, key: str) -> None:
    with suppress(NotFound):
        await post(host, await find_child(host, owner, id), key, CancelRequested())


async def reply(host: Host, reply_to: list[Any], replied: Replied, retries: int = 0) -> None:
    """An owner that is gone needs no reply."""
    with suppress(NotFound):
        owner = await patiently(partial(host.world.runs.get, reply_to[0]), FOREVER)
        if address(owner) == reply_to[:2]:
            await post(host, owner, digest([replied.token, retries]), replied)
