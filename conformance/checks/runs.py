"""Creating and getting runs."""

import re

from conformance import expect
from conformance.context import HOUR, UNKNOWN_UID, Context, check, message, new_run
from world import Batch, Lease, Message, NewRun, NotFound, Receipt, Release


@check
async def create_stores_the_record(ctx: Context) -> None:
    """A new run has what it was created with, and reads back so.

    It has no events, streams, messages, lease or wake-up.
    """
    created = await ctx.runs.create(NewRun("a", "report", "waiting", {"team": "ops"}))
    run = created.run
    expect.fields("the reply", created, new=True, lease=None)
    expect.fields(
        "the run",
        run,
        id="a",
        definition="report",
        status="waiting",
        labels={"team": "ops"},
        parent=None,
    )
    expect.fields("the run", run, last_seq=0, streams={}, inbox_length=0, acknowledged=0)
    expect.fields(
        "the run", run, token=0, held=False, due_at=None, deleted=False, updated_at=run.created_at
    )
    expect.same_run("the run, by id", await ctx.runs.get("a"), run)
    expect.same_run("the run, by uid", await ctx.get(run.uid), run)
    expect.equal("its log and inbox", (await ctx.log(run.uid), await ctx.inbox(run.uid)), ([], []))
    expect.equal("claims of it", list(await ctx.queue.claim(["report"], 1, HOUR)), [])


@check
async def uids_are_distinct_hex(ctx: Context) -> None:
    """A uid is 32 lower-case hex digits, and no two runs share one."""
    uids = [(await ctx.create()).uid for _ in range(10)]
    for uid in uids:
        expect.that(
            "a uid",
            isinstance(uid, str) and bool(re.fullmatch("[0-9a-f]{32}", uid)),
            "32 hex digits",
            uid,
        )
    expect.equal("the number of distinct uids", len(set(uids)), 10)


@check
async def create_stores_the_first_message(ctx: Context) -> None:
    """Create stores the first message at position 1, under its key, and the run is due at once."""
    first = message("first")
    run = await ctx.create(message=first)
    expect.fields("the run", run, inbox_length=1, acknowledged=0, held=False)
    expect.between("due_at", run.due_at, run.created_at - 1, await ctx.now() + 1)
    expect.equal(
        "the inbox",
        list(await ctx.queue.inbox(run.uid)),
        [Message(1, "first", first.digest, b"first")],
    )
    expect.equal(
        "the receipt for its key", await ctx.queue.send(run.uid, first), Receipt(1, first.digest)
    )
    expect.equal("the due runs", await ctx.claim_uids(), [run.uid])


@check
async def create_can_lease(ctx: Context) -> None:
    """A run that is created leased is held for that long, even with a first message.

    Its lease can write.
    """
    for first in (None, message("first")):
        created = await ctx.runs.create(new_run(message=first, lease_ms=HOUR))
        run, lease = created.run, expect.present("the lease", created.lease)
        expect.equal("the lease", lease, Lease(run.uid, run.token))
        expect.that("the token", run.token > 0, "above 0", run.token)
        expect.fields("the run", run, held=True)
        expect.between("due_at", run.due_at, run.created_at + HOUR - 1, await ctx.now() + HOUR + 1)
        expect.same_run("the stored run", await ctx.get(run.uid), run)
        expect.equal("the due runs", await ctx.claim_uids(), [])
        await ctx.events.append(Batch(lease, 0, [b"1"]))


@check
async def create_is_idempotent_on_id(ctx: Context) -> None:
    """Creating an id that is taken returns that run untouched, with no lease.

    It does not matter what the request says.
    """
    run = await ctx.create("a", labels={"team": "ops"})
    other = NewRun("a", "other", "other", {"x": "y"}, message("first"), lease_ms=HOUR, created_at=5)
    async with ctx.unchanged(run.uid, "a second create"):
        again = await ctx.runs.create(other)
    expect.fields("the reply", again, new=False, lease=None)
    expect.same_run("the run in the reply", again.run, run)
    expect.equal("the runs", await ctx.listed(), ["a"])


@check
async def create_returns_the_run_as_it_is_now(ctx: Context) -> None:
    """A second create returns the run's present state, and never the lease of the first."""
    lease = await ctx.leased("a", events=2)
    await ctx.streams.append(lease, "out", 0, [b"1"])
    again = await ctx.runs.create(new_run("a", lease_ms=HOUR))
    expect.fields("the reply", again, new=False, lease=None)
    expect.fields(
        "the run in the reply",
        again.run,
        uid=lease.uid,
        last_seq=2,
        streams={"out": 1},
        token=lease.token,
    )


