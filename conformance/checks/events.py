"""Appending to a log and reading it."""

from conformance import expect
from conformance.context import HOUR, UNKNOWN_UID, Context, check, message
from world import Batch, Conflict, Event, Invalid, Lease, LeaseLost, NotFound, Release


def _everything(lease: Lease, after: int, acknowledge: int) -> Batch:
    return Batch(
        lease, after, [b"x", b"y"], acknowledge, "done", {"new": "label"}, "renamed", Release(1, 0)
    )


@check
async def seqs_have_no_gaps(ctx: Context) -> None:
    """Seqs start at 1 and go on without a gap across batches and leases.

    Each event has its writer's token.
    """
    first = await ctx.leased()
    await ctx.events.append(Batch(first, 0, [b"a"]))
    await ctx.events.append(Batch(first, 1, [b"b", b"c"], hint=False))
    second = await ctx.take_over(first)
    await ctx.events.append(Batch(second, 3, [b"d"]))
    stored = [Event(1, first.token, b"a"), Event(2, first.token, b"b"), Event(3, first.token, b"c")]
    expect.equal(
        "the log", list(await ctx.events.read(first.uid)), [*stored, Event(4, second.token, b"d")]
    )
    expect.fields("the run", await ctx.get(first.uid), last_seq=4)


@check
async def read_any_window(ctx: Context) -> None:
    """A read gives the next `limit` events past `after`, or all that are left.

    It does not matter where the batches began.
    """
    lease = await ctx.leased()
    log = [b"%d" % seq for seq in range(1, 13)]
    for start, end in ((0, 3), (3, 4), (4, 12)):
        await ctx.events.append(Batch(lease, start, log[start:end]))
    for after in range(14):
        for limit in (1, 3, 20):
            got = [
                (event.seq, event.payload)
                for event in await ctx.events.read(lease.uid, after, limit)
            ]
            expect.equal(
                f"{limit} events after {after}", got, list(enumerate(log, 1))[after : after + limit]
            )


@check
async def read_of_a_missing_run(ctx: Context) -> None:
    """Reading the log of a run that does not exist raises NotFound; it is not an empty log."""
    await ctx.leased("a", events=1)
    for uid in (UNKNOWN_UID, "a"):
        with expect.raises(NotFound, f"reading {uid!r}"):
            await ctx.events.read(uid)


@check
async def logs_are_separate(ctx: Context) -> None:
    """An append changes its own run only."""
    lease = await ctx.leased(message=message("first"))
    other = await ctx.leased(message=message("first"), events=1)
    async with ctx.unchanged(other.uid, "an append to another run"):
        await ctx.events.append(_everything(lease, 0, 1))
    expect.equal("the log that was appended to", await ctx.log(lease.uid), [b"x", b"y"])


@check
async def append_sets_all_at_once(ctx: Context) -> None:
    """One append stores events and makes every change that its batch asks for.

    It acknowledges, sets the status, labels and definition name, and releases.
    """
    lease = await ctx.leased(message=message("first"), labels={"old": "label"})
    await ctx.events.append(_everything(lease, 0, 1))
    run = await ctx.get(lease.uid)
    expect.fields(
        "the run", run, last_seq=2, acknowledged=1, status="done", labels={"new": "label"}
    )
    expect.fields("the run", run, definition="renamed", held=False, token=lease.token)
    expect.equal("the inbox", await ctx.inbox(lease.uid), [None])
    expect.equal("claims by the old definition name", await ctx.claim(), [])
    claims = await ctx.queue.claim(["renamed"], 1, HOUR)
    expect.equal(
        "claims by the new definition name", [claim.run.uid for claim in claims], [lease.uid]
    )


@check
async def none_changes_nothing(ctx: Context) -> None:
    """A field of a batch that is None changes nothing.

    Such an append neither extends nor ends the lease.
    """
    lease = await ctx.leased(
        message=message("first"), labels={"team": "ops"}, status="running", definition="d"
    )
    due_at = (await ctx.get(lease.uid)).due_at
    await ctx.tick()
    await ctx.events.append(Batch(lease, 0, [b"1"]))
    run = await ctx.get(lease.uid)
    expect.fields(
        "the run", run, status="running", labels={"team": "ops"}, definition="d", acknowledged=0
    )
    expect.fields("the run", run, held=True, token=lease.token, due_at=due_at)
    expect.equal("the inbox", await ctx.inbox(lease.uid), [b"first"])


@check
async def labels_are_replaced(ctx: Context) -> None:
    """A batch's labels replace all the run's, so empty labels remove them."""
    lease = await ctx.leased(labels={"a": "1", "b": "2"})
    for after, labels in enumerate(({"b": "3", "c": "4"}, {})):
        await ctx.events.append(Batch(lease, after, [b"x"], labels=labels))
        expect.fields("the run", await ctx.get(lease.uid), labels=labels)


@check
async def wrong_seq_conflicts(ctx: Context) -> None:
    """An append whose `after` is not the last seq raises Conflict.

    It changes nothing, and leaves the lease standing.
    """
    lease = await ctx.leased(message=message("first"), events=2)
    async with ctx.unchanged(lease.uid, "appends at wrong seqs"):
        for after in (0, 1, 3, 100):
            with expect.raises(Conflict, f"an append after {after} to a log of 2"):
                await ctx.events.append(_everything(lease, after, 1))
    await ctx.events.append(Batch(lease, 2, [b"3"]))
    expect.equal("the log", await ctx.log(lease.uid), [b"1", b"2", b"3"])


@check
async def acknowledging_past_the_inbox_is_invalid(ctx: Context) -> None:
    """An append that acknowledges past the end of the inbox raises Invalid, and changes nothing."""
    lease = await ctx.leased(message=message("first"))
    async with ctx.unchanged(lease.uid, "a refused append"):
        with expect.raises(Invalid, "acknowledging 2 of 1 messages"):
            await ctx.events.append(_everything(lease, 0, 2))


@check
async def refusals_come_in_order(ctx: Context) -> None:
    """An append that is wrong in several ways raises the errors in a fixed order.

    LeaseLost comes before Conflict, and Conflict before Invalid.
    """
    old = await ctx.leased()
    new = await ctx.take_over(old)
    for after in (0, 5):
        with expect.raises(LeaseLost, f"a lost lease, after={after} and a wrong acknowledgement"):
            await ctx.events.append(_everything(old, after, 9))
    with expect.raises(Conflict, "a wrong seq and a wrong acknowledgement"):
        await ctx.events.append(_everything(new, 5, 9))
