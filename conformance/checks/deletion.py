"""Deleting a run that has no forks."""

from conformance import expect
from conformance.checks.fencing import expect_lost
from conformance.context import HOUR, UNKNOWN_UID, Context, check, message
from world import NotFound, Receipt, Run


async def expect_deleted(ctx: Context, run: Run) -> None:
    """Expect what holds for any deleted run, kept for its forks or not."""
    with expect.raises(NotFound, "getting a deleted run by id"):
        await ctx.runs.get(run.id)
    with expect.raises(NotFound, "claiming a deleted run by id"):
        await ctx.queue.claim_run(run.id, HOUR)
    for key in ("first", "new"):
        with expect.raises(NotFound, f"sending the key {key!r} to a deleted run"):
            await ctx.queue.send(run.uid, message(key))
    with expect.raises(NotFound, "reading the inbox of a deleted run"):
        await ctx.queue.inbox(run.uid)
    ids = await ctx.listed()
    expect.that("the listing", run.id not in ids, f"no {run.id!r}", ids)


async def expect_purged(ctx: Context, uid: str, what: str) -> None:
    with expect.raises(NotFound, f"getting {what} by uid"):
        await ctx.get(uid)
    with expect.raises(NotFound, f"reading the log of {what}"):
        await ctx.events.read(uid)
    with expect.raises(NotFound, f"reading a stream of {what}"):
        await ctx.streams.read(uid, "out")


@check
async def deleted_run_is_gone(ctx: Context) -> None:
    """A deleted run with no forks is NotFound to every operation on every connection.

    It is in no listing.
    """
    other = await ctx.connect()
    lease = await ctx.leased("a", events=2, message=message("first"), labels={"team": "ops"})
    await ctx.streams.append(lease, "out", 0, [b"1"])
    run = await other.runs.get("a")
    await ctx.runs.delete(run.uid)
    for connection in (other, ctx):
        await expect_deleted(connection, run)
        await expect_purged(connection, run.uid, "a deleted run")
        expect.equal("a listing by its label", await connection.listed(labels={"team": "ops"}), [])


@check
async def delete_voids_the_lease(ctx: Context) -> None:
    """The lease on a deleted run writes nothing, and so cannot bring it back."""
    lease = await ctx.leased(events=1)
    await ctx.runs.delete(lease.uid)
    await expect_lost(ctx, lease, after=1)
    await expect_purged(ctx, lease.uid, "a deleted run that was written to")


@check
async def delete_leaves_the_queue(ctx: Context) -> None:
    """A deleted run is never claimed, and takes up no place in a claim."""
    expired = await ctx.leased()
    await ctx.expire(expired)
    uids = [expired.uid, (await ctx.due()).uid]
    kept = await ctx.due()
    for uid in uids:
        await ctx.runs.delete(uid)
    expect.equal("a claim of one", [claim.run.uid for claim in await ctx.claim(1)], [kept.uid])
    expect.equal("the other due runs", await ctx.claim_uids(), [])


@check
async def delete_frees_the_id(ctx: Context) -> None:
    """A run that reuses an id has a new uid and a new place in listings.

    It has nothing of the old run, whose lease is dead.
    """
    old = await ctx.leased("a", events=2, message=message("first"), labels={"old": "yes"})
    await ctx.streams.close(old, "out")
    await ctx.streams.drop(old, "dropped")
    await ctx.create("b")
    await ctx.runs.delete(old.uid)
    new = await ctx.leased("a")
    expect.that("the new uid", new.uid != old.uid, "another than the old run's", new.uid)
    expect.fields(
        "the new run", await ctx.runs.get("a"), last_seq=0, inbox_length=0, streams={}, labels={}
    )
    expect.equal("the listing", await ctx.listed(), ["b", "a"])
    await ctx.queue.send(new.uid, message("other"))
    expect.equal(
        "the receipt of an old key",
        await ctx.queue.send(new.uid, message("first")),
        Receipt(2, "digest of first"),
    )
    for name in ("out", "dropped"):
        await ctx.streams.append(new, name, 0, [b"new"])
    async with ctx.unchanged(new.uid, "writes to the old run, and deleting it again"):
        await expect_lost(ctx, old)
        await ctx.runs.delete(old.uid)
    expect.fields("the run that has the id", await ctx.runs.get("a"), uid=new.uid)


@check
async def delete_touches_nothing_else(ctx: Context) -> None:
    """Delete removes the run with that uid only, and is quiet when there is none."""
    kept, victim = [
        await ctx.leased(id, events=1, message=message("first")) for id in ("kept", "victim")
    ]
    for lease in (kept, victim):
        await ctx.streams.append(lease, "out", 0, [b"1"])
    async with ctx.unchanged(kept.uid, "deleting other runs"):
        for uid in (victim.uid, victim.uid, UNKNOWN_UID, "kept"):
            await ctx.runs.delete(uid)
    expect.equal("the listing", await ctx.listed(), ["kept"])