@check
async def create_keeps_a_given_time(ctx: Context) -> None:
    """A given creation time is kept.

    It moves neither the run's place in listings nor its wake-up.
    """
    future = await ctx.now() + HOUR
    times = {"a": future, "b": 0, "c": 1_000_000_000_123}
    for id, time in times.items():
        expect.fields("the new run", await ctx.due(id, created_at=time), created_at=time)
        expect.fields("the stored run", await ctx.runs.get(id), created_at=time)
    expect.equal("the listing", await ctx.listed(limit=1), ["a", "b", "c"])
    expect.equal("the number of due runs", len(await ctx.claim()), 3)


@check
async def get_of_a_missing_run(ctx: Context) -> None:
    """Getting a run that does not exist raises NotFound. An id is no uid, and a uid is no id."""
    run = await ctx.create("a")
    for id in ("b", run.uid):
        with expect.raises(NotFound, f"get({id!r})"):
            await ctx.runs.get(id)
    for uid in (UNKNOWN_UID, UNKNOWN_UID.upper(), "a", run.uid[:-1], run.uid + "0"):
        with expect.raises(NotFound, f"get_by_uid({uid!r})"):
            await ctx.get(uid)


@check
async def times_are_epoch_milliseconds(ctx: Context) -> None:
    """Times are whole milliseconds since the epoch."""
    run = await ctx.get((await ctx.due()).uid)
    for time in (run.created_at, run.updated_at, run.due_at):
        expect.equal("the type of a time", type(time), int)
        expect.between("a time, from the year 2001 to 2286", time, 10**12, 10**13)


@check
async def events_and_messages_move_updated_at(ctx: Context) -> None:
    """updated_at is when the run last got an event or a message. created_at never moves."""
    lease = await ctx.leased()
    created_at = (await ctx.get(lease.uid)).created_at
    start = await ctx.tick()
    await ctx.events.append(Batch(lease, 0, [b"1"]))
    expect.between(
        "updated_at after an event", (await ctx.get(lease.uid)).updated_at, start, await ctx.now()
    )
    start = await ctx.tick(1)
    await ctx.queue.send(lease.uid, message("m"))
    expect.between(
        "updated_at after a message", (await ctx.get(lease.uid)).updated_at, start, await ctx.now()
    )
    expect.fields("the run", await ctx.get(lease.uid), created_at=created_at)


@check
async def nothing_else_moves_updated_at(ctx: Context) -> None:
    """Leases and streams leave updated_at alone."""
    run = await ctx.due()
    await ctx.tick()
    await ctx.queue.release((await ctx.claim())[0].lease, Release(1))
    lease = await ctx.hold(run.uid)
    await ctx.queue.renew([lease], HOUR)
    await ctx.streams.append(lease, "out", 0, [b"1"])
    await ctx.streams.close(lease, "out")
    await ctx.streams.drop(lease, "out")
    expect.fields("the run", await ctx.get(run.uid), updated_at=run.updated_at)


@check
async def records_are_snapshots(ctx: Context) -> None:
    """A record is the run at one instant.

    A World keeps no hold on the caller's dicts and lists.
    """
    labels, payloads = {"team": "ops"}, [b"1"]
    lease = await ctx.leased(labels=labels)
    labels["team"] = "dev"
    before = await ctx.get(lease.uid)
    await ctx.events.append(Batch(lease, 0, payloads, labels=labels))
    await ctx.streams.append(lease, "out", 0, payloads)
    events, page = await ctx.events.read(lease.uid), await ctx.streams.read(lease.uid, "out")
    labels.clear()
    payloads[0] = b"changed"
    await ctx.events.append(Batch(lease, 1, [b"2"]))
    await ctx.streams.append(lease, "out", 1, [b"2"])
    expect.fields("the earlier record", before, labels={"team": "ops"}, streams={}, last_seq=0)
    expect.equal("the lengths of the earlier reads", (len(events), len(page.chunks)), (1, 1))
    expect.fields("the run", await ctx.get(lease.uid), labels={"team": "dev"})
    expect.equal("the log", await ctx.log(lease.uid), [b"1", b"2"])
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), [b"1", b"2"])
