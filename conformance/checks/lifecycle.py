"""Opening, closing and opening again."""

import asyncio
import re
from contextlib import AsyncExitStack

from conformance import expect
from conformance.checks.deletion import expect_purged
from conformance.concurrency import background, outcome, spin, together
from conformance.context import HOUR, Context, check, message, new_run
from world import Batch, Conflict, NotFound, Parent, Receipt, WorldError

_SECRET_IN_URL = re.compile(r"://[^/@\s]*:[^*/@\s][^/@\s]*@|[?&](password|authToken)=[^*&\s]")
"""One that is masked with asterisks does not count."""


@check
async def data_outlives_the_connection(ctx: Context) -> None:
    """Once every connection is closed, a new one finds the data as it was.

    That covers every record, event, chunk, message and key.
    """
    namespace = ctx.spare_namespace()
    async with namespace.open() as before:
        lease = await before.leased("z", message=message("first"), labels={"team": "ops"})
        await before.queue.send(lease.uid, message("second"))
        await before.events.append(Batch(lease, 0, [b"1", b"2"], acknowledge=1, status="running"))
        await before.streams.append(lease, "out", 0, [b"a"])
        await before.streams.close(lease, "out")
        await before.streams.drop(lease, "dropped")
        run = await before.get(lease.uid)
    async with namespace.open() as after:
        expect.same_run("the run", await after.runs.get("z"), run)
        expect.equal("the log", await after.log(run.uid), [b"1", b"2"])
        expect.equal("the inbox", await after.inbox(run.uid), [None, b"second"])
        expect.equal("the stream", await after.chunks(run.uid, "out"), [b"a"])
        first = message("first")
        expect.equal(
            "a repeated key", await after.queue.send(run.uid, first), Receipt(1, first.digest)
        )
        with expect.raises(Conflict, "an append to the closed stream"):
            await after.streams.append(lease, "out", 1, [b"b"])
        with expect.raises(NotFound, "an append to the dropped stream"):
            await after.streams.append(lease, "dropped", 0, [b"a"])
        await after.create("a")
        expect.equal("the listing", await after.listed(limit=1), ["z", "a"])


@check
async def queue_outlives_the_connection(ctx: Context) -> None:
    """Closing leaves leases to expire and wake-ups standing, and tokens go on rising."""
    namespace = ctx.spare_namespace()
    async with namespace.open() as before:
        held, due = await before.leased("held"), await before.due()
        await before.park(await before.leased(), HOUR)
        expired = await before.take_over(await before.leased())
        await before.expire(expired)
    async with namespace.open() as after:
        tokens = {claim.lease.uid: claim.lease.token for claim in await after.claim()}
        expect.equal("the due runs", sorted(tokens), sorted([due.uid, expired.uid]))
        expect.that(
            "the token",
            tokens[expired.uid] > expired.token,
            f"above {expired.token}",
            tokens[expired.uid],
        )
        expect.equal("a claim of the held run", await after.queue.claim_run("held", HOUR), None)
        await after.events.append(Batch(held, 0, [b"1"]))


@check
async def ancestry_outlives_the_connection(ctx: Context) -> None:
    """A new connection knows which runs were deleted, and which forks keep them."""
    namespace = ctx.spare_namespace()
    async with namespace.open() as before:
        parent = await before.leased(events=1)
        forks = [await before.create(id, parent=Parent(parent.uid, 1)) for id in "ab"]
        await before.runs.delete(parent.uid)
    async with namespace.open() as after:
        expect.equal("the listing", await after.listed(), ["a", "b"])
        for fork in forks:
            expect.equal("the parent's log", await after.log(parent.uid), [b"1"])
            await after.runs.delete(fork.uid)
        await expect_purged(after, parent.uid, "the parent, after its last fork")


@check
async def world_can_be_opened_again(ctx: Context) -> None:
    """A World that was closed can be opened again, and goes on where it was."""
    world = ctx.spare_namespace().world()
    async with world:
        lease = expect.present("the lease", (await world.runs.create(new_run(lease_ms=HOUR))).lease)
    for after in range(2):
        async with world:
            await world.events.append(Batch(lease, after, [b"x"]))
            await world.streams.append(lease, "out", after, [b"x"])
            run = await world.runs.get_by_uid(lease.uid)
            expect.fields("the run", run, last_seq=after + 1, streams={"out": after + 1})


@check
async def entering_nests(ctx: Context) -> None:
    """`async with` gives the World itself, and can be nested.

    Leaving an inner block, or closing another connection, leaves the World open.
    """
    async with ctx.world as inner:
        expect.that("what `async with` gives", inner is ctx.world, "the World itself", inner)
        await ctx.create("a")
    async with ctx.namespace.open() as other:
        await other.create("b")
    await ctx.create("c")
    expect.equal("the listing", await ctx.listed(), ["a", "b", "c"])


@check
async def many_open_a_new_namespace_at_once(ctx: Context) -> None:
    """Connections that create the schema at the same time all succeed.

    None wipes what another wrote.
    """
    namespace = ctx.spare_namespace()

    async def open_and_create(id: str) -> None:
        async with namespace.open() as connection:
            await connection.create(id)

    await together(*map(open_and_create, "abcd"))
    async with namespace.open() as connection:
        expect.equal("the runs", sorted(await connection.listed()), list("abcd"))


@check
async def close_leaves_no_task(ctx: Context) -> None:
    """Closing ends every task that the World started."""
    # A driver that is open may start tasks at any time.
    await ctx.world.close()
    earlier = asyncio.all_tasks()

    async def left() -> list[asyncio.Task[object]]:
        return list(asyncio.all_tasks() - earlier)

    try:
        async with ctx.spare_namespace().open() as connection:
            lease = await connection.leased(events=1)
            await connection.streams.append(lease, "out", 0, [b"1"])
            await connection.streams.close(lease, "out")
            async for _ in connection.streams.follow(lease.uid, "out"):
                await connection.queue.send(lease.uid, message("m"))
        await expect.eventually("that no task is left", left, lambda tasks: not tasks)
    finally:
        await ctx.world.open()


@check
async def close_answers_writes_in_flight(ctx: Context) -> None:
    """An append that is in flight when the World closes comes to an end.

    It is stored, or it raises an error of the contract.
    """
    namespace = ctx.spare_namespace()
    for turns in (1, 2, 5):
        async with AsyncExitStack() as outer:
            async with namespace.open() as before:
                lease = await before.leased()
                batch = Batch(lease, 0, [b"1", b"2"])
                append = await outer.enter_async_context(
                    background(outcome(before.events.append(batch), WorldError))
                )
                await spin(turns)
            acknowledged = await append is None
        async with namespace.open() as after:
            if not acknowledged:
                await after.events.append(batch)
            expect.equal(
                f"the log (acknowledged={acknowledged})", await after.log(lease.uid), [b"1", b"2"]
            )


@check
async def describes_itself_without_secrets(ctx: Context) -> None:
    """The location and each warning are text for people.

    Neither they nor the repr hold a URL's password.
    """
    warnings = await ctx.world.warnings()
    expect.that("the warnings", not isinstance(warnings, str), "a sequence of sentences", warnings)
    for text in (ctx.world.location, repr(ctx.world), *warnings):
        expect.that(
            "a description", isinstance(text, str) and bool(text.strip()), "some text", text
        )
        expect.that(
            "a description",
            not _SECRET_IN_URL.search(text),
            "no password",
            "one, which is not shown here",
        )
