"""Sending messages, reading them and acknowledging them."""

from conformance import expect
from conformance.context import UNKNOWN_UID, Context, check, message
from world import Batch, Message, NewMessage, NotFound, Receipt


@check
async def positions_have_no_gaps(ctx: Context) -> None:
    """Each run's positions start at 1 and follow the order of sending.

    A key belongs to one inbox.
    """
    for run in (await ctx.create(), await ctx.create()):
        stored = []
        for position, key in enumerate("zam", 1):
            receipt = await ctx.queue.send(run.uid, NewMessage(key, run.id, key.encode()))
            expect.equal("the receipt", receipt, Receipt(position, run.id))
            stored.append(Message(position, key, run.id, key.encode()))
        expect.equal("the inbox", list(await ctx.queue.inbox(run.uid)), stored)
        expect.fields("the run", await ctx.get(run.uid), inbox_length=3, acknowledged=0, last_seq=0)


@check
async def read_any_window(ctx: Context) -> None:
    """A read gives the next `limit` messages past `after`, or all that are left.

    It gives them whether they are acknowledged or not.
    """
    lease = await ctx.leased()
    positions = list(range(1, 12))
    for position in positions:
        await ctx.queue.send(lease.uid, message(str(position)))
    await ctx.events.append(Batch(lease, 0, [b"1"], acknowledge=4))
    for after in range(13):
        for limit in (1, 3, 20):
            got = [entry.position for entry in await ctx.queue.inbox(lease.uid, after, limit)]
            expect.equal(f"{limit} messages after {after}", got, positions[after : after + limit])


@check
async def repeated_key_returns_the_first_receipt(ctx: Context) -> None:
    """A key that the inbox has had changes nothing and uses no position.

    The send returns the first position and digest.
    """
    run = await ctx.create()
    await ctx.queue.send(run.uid, NewMessage("a", "first", b"first"))
    await ctx.queue.send(run.uid, message("b"))
    async with ctx.unchanged(run.uid, "a repeated key"):
        receipt = await ctx.queue.send(run.uid, NewMessage("a", "second", b"second"))
    expect.equal("the receipt", receipt, Receipt(1, "first"))
    expect.fields("the next receipt", await ctx.queue.send(run.uid, message("c")), position=3)


@check
async def acknowledging_drops_only_the_payload(ctx: Context) -> None:
    """An acknowledged message loses its payload, and keeps its position, key and digest.

    A repeat of its key is therefore still recognised.
    """
    lease = await ctx.leased(message=NewMessage("a", "A", b"a"))
    for key in "bc":
        await ctx.queue.send(lease.uid, NewMessage(key, key.upper(), key.encode()))
    await ctx.events.append(Batch(lease, 0, [b"1"], acknowledge=2))
    stored = [Message(1, "a", "A", None), Message(2, "b", "B", None), Message(3, "c", "C", b"c")]
    expect.equal("the inbox", list(await ctx.queue.inbox(lease.uid)), stored)
    expect.fields("the run", await ctx.get(lease.uid), inbox_length=3, acknowledged=2)
    async with ctx.unchanged(lease.uid, "repeating an acknowledged key"):
        expect.equal("the receipt", await ctx.queue.send(lease.uid, message("b")), Receipt(2, "B"))


@check
async def acknowledging_never_goes_back(ctx: Context) -> None:
    """Acknowledging a lower position than before changes nothing, and the batch is still stored."""
    lease = await ctx.leased()
    for key in "abc":
        await ctx.queue.send(lease.uid, message(key))
    for after, (position, acknowledged) in enumerate(((0, 0), (2, 2), (1, 2), (0, 2), (3, 3))):
        await ctx.events.append(Batch(lease, after, [b"x"], acknowledge=position))
        what = f"after acknowledging {position}"
        expect.fields(
            f"the run {what}",
            await ctx.get(lease.uid),
            acknowledged=acknowledged,
            last_seq=after + 1,
        )
        payloads = [*[None] * acknowledged, *[b"a", b"b", b"c"][acknowledged:]]
        expect.equal(f"the inbox {what}", await ctx.inbox(lease.uid), payloads)


@check
async def inbox_of_a_missing_run(ctx: Context) -> None:
    """Sending to a run that does not exist, or reading its inbox, raises NotFound."""
    await ctx.create("a")
    for uid in (UNKNOWN_UID, "a"):
        with expect.raises(NotFound, f"sending to {uid!r}"):
            await ctx.queue.send(uid, message("m"))
        with expect.raises(NotFound, f"reading the inbox of {uid!r}"):
            await ctx.queue.inbox(uid)
