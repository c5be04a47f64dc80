"""One writer: which leases may write, for every kind of write."""

from conformance import expect
from conformance.context import HOUR, UNKNOWN_UID, Context, check, message
from world import Batch, Lease, LeaseLost, Release


async def expect_lost(ctx: Context, lease: Lease, after: int = 0) -> None:
    """Expect the refusal of each write, though each is right but for its lease.

    The log's last seq is `after`.
    """
    with expect.raises(LeaseLost, "an append of events"):
        await ctx.events.append(
            Batch(lease, after, [b"stale"], status="stale", labels={"stale": "yes"})
        )
    with expect.raises(LeaseLost, "an append to a stream"):
        await ctx.streams.append(lease, "unwritten", 0, [b"stale"])
    with expect.raises(LeaseLost, "closing a stream"):
        await ctx.streams.close(lease, "out")
    with expect.raises(LeaseLost, "dropping a stream"):
        await ctx.streams.drop(lease, "out")
    expect.equal("a renewal", list(await ctx.queue.renew([lease], 2 * HOUR)), [None])
    with expect.raises(LeaseLost, "a release"):
        await ctx.queue.release(lease, Release(0, 0))


async def _writer(ctx: Context) -> Lease:
    lease = await ctx.leased(message=message("first"))
    await ctx.streams.append(lease, "out", 0, [b"1"])
    return lease


@check
async def taken_over_lease_is_refused(ctx: Context) -> None:
    """Once another connection has claimed the run, the old lease writes nothing.

    That holds even after the new lease ends.
    """
    old, other = await _writer(ctx), await ctx.connect()
    new = await other.take_over(old)
    async with ctx.unchanged(old.uid, "writes under the old lease"):
        await expect_lost(ctx, old)
    await other.park(new)
    async with ctx.unchanged(old.uid, "writes under the old lease, with the run unheld"):
        await expect_lost(ctx, old)


@check
async def released_lease_is_refused(ctx: Context) -> None:
    """A release kills the token, though nobody has claimed since.

    So a repeated release raises LeaseLost.
    """
    lease = await _writer(ctx)
    await ctx.park(lease, HOUR)
    async with ctx.unchanged(lease.uid, "writes under a released lease"):
        await expect_lost(ctx, lease)


@check
async def releasing_append_kills_the_token(ctx: Context) -> None:
    """An append that releases kills the token as a release does."""
    lease = await _writer(ctx)
    await ctx.events.append(Batch(lease, 0, [b"1"], release=Release(1)))
    async with ctx.unchanged(lease.uid, "writes under a released lease"):
        await expect_lost(ctx, lease, after=1)


@check
async def lease_never_given_is_refused(ctx: Context) -> None:
    """Only the run's latest lease writes.

    A higher token, token 0 and a lease on a missing run are all refused.
    """
    held, idle = await _writer(ctx), await ctx.create("idle")
    for lease in (
        Lease(held.uid, held.token + 1),
        Lease(held.uid, 0),
        Lease(idle.uid, 0),
        Lease(idle.uid, 1),
    ):
        async with ctx.unchanged(lease.uid, f"writes under the made-up token {lease.token}"):
            await expect_lost(ctx, lease)
    for uid in (UNKNOWN_UID, "idle"):
        await expect_lost(ctx, Lease(uid, 1))


@check
async def expiry_alone_refuses_nothing(ctx: Context) -> None:
    """An expired lease that nobody took still writes, and writing does not renew it."""
    lease = await ctx.leased()
    await ctx.expire(lease)
    await ctx.events.append(Batch(lease, 0, [b"1"]))
    await ctx.streams.append(lease, "out", 0, [b"1"])
    await ctx.streams.close(lease, "empty")
    await ctx.streams.drop(lease, "other")
    expect.fields("the run", await ctx.get(lease.uid), last_seq=1, streams={"out": 1, "empty": 0})
    expect.equal("the due runs", await ctx.claim_uids(), [lease.uid])


@check
async def lease_works_on_any_connection(ctx: Context) -> None:
    """A lease is a uid and a token, and connections can take turns to write under it."""
    lease, other = await ctx.leased(), await ctx.connect()
    for after, writer in enumerate((ctx, other, ctx, other)):
        await writer.events.append(Batch(lease, after, [b"%d" % after]))
        await writer.streams.append(lease, "out", after, [b"%d" % after])
    expect.equal("the log", await ctx.log(lease.uid), [b"0", b"1", b"2", b"3"])
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), [b"0", b"1", b"2", b"3"])
    await other.park(lease)
    await expect_lost(ctx, lease, after=4)
