"""Writes that are in flight together, and may share a commit, keep their own outcomes."""

from dataclasses import replace

from conformance import expect
from conformance.concurrency import background, outcome, spin, together
from conformance.context import HOUR, UNKNOWN_UID, Context, check, message, new_run
from world import Batch, Conflict, Invalid, Lease, LeaseLost, NotFound, Parent, Release


@check
async def appends_keep_their_own_fields(ctx: Context) -> None:
    """Many appends at once do not mix.

    Each run gets its own events, acknowledgement, status, labels and release.
    """
    leases = await together(
        *(ctx.leased(message=message("first"), labels={"n": "old"}) for _ in range(32))
    )
    batches = [_numbered_batch(n, lease) for n, lease in enumerate(leases)]
    await together(*map(ctx.events.append, batches))
    for n, batch in enumerate(batches):
        uid = batch.lease.uid
        run = await ctx.get(uid)
        expect.fields(
            f"run {n}", run, status=batch.status or "pending", labels=batch.labels or {"n": "old"}
        )
        expect.fields(
            f"run {n}",
            run,
            acknowledged=n & 1,
            last_seq=len(batch.payloads),
            held=batch.release is None,
        )
        expect.equal(
            f"whether run {n} has no due time", run.due_at is None, batch.release == Release(1)
        )
        expect.equal(f"the log of run {n}", await ctx.log(uid), batch.payloads)
        expect.equal(f"the inbox of run {n}", await ctx.inbox(uid), [None if n & 1 else b"first"])


@check
async def refused_append_spares_its_neighbours(ctx: Context) -> None:
    """One run's refusal never fails another run's append, and stores nothing of its own."""
    leases = await together(*(ctx.leased() for _ in range(7)))
    stale = Lease(leases[1].uid, leases[1].token + 1)
    cases = [
        (Batch(leases[0], 0, [b"x"]), None),
        (Batch(stale, 0, [b"x"]), LeaseLost),
        (Batch(leases[2], 0, [b"x"]), None),
        (Batch(leases[3], 5, [b"x"]), Conflict),
        (Batch(leases[4], 0, [b"x"], acknowledge=1), Invalid),
        (Batch(Lease(UNKNOWN_UID, 1), 0, [b"x"]), LeaseLost),
        (Batch(leases[6], 0, [b"x"]), None),
    ]
    got = await together(
        *(outcome(ctx.events.append(batch), LeaseLost, Conflict, Invalid) for batch, _ in cases)
    )
    expect.equal("the outcomes", got, [refusal for _, refusal in cases])
    logs = [await ctx.log(lease.uid) for lease in leases]
    expect.equal("the logs", logs, [[] if refusal else [b"x"] for _, refusal in cases])


@check
async def refused_chunks_spare_their_neighbours(ctx: Context) -> None:
    """One stream's refusal never fails an append to another, of the same run or not."""
    first, stale, second, third = await together(*(ctx.leased() for _ in range(4)))
    await ctx.park(stale)
    await ctx.streams.close(second, "closed")
    await ctx.streams.drop(third, "dropped")
    cases = [
        (first, "a", 0, None),
        (stale, "a", 0, LeaseLost),
        (second, "closed", 0, Conflict),
        (third, "dropped", 0, NotFound),
        (first, "b", 3, Conflict),
        (second, "a", 0, None),
        (first, "c", 0, None),
    ]
    appends = (ctx.streams.append(lease, name, after, [b"x"]) for lease, name, after, _ in cases)
    got = await together(*(outcome(append, LeaseLost, Conflict, NotFound) for append in appends))
    expect.equal("the outcomes", got, [refusal for *_, refusal in cases])
    lengths = [dict((await ctx.get(lease.uid)).streams) for lease in (first, stale, second, third)]
    expect.equal(
        "the streams of each run", lengths, [{"a": 1, "c": 1}, {}, {"closed": 0, "a": 1}, {}]
    )


@check
async def refused_create_spares_its_neighbours(ctx: Context) -> None:
    """Of many creates at once, each gets its own run or its own refusal."""
    taken = await ctx.create("taken")
    requests = [
        new_run("leased", lease_ms=HOUR),
        new_run("orphan", parent=Parent(UNKNOWN_UID, 0)),
        new_run("taken", message=message("ignored")),
        new_run("too far", parent=Parent(taken.uid, 1)),
        new_run("due", message=message("due")),
        new_run("fork", parent=Parent(taken.uid, 0), message=message("fork")),
    ]
    replies = await together(
        *(outcome(ctx.runs.create(new), NotFound, Invalid) for new in requests)
    )
    expect.equal(
        "the outcomes, as (id, new, leased)",
        [
            reply if isinstance(reply, type) else (reply.run.id, reply.new, bool(reply.lease))
            for reply in replies
        ],
        [
            ("leased", True, True),
            NotFound,
            ("taken", False, False),
            Invalid,
            ("due", True, False),
            ("fork", True, False),
        ],
    )
    inboxes = {id: await ctx.inbox((await ctx.runs.get(id)).uid) for id in await ctx.listed()}
    expect.equal(
        "the inboxes", inboxes, {"taken": [], "leased": [], "due": [b"due"], "fork": [b"fork"]}
    )


@check
async def one_run_twice_in_flight(ctx: Context) -> None:
    """Of several appends at one seq of one run, on one connection, exactly one is stored."""
    lease = await ctx.leased()
    payloads = [b"a", b"b", b"c"]
    got = await together(
        *(outcome(ctx.events.append(Batch(lease, 0, [data])), Conflict) for data in payloads)
    )
    expect.equal("the number of appends that succeeded", got.count(None), 1)
    expect.equal("the log", await ctx.log(lease.uid), [payloads[got.index(None)]])


@check
async def cancelled_append_spares_its_neighbours(ctx: Context) -> None:
    """Cancelling the caller of one append never fails another.

    The cancelled append lands whole or not at all.
    """
    for turns in (1, 2, 3, 5, 10):
        victim, *leases = await together(*(ctx.leased() for _ in range(4)))
        async with background(
            ctx.events.append(Batch(victim, 0, [b"1", b"2"], status="done"))
        ) as cancelled:

            async def cancel(turns: int = turns) -> None:
                await spin(turns - 1)
                cancelled.cancel()

            await together(
                *(ctx.events.append(Batch(lease, 0, [b"x"])) for lease in leases), cancel()
            )
        expect.equal(
            "the neighbours' logs", [await ctx.log(lease.uid) for lease in leases], [[b"x"]] * 3
        )
        run = await ctx.get(victim.uid)
        state = (run.last_seq, run.status)
        expect.that(
            "the cancelled append",
            state in ((0, "pending"), (2, "done")),
            "all of it or none",
            state,
        )


def _numbered_batch(n: int, lease: Lease) -> Batch:
    """Return a batch in which each bit of `n` sets one of the optional fields."""
    batch = Batch(lease, 0, [b"%d" % n] * (1 + n % 3))
    if n & 1:
        batch = replace(batch, acknowledge=1)
    if n & 2:
        batch = replace(batch, status=str(n))
    if n & 4:
        batch = replace(batch, labels={"n": str(n)})
    if n & 8 and n & 16:
        batch = replace(batch, release=Release(1, HOUR))
    elif n & 8:
        batch = replace(batch, release=Release(1))
    return batch
