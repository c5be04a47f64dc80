"""Sending a write again when there is no telling whether it landed."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from conformance import expect
from conformance.concurrency import background, spin, together
from conformance.context import HOUR, Context, check, message, new_run
from world import Batch, Conflict, LeaseLost, Release


@check
async def repeated_batch_changes_nothing(ctx: Context) -> None:
    """A batch that is stored already succeeds on any connection, and changes nothing.

    That holds even after later batches.
    """
    lease = await ctx.leased(events=1)
    batch = Batch(
        lease, 1, [b"a", b"b"], status="early", labels={"age": "early"}, definition="early"
    )
    await ctx.events.append(batch)
    async with ctx.unchanged(lease.uid, "repeating the last batch"):
        await ctx.events.append(batch)
    await ctx.events.append(
        Batch(lease, 3, [b"c"], status="late", labels={"age": "late"}, definition="late")
    )
    async with ctx.unchanged(lease.uid, "repeating an earlier batch on another connection"):
        await (await ctx.connect()).events.append(batch)


@check
async def repeated_releasing_batch_changes_nothing(ctx: Context) -> None:
    """A batch that released the lease can be repeated.

    The repeat loses no later wake-up, and ends no later lease.
    """
    old = await ctx.leased()
    batch = Batch(old, 0, [b"a"], release=Release(0, HOUR))
    await ctx.events.append(batch)
    async with ctx.unchanged(old.uid, "a repeat while the run sleeps"):
        await ctx.events.append(batch)
    await ctx.queue.send(old.uid, message("m"))
    async with ctx.unchanged(old.uid, "a repeat while the run is due"):
        await ctx.events.append(batch)
    await ctx.events.append(Batch(await ctx.hold(old.uid), 1, [b"b"]))
    async with ctx.unchanged(old.uid, "a repeat while another lease holds the run"):
        await ctx.events.append(batch)


@check
async def other_payloads_are_no_repeat(ctx: Context) -> None:
    """A batch is a repeat only if every one of its payloads is stored, at its seq."""
    lease = await ctx.leased(events=2)
    different = (
        (0, [b"x", b"2"]),
        (0, [b"1", b"x"]),
        (0, [b"1", b"2", b"3"]),
        (1, [b"2", b"3"]),
        (1, [b"1"]),
    )
    async with ctx.unchanged(lease.uid, "batches that only resemble the stored one"):
        for after, payloads in different:
            with expect.raises(Conflict, f"appending {payloads} after {after}"):
                await ctx.events.append(Batch(lease, after, payloads))
    await ctx.take_over(lease)
    for after, payloads in different:
        with expect.raises(LeaseLost, f"appending {payloads} after {after}, under a lost lease"):
            await ctx.events.append(Batch(lease, after, payloads))


@check
async def other_token_is_no_repeat(ctx: Context) -> None:
    """The same payloads under another token are no repeat.

    Two workers therefore never both think that they wrote them.
    """
    old = await ctx.leased(events=1)
    await ctx.streams.append(old, "out", 0, [b"1"])
    new = await ctx.take_over(old)
    await ctx.events.append(Batch(new, 1, [b"2"]))
    await ctx.streams.append(new, "out", 1, [b"2"])
    for lease, after, payload, error in ((new, 0, b"1", Conflict), (old, 1, b"2", LeaseLost)):
        with expect.raises(error, "appending the event that another lease stored"):
            await ctx.events.append(Batch(lease, after, [payload]))
        with expect.raises(error, "appending the chunk that another lease stored"):
            await ctx.streams.append(lease, "out", after, [payload])


@check
async def repeated_chunks_change_nothing(ctx: Context) -> None:
    """Chunks that are stored already under this token succeed.

    They do so even once the stream is closed or the lease is lost.
    """
    lease = await ctx.leased()
    repeat = partial(ctx.streams.append, lease, "out", 0, [b"1", b"2"])
    await repeat()
    await repeat()
    await ctx.streams.append(lease, "out", 2, [b"3"])
    await repeat()
    await ctx.streams.close(lease, "out")
    await repeat()
    await ctx.take_over(lease)
    async with ctx.unchanged(lease.uid, "repeating chunks under a lost lease"):
        await repeat()
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), [b"1", b"2", b"3"])


@check
async def other_chunks_are_no_repeat(ctx: Context) -> None:
    """Chunks are a repeat only if every one of them is stored, at its position."""
    lease = await ctx.leased()
    await ctx.streams.append(lease, "out", 0, [b"1", b"2"])
    async with ctx.unchanged(lease.uid, "chunks that only resemble the stored ones"):
        for after, payloads in (
            (0, [b"x", b"2"]),
            (0, [b"1", b"x"]),
            (0, [b"1", b"2", b"3"]),
            (1, [b"1"]),
        ):
            with expect.raises(Conflict, f"appending {payloads} after {after}"):
                await ctx.streams.append(lease, "out", after, payloads)


@check
async def repeat_may_overtake_the_original(ctx: Context) -> None:
    """A write and its repeat may be in flight at once, on one connection or two.

    All succeed, and one is stored.
    """
    lease = await ctx.leased()
    writers = (ctx, ctx, await ctx.connect())
    payloads = [b"%d" % after for after in range(8)]
    for after, payload in enumerate(payloads):
        await together(
            *(writer.events.append(Batch(lease, after, [payload])) for writer in writers)
        )
        await together(
            *(writer.streams.append(lease, "out", after, [payload]) for writer in writers)
        )
    expect.equal("the log", await ctx.log(lease.uid), payloads)
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), payloads)


@check
async def cancelled_write_can_be_sent_again(ctx: Context) -> None:
    """Wherever a caller is cancelled, the World stays usable.

    Sending the write again stores it once.
    """
    lease = await ctx.leased()
    keys = [str(turns) for turns in (1, 2, 3, 4, 6, 9, 15, 30, 60, 120)]
    for after, key in enumerate(keys):
        writes: list[Callable[[], Coroutine[Any, Any, object]]] = [
            partial(ctx.runs.create, new_run(key, definition="cancelled")),
            partial(ctx.events.append, Batch(lease, after, [key.encode()])),
            partial(ctx.streams.append, lease, "out", after, [key.encode()]),
            partial(ctx.queue.send, lease.uid, message(key)),
        ]
        for write in writes:
            async with background(write()):
                await spin(int(key))
            await write()
    payloads = [key.encode() for key in keys]
    expect.equal("the runs", await ctx.listed(definitions=["cancelled"]), keys)
    expect.equal("the log", await ctx.log(lease.uid), payloads)
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), payloads)
    expect.equal("the inbox", await ctx.inbox(lease.uid), payloads)
